"""State as JSON, with its tensors set aside. Nothing is pickled, so reading a checkpoint runs no code."""

import base64
import collections
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float)}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "complex": (complex, repr, complex),
    "path": (pathlib.PosixPath, str, pathlib.PosixPath),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, lambda dtype: str(dtype).removeprefix("torch."), lambda name: vars(torch)[name]),
}


def flatten(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """A node is a scalar, or a list that begins with its tag. Each tensor is named after its path."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value
        return "tensor", path
    tag = _TAGS.get(kind)
    if tag in _SEQUENCES:
        if _SCALARS.issuperset(map(type, value)):
            return tag, list(value)
        return tag, [flatten(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
    if tag:
        keys = flatten(list(value), f"{path}/keys", tensors)[1]
        return tag, keys, [flatten(item, f"{path}/{key}", tensors) for key, item in value.items()]
    return _flatten_rare(value, path, tensors)


def _flatten_rare(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    kind = type(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.hasobject or value.dtype.names:
            raise TypeError(f"{path} is an array of {value.dtype}, which a checkpoint cannot hold")
        data = torch.from_numpy(np.array(value, order="C", ndmin=1).reshape(-1).view("u1"))
        return (
            "numpy",
            value.dtype.str,
            value.shape if kind is np.ndarray else None,
            flatten(data, path, tensors),
        )
    if kind is collections.deque:
        return "deque", value.maxlen, flatten(list(value), path, tensors)
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", value.default_factory.__name__, flatten(dict(value), path, tensors)
    for tag, (known, write, _) in _TEXTS.items():
        if kind is known:
            return tag, write(value)
    raise TypeError(
        f"{path} is a {kind.__name__}, which a checkpoint cannot hold; it takes numbers, text, tensors, arrays and"
        " plain containers, and an object with a state_dict can be given by a name of its own"
    )


def names(node: Any) -> list[str]:
    """Of its tensors."""
    found: list[str] = []
    rebuild(node, found.append, is_dry=True)
    return found


def rebuild(node: Any, tensor: Callable[[str], Any], is_dry: bool = False) -> Any:
    if type(node) is not list:
        return node
    tag, *rest = node
    if tag == "tensor":
        return tensor(rest[0])
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([rebuild(item, tensor, is_dry) for item in rest[0]])
    if tag in _MAPPINGS:
        keys, items = ([rebuild(each, tensor, is_dry) for each in part] for part in rest)
        return _MAPPINGS[tag](dict(zip(keys, items, strict=True)))
    if tag in _TEXTS:
        return _TEXTS[tag][2](rest[0])
    inner = rebuild(rest[-1], tensor, is_dry)
    if is_dry:
        return None
    if tag == "numpy":
        array = inner.numpy().view(rest[0])
        return array[0] if rest[1] is None else array.reshape(rest[1])
    return (
        collections.deque(inner, rest[0])
        if tag == "deque"
        else collections.defaultdict(_FACTORIES[rest[0]], inner)
    )
