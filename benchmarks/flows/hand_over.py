"""Passes 1 GiB from one task to the next. Prints the seconds from the first's return to the second's start."""

import os
import sys
import time
from typing import Any

import oarlock as ol

SIZE, BLOCK = 1 << 30, 1 << 20


@ol.task
def make(kind: str) -> tuple[Any, float]:
    if kind == "tensor":
        import torch

        return torch.rand(SIZE // 4), time.monotonic()
    block = os.urandom(BLOCK)
    with open(path := ol.context().workdir / "data.bin", "wb") as file:
        file.writelines(block for _ in range(SIZE // BLOCK))
    return ol.File(path), time.monotonic()


@ol.task
def take_file(made: tuple[Any, float]) -> float:
    took = time.monotonic() - made[1]
    assert made[0].path.stat().st_size == SIZE
    return took


@ol.task
def take_tensor(made: tuple[Any, float]) -> float:
    import torch

    # It is mapped, so the time includes touching every page.
    assert torch.count_nonzero(made[0][::1024]) > 0
    return time.monotonic() - made[1]


@ol.workflow
def main(kind: str, by: str) -> float:
    take = take_tensor if kind == "tensor" else take_file
    # As in a workflow that has been going for a while, the libraries are imported already.
    if kind == "tensor":
        import torch

        take((torch.ones(1), 0.0))
    return take(make(kind)) if by == "call" else take.submit(make.submit(kind)).result()


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
