"""One PyTorch loop for DDP, FSDP, DeepSpeed and Horovod. It works in a task, a launched script or a plain process."""

from oarlock.torch._checkpoint.checkpointer import Checkpoint, Checkpointer
from oarlock.torch._distribute import distribute
from oarlock.torch._group import all_gather, all_reduce, barrier, device, main_first, seed
from oarlock.torch._loader import Loader
from oarlock.torch._prepare import prepare, unwrap

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "Loader",
    "all_gather",
    "all_reduce",
    "barrier",
    "device",
    "distribute",
    "main_first",
    "prepare",
    "seed",
    "unwrap",
]
