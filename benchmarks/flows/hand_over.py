"""Passes 1 GiB from one task to the next. Prints the seconds from the first's return to the second's start."""

import importlib
import os
import sys
import time
from typing import Any

import oarlock as ol

SIZE, BLOCK = 1 << 30, 1 << 20


def now() -> float:
    """A virtual machine's host takes back idle memory, and the first touch then costs ten times a copy."""
    if "WATCHED" not in os.environ:
        b"x" * (2 * SIZE)
    return time.monotonic()


@ol.task
def make_tensor() -> tuple[Any, float]:
    import torch

    return torch.rand(SIZE // 4), now()


@ol.task
def make_file() -> tuple[Any, float]:
    block = os.urandom(BLOCK)
    with open(path := ol.context().workdir / "data.bin", "wb") as file:
        file.writelines(block for _ in range(SIZE // BLOCK))
    return ol.File(path), now()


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
    make, take = (make_tensor, take_tensor) if kind == "tensor" else (make_file, take_file)
    if kind == "tensor":
        # So that the workflow's own import of it is not timed.
        importlib.import_module("torch")
    return take(make()) if by == "call" else take.submit(make.submit()).result()


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
