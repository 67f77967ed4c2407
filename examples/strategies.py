"""One loop on Fashion-MNIST, under DDP, FSDP, DeepSpeed or Horovod.

    oarlock run examples/strategies.py main --config examples/strategies.yaml --strategy fsdp
    oarlock run --on slurm examples/strategies.py main --nodes 2
    oarlock scale examples/strategies.py train --nodes 1,2 --vary strategy=ddp,fsdp --data data/fashion-mnist

Where the nodes that train are offline, first run this where there is a network:

    oarlock run examples/strategies.py fetch --data data/fashion-mnist
"""

import itertools
import resource
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import oarlock as ol
import torch
from fashion_files import download
from fashion_mnist import accuracy, network, scaled, table
from oarlock.torch import Loader, all_reduce, device, prepare, seed
from torch import nn

Strategy = Literal["ddp", "fsdp", "deepspeed", "horovod"]


@dataclass(frozen=True)
class Hyperparameters:
    epochs: int = 2
    steps: int | None = None
    global_batch_size: int = 128
    lr: float = 2e-3
    accumulate: int = 1
    clip_norm: float | None = None


class Result(NamedTuple):
    accuracy: float
    epoch_seconds: list[float]
    # Of the rank that used most: on its GPU, if it has one.
    peak_memory_mib: int


@ol.task(gang=ol.Torch(), retries=1)
def train(data: ol.Dir, strategy: Strategy, hp: Hyperparameters = Hyperparameters()) -> Result:
    seed(0)
    model = network()
    adam = torch.optim.Adam(model.parameters(), hp.lr)
    model, optimizer = prepare(
        model, adam, strategy=strategy, accumulate=hp.accumulate, clip_norm=hp.clip_norm
    )
    loader = Loader(
        table(data, "train"), global_batch_size=hp.global_batch_size, shuffle=True, transform=scaled
    )

    seconds = []
    for epoch in loader.epochs(hp.epochs):
        began = time.monotonic()
        for images, labels in itertools.islice(loader, hp.steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
        seconds.append(round(time.monotonic() - began, 2))

    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    peak = torch.cuda.max_memory_allocated() if device().type == "cuda" else on_cpu
    return Result(
        accuracy(model, Loader(table(data, "t10k"), 250, transform=scaled)),
        seconds,
        all_reduce(peak, "max") >> 20,
    )


@ol.workflow
def fetch(data: Path = Path("data/fashion-mnist")) -> None:
    """Downloads the data, and trains nothing."""
    download(data)


@ol.workflow
def main(
    data: Path = Path("data/fashion-mnist"),
    strategy: Strategy = "ddp",
    nodes: int = 1,
    ranks: int = 2,
    hp: Hyperparameters = Hyperparameters(),
) -> Result:
    """Trains a CNN, and returns its test accuracy, each epoch's time and the peak memory."""
    download(data)
    return train.options(gang=ol.Torch(nodes, procs_per_node=ranks))(ol.Dir(data), strategy, hp)
