"""The process group, and what ranks do together. It is PyTorch's own under every strategy."""

import atexit
import contextlib
import functools
import math
import os
import random
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

T = TypeVar("T")
Number = TypeVar("Number", int, float, torch.Tensor)

_OPERATIONS: dict[str, tuple[Any, Callable[[list[Any]], Any]]] = {
    "sum": (dist.ReduceOp.SUM, sum),
    "mean": (dist.ReduceOp.SUM, sum),
    "min": (dist.ReduceOp.MIN, min),
    "max": (dist.ReduceOp.MAX, max),
    "prod": (dist.ReduceOp.PRODUCT, math.prod),
}


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@functools.cache
def device() -> torch.device:
    """This rank's GPU, or the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    own = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(own)
    return own


def _all_have_own_gpu(store: Store, size: int) -> bool:
    is_own = (
        device().type == "cuda"
        and store.add(f"oarlock/{torch.cuda.get_device_properties(device()).uuid}", 1) == 1
    )
    store.add("oarlock/without", int(not is_own))
    if store.add("oarlock/asked", 1) == size:
        store.set("oarlock/all", "")
    store.wait(["oarlock/all"])
    return store.add("oarlock/without", 0) == 0


def join(backend: str | None = None) -> None:
    """NCCL needs a GPU for each rank, so ranks that share one use Gloo."""
    if backend not in (None, "nccl", "gloo"):
        raise ValueError(f'backend must be "nccl" or "gloo", not {backend!r}')
    if backend == "nccl" and device().type != "cuda":
        raise ValueError('backend="nccl" needs a GPU, and this rank has none')
    if dist.is_initialized():
        if backend and dist.get_backend_config().count(f"cuda:{backend}") == 0:
            raise ValueError(
                f'backend="{backend}" comes too late: the process group exists, with {dist.get_backend_config()}'
            )
        return
    store, own, size = next(rendezvous("env://")) if world_size() > 1 else (HashStore(), 0, 1)
    # Under torchrun, a restart may find the last attempt's keys.
    store = PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    uses_nccl = backend == "nccl" or (backend is None and _all_have_own_gpu(store, size))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if uses_nccl else "gloo", store=store, rank=own, world_size=size
    )
    atexit.register(_leave, os.getpid())


def _leave(pid: int) -> None:
    # After an exception, peers may be in a collective that leaving would wait for.
    if dist.is_initialized() and os.getpid() == pid and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _has_peers() -> bool:
    if world_size() > 1:
        join()
    return world_size() > 1


def place() -> torch.device:
    """Where small messages go. A group that the user made may have NCCL alone."""
    return torch.device("cpu") if "cpu:" in dist.get_backend_config() else device()


def seed(n: int) -> None:
    """Seeds Python, NumPy and PyTorch, alike on every rank."""
    random.seed(n)
    torch.manual_seed(n)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(n % 2**32)


def gather_integers(*values: int) -> list[list[int]]:
    """Each rank's, in one collective."""
    if not _has_peers():
        return [list(values)]
    own = torch.tensor(values, dtype=torch.int64, device=place())
    parts = [torch.empty_like(own) for _ in range(world_size())]
    dist.all_gather(parts, own)
    return [part.tolist() for part in parts]


def barrier() -> None:
    """Returns once every rank has called it."""
    gather_integers(0)


def all_reduce(value: Number, op: Literal["sum", "mean", "min", "max", "prod"] = "sum") -> Number:
    """Combines a number or a tensor over all ranks, and returns a new one."""
    if op not in _OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(_OPERATIONS)}, not {op!r}")
    total: Any
    if isinstance(value, torch.Tensor):
        total = (
            value.detach()
            .to(torch.int64 if value.dtype == torch.bool else value.dtype, copy=True)
            .contiguous()
        )
        if _has_peers():
            total = total if total.is_cuda else total.to(place())
            dist.all_reduce(total, _OPERATIONS[op][0])
            total = total.to(value.device)
    else:
        # A rank that has counted nothing has the int 0 where the others have floats.
        is_float = not hasattr(value, "__index__")
        bits = struct.unpack("q", struct.pack("d", value))[0] if is_float else int(value)
        numbers = [
            struct.unpack("d", struct.pack("q", bits))[0] if is_float else bits
            for is_float, bits in gather_integers(is_float, bits)
        ]
        total = _OPERATIONS[op][1](numbers)
    return total / world_size() if op == "mean" else total  # type: ignore[no-any-return]


def all_gather(obj: T) -> list[T]:
    """Every rank's object, in order of rank."""
    gathered = [obj] * world_size()
    if _has_peers():
        dist.all_gather_object(gathered, obj)
    return gathered


def together(call: Callable[..., T], *args: object) -> list[T]:
    """Every rank's result. An error that the program could catch is raised on all ranks, so that they stay in step."""
    try:
        own: tuple[Any, Exception | None] = call(*args), None
    except (OSError, ValueError) as error:
        own = None, error
    results, errors = zip(*all_gather(own), strict=True)
    for each in filter(None, errors):
        raise each
    return list(results)


def by_main(call: Callable[..., T], *args: object) -> T:
    """Rank 0 calls it, and all get its result or its error."""
    return cast(T, together(lambda: None if rank() else call(*args))[0])


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block, and then the others do: for a download that all of them read."""
    if rank() != 0:
        barrier()
    yield
    if rank() == 0:
        barrier()
