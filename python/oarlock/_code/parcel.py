"""A task as a file for its ranks: written by the caller, and read by the fork server and the ranks."""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import textwrap
import types
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple

from oarlock._code import constants, variables
from oarlock._code.reach import Reached
from oarlock._code.scan import Use, scan
from oarlock._code.snapshot import Snapshot
from oarlock._engine import PYTHON_VERSION
from oarlock._gangs import Jax
from oarlock._rank.program import CodeHeader
from oarlock._task import Task
from oarlock._values import pickling
from oarlock._values.contents import Contents
from oarlock._values.digest import Digester
from oarlock._values.storage import Storage, hash_of

_REMEMBERED = 7


class _Pickler(pickling.Pickler):
    """Notes which modules the pickle will import, and what of `__main__` travels in it."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.from_main: dict[str, object] = {}
        self.sources: set[str] = set()
        self.looks_up_globals = False

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type | types.FunctionType):
            if obj.__module__ != "__main__":
                self.modules.add(obj.__module__)
            else:
                self.looks_up_globals |= isinstance(obj, types.FunctionType) and bool(
                    scan(obj.__code__).globals & {"globals", "eval"}
                )
            if pickling.is_in_main(obj):
                self.from_main[obj.__qualname__] = obj
        elif isinstance(obj, types.CodeType):
            self.sources.add(obj.co_filename)
        return super().reducer_override(obj)


def _definitions_of_main() -> dict[str, object]:
    """For `globals()[name]`, which does not say which it wants."""
    main = vars(sys.modules["__main__"]).copy().items()
    return {
        name: each
        for name, each in main
        if isinstance(each, type | types.FunctionType) and pickling.is_in_main(each)
    }


class Code(NamedTuple):
    parts: dict[str, str]
    # The files for the ranks, by name. The task's own comes last.
    files: dict[str, bytes]
    # The digest of the function's closure, which tells calls apart as inputs do.
    closure: str
    # By module and name, the digests of the constants that ranks compare with their own.
    constants: dict[tuple[str, str], str]


class Project:
    """The code of one run's calls."""

    def __init__(self, storage: Storage, files: dict[str, bytes] | None = None) -> None:
        self._storage = Storage(storage.driver, storage.owner, is_dry=True)
        self._snapshot = Snapshot(files, is_sparing=bool(storage.driver.address["in_pods"]))
        self._reaches: dict[frozenset[Use], Reached] = {}
        self._packed: dict[str, Code] = {}
        self._last_packed = "", b""

    @functools.cached_property
    def words(self) -> set[bytes]:
        """Those that may be the names of variables."""
        return variables.named(self._snapshot)

    def reach(self, uses: Iterable[Use]) -> Reached:
        if (key := frozenset(uses)) not in self._reaches:
            self._reaches[key] = Reached(self._snapshot, Contents(self._storage), key)
        return self._reaches[key]

    def _snapshot_file(self) -> tuple[str, bytes]:
        packed = self._snapshot.pack()
        if packed is not self._last_packed[1]:
            self._last_packed = hash_of(packed)[:32], packed
        return self._last_packed

    def pack(self, task: Task[..., object]) -> Code:
        """Pickles the task anew each time, since the globals that it uses may have changed."""
        body = io.BytesIO()
        pickler = _Pickler(body)
        try:
            pickler.dump((task, task._hints))
            by_name = _definitions_of_main() if pickler.looks_up_globals else {}
            pickler.dump(pickler.from_main | by_name)
        except Exception as error:
            what = pickling.culprit(task.fn, "its function", pickling.dumps)
            raise TypeError(f"{task._name}(): {what} cannot be sent to the ranks: {error}") from error
        key = hash_of(body.getbuffer(), os.fsencode(repr(sys.argv)))
        code = self._packed.get(key)
        if code is None or code.constants != self._digests(code.constants):
            code = self._code(task, by_name, pickler, body.getvalue())
            self._packed = dict(list(self._packed.items())[-_REMEMBERED:]) | {key: code}
        return code

    def _digests(self, names: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
        return {(home, name): constants.digest(home, name, Contents(self._storage)) for home, name in names}

    def _code(
        self, task: Task[..., object], by_name: dict[str, object], pickler: _Pickler, body: bytes
    ) -> Code:
        digester = Digester(Contents(self._storage))
        whole = digester.digest([task.fn, list(task._hints.items()), by_name])
        reach = self.reach(digester.uses)
        parts = (
            {"Python": PYTHON_VERSION, "the task's function or its hints": whole}
            | digester.parts
            | reach.parts
            | task._options.parts()
        )
        expected = self._digests(reach.constants)
        for (home, name), digest in expected.items():
            parts[f"constant {home}.{name}"] += digest
        # Ranks import the modules in the order in which the caller did.
        loaded = [
            name
            for name, module in sys.modules.copy().items()
            if name in pickler.modules and getattr(module, "__spec__", None)
        ]
        loaded[:0] = ["jax"] * isinstance(task._options.gang, Jax)
        header = CodeHeader(
            argv=sys.argv,
            main_file=getattr(sys.modules["__main__"], "__file__", None),
            main_package=getattr(sys.modules["__main__"], "__package__", None),
            modules=[name for name in loaded if name != "__main__"],
            first_imports=_first_imports(task.fn),
            sources={name: linecache.getlines(name) for name in sorted(pickler.sources)},
            snapshot=self._snapshot_file()[0],
            reached=reach.names,
            lines=reach.lines,
            constants=expected,
            libraries=sorted(reach.libraries),
        )
        data = marshal.dumps(tuple(header), 2)
        data = len(data).to_bytes(8, "little") + data + body
        closure = Digester(Contents(self._storage)).closure(task.fn)
        return Code(parts, dict([self._snapshot_file(), (hash_of(data)[:32], data)]), closure, expected)


def unpack(header: CodeHeader, file: IO[bytes]) -> tuple[Task[..., object], dict[str, Any]]:
    """The task and its hints. `file` stands after its header."""
    sys.argv[:] = header.argv
    # Tracebacks then quote the code that runs, even if its file has changed or never existed.
    for name, lines in header.sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    for name in header.modules:
        # A module that was loaded by path cannot be imported. If the call needs it, loading says so.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    unpickler = pickle.Unpickler(file)
    task, hints = unpickler.load()
    # `torch.save` and loader workers look classes up in `__main__`, and spawned workers import its file.
    main = vars(sys.modules["__main__"])
    main.update(unpickler.load())
    if header.main_file:
        main["__file__"] = header.main_file
    main["__package__"] = header.main_package
    return task, hints


def _first_imports(fn: Callable[..., object]) -> str:
    """The imports with which the function's body begins, as source."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(fn))).body[0]
    except (OSError, TypeError, SyntaxError):
        return ""
    imports = []
    if isinstance(definition, ast.FunctionDef):
        for statement in definition.body[bool(ast.get_docstring(definition)) :]:
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                break
            imports.append(ast.unparse(statement))
    return "\n".join(imports)
