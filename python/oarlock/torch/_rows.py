"""Batches of a `Table`, gathered by the engine while the step before them runs."""

import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from oarlock._native import Epoch
from oarlock._table import Table

# Small batches are gathered several at a time, up to this size, since each hand-over costs more than a small copy.
_CHUNK_BYTES = 2 << 20
_MOST_STEPS = 256
_BUFFERS_KEPT = 4
# Two passes over one loader gather side by side.
_lock = threading.Lock()


class Rows:
    def __init__(self, table: Table, device: torch.device) -> None:
        self._table = table
        self._device = device
        self._buffers: list[tuple[Any, weakref.ref[Any]]] = []
        self._fixed = [
            (getattr(torch, dtype), shape, size)
            for _, dtype, shape, size in table._columns
            if size is not None
        ]
        self._threads = min(
            max(len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), 4
        )

    def _memory(self, size: int, is_pinned: bool) -> torch.Tensor:
        """New memory costs more in page faults than filling it does. PyTorch reuses the pinned kind by itself."""
        if is_pinned or size < _CHUNK_BYTES // 4:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        with _lock:
            free = [
                index
                for index, (array, user) in enumerate(self._buffers)
                if len(array) == size and user() is None
            ]
            array = (
                self._buffers.pop(free[-1])[0]
                if free
                else torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
            )
            # The view lives for as long as any tensor has this memory.
            view = array[:]
            self._buffers = [*self._buffers[-_BUFFERS_KEPT * len(self._fixed) :], (array, weakref.ref(view))]
        return torch.from_numpy(view)

    def _gather(self, epoch: Epoch, steps: range) -> tuple[list[int], list[torch.Tensor]]:
        sizes = [epoch.sizes(step)[0] for step in steps]
        is_pinned = self._device.type == "cuda"
        if is_pinned:
            # A new thread would otherwise start CUDA on the first GPU.
            torch.cuda.set_device(self._device)
        outs = [
            self._memory(sum(sizes) * size, is_pinned).view(dtype).view(sum(sizes), *shape)
            for dtype, shape, size in self._fixed
        ]
        buffers = [out.view(-1).view(torch.uint8).numpy() for out in outs]
        self._table._table.gather(epoch, steps.start, steps.stop, buffers, self._threads)
        return sizes, outs

    def batches(self, epoch: Epoch) -> Iterator[Any]:
        if not epoch.steps:
            return
        batch_bytes = epoch.sizes(0)[0] * sum(size for *_, size in self._fixed)
        each = min(max(_CHUNK_BYTES // max(batch_bytes, 1), 1), _MOST_STEPS)
        varying = [column for column, (*_, size) in enumerate(self._table._columns) if size is None]
        with ThreadPoolExecutor(1, "oarlock-loader") as thread:
            ahead = None
            for first in range(0, epoch.steps, each):
                sizes, outs = ahead.result() if ahead else self._gather(epoch, range(min(each, epoch.steps)))
                if later := range(first + each, min(first + 2 * each, epoch.steps)):
                    ahead = thread.submit(self._gather, epoch, later)
                # Unlike views, these can be changed in place without autograd taking it for a change to all.
                parts = [
                    out.to(self._device, non_blocking=True).unsafe_split_with_sizes(sizes) for out in outs
                ]
                for step in range(len(sizes)):
                    batch: list[Any] = [part[step] for part in parts]
                    for column in varying:
                        batch.insert(
                            column, [self._table._value(column, row) for row in epoch.samples(first + step)]
                        )
                    yield batch
