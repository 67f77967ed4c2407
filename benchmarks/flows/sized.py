"""Workflows whose work is in proportion to `size`."""

import dataclasses
import os
from typing import Any

import oarlock as ol


@ol.task(cache=True)
def add(x: int) -> int:
    print(x)
    return x + 1


@ol.workflow
def side_by_side(size: int) -> int:
    return sum(add.map(range(size)))


@ol.workflow
def in_a_row(size: int) -> Any:
    job: Any = 0
    for _ in range(size):
        job = add.submit(job)
    return job


@ol.task(gang=ol.Torch())
def rank() -> int:
    return ol.context().world_size


@ol.workflow
def ranks(size: int) -> int:
    return rank.options(gang=ol.Torch(procs_per_node=size))()


@ol.workflow
def nodes(size: int) -> int:
    return rank.options(gang=ol.Torch(nodes=size))()


@ol.task(retries=10**5)
def attempts(size: int) -> None:
    if ol.context().attempt < size:
        os._exit(1)


@ol.task
def lines(size: int) -> None:
    for number in range(size):
        print(f"step {number} of {size}: loss 0.123456, accuracy 0.654321")


@ol.task
def points(size: int) -> None:
    for number in range(size):
        ol.log(loss=1 / (1 + number))


@ol.task(cache=True)
def count(things: Any) -> int:
    return len(list(things.path.rglob("*")) if isinstance(things, ol.Dir) else things)


@ol.task(cache=True)
def make_files(size: int) -> ol.Dir:
    for number in range(size):
        (folder := ol.context().workdir / f"data/{number % 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"{number}\n" * 100)
    return ol.Dir(ol.context().workdir / "data")


@ol.workflow
def files(size: int) -> tuple[int, ol.Dir]:
    return count(made := make_files(size)), made


@dataclasses.dataclass
class Record:
    name: str
    scores: list[float]


@ol.task(cache=True)
def make_records(size: int) -> list[Record]:
    return [Record(str(number), [number / 3, 0.5]) for number in range(size)]


@ol.workflow
def records(size: int) -> int:
    return count(make_records(size))


def _layers(size: int) -> Any:
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(size // 2)))


@ol.task(cache=True)
def make_model(size: int) -> Any:
    return _layers(size)


@ol.workflow
def tensors(size: int) -> tuple[int, Any]:
    return count(made := make_model(size)), made


@ol.task
def versions(size: int) -> int:
    import torch

    ol.save_model(_layers(size), "layers", torch.ones(1, 8))
    return len(ol.load_model("layers"))


@ol.task(gang=ol.Torch(procs_per_node=2))
def checkpoints(size: int) -> None:
    from oarlock.torch import Checkpointer

    checkpoints = Checkpointer(model=_layers(size))
    checkpoints.save()
    checkpoints.wait()
    assert checkpoints.restore()
