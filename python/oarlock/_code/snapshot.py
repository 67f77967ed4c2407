"""The project's source as it was when a run began. Jobs run this, and keys are made from it."""

import contextlib
import itertools
import marshal
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

from oarlock._errors import OarlockError
from oarlock._rank import submitted
from oarlock._rank.libraries import is_own_directory, origin_of

LARGEST = 256 << 20
# Source that nothing is seen to import is taken along up to this size, for imports by a computed name.
_UNSEEN = 8 << 20
_LARGEST_DIRECTORY = 5000


def _source_files(directory: str, depth: int = 0) -> Iterator[str]:
    """Its modules and regular packages. A directory of data costs one look."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in itertools.islice(entries, _LARGEST_DIRECTORY):
            if entry.name.endswith(".py"):
                yield entry.path
            elif entry.name.isidentifier() and depth < 16 and os.path.isfile(f"{entry.path}/__init__.py"):
                yield from _source_files(entry.path, depth + 1)


class Snapshot:
    def __init__(self, files: dict[str, bytes] | None = None, is_sparing: bool = False) -> None:
        """A rank has the `files` that its job was given. One that `is_sparing` packs only what is seen to be imported."""
        self.files = dict(files or {})
        self._size = 0
        self._spared: set[str] = set()
        self._specs: dict[str, ModuleSpec | None] = {}
        self._packed: tuple[int, bytes] = -1, b""
        for directory in dict.fromkeys(map(os.path.abspath, sys.path if files is None else ())):
            for file in _source_files(directory) if is_own_directory(directory) else ():
                with contextlib.suppress(OSError):
                    if self._size + os.path.getsize(file) <= _UNSEEN and os.path.isfile(file):
                        self.read(file)
        # They may be files that git ignores.
        self._spared = set(self.files) if is_sparing and files is None else set()

    def peek(self, file: str) -> bytes:
        """It does not become a part of what is packed."""
        return self.files.get(os.path.abspath(file)) or submitted.read(file, _UNSEEN)

    def read(self, file: str) -> bytes:
        self._spared.discard(file := os.path.abspath(file))
        if file not in self.files:
            self.files[file] = submitted.read(file, LARGEST + 1)
            self._size += len(self.files[file])
            if self._size > LARGEST:
                raise OarlockError(f"with {file}, the task's source is larger than {LARGEST >> 20} MiB")
        return self.files[file]

    def find(self, module: str) -> ModuleSpec | None:
        """A first-party module, found without importing anything."""
        if module not in self._specs:
            parent, _, name = module.rpartition(".")
            spec = None
            if parent:
                search = getattr(self.find(parent), "submodule_search_locations", None)
                spec = PathFinder.find_spec(name, list(search)) if search else None
            elif module not in ("__main__", "oarlock", ""):
                origin, found = origin_of(module)
                spec = found if origin == "own" else None
            self._specs[module] = spec
        return self._specs[module]

    def pack(self) -> bytes:
        if self._packed[0] != (count := len(self.files) - len(self._spared)):
            files = {name: data for name, data in self.files.items() if name not in self._spared}
            # This version of the format does not depend on who else refers to an object.
            self._packed = count, marshal.dumps(files, 2)
        return self._packed[1]
