"""Ends a rank without taking its libraries apart, which takes seconds with large ones."""

import contextlib
import gc
import io
import sys
from typing import NoReturn

from oarlock import _native


def now(status: int) -> NoReturn:
    """Files that were left open are flushed."""
    files = [
        each
        for each in gc.get_objects()
        if type(each) in (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
    ]
    for each in *files, sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            each.flush()
    _native.exit_now(status)
