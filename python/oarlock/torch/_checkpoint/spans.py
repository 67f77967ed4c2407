"""A tensor as this rank has it: a run of its elements in C order, which may be all of them."""

import os
import sys
from typing import Any, NamedTuple

import torch

from oarlock import _native
from oarlock._values.arrays import SAFETENSORS
from oarlock.torch import _group

DTYPES = {getattr(torch, name): code for name, code in SAFETENSORS.items() if hasattr(torch, name)}
_PLAIN = torch.Tensor, torch.nn.Parameter


class Span(NamedTuple):
    local: torch.Tensor
    # Of the whole tensor.
    shape: tuple[int, ...]
    # Where `local` begins in it, for a shard.
    first: int | None


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def of(tensor: Any, name: str) -> Span:
    if type(tensor) in _PLAIN and "ds_tensor" not in vars(tensor):
        return Span(tensor, tensor.shape, None)
    if hasattr(tensor, "ds_tensor"):
        # ZeRO 3 pads the last ranks' parts.
        first = min(len(tensor.ds_tensor) * _group.rank(), tensor.ds_numel)
        return Span(tensor.ds_tensor.data[: tensor.ds_numel - first], tensor.ds_shape, first)
    if is_distributed(tensor):
        return _of_distributed(tensor, name)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(
        tensor
    ):
        raise TypeError(f"{name} is a {type(tensor).__name__}, which a checkpoint cannot hold")
    return Span(tensor, tensor.shape, None)


def _of_distributed(tensor: Any, name: str) -> Span:
    rows, first = tensor.shape[0] if tensor.ndim else 1, 0
    mesh = tensor.device_mesh
    for placement, size, coordinate in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if type(placement).__name__ == "Shard" and placement.dim == 0:
            each = -(-rows // size)
            first, rows = first + min(each * coordinate, rows), max(min(each, rows - each * coordinate), 0)
        elif not placement.is_replicate():
            raise TypeError(
                f"{name} is placed as {placement!r}, and a checkpoint holds only shards of whole rows"
            )
    return Span(tensor._local_tensor.detach(), tensor.shape, first * tensor.shape[1:].numel())


def check(tensor: torch.Tensor, name: str) -> None:
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        kind = "meta" if tensor.is_meta else tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise TypeError(f"{name} is a {kind} tensor, which a checkpoint cannot hold")


# A tensor, an offset in its bytes, an offset in a buffer, and a length.
Move = tuple[torch.Tensor, int, int, int]


def copy(buffer: Any, moves: list[Move], into_buffer: bool) -> None:
    direct = []
    for tensor, start, offset, length in moves:
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            # The engine trusts these addresses.
            if start + length > tensor.nbytes:
                raise ValueError("a tensor has changed its size")
            direct.append((tensor.data_ptr() + start, offset, length))
        elif length:
            there = torch.frombuffer(buffer, dtype=torch.uint8, count=length, offset=offset)
            whole = tensor.detach().resolve_conj().resolve_neg().contiguous()
            here = whole.view(-1).view(torch.uint8)[start : start + length]
            if into_buffer:
                there.copy_(here)
            else:
                here.copy_(there)
                tensor.detach().copy_(whole)
    threads = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    _native.copy_spans(buffer, direct, into_buffer, min(threads, 8))
