"""Which imports may be repeated ahead of a restart, given what the program does before them.

A standby can reproduce variables, `sys.path` and the like. It cannot reproduce a call into a
library or a change to one, and nothing shows afterwards that an import depended on it.
"""

from collections.abc import Mapping
from enum import IntEnum

from oarlock._rank.libraries import SHAREABLE

# The key for all imports that the source does not show.
ELSEWHERE = ""


class Reach(IntEnum):
    """The most that the program may have disturbed so far."""

    NOTHING = 0
    # It called a library that the known ones do not consult, such as `dotenv`.
    OTHER_LIBRARIES = 1
    # It called a known one. Their late submodules are written to be imported at any time.
    KNOWN_PACKAGES = 2
    EVERYTHING = 3


def may_repeat(module: str, reaches: Mapping[str, int]) -> bool:
    """`reaches` is from `predict`: the reach at each module's first import."""
    package, dot, _ = module.partition(".")
    reach = reaches.get(module, reaches[ELSEWHERE])
    if package not in SHAREABLE:
        return reach == Reach.NOTHING
    return reach <= (Reach.KNOWN_PACKAGES if dot else Reach.OTHER_LIBRARIES)
