"""A call and its exception as bytes: written by the caller, read by the ranks, and back."""

import ast
import contextlib
import importlib
import inspect
import io
import linecache
import marshal
import pickle
import sys
import textwrap
import types
from collections.abc import Callable, Mapping
from typing import IO, Any

import cloudpickle

from oarlock._errors import OarlockError
from oarlock._rank.program import CallHeader


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes which modules the pickle will import, and what of `__main__` travels in it."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.modules: set[str] = set()
        self.from_main: dict[str, object] = {}
        self.sources: set[str] = set()

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, types.ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type | types.FunctionType):
            if obj.__module__ != "__main__":
                self.modules.add(obj.__module__)
            elif id(obj) == id(vars(sys.modules["__main__"]).get(obj.__qualname__)):
                self.from_main[obj.__qualname__] = obj
        elif isinstance(obj, types.CodeType):
            self.sources.add(obj.co_filename)
            # cloudpickle would drop the file's name, which tracebacks and `inspect.getsource` need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def write_call(file: IO[bytes], task: Any, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    body = io.BytesIO()
    pickler = _Pickler(body)
    try:
        pickler.dump((task, args, kwargs))
        pickler.dump(dict(pickler.from_main))
    except Exception as error:
        raise TypeError(
            f"{_unpicklable(task.fn, args, kwargs)} cannot be sent to the ranks: {error}"
        ) from error

    # Ranks import the modules in the order in which the caller did.
    loaded = [name for name, module in sys.modules.copy().items() if getattr(module, "__spec__", None)]
    modules = [name for name in loaded if name in pickler.modules and name != "__main__"]
    header = CallHeader(
        path=sys.path,
        argv=sys.argv,
        main_file=getattr(sys.modules["__main__"], "__file__", None),
        modules=modules,
        first_imports=_first_imports(task.fn),
        sources={name: linecache.getlines(name) for name in pickler.sources},
    )
    pickle.dump(header, file)
    file.write(body.getbuffer())


def read_call(file: IO[bytes]) -> tuple[Callable[..., object], tuple[object, ...], Mapping[str, object]]:
    header: CallHeader = pickle.load(file)
    sys.path[:], sys.argv[:] = header.path, header.argv
    # Tracebacks then quote the code that runs, even if its file has changed or never existed.
    for name, lines in header.sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    for name in header.modules:
        # A module that was loaded by path cannot be imported. If the call needs it, loading says so.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    unpickler = pickle.Unpickler(file)
    task, args, kwargs = unpickler.load()
    # `torch.save` and loader workers look classes up in `__main__`, and spawned workers import its file.
    main = vars(sys.modules["__main__"])
    main.update(unpickler.load())
    if header.main_file:
        main["__file__"] = header.main_file
    return task.fn, args, kwargs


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


def _unpicklable(fn: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
    arguments = inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs).arguments
    parts = {f"the argument {name!r}": value for name, value in arguments.items()}
    if isinstance(fn, types.FunctionType):
        used = inspect.getclosurevars(fn)
        for name, value in {**used.globals, **used.nonlocals}.items():
            parts[f"the variable {name!r}, which {fn.__name__} uses,"] = value
    for part, value in parts.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return part
    return "the task's function"


class MissingResult:
    """Stands for a result that could not be pickled, and raises where it is loaded."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __reduce__(self) -> tuple[object, ...]:
        return _raise, (OarlockError(self.message),)


def _raise(error: Exception) -> None:
    raise error


def dump_exception(error: BaseException) -> bytes:
    """The exception in the most complete form that loads again, or nothing."""
    for form in error, _Rebuilt(error, error.args, vars(error)), _Rebuilt(error, (str(error),), {}):
        with contextlib.suppress(Exception):
            data: bytes = cloudpickle.dumps(form)
            if type(copy := pickle.loads(data)) is type(error) and (
                form is not error or str(copy) == str(error)
            ):
                return data
    return b""


class _Rebuilt:
    """Pickles an exception without calling its `__init__`, which often takes other arguments than `args`."""

    def __init__(self, error: BaseException, args: tuple[object, ...], state: dict[str, object]) -> None:
        self.parts = type(error), args, state

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, self.parts


def _rebuild(kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
