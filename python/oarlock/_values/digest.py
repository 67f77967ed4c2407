"""Digests of values and of the code that travels with them. Equal values have equal digests, in any process.

It walks an object as pickle would, but by content: sets and plain dicts in sorted order, arrays and
files by their bytes, and functions by their instructions.
"""

import collections
import contextlib
import dataclasses
import enum
import marshal
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ForwardRef, ParamSpec, TypeVar, TypeVarTuple

from oarlock import _annotations
from oarlock._code.scan import WHOLE, Use, scan
from oarlock._files import Data
from oarlock._job import Job
from oarlock._task import Runnable
from oarlock._values import arrays, pickling
from oarlock._values.contents import Contents
from oarlock._values.storage import hash_of

_BY_REPR = {str, bool, float, complex, types.NoneType}
_LONGEST_TEXT = 64
_MOST_FRAMES = 4000
_AS_DICTS = collections.Counter, collections.defaultdict
_IMMUTABLE = tuple, frozenset, enum.Enum, type, types.FunctionType, Data, Job
_DEFINED_AT_RUN_TIME = 1 << 9
# What differs between two definitions of one class, or appears only once it has been used.
_NOT_OF_CLASSES = {
    *(
        "__dict__",
        "__weakref__",
        "__firstlineno__",
        "__slotnames__",
        "__signature__",
        "__annotations_cache__",
    ),
    *("__annotate__", "__annotate_func__", "__classdictcell__"),
    *("_abc_impl", "_value2member_map_", "__pydantic_core_schema__", "__pydantic_validator__"),
    *("__pydantic_serializer__", "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
}


def digest_of(text: str) -> str:
    return hash_of(text.encode(errors="surrogatepass"))[:32]


@contextlib.contextmanager
def _deeper_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _MOST_FRAMES))
    try:
        yield
    finally:
        if limit < _MOST_FRAMES:
            sys.setrecursionlimit(limit)


