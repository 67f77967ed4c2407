"""Hands this process to the Rust engine.

The `oarlock` command calls `main`. Drivers and agents run this file under `python -S -P`, which
spares them the start-up of the user's packages.
"""

import os
import sys

PACKAGE = os.path.dirname(os.path.abspath(__file__))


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
