"""Hands this process to the Rust engine.

The `oarlock` command calls `main`. Drivers and agents run this file under `python -S -P`, which
spares them the start-up of the user's packages.
"""

import os
import sys

PACKAGE = os.path.dirname(os.path.abspath(__file__))
# Code travels only between interpreters that have the same.
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def command(*words: str) -> list[str]:
    """What runs `oarlock` with these arguments."""
    return [sys.executable, "-S", "-P", __file__, *words]


def main() -> None:
    from oarlock import _native

    outcome = _native.main(sys.argv, sys.executable, PACKAGE)
    if isinstance(outcome, str):
        from oarlock import _command

        outcome = _command.main(outcome)
    sys.exit(outcome)


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(PACKAGE))
    main()
