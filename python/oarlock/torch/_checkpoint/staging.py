"""Copies a snapshot's tensors within their GPU, so that the slow copy to the host can run beside the next steps."""

import functools
from collections.abc import Callable

import torch

from oarlock.torch._checkpoint import spans

# Brings the rest of a snapshot to the host. Any thread may call it.
Rest = Callable[[], None]


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Stage:
    """It takes only memory that training has never needed, and at most half of that."""

    def __init__(self) -> None:
        self._granted: tuple[torch.device, int] | None = None

    def _has_room(self, device: torch.device, size: int) -> bool:
        if self._granted != (device, size):
            given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
            self._granted = (
                (device, size) if 2 * size <= torch.cuda.mem_get_info(device)[0] - given_back else None
            )
        return self._granted is not None

    def take(self, buffer: memoryview, moves: list[spans.Move]) -> tuple[list[spans.Move], Rest | None]:
        """Returns the moves that it has left."""
        own = [move for move in moves if move[0].is_cuda and move[3]]
        devices = {tensor.device for tensor, *_ in own}
        if len(devices) != 1 or not self._has_room(device := devices.pop(), sum(move[3] for move in own)):
            return moves, None
        try:
            staged = torch.cat([spans.bytes_of(each, start, length) for each, start, _, length in own])
        except torch.OutOfMemoryError:
            self._granted = None
            return moves, None
        is_staged = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        is_staged.record(torch.cuda.current_stream(device))
        places = [(offset, length) for *_, offset, length in own]

        def rest() -> None:
            # A new thread would otherwise start CUDA on the first GPU.
            torch.cuda.set_device(device)
            is_staged.synchronize()
            runs = _joined(places)
            with torch.cuda.stream(_stream(device)):
                for (offset, length), run in zip(runs, staged.split([run[1] for run in runs]), strict=True):
                    torch.frombuffer(buffer, dtype=torch.uint8, count=length, offset=offset).copy_(run)

        return [move for move in moves if not move[0].is_cuda], rest


def _joined(places: list[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for offset, length in places:
        if runs and sum(runs[-1]) == offset:
            runs[-1] = runs[-1][0], runs[-1][1] + length
        else:
            runs.append((offset, length))
    return runs
