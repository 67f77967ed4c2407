"""The workflow that the fault campaign strikes. It trains until it is told to stop, or for a number of steps."""

import hashlib
import os
import random
import time

import oarlock as ol
import probe
import torch
from oarlock.torch import Checkpointer, Loader, all_reduce, prepare, seed, unwrap
from torch import nn


@ol.task
def make_data() -> ol.File:
    probe.ran("make_data")
    seed(0)
    x = torch.randn(100, 8)
    return ol.Table.write(ol.context().workdir / "data.arrow", x=x, y=(x[:, 0] * x[:, 1] > 0).long())


@ol.task(
    gang=ol.Torch(nodes=2, procs_per_node=2), retries=1000, stall_timeout=10, env={"OMP_NUM_THREADS": "1"}
)
def train(data: ol.File, steps: int | None) -> tuple[int, nn.Module]:
    place = ol.context()
    seed(0)
    net = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.Dropout(0.2), nn.Tanh(), nn.Linear(256, 2))
    optimizer = torch.optim.AdamW(net.parameters(), 0.003)
    model, optimizer, scheduler = prepare(
        net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 50, 0.99)
    )
    seed(1 + place.rank)
    loader, progress = Loader(ol.Table(data), global_batch_size=16, shuffle=True, drop_last=True), {"step": 0}
    checkpoints = Checkpointer(
        model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, progress=progress, every=2
    )
    checkpoints.restore()
    probe.note("up", number=place.attempt, step=progress["step"], space=os.readlink("/proc/self/ns/pid"))
    for _ in loader.epochs():
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y) * (1 + random.random() / 10)
            loss.backward()
            optimizer.step()
            scheduler.step()
            progress["step"] += 1
            ol.log(loss=loss)
            checkpoints.step()
            if progress["step"] == steps:
                return progress["step"], unwrap(model)
            if steps is None:
                # The fewer steps, the sooner the unbroken run has repeated them.
                time.sleep(0.05)
                if progress["step"] % 2 == 0 and all_reduce(has_to_stop(place)):
                    return progress["step"], unwrap(model)
    raise AssertionError


def has_to_stop(place):
    if not place.is_main:
        return False
    probe.note("trains", number=place.attempt)
    with open(os.environ["NOTES"]) as notes:
        return '"stop"' in notes.read()


@ol.task
def describe(trained: tuple[int, nn.Module]) -> tuple[int, str]:
    steps, model = trained
    return steps, hashlib.sha256(
        b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    ).hexdigest()


@ol.workflow
def main(steps: int | None = None) -> tuple[int, str]:
    return describe(train(make_data(), steps))
