"""What this interpreter was started to run."""

import marshal
import os
import sys
from typing import IO, NamedTuple


class CodeHeader(NamedTuple):
    """What comes before a pickled task. Reading it runs none of the user's code."""

    argv: list[str]
    main_file: str | None
    main_package: str | None
    modules: list[str]
    first_imports: str
    sources: dict[str, list[str]]
    # The name of the file beside this one that holds the first-party modules.
    snapshot: str
    # For each of those, the names that the job's key covers.
    reached: dict[str, list[str]]
    # For each of those, the lines of the statements that only matter through the name that they bind.
    lines: dict[str, list[tuple[int, int, str]]]
    # By module and name, the digests that constants have in the caller.
    constants: dict[tuple[str, str], str]
    libraries: list[str]


def read_header(file: IO[bytes]) -> CodeHeader:
    return CodeHeader(*marshal.loads(file.read(int.from_bytes(file.read(8), "little"))))


class Program:
    """`kind` is "script", "module" or "task". A task's ranks have the `path` of its caller."""

    def __init__(self, kind: str, path: list[str] | None) -> None:
        self.kind = kind
        # The command line is `python -u SCRIPT ...` or `python -u -m MODULE ...`.
        self.target = sys.orig_argv[2 if kind == "script" else 3]
        # The `sys.path` that the program will start with.
        self.path = list(sys.path)
        if path is not None:
            self.path = path
        elif kind == "script" and os.path.isdir(self.target):
            self.path.insert(0, os.path.join(os.getcwd(), self.target))
        elif not sys.flags.safe_path:
            self.path.insert(
                0, os.path.dirname(os.path.realpath(self.target)) if kind == "script" else os.getcwd()
            )
