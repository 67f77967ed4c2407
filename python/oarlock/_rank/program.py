"""What this interpreter was started to run."""

import os
import pickle
import sys
from typing import NamedTuple


class CallHeader(NamedTuple):
    """What comes before a task's pickled call. Reading it runs none of the user's code."""

    path: list[str]
    argv: list[str]
    main_file: str | None
    modules: list[str]
    first_imports: str
    sources: dict[str, list[str]]


class Program:
    """`kind` is "script", "module" or "task"."""

    def __init__(self, kind: str, scratch: str) -> None:
        self.kind = kind
        self.scratch = scratch
        self.call_file = os.path.join(scratch, "call")
        # The command line is `python -u SCRIPT ...` or `python -u -m MODULE ...`.
        self.target = sys.orig_argv[2 if kind == "script" else 3]
        # The `sys.path` that the program will start with.
        self.path = list(sys.path)
        if kind == "task":
            self.path = self.header().path
        elif kind == "script" and os.path.isdir(self.target):
            self.path.insert(0, os.path.join(os.getcwd(), self.target))
        elif not sys.flags.safe_path:
            self.path.insert(
                0, os.path.dirname(os.path.realpath(self.target)) if kind == "script" else os.getcwd()
            )

    def header(self) -> CallHeader:
        with open(self.call_file, "rb") as file:
            header: CallHeader = pickle.load(file)
        return header
