"""What Oarlock adds to cloudpickle, for code and for values."""

import contextlib
import functools
import io
import marshal
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any, ForwardRef

import cloudpickle

from oarlock import _annotations
from oarlock._values import frameworks

_LRU_CACHE = type(functools.cache(id))
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_DEEPEST_SEARCH = 8


def is_in_main(value: Any) -> bool:
    """It is a top-level definition of the main script, or of a notebook."""
    return value.__module__ == "__main__" and vars(sys.modules["__main__"]).get(value.__qualname__) is value


def imported(value: Any) -> Any:
    """What a `lazy import` stands for."""
    return value.resolve() if type(value) is _LAZY_IMPORT else value


def cached_function(value: Any) -> Any:
    """The function inside a `functools.cache` that pickle would look for in a module that the ranks do not have."""
    is_local = type(value) is _LRU_CACHE and (
        value.__module__ == "__main__" or "<locals>" in value.__qualname__
    )
    return value.__wrapped__ if is_local else None


def _empty_cache(parameters: dict[str, Any], qualified_name: str) -> Any:
    """The function is set afterwards, since it may refer to its own cache. Stored pickles name this function."""

    def call(*args: object, **kwargs: object) -> object:
        return cache.__wrapped__(*args, **kwargs)

    cache = functools.lru_cache(**parameters)(call)
    cache.__module__, cache.__qualname__ = "__main__", qualified_name
    return cache


# Set while a rank loads its task and its inputs.
fills_main = False


def globals_of_main(copied: dict[str, object]) -> dict[str, object]:
    """A task and the functions among its inputs share their globals, as they do in the script.

    Anywhere else a function gets its own, so that loading it changes nothing. Stored pickles name this function.
    """
    return vars(sys.modules["__main__"]) if fills_main else copied


class _GlobalsOfMain:
    def __reduce__(self) -> tuple[object, ...]:
        main = vars(sys.modules["__main__"])
        return globals_of_main, ({name: main[name] for name in ("__name__", "__package__") if name in main},)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _GlobalsOfMain()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            # cloudpickle would drop the file's name, which tracebacks and `inspect.getsource` need.
            return marshal.loads, (marshal.dumps(obj),)
        if function := cached_function(obj):
            return _empty_cache, (obj.cache_parameters(), obj.__qualname__), {"__wrapped__": function}
        if type(obj) is functools.cached_property:
            # In Python 3.11 it holds a lock.
            return type(obj), (obj.func,), {"attrname": obj.attrname}
        if special := frameworks.reduce(obj):
            return special
        if type(obj) is ForwardRef:
            # It may hold all of its class's namespace.
            return ForwardRef, (obj.__forward_arg__,)
        if (target := imported(obj)) is not obj:
            return operator.getitem, ([target], 0)
        try:
            reduced = super().reducer_override(obj)
        except NameError:
            obj.__annotations__ = _annotations.of(obj)
            reduced = super().reducer_override(obj)
        if not isinstance(obj, type) or reduced is NotImplemented:
            return reduced
        if "__annotate_func__" in vars(obj):
            # cloudpickle's copy would have none.
            reduced[2][0].pop("__classdictcell__", None)
            reduced[2][0]["__annotations__"] = _annotations.of(obj)
        if vars(obj).get("__slots__"):
            # cloudpickle's copy would keep its attributes in a `__dict__`, which the class itself lacks.
            reduced[1][3]["__slots__"] = vars(obj)["__slots__"]
        return reduced


def dumps(value: object, pickler: Callable[[IO[bytes]], Pickler] = Pickler) -> bytes:
    file = io.BytesIO()
    pickler(file).dump(value)
    return file.getvalue()


def _parts(value: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f"{path}.{name}", item) for name, item in zip(value._fields, value, strict=False))
    elif isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.FunctionType):
        import inspect

        with contextlib.suppress(ValueError):
            used = inspect.getclosurevars(value)
            for name, item in {**used.globals, **used.nonlocals}.items():
                yield f"the variable {name}", item
    else:
        yield from ((f"{path}.{name}", item) for name, item in dict(getattr(value, "__dict__", {})).items())


def culprit(value: object, path: str, attempt: Callable[[object], object]) -> str:
    """Names the innermost part of `value` on which `attempt` fails."""
    seen, user = {id(value)}, ""
    for _ in range(_DEEPEST_SEARCH):
        for part_path, part in _parts(value, path):
            try:
                if id(part) not in seen:
                    attempt(part)
            except Exception:
                if isinstance(value, types.FunctionType):
                    user = f", which {value.__name__} uses,"
                seen.add(id(part))
                value, path = part, part_path
                break
        else:
            break
    return f"{path} (a {type(value).__name__}){user}"


def exception_forms(error: BaseException) -> Iterator[object]:
    """From the most complete to the most likely to load again."""
    yield from (error, _Rebuilt(error, error.args, vars(error)), _Rebuilt(error, (str(error),), {}))


class _Rebuilt:
    """Pickles an exception without calling its `__init__`, which often takes other arguments than `args`."""

    def __init__(self, error: BaseException, args: tuple[object, ...], state: dict[str, object]) -> None:
        self.parts = type(error), args, state

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, self.parts


def _rebuild(kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]) -> BaseException:
    """Stored pickles name this function."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
