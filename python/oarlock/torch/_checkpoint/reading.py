"""Brings each rank the bytes that it needs, from the parts that the ranks' nodes have."""

import json
import math
import mmap
from typing import Any

import torch
import torch.distributed as dist

from oarlock._errors import Fatal
from oarlock.torch import _group
from oarlock.torch._checkpoint import spans


def _mapped(path: str) -> memoryview:
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _broadcast(data: memoryview | None, length: int, holder: int) -> memoryview:
    tensor = (
        torch.frombuffer(data, dtype=torch.uint8, count=length)
        if data
        else torch.empty(length, dtype=torch.uint8)
    )
    dist.broadcast(tensor := tensor.to(_group.place()), holder)
    return tensor.cpu().numpy().data


class Reader:
    """`held` has for each rank its node's name, and the paths of the parts that it can open."""

    def __init__(self, held: list[tuple[str, dict[int, str]]], parts: int) -> None:
        self._parts, self.is_same_size = parts, parts == _group.world_size()
        self._own = _group.rank() if self.is_same_size else 0
        self._is_one_node = len({node for node, _ in held}) == 1
        self._holders = {part: rank for rank, (_, paths) in enumerate(held) for part in paths}
        own_node = held[_group.rank()][0]
        self._paths = {part: path for node, paths in held if node == own_node for part, path in paths.items()}
        # Nodes keep their order unless they lose their memory, so at the same size a rank's own part is at hand.
        header = self._header(self._own, is_for_all=not self.is_same_size)[0]
        self._metadata = {name: json.loads(text) for name, text in header["__metadata__"].items()}
        self.tree, self.about, self.tensors = (self._metadata[name] for name in ("tree", "about", "tensors"))

    def _header(self, part: int, is_for_all: bool) -> tuple[dict[str, Any], memoryview | None]:
        """With the rest of the part, if it is on this node."""
        file = _mapped(self._paths[part]) if part in self._paths else None
        end = 8 + int.from_bytes(file[:8], "little") if file else 0
        text = file
        if is_for_all and not self._is_one_node:
            end = _group.all_reduce(torch.tensor(end), "max").item()  # type: ignore[assignment]
            text = _broadcast(file, end, self._holders[part])
        return json.loads(bytes(text[8:end])), file and file[end:]  # type: ignore[index]

    def fill(self, targets: dict[str, spans.Span]) -> None:
        missing = {name: each.local.numel() for name, each in targets.items()}
        for part in range(self._parts):
            header, data = self._header(part, is_for_all=True)
            if json.loads(header["__metadata__"]["about"]) != self.about:
                raise Fatal(
                    f"the checkpoint's parts are of different steps: {self.about} and {header['__metadata__']['about']}"
                )
            moves = self._moves(header, targets, part == self._own, missing)
            if not self._is_one_node:
                needed = (
                    0
                    if data is not None
                    else max((offset + length for *_, offset, length in moves), default=0)
                )
                if length := int(_group.all_reduce(torch.tensor(needed), "max")):
                    received = _broadcast(data, length, self._holders[part])
                    data = received if data is None else data
            if moves:
                spans.copy(data, moves, into_buffer=False)
        if lacking := [name for name, count in missing.items() if count]:
            raise Fatal(
                f"the checkpoint lacks parts of {', '.join(lacking[:8])}: its ranks did not hold the same state"
            )

    def _moves(
        self, header: dict[str, Any], targets: dict[str, spans.Span], is_own: bool, missing: dict[str, int]
    ) -> list[spans.Move]:
        pieces, moves = json.loads(header.pop("__metadata__")["pieces"]), []
        for key, entry in header.items():
            name, _, first = pieces.get(key) or (key, None, 0)
            if name not in targets or (self.tensors[name][2] and not is_own):
                continue
            local, _, wanted = targets[name]
            wanted, size = wanted or 0, local.itemsize
            start, end = max(first, wanted), min(first + math.prod(entry["shape"]), wanted + local.numel())
            if start < end:
                moves.append(
                    (
                        local,
                        (start - wanted) * size,
                        entry["data_offsets"][0] + (start - first) * size,
                        (end - start) * size,
                    )
                )
                missing[name] -= end - start
        return moves
