"""Constants of imported modules that must be the same in a rank as in its caller.

Ranks import modules afresh, so `config.LR = 1` in the caller would go unnoticed. A rank cannot simply be
given the caller's values, since others rightly differ: a device, a rank's number. So it compares those
that come from plain data alone, and refuses to run on another value.
"""

import functools
import os
import sys
import time
from collections.abc import Mapping

from oarlock._code.module import Module, Statement
from oarlock._values.contents import Contents
from oarlock._values.digest import Digester

# What these give does not depend on the process that asks.
_STEADY_LIBRARIES = frozenset(
    """
    __future__ abc argparse attr attrs collections configparser copy dataclasses decimal easydict enum fractions
    functools json math ml_collections omegaconf pydantic re string tomllib types typing yacs yaml
    """.split()  # noqa: SIM905
)
_UNSTEADY_BUILTINS = {
    "__import__",
    "eval",
    "exec",
    "frozenset",
    "globals",
    "hash",
    "id",
    "input",
    "set",
    "__file__",
}


def is_steady(modules: Mapping[str, Module | None], home: str, name: str, seen: set[tuple[str, str]]) -> bool:
    module = modules.get(home)
    if module is None:
        return home.partition(".")[0] in _STEADY_LIBRARIES or (home, name) == ("pathlib", "Path")
    if (home, name) in seen:
        return True
    seen.add((home, name))
    for target, attribute in module.aliases.get(name, ()):
        # A whole first-party module could give anything.
        if modules.get(f"{target}.{attribute}" if attribute else target) or not is_steady(
            modules, target, attribute or "", seen
        ):
            return False
    changers = (
        [each for each in module.effects if name in each.scan(True).globals] if name in module.binders else []
    )
    statements: list[Statement] = [*module.binders.get(name, ()), *changers]
    if not statements and name not in module.aliases:
        return name not in _UNSTEADY_BUILTINS and not module.stars
    return all(
        not each.scan(True).imports
        and not each.has_set
        and all(is_steady(modules, home, used, seen) for used in each.scan(True).globals)
        for each in statements
    )


@functools.cache
def _process_began(pid: int) -> float:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        ticks = int(stat.read().rpartition(b")")[2].split()[19]) + 1
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def is_as_imported(file: str) -> bool:
    """In a notebook it may have been edited since, and then the ranks rightly get the new values."""
    return os.path.exists(file) and os.path.getmtime(file) < _process_began(os.getpid())


def digest(home: str, name: str, contents: Contents) -> str:
    return Digester(contents).digest(vars(sys.modules[home]).get(name))


def differs(home: str, name: str, expected: str, contents: Contents) -> bool:
    """For a rank. Caches and registries are left out, since each process fills its own."""
    value = vars(sys.modules[home]).get(name)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | set) else [0]
    is_filled_later = value is None or not items or any(map(callable, items))
    return not is_filled_later and digest(home, name, contents) != expected
