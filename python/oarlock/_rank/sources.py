"""Has a rank import first-party modules from its job's snapshot, and notes what the job's key did not foresee.

The key covers the names that the task's source can reach. A job that gets at any other, as through
`getattr` or a class's name in a config file, is taken to depend on all of its modules' files.
"""

import contextlib
import fcntl
import importlib
import json
import marshal
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from oarlock import _native
from oarlock._rank import submitted
from oarlock._rank.libraries import origin_of
from oarlock._rank.reads import Reads


class Sources:
    """A meta path finder. `compiled` is a directory that the run's jobs share."""

    def __init__(
        self,
        files: dict[str, bytes],
        reached: Sequence[dict[str, list[str]]],
        lines: dict[str, list[tuple[int, int, str]]],
        compiled: str,
        on_import: Callable[[str], None],
    ) -> None:
        self.files = files
        self.compiled = compiled
        self.packages: set[str] = set()
        self.modules: list[types.ModuleType] = []
        self.reads = Reads(self._counts, self._tell_parent)
        self._reached = reached
        self._lines = lines
        self._on_import = on_import
        # By module: its path below `sys.path`, and its file's hash.
        self._imported: dict[str, tuple[str, str]] = {}
        self._has_strayed = False
        self._path = set(map(os.path.abspath, sys.path))
        self._pid = os.getpid()
        # Where forks, such as a loader's workers, leave what they have used.
        self._from_forks = _native.memory_file("uses")
        fcntl.fcntl(self._from_forks, fcntl.F_SETFL, os.O_APPEND)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def _covered(self, module: str) -> set[str]:
        return {name for each in self._reached for name in each.get(module, ())}

    def _counts(self, module: str, line: int) -> bool:
        names = (name for first, last, name in self._lines.get(module, ()) if first <= line <= last)
        return all(name in self._covered(module) for name in names)

    def _own_uses(self) -> dict[str, dict[str, str]]:
        modules = dict(self._imported.values()) if self._has_strayed else {}
        return {"modules": modules, "files": self.reads.files, "variables": self.reads.variables}

    def _tell_parent(self) -> None:
        if os.getpid() != self._pid:
            with contextlib.suppress(OSError):
                os.write(self._from_forks, json.dumps(self._own_uses()).encode() + b"\n")

    def uses(self) -> Iterator[dict[str, dict[str, str]]]:
        """What this process and its forks have used, that the key did not foresee."""
        yield self._own_uses()
        yield from map(
            json.loads, set(os.pread(self._from_forks, os.fstat(self._from_forks).st_size, 0).splitlines())
        )

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if path is None:
            origin, spec = origin_of(name, after=self)
            if origin not in ("own", "missing"):
                return spec
        elif name.partition(".")[0] in self.packages:
            spec = PathFinder.find_spec(name, path)
        else:
            return None
        spec = spec if spec and spec.origin else submitted.find(self.files, name, path) or spec
        if spec:
            self.packages.add(name.partition(".")[0])
            if spec.origin and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.origin, self)
            elif spec.origin and spec.has_location:
                self.note(name, spec.origin, SourceFileLoader(name, spec.origin).get_data(spec.origin))
        return spec

    def note(self, name: str, file: str, data: bytes) -> str:
        steps = name.count(".") + (2 if os.path.basename(file) == "__init__.py" else 1)
        below = "/".join(file.split("/")[-steps:])
        is_on_path = os.path.abspath(file.removesuffix(below)) in self._path
        self._imported[name] = below if is_on_path else file, _native.hash_parts([data])
        self._has_strayed |= not any(name in each for each in self._reached)
        self._tell_parent()
        return self._imported[name][1]

    def guard(self, module: types.ModuleType) -> None:
        """Watches the module's names that the key does not cover."""
        self.modules.append(module)
        self._on_import(module.__name__)
        covered = self._covered(module.__name__)
        others = [
            name
            for name, value in vars(module).items()
            if name not in covered and not name.startswith("__") and not isinstance(value, types.ModuleType)
        ]
        if others and type(module) is types.ModuleType and not self._has_strayed:
            members: dict[str, Any] = {name: _Watched(name, self) for name in others}
            members["__reduce__"] = lambda module: (importlib.import_module, (module.__name__,))
            members["__dict__"] = property(self._namespace_of)
            module.__class__ = type("module", (types.ModuleType,), members)

    def touched(self, module: types.ModuleType, frame: types.FrameType) -> None:
        # What modules do as they are imported is in their source, which the key has followed.
        is_importing = (
            frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in self._imported
        )
        if not is_importing and not frame.f_code.co_filename.startswith("<frozen importlib"):
            self._has_strayed, module.__class__ = True, types.ModuleType
            self._tell_parent()

    def _namespace_of(self, module: types.ModuleType) -> dict[str, Any]:
        # Libraries look there for all sorts of reasons, such as to resolve a hint.
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") in (*self._imported, "__main__"):
            self.touched(module, frame)
        return _namespace(module)


def _namespace(module: types.ModuleType) -> dict[str, Any]:
    namespace: dict[str, Any] = vars(types.ModuleType)["__dict__"].__get__(module)
    return namespace


class _Watched:
    def __init__(self, name: str, sources: Sources) -> None:
        self._name = name
        self._sources = sources

    def __get__(self, module: types.ModuleType | None, _kind: type) -> object:
        if module is None or self._name not in vars(module):
            raise AttributeError(self._name)
        self._sources.touched(module, sys._getframe(1))
        return vars(module)[self._name]

    def __set__(self, module: types.ModuleType, value: object) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: types.ModuleType) -> None:
        del vars(module)[self._name]


class _Loader(SourceFileLoader):
    """It never reads `__pycache__`, which misses an edit that keeps a file's size and second."""

    def __init__(self, name: str, path: str, sources: Sources) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_data(self, path: str) -> bytes:
        data = self._sources.files.get(os.path.abspath(path))
        return super().get_data(path) if data is None else data

    def get_code(self, fullname: str) -> types.CodeType:
        source = self.get_data(self.path)
        name = _native.hash_parts([os.fsencode(self._sources.note(self.name, self.path, source) + self.path)])
        submitted.quote(self.path, source)
        file = f"{self._sources.compiled}/{name}.{sys.flags.optimize}"
        if os.path.exists(file):
            code: types.CodeType = marshal.loads(super().get_data(file))
        else:
            code = self.source_to_code(source, self.path)
            self.set_data(file, marshal.dumps(code))
        return code

    def exec_module(self, module: types.ModuleType) -> None:
        code = self.get_code(self.name)
        with self._sources.reads.of_import(self.name):
            exec(code, vars(module))
        self._sources.guard(module)
