"""Writes a value as a JSON document, with its arrays and files as blobs. `docs/store.md` has the format."""

import binascii
import contextlib
import dataclasses
import enum
import json
import math
import pathlib
import sys
import types
from collections.abc import Callable
from typing import IO, Any

from oarlock._files import Data
from oarlock._job import Job
from oarlock._models import about
from oarlock._values import arrays, decode, hints, pickling
from oarlock._values.contents import Contents
from oarlock._values.storage import Json

LARGEST = 1 << 30
# Anything larger is a blob.
_INLINE_DOCUMENT = 4096
_INLINE_PICKLE = 1024
# A deeper value is pickled, since readers of JSON limit its depth.
_DEEPEST = 32
# How many items of containers that occur again are described again.
_REPEATS = 100_000
_MOST_MODELS = 16
_SIMPLE = {str, bool, types.NoneType}
_CONTAINERS = dict, list, tuple, set, frozenset
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class TooLarge(ValueError):
    pass


def _pickles_itself(kind: Any) -> bool:
    hooks = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__slots__"
    return any(getattr(kind, name, None) is not getattr(object, name, None) for name in hooks)


class Encoder:
    """`is_result` tells of a `Job` whether it stands for its result. With `describes`, models are described."""

    def __init__(
        self,
        contents: Contents,
        is_result: Callable[[Job[Any]], bool] = lambda _: False,
        describes: bool = False,
    ) -> None:
        self._models: list[Json] | None = [] if describes else None
        self._contents = contents
        self._is_result = is_result
        # By their ids, with their indexes.
        self._arrays: dict[int, tuple[int, Any]] = {}
        self._files: dict[Data, int] = {}
        self._classes: dict[type, int] = {}
        self._seen: set[int] = set()
        self._repeats = _REPEATS
        # The tree then only describes the value.
        self._needs_pickle = False
        self._tree = b""
        self._pickle = b""
        self.has_handles = False

    def read(self, value: object) -> None:
        """Fails if the value cannot travel. Only its files have been stored then."""
        text = _as_json(self._node(value, 0))
        try:
            self._tree = text.encode()
        except UnicodeEncodeError:
            self._tree, self._needs_pickle = text.encode(errors="replace"), True
        if self._needs_pickle or self._classes:
            self._pickle = self.pickle(value if self._needs_pickle else list(self._classes))
        if len(self._tree) + len(self._pickle) > LARGEST:
            raise TooLarge(
                f"it takes more than {LARGEST >> 30} GiB besides its arrays; pass the data as arrays or a File"
            )

    def pickle(self, value: object) -> bytes:
        return pickling.dumps(value, lambda file: _Pickler(file, self))

    def write(self, digest: str) -> Json:
        storage, document, blobs = self._contents.storage, Json(), list[Json]()
        if self._arrays:
            found = [array for _, array in self._arrays.values()]
            document["arrays"] = arrays.store(
                found, list(map(self._contents.of_array, found)), self._contents.placed, storage, blobs
            )
        if self._models:
            document["models"] = self._models
        if self._files:
            document["files"] = list(map(self._contents.of_data, self._files))
        if self._pickle:
            if is_large := len(self._pickle) > _INLINE_PICKLE:
                blobs.append(storage.put([self._pickle]))
            stored = len(blobs) - 1 if is_large else binascii.b2a_base64(self._pickle, newline=False).decode()
            document["pickle" if self._needs_pickle else "classes"] = stored
        if blobs:
            document["blobs"] = blobs
        rest = f",{_as_json(document)[1:]}" if document else "}"
        text = b'{"tree":' + self._tree + rest.encode(errors="replace")
        where = {"blob": storage.put([text])} if len(text) > _INLINE_DOCUMENT else {"text": text.decode()}
        return {"digest": digest, "document": where}

    def leaf(self, value: Any) -> Json | None:
        """For what is kept outside both the tree and the pickle."""
        if arrays.is_array(value):
            index, _ = self._arrays.setdefault(id(value), (len(self._arrays), value))
            kind = "array" if type(value).__name__ == "ndarray" else "tensor"
            return {
                "$": kind,
                "index": index,
                "dtype": str(value.dtype).removeprefix("torch."),
                "shape": list(value.shape),
            }
        if isinstance(value, Data):
            self._contents.of_data(value)
            index = self._files.setdefault(value, len(self._files))
            where = {"name": value.name} if value.copy else {"location": value.location}
            return {"$": "dir" if value.is_dir else "file", "index": index, **where}
        if isinstance(value, Job):
            self.has_handles |= not self._is_result(value)
            return {"$": "job", "text": value.id, "result": self._is_result(value)}
        return None

    def _node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if (
            kind in _SIMPLE
            or (kind is int and -(2**63) <= value < 2**63)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if kind is float or (kind is int and value.bit_length() < 4000):
            return {"$": kind.__name__, "text": repr(value)}
        if kind is pathlib.PosixPath:
            return {"$": "path", "text": str(value)}
        node = self.leaf(value)
        if node is None and depth < _DEEPEST:
            node = self._container(value, depth + 1)
        if node is None:
            self._needs_pickle = True
            numpy = sys.modules.get("numpy")
            if (
                numpy
                and isinstance(value, numpy.generic)
                and value.dtype.kind in "biufU"
                and type(value.item()) is not kind
            ):
                return self._node(value.item(), depth)
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            return {"$": "object", "type": name} | self._describe(value)
        return node

    def _describe(self, value: object) -> Json:
        if self._models is not None and len(self._models) < _MOST_MODELS and (kind := about.kind_of(value)):
            # No training is lost over its description.
            with contextlib.suppress(Exception):
                self._models.append(kind.describe(value))
                return {"index": len(self._models) - 1, "parameters": self._models[-1]["parameters"]}
        return {}

    def _may_enter(self, value: object, size: int) -> bool:
        """JSON cannot say that two places hold one object, which matters if it can change."""
        if id(value) in self._seen:
            self._needs_pickle |= not isinstance(value, tuple | frozenset)
            self._repeats -= size + 1
            return self._repeats > 0
        self._seen.add(id(value))
        return True

    def _items(self, items: Any, depth: int) -> list[Any]:
        kinds = set(map(type, items))
        if (
            kinds <= _SIMPLE
            or (kinds == {int} and -(2**63) <= min(items) <= max(items) < 2**63)
            or (kinds == {float} and math.isfinite(sum(items)))
        ):
            return list(items)
        return [self._node(item, depth) for item in items]

    def _container(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, _CONTAINERS) and not hasattr(value, "_fields"):
            # Such as the OrderedDict of a model's weights.
            self._needs_pickle |= kind not in _CONTAINERS
            if not self._may_enter(value, len(value)):
                return None
            if not isinstance(value, dict):
                items = self._items(value, depth)
                return {"$": kind.__name__, "items": items} if kind in (tuple, set, frozenset) else items
            if set(map(type, value)) <= {str} and "$" not in value:
                return dict(zip(value, self._items(value.values(), depth), strict=True))
            return {
                "$": "dict",
                "items": list(
                    zip(self._items(value, depth), self._items(value.values(), depth), strict=True)
                ),
            }
        if isinstance(value, enum.Enum):
            self._needs_pickle |= kind.__members__.get(value.name) is not value
            return {
                "$": "enum",
                "class": self._class(kind),
                "name": value.name,
                "value": self._node(value.value, depth),
            }
        if (fields := self._fields(value)) is not None and self._may_enter(value, len(fields)):
            nodes = dict(zip(fields, self._items(fields.values(), depth), strict=True))
            return {"$": "record", "class": self._class(kind), "fields": nodes}
        return None

    def _fields(self, value: Any) -> dict[str, object] | None:
        kind, state = type(value), getattr(value, "__dict__", None)
        if isinstance(value, tuple):
            self._needs_pickle |= bool(state)
            return dict(zip(value._fields, value, strict=False))  # type: ignore[attr-defined]
        if dataclasses.is_dataclass(kind):
            names = hints.field_names(kind)
            if kind not in self._classes:
                self._needs_pickle |= _pickles_itself(kind)
            self._needs_pickle |= set(state or ()) != set(names)
        elif hasattr(kind, "__pydantic_fields__"):
            names, self._needs_pickle = tuple(kind.__pydantic_fields__), True
        else:
            return None
        return {name: getattr(value, name) for name in names if hasattr(value, name)}

    def _class(self, kind: type) -> int:
        return self._classes.setdefault(kind, len(self._classes))


class _Pickler(pickling.Pickler):
    def __init__(self, file: IO[bytes], encoder: Encoder) -> None:
        super().__init__(file)
        self._encoder = encoder

    def reducer_override(self, obj: Any) -> Any:
        if leaf := self._encoder.leaf(obj):
            return decode.leaf, (leaf,)
        if isinstance(obj, type) and pickling.is_in_main(obj):
            return decode.class_of_main, (obj.__qualname__, decode.outline(obj), pickling.dumps(obj))
        return arrays.reduce_torch_object(obj) or super().reducer_override(obj)
