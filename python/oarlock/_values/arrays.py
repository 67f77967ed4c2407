"""NumPy arrays and PyTorch tensors as safetensors. Neither library is imported unless a value needs it."""

import importlib
import json
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from oarlock._values.storage import Json, Storage, hash_of

# An array this large has a blob of its own, which readers map and never copy.
_LARGE = 4 << 20
SAFETENSORS = {
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint", "float")
        for bits in (8, 16, 32, 64)
    },
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


# By an array's hash, its blob and its start there.
Placed = dict[str, tuple[Json, int]]


def is_array(value: Any) -> bool:
    """The other kinds pickle themselves, mostly as arrays of these."""
    kind = type(value)
    if kind.__name__ == "ndarray" and (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
        return value.dtype.kind in "biufcmMSU" and value.dtype.itemsize > 0 and not value.dtype.metadata
    if kind.__name__ == "Tensor" and (torch := sys.modules.get("torch")) and kind is torch.Tensor:
        is_special = value.is_quantized or value.is_meta or value.is_nested or vars(value)
        return value.layout == torch.strided and not is_special
    return False


def reduce_torch_object(value: Any) -> tuple[Any, ...] | None:
    """For tensors that are not arrays here, and what they pickle themselves as: all must arrive on the CPU."""
    if not (torch := sys.modules.get("torch")) or not hasattr(torch, "TypedStorage"):
        return None
    if type(value) is torch.TypedStorage or type(value) is torch.UntypedStorage:
        untyped, dtype = getattr(value, "_untyped_storage", value), getattr(value, "dtype", None)
        return _storage_of, (torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped), dtype)
    if type(value) is torch.Tensor and value.grad_fn is not None:
        return tuple(value.detach().__reduce_ex__(4))
    return None


def _storage_of(data: Any, dtype: object) -> object:
    """Stored pickles name this function."""
    untyped = data.untyped_storage()
    return (
        sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
        if dtype
        else untyped
    )


def _memory(tensor: Any) -> memoryview:
    import ctypes

    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.keeps_alive = tensor
    return memoryview(memory).cast("B")