def _is_found_by_name(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or (isinstance(found, Runnable) and found.fn is value)


class Digester:
    """`parts` gathers the main script's definitions that it meets, and `uses` what it needs of other modules."""

    def __init__(
        self, contents: Contents, job_text: Callable[[Job[Any]], str] = lambda job: f"job {job.id}"
    ) -> None:
        self.parts: dict[str, str] = {}
        self.uses: set[Use] = set()
        self._contents = contents
        self._job_text = job_text
        # By its id: an object, and the text for meeting it again.
        self._met: dict[int, tuple[object, str]] = {}
        self._arrays: list[Any] = []
        # The classes of the records that it has met, by their ids.
        self._records: dict[int, type] = {}

    def digest(self, value: object) -> str:
        # It takes more frames for each level of an object than pickle does.
        with _deeper_recursion():
            try:
                return digest_of(self._text(value, is_data=True))
            except RecursionError:
                # When in doubt, miss.
                return os.urandom(16).hex()

    def sharing(self) -> str:
        """Which of the tensors that it has met share memory, and how."""
        found = self._arrays
        places = [
            [(index, found[index].data_ptr() - found[group[0]].data_ptr()) for index in group]
            for group in arrays.overlapping(found)
        ]
        return repr(sorted(places)) if places else ""

    def _join(self, kind: str, texts: Iterable[str]) -> str:
        text = f"{kind}({','.join(texts)})"
        return text if len(text) <= _LONGEST_TEXT else f"#{digest_of(text)}"

    def _all(self, values: Any, is_data: bool) -> list[str]:
        if _BY_REPR.issuperset(map(type, values)):
            return list(map(repr, values))
        return [self._text(value, is_data) for value in values]

    def _text(self, value: Any, is_data: bool = False) -> str:
        """Within `is_data`, dicts compare as `==` does. Inside other objects their order may matter."""
        kind = type(value)
        if kind in _BY_REPR:
            return repr(value)
        if kind is int:
            return hex(value)
        if kind is bytes:
            return f"bytes#{hash_of(value)}"
        if kind is pathlib.PosixPath:
            return repr(value)
        if met := self._met.get(id(value)):
            return met[1]
        self._met[id(value)] = value, f"@{len(self._met)}"
        text = self._new(value, is_data)
        is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
        if is_frozen or isinstance(value, _IMMUTABLE):
            self._met[id(value)] = value, text
        return text

    def _new(self, value: Any, is_data: bool) -> str:
        kind = type(value)
        if id(kind) in self._records:
            return self._reduced(value, is_data)
        if kind is list or kind is tuple:
            if len(value) > _LONGEST_TEXT and set(map(type, value)) <= _BY_REPR | {int}:
                # This version of the format does not depend on who else refers to an object.
                return f"{kind.__name__}#{hash_of(marshal.dumps(value, 2))}"
            return self._join(kind.__name__, self._all(value, is_data))
        if kind is set or kind is frozenset:
            return self._join(kind.__name__, sorted(self._all(value, is_data)))
        if kind is dict or kind in _AS_DICTS:
            pairs = list(zip(self._all(value, is_data), value.values(), strict=True))
            if is_data:
                pairs.sort(key=lambda pair: pair[0])
            return self._join(
                kind.__name__ + self._text(getattr(value, "default_factory", None)),
                (f"{key}:{self._text(item, is_data)}" for key, item in pairs),
            )
        if kind is bytearray:
            return f"bytearray#{hash_of(memoryview(value))}"
        if arrays.is_array(value):
            self._arrays.append(value)
            content = self._contents.of_array(value)
            return self._join("array", [content.hash, repr({**content.about["was"], "writeable": None})])
        if isinstance(value, Data):
            return self._data(value)
        if isinstance(value, Job):
            return self._job_text(value)
        if isinstance(value, Runnable):
            return self._join("task", [self._text(value.fn), self._text(value._key_options(), is_data=True)])
        if isinstance(value, types.ModuleType):
            self.uses.add(Use(value.__name__, None, WHOLE))
            return f"module {value.__name__}"
        if isinstance(value, type | types.FunctionType) or pickling.cached_function(value):
            return self._definition(value)
        if isinstance(value, TypeVar | ParamSpec | TypeVarTuple):
            return repr(value)
        if kind is ForwardRef:
            return f"forward {value.__forward_arg__!r}"
        if isinstance(value, enum.Enum):
            return self._join("enum", [self._text(kind), repr(value.name), self._text(value.value)])
        is_record = (
            dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or hasattr(kind, "__pydantic_fields__")
        )
        if is_record := is_record or kind.__name__ in ("Namespace", "SimpleNamespace"):
            self._records[id(kind)] = kind
        return self._reduced(value, is_data and is_record)

    def _data(self, data: Data) -> str:
        try:
            return self._join("data", [repr(self._contents.of_data(data))])
        except FileNotFoundError:
            # A constant may name a file that a task is yet to write.
            return repr(data)

    def _reduced(self, value: Any, is_data: bool) -> str:
        kind = type(value)
        try:
            reducer = pickling.Pickler.dispatch_table.get(kind)
            reduced = arrays.reduce_torch_object(value) or (
                reducer(value) if reducer else value.__reduce_ex__(4)
            )
        except Exception:
            # A lock or a connection, in a module that each rank imports for itself.
            return self._join("opaque", [self._text(kind)])
        if isinstance(reduced, str):
            module = getattr(value, "__module__", None) or kind.__module__
            self.uses.add(Use(module, reduced.partition(".")[0], frozenset()))
            return f"{module}:{reduced}"
        make, args, state, items, pairs = [*reduced, None, None, None][:5]
        if isinstance(value, set | frozenset):
            args = (frozenset(value),)
        texts = [self._text(make), *self._all(args, is_data), self._text(state, is_data)]
        for members in filter(None, (items, pairs)):
            texts += self._all(list(members), False)
        return self._join("object", texts)

    def _definition(self, value: Any) -> str:
        name = f"{value.__module__}:{value.__qualname__}"
        is_named, is_of_main = _is_found_by_name(value), value.__module__ == "__main__"
        # Ranks get these by importing their modules.
        if (is_named and not is_of_main) or (
            isinstance(value, type) and not value.__flags__ & _DEFINED_AT_RUN_TIME
        ):
            self.uses.add(Use(value.__module__, value.__qualname__.partition(".")[0], frozenset()))
            return name
        describe: Callable[[Any], str] = self._class if isinstance(value, type) else self._function
        if is_named:
            self._part(
                f"{'class' if isinstance(value, type) else 'function'} {value.__qualname__}",
                lambda: describe(value),
            )
            return name
        return self._join(name, [describe(value)])

    def _part(self, name: str, describe: Callable[[], str]) -> None:
        """On its own, so that it is the same wherever it is met."""
        if name not in self.parts:
            self.parts[name], met, self._met = "", self._met, {}
            try:
                self.parts[name] = digest_of(describe())
            finally:
                self._met = met

    def _class(self, kind: type) -> str:
        members = {name: member for name, member in vars(kind).items() if name not in _NOT_OF_CLASSES}
        if dataclasses.is_dataclass(kind) and str(kind.__doc__).startswith(f"{kind.__name__}("):
            # It was made from the fields, and may show their addresses.
            del members["__doc__"]
        if decorators := members.get("__pydantic_decorators__"):
            # Each names its class by its address.
            groups = (getattr(decorators, field.name) for field in dataclasses.fields(decorators))
            members["__pydantic_decorators__"] = [
                (name, each.info) for group in groups for name, each in group.items()
            ]
        members["__annotations__"] = _annotations.of(kind)
        texts = (f"{name}:{self._text(members[name])}" for name in sorted(members))
        return self._join("class", [self._text(type(kind)), self._text(kind.__bases__), *texts])

    def _function(self, function: Any) -> str:
        if inner := pickling.cached_function(function):
            return self._join("cached", [self._text(inner)])
        if function.__code__.co_filename.startswith("<attrs generated"):
            # It follows from the fields, and holds a hash that differs in each process.
            return "generated"
        code = scan(function.__code__)
        texts = [
            code.digest,
            self._text(function.__defaults__),
            self._text(function.__kwdefaults__),
            self._text(vars(function)),
        ]
        self.uses.update(code.uses(function.__globals__.get("__package__") or ""))
        texts.append(self.closure(function))
        for name in sorted(code.globals & function.__globals__.keys() - {"__file__", "__name__"}):
            texts.append(self._global(name, function.__globals__, code.names))
        return self._join("function", texts)

    def closure(self, function: Any) -> str:
        texts = []
        for cell in getattr(function, "__closure__", None) or ():
            try:
                texts.append(self._variable(cell.cell_contents, scan(function.__code__).names))
            except ValueError:
                texts.append("unset")
        return self._join("closure", texts)

    def _variable(self, value: object, names: frozenset[str]) -> str:
        """`names` are all that the code in hand can ask a module for."""
        if isinstance(value, types.ModuleType):
            self.uses.add(Use(value.__name__, None, names))
            return f"module {value.__name__}"
        return self._text(value)

    def _global(self, name: str, home: dict[str, Any], names: frozenset[str]) -> str:
        value = pickling.imported(home[name])
        is_code = isinstance(value, types.ModuleType | type | types.FunctionType | Runnable)
        if is_code or home is not vars(sys.modules["__main__"]):
            return self._variable(value, names)
        self._part(f"constant {name}", lambda: self._text(value))
        return name
