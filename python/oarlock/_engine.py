"""Hands this process to the Rust engine.

The `oarlock` command calls `main`. Drivers and agents run this file under `python -S -P`, which
spares them the start-up of the user's packages.
"""

import os
import sys

PACKAGE = os.path.dirname(os.path.abspath(__file__))


def main() -> None:
    from oarlock import _native

    sys.exit(_native.main(sys.argv, sys.executable, PACKAGE))


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(PACKAGE))
    main()