def _header(entries: dict[str, object]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    # So that mapped data is aligned as an allocator would align it.
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


class Content(NamedTuple):
    """An array's elements in C order, and the safetensors file that holds it alone."""

    header: bytes
    data: memoryview
    hash: str
    # Its `dtype` and `shape` in that file, and under `was` all else that it takes to rebuild it.
    about: Json


def identity(array: Any) -> tuple[object, ...]:
    """The same for two objects that show the same memory in the same way."""
    if type(array).__name__ == "ndarray":
        return (id(array),)
    flags = array.requires_grad, array.is_conj(), array.is_neg()
    return array.device, array.data_ptr(), array.dtype, array.shape, array.stride(), flags


def content(array: Any) -> Content:
    shape = list(array.shape)
    if type(array).__name__ == "ndarray":
        name = array.dtype.name if array.dtype.isnative else ""
        data = memoryview(sys.modules["numpy"].ascontiguousarray(array).reshape(-1).view("u1"))
        is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        was = {"numpy": array.dtype.str, "fortran": is_fortran, "writeable": array.flags.writeable}
    else:
        name = str(array.dtype).removeprefix("torch.")
        data = _memory(array.detach().cpu().resolve_conj().resolve_neg().contiguous())
        strides = (
            None if array.is_contiguous() else sys.modules["torch"].empty_like(array, device="meta").stride()
        )
        was = {"torch": name, "strides": strides, "requires_grad": array.requires_grad}
    stored = (
        {"dtype": SAFETENSORS[name], "shape": shape}
        if name in SAFETENSORS
        else {"dtype": "U8", "shape": [len(data)]}
    )
    header = _header({"0": {**stored, "data_offsets": [0, len(data)]}})
    return Content(header, data, hash_of(header, data), {**stored, "was": {**was, "shape": shape}})


def _span(tensor: Any) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def overlapping(arrays: list[Any]) -> Iterator[list[int]]:
    """The indexes of each group of tensors that share memory."""
    spans = sorted(
        (str(array.device), *_span(array), index)
        for index, array in enumerate(arrays)
        if type(array).__name__ == "Tensor" and array.numel() and not (array.is_conj() or array.is_neg())
    )
    groups: list[list[int]] = []
    reached = "", 0
    for device, start, end, index in spans:
        if (device, start) >= reached:
            groups.append([])
        groups[-1].append(index)
        reached = max(reached, (device, end))
    return (sorted(group) for group in groups if len(group) > 1)


def store_named(named: dict[str, Content], storage: Storage) -> tuple[Json, Placed]:
    """As one safetensors file. The widest elements come first, so that all are aligned."""
    order = sorted(
        named, key=lambda name: -len(named[name].data) // max(math.prod(named[name].about["shape"]), 1)
    )
    starts, described, end = {}, dict[str, object](), 0
    for name in order:
        starts[name], end = end, end + len(named[name].data)
        about = named[name].about
        described[name] = {
            "dtype": about["dtype"],
            "shape": about["shape"],
            "data_offsets": [starts[name], end],
        }
    header = _header(described)
    blob = storage.put([header, *(named[name].data for name in order)])
    return blob, {named[name].hash: (blob, len(header) + starts[name]) for name in order}


def store(
    arrays: list[Any], contents: list[Content], placed: Placed, storage: Storage, blobs: list[Json]
) -> list[Json]:
    """Returns an entry for each array. Tensors that share memory are views of a further entry."""
    contents, entries = list(contents), [dict(each.about) for each in contents]
    for group in overlapping(arrays):
        first = arrays[group[0]]
        if first.is_contiguous() and all(
            identity(arrays[index])[:5] == identity(first)[:5] for index in group
        ):
            base, start = group[0], first.data_ptr()
        else:
            spans, torch = [_span(arrays[index]) for index in group], sys.modules["torch"]
            whole = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
            lead = (min(start for start, _ in spans) - whole.data_ptr()) // 16 * 16
            if lead < 0 or max(end for _, end in spans) > whole.data_ptr() + len(whole):
                continue
            base, start = len(contents), whole.data_ptr() + lead
            contents.append(content(whole[lead : max(end for _, end in spans) - whole.data_ptr()]))
            entries.append(dict(contents[-1].about))
        for index in set(group) - {base}:
            offset = (arrays[index].data_ptr() - start) // arrays[index].element_size()
            entries[index]["view"] = {"of": base, "offset": offset, "strides": arrays[index].stride()}

    new = {each.hash: each for each in contents if each.hash not in placed}
    placed = placed | {
        name: (storage.put([each.header, each.data], name), len(each.header))
        for name, each in new.items()
        if len(each.data) >= _LARGE
    }
    if small := [each for each in new.values() if len(each.data) < _LARGE]:
        placed |= store_named({str(at): each for at, each in enumerate(small)}, storage)[1]
    indexes: dict[str, int] = {}
    for entry, each in zip(entries, contents, strict=True):
        blob, start = placed[each.hash]
        if indexes.setdefault(blob["hash"], len(blobs)) == len(blobs):
            blobs.append(blob)
        entry |= {"size": len(each.data), "blob": indexes[blob["hash"]], "start": start}
    return entries


class Loader:
    def __init__(self, entries: list[Json], blobs: list[Json], storage: Storage) -> None:
        self._entries = entries
        self._blobs = blobs
        self._storage = storage
        self._arrays: dict[int, Any] = {}
        self._mappings: dict[int, memoryview] = {}
        self._lent: set[tuple[int, int]] = set()

    def load(self, index: int) -> Any:
        if index not in self._arrays:
            entry = self._entries[index]
            self._arrays[index] = self._array(entry) if "numpy" in entry["was"] else self._tensor(entry)
        return self._arrays[index]

    def _data(self, entry: Json) -> memoryview:
        """A large array is not copied, so an equal one that lies in the same place needs another mapping."""
        blob, start = place = entry["blob"], entry["start"]
        if blob not in self._mappings or place in self._lent:
            self._mappings[blob] = self._storage.read(self._blobs[blob])
        if entry["size"] >= _LARGE:
            self._lent.add(place)
        return self._mappings[blob][start : start + entry["size"]]

    def _array(self, entry: Json) -> Any:
        was = entry["was"]
        array = (
            importlib.import_module("numpy").frombuffer(self._data(entry), was["numpy"]).reshape(was["shape"])
        )
        if was["fortran"] or entry["size"] < _LARGE:
            array = array.copy("F" if was["fortran"] else "C")
        array.flags.writeable = was["writeable"]
        return array

    def _tensor(self, entry: Json) -> Any:
        torch, was = importlib.import_module("torch"), entry["was"]
        like = {"dtype": getattr(torch, was["torch"]), "device": "cpu"}
        if view := entry.get("view"):
            memory = self.load(view["of"]).untyped_storage()
            tensor = torch.empty(0, **like).set_(memory, view["offset"], was["shape"], view["strides"])
            return tensor.requires_grad_(was["requires_grad"])
        if entry["size"] >= _LARGE:
            tensor = torch.frombuffer(self._data(entry), dtype=like["dtype"]).view(was["shape"]).detach()
        else:
            tensor = torch.empty(was["shape"], **like)
            _memory(tensor)[:] = self._data(entry)
        if was["strides"]:
            tensor = torch.empty_strided(was["shape"], was["strides"], **like).copy_(tensor)
        return tensor.requires_grad_(was["requires_grad"])
