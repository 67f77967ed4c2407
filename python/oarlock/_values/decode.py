"""Loads what `encode` wrote."""

import binascii
import io
import json
import pathlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

from oarlock._job import Job
from oarlock._values import arrays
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
    return [base.__qualname__ for base in kind.__mro__] + list(getattr(kind, "__annotations__", ()))


def class_of_main(name: str, its_outline: list[str], copy: bytes) -> object:
    """The main script's own class, so that `isinstance` and `==` hold for a result of an earlier process.

    A reader without that class gets the writer's copy. Stored pickles name this function.
    """
    ours = vars(sys.modules["__main__"]).get(name)
    if isinstance(ours, type) and outline(ours) == its_outline:
        return ours
    theirs = pickle.loads(copy)
    if ours is None and is_in_rank:
        setattr(sys.modules["__main__"], name, theirs)
    return theirs


# A rank's `__main__` holds only what has travelled to it.
is_in_rank = False


def decode(value: Json | None, storage: Storage, result_of: Callable[[str], object] | None = None) -> Any:
    """`result_of` gives the results that `Job`s among the inputs stand for."""
    if value is None:
        return None
    where = value["document"]
    return _Decoder(
        json.loads(where.get("text") or bytes(storage.read(where["blob"]))), storage, result_of
    ).load()


class _Decoder:
    def __init__(self, document: Json, storage: Storage, result_of: Callable[[str], object] | None) -> None:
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
        return _Unpickler(io.BytesIO(data), self._leaf).load()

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
                kind, fields = self._classes[node["class"]], self._node(node["fields"])
                if issubclass(kind, tuple):
                    return tuple.__new__(kind, fields.values())
                record = object.__new__(kind)
                vars(record).update(fields)
                return record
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
    def __init__(self, file: io.BytesIO, load_leaf: Callable[[Json], object]) -> None:
        super().__init__(file)
        self._load_leaf = load_leaf

    def find_class(self, module: str, name: str) -> Any:
        return self._load_leaf if (module, name) == (__name__, "leaf") else super().find_class(module, name)
