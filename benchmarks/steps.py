"""One rank of the benchmark of `prepare`: the same model under it and wired by hand, in turns."""

import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from oarlock.torch import barrier, device, prepare
from torch import nn
from torch.distributed.fsdp import fully_shard

strategy = sys.argv[1]
x = torch.rand(64, 784, device=device())


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)).to(device())


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 1e-4)


def stepper(model: Any, optimizer: Any) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def by_hand() -> Callable[[], None]:
    model: Any = network()
    if strategy == "horovod":
        return stepper(
            model, import_module("horovod.torch").DistributedOptimizer(sgd(model), model.named_parameters())
        )
    if strategy != "deepspeed":
        model = fully_shard(model) if strategy == "fsdp" else nn.parallel.DistributedDataParallel(model)
        return stepper(model, sgd(model))
    config = {
        "train_micro_batch_size_per_gpu": 64,
        "zero_optimization": {"stage": 2},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }
    engine, *_ = import_module("deepspeed").initialize(model=model, optimizer=sgd(model), config=config)

    def step() -> None:
        engine.backward(engine(x).square().mean())
        engine.step()

    return step


plain_backward = torch.autograd.backward
ours = stepper(*prepare(net := network(), sgd(net), strategy=strategy))
# The other model must not pass through what `prepare` has put in autograd's place.
subjects = (ours, torch.autograd.backward), (by_hand(), plain_backward)
times: tuple[list[float], list[float]] = [], []
for turn in range(40 * int(sys.argv[2]) + 2):
    for which in (turn % 2, 1 - turn % 2):
        step, torch.autograd.backward = subjects[which]
        barrier()
        began = time.monotonic()
        for _ in range(10):
            step()
        torch.zeros(1, device=device()).item()
        times[which].append((time.monotonic() - began) / 10)
if os.environ["RANK"] == "0":
    ratios = [math.log(a / b) for a, b in zip(*times, strict=True)][2:]
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print("figures", *map(statistics.median, times), math.exp(statistics.mean(ratios)), error)
