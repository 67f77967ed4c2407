"""Lays a rank's share of the state out as one safetensors file. `docs/store.md` has the format."""

import json
from typing import Any, NamedTuple

import torch

from oarlock.torch._checkpoint import spans

# A smaller tensor is never divided among ranks.
_DIVISIBLE = 1 << 20
_PAGE = 4096
_ALIGNMENT = 16


class _Piece(NamedTuple):
    name: str
    # In the rank's own elements.
    start: int
    elements: int


def _divide(shared: dict[str, spans.Span], rank: int, ranks: int) -> list[_Piece]:
    """This rank's even part of what all ranks have."""
    total = sum(each.local.nbytes for each in shared.values()) + 1
    low, high = total * rank // ranks, total * (rank + 1) // ranks
    pieces, at = [], 0
    for name, (tensor, _, _) in shared.items():
        count = tensor.numel()
        if tensor.nbytes >= _DIVISIBLE:
            start, end = (min(max(edge - at, 0) // tensor.itemsize, count) for edge in (low, high))
            pieces += [_Piece(name, start, end - start)] * (end > start)
        elif low <= at < high:
            pieces.append(_Piece(name, 0, count))
        at += tensor.nbytes
    return pieces


class Layout:
    """It serves for as long as the tensors keep their names, types and shapes."""

    def __init__(self, tensors: dict[str, spans.Span], shared: set[str], rank: int, ranks: int) -> None:
        for name, each in tensors.items():
            spans.check(each.local, name)
        whole = [_Piece(name, 0, each.local.numel()) for name, each in tensors.items() if name not in shared]
        # A peer that restores needs only the beginning.
        sections = (
            _divide({name: each for name, each in tensors.items() if name in shared}, rank, ranks),
            [piece for piece in whole if tensors[piece.name].first is not None and piece.elements],
            [piece for piece in whole if tensors[piece.name].first is None],
        )
        entries: dict[str, Any] = {}
        self._moves, pieces, self.size = [], {}, 0
        for number, section in enumerate(sections):
            if padding := -self.size % _ALIGNMENT:
                entries[f"padding {number}"] = self._entry("U8", [padding], padding)
            for name, start, count in sorted(section, key=lambda piece: -tensors[piece.name].local.itemsize):
                local, shape, first = tensors[name]
                key, first = name, (first or 0) + start
                if count != torch.Size(shape).numel():
                    key = f"{name}[{first}:{first + count}]"
                    pieces[key], shape = (name, shape, first), (count,)
                self._moves.append((name, start * local.itemsize, self.size, count * local.itemsize))
                entries[key] = self._entry(spans.DTYPES[local.dtype], shape, count * local.itemsize)
        described = {
            name: (str(local.dtype).removeprefix("torch."), shape, first is None and name not in shared)
            for name, (local, shape, first) in tensors.items()
        }
        self._entries = json.dumps(entries, separators=(",", ":"))[1:-1]
        self._metadata = _metadata(pieces=pieces, tensors=described)

    def _entry(self, dtype: str, shape: Any, length: int) -> dict[str, object]:
        self.size += length
        return {"dtype": dtype, "shape": shape, "data_offsets": (self.size - length, self.size)}

    def header(self, **metadata: object) -> bytes:
        text = f'{{"__metadata__":{{{self._metadata},{_metadata(**metadata)}}},{self._entries}}}'.encode()
        text += b" " * (-(len(text) + 8) % _PAGE)
        return len(text).to_bytes(8, "little") + text

    def fill(self, memory: memoryview, header: bytes, tensors: dict[str, spans.Span]) -> None:
        memory[: len(header)] = header
        moves = [(tensors[name].local, start, offset, length) for name, start, offset, length in self._moves]
        spans.copy(memory[len(header) :], moves, into_buffer=True)


def _metadata(**values: object) -> str:
    """Safetensors takes only text there."""
    texts = {
        name: json.dumps(value, separators=(",", ":"), check_circular=False) for name, value in values.items()
    }
    return json.dumps(texts)[1:-1]
