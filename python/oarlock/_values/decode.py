"""Loads what `encode` wrote."""

import binascii
import functools
import io
import json
import pathlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

from oarlock import _annotations
from oarlock._errors import OarlockError
from oarlock._job import Job
from oarlock._values import arrays, hints
from oarlock._values.storage import Json, Storage

_BUILT: dict[str, Callable[[Any], object]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
}
_PARSED: dict[str, Callable[[str], object]] = {"int": int, "float": float, "path": pathlib.PosixPath}


def leaf(node: Json) -> object:
    """Stored pickles name this function. `_Unpickler` puts its decoder's method in its place."""
    raise pickle.UnpicklingError("this pickle is part of a stored value, which `Job(id).result()` loads")


def outline(kind: type) -> list[str]:
    """Enough to tell a class from another of its name."""
    return [base.__qualname__ for base in kind.__mro__] + list(_annotations.of(kind))


def class_of_main(name: str, its_outline: list[str], copy: bytes, as_of_today: bool = False) -> object:
    """The main script's own class, so that `isinstance` and `==` hold for a result of an earlier process.

    A reader without that class gets the writer's copy. Stored pickles name this function.
    """
    ours = vars(sys.modules["__main__"]).get(name)
    if isinstance(ours, type) and (as_of_today or outline(ours) == its_outline):
        return ours
    theirs = pickle.loads(copy)
    if ours is None and is_in_rank:
        setattr(sys.modules["__main__"], name, theirs)
    return theirs


# A rank's `__main__` holds only what has travelled to it.
is_in_rank = False


def decode(
    value: Json | None,
    storage: Storage,
    result_of: Callable[[str], object] | None = None,
    as_of_today: bool = False,
) -> Any:
    """`result_of` gives the results that `Job`s among the inputs stand for.

    `as_of_today` says that the main script is the writer's own, whose classes may have been edited since.
    """
    if value is None:
        return None
    where = value["document"]
    document = json.loads(where.get("text") or bytes(storage.read(where["blob"])))
    return _Decoder(document, storage, result_of, as_of_today).load()


def _record(kind: Any, stored: dict[str, object]) -> object:
    """Its class may have gained or lost fields since it was stored."""
    if (names := hints.field_names(kind)) != tuple(stored):
        fields = hints.fields(kind) or {}
        stored = {
            name: stored[name]
            if name in stored
            else fields[name].default()
            if name in fields
            else hints.MISSING
            for name in names
        }
        for name in (name for name, value in stored.items() if value is hints.MISSING):
            raise OarlockError(f"a stored {kind.__name__} lacks the field {name}; give that a default")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, stored.values())
    record = object.__new__(kind)
    vars(record).update(stored)
    return record


class _Decoder:
    def __init__(
        self, document: Json, storage: Storage, result_of: Callable[[str], object] | None, as_of_today: bool
    ) -> None:
        self._stand_ins: dict[str, object] = {
            "leaf": self._leaf,
            "class_of_main": functools.partial(class_of_main, as_of_today=as_of_today),
        }
        self._document = document
        self._storage = storage
        self._result_of = result_of
        self._arrays = arrays.Loader(document.get("arrays", []), document.get("blobs", []), storage)
        self._files: dict[int, object] = {}
        self._classes: list[Any] = []

    def load(self) -> object:
        if "pickle" in self._document:
            return self._unpickle(self._document["pickle"])
        if "classes" in self._document:
            self._classes = self._unpickle(self._document["classes"])
        return self._node(self._document["tree"])

    def _unpickle(self, where: str | int) -> Any:
        data = (
            binascii.a2b_base64(where)
            if isinstance(where, str)
            else self._storage.read(self._document["blobs"][where])
        )
        return _Unpickler(io.BytesIO(data), self._stand_ins).load()

    def _items(self, nodes: Any) -> Any:
        return map(self._node, nodes) if {list, dict} & set(map(type, nodes)) else nodes

    def _node(self, node: Any) -> Any:
        if type(node) is list:
            return list(self._items(node))
        if type(node) is not dict:
            return node
        match node.get("$"):
            case None:
                return dict(zip(node, self._items(node.values()), strict=True))
            case tag if tag in _BUILT:
                return _BUILT[tag](self._items(node["items"]))
            case tag if tag in _PARSED:
                return _PARSED[tag](node["text"])
            case "enum":
                return self._classes[node["class"]][node["name"]]
            case "record":
                return _record(self._classes[node["class"]], self._node(node["fields"]))
        return self._leaf(node)

    def _leaf(self, node: Json) -> object:
        if node["$"] == "job":
            return (
                self._result_of(node["text"])
                if node["result"] and self._result_of
                else Job._known(node["text"])
            )
        if node["$"] in ("array", "tensor"):
            return self._arrays.load(node["index"])
        if node["index"] not in self._files:
            self._files[node["index"]] = self._storage.load_data(self._document["files"][node["index"]])
        return self._files[node["index"]]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, stand_ins: dict[str, object]) -> None:
        super().__init__(file)
        self._stand_ins = stand_ins

    def find_class(self, module: str, name: str) -> Any:
        return (module == __name__ and self._stand_ins.get(name)) or super().find_class(module, name)
