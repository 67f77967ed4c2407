"""One rank of the benchmark of saving: `Checkpointer` and `dcp.async_save` in turns, in the same training."""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from ballast import Carrier
from oarlock.torch import Checkpointer, all_reduce, barrier, device, prepare
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save

Wait = Callable[[], object]


def main(state: str, turns: int) -> None:
    (carrier := Carrier(state)).fill()
    model, optimizer = prepare(carrier, torch.optim.Adam(carrier.net.parameters(), 1e-5))
    x, is_cuda = torch.rand(2048, 64, device=device()), device().type == "cuda"
    group: Any = dist.new_group(backend="gloo")
    checkpoints = Checkpointer(model=model, optimizer=optimizer, path="ours", keep=1)
    stager = DefaultStager(StagingOptions(is_cuda, True, False, is_cuda))

    def ours() -> Wait:
        checkpoints.save()
        return checkpoints.wait

    def theirs(**options: Any) -> Wait:
        whole = {"model": carrier.state_dict(), "optimizer": optimizer.state_dict()}
        saving = async_save(
            whole, process_group=group, planner=DefaultSavePlanner(enable_plan_caching=True), **options
        )
        return getattr(saving, "upload_completion", saving).result  # type: ignore[union-attr]

    subjects: dict[str, Callable[[], Wait]] = {
        "oarlock": ours,
        "thread": lambda: theirs(checkpoint_id="theirs", async_stager=stager),
        "process": lambda: theirs(
            checkpoint_id="theirs", async_stager=stager, async_checkpointer_type=AsyncCheckpointerType.PROCESS
        ),
    }

    def timed(save: Callable[[], Wait], steps: int) -> float:
        barrier()
        began = time.monotonic()
        wait = save()
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).backward()
            optimizer.step()
        wait()
        return all_reduce(time.monotonic() - began, "max")

    def nothing() -> Wait:
        return barrier

    step_time, figures = timed(nothing, 100) / 100, {}
    for name, save in subjects.items():
        # The first saves allocate what the later ones reuse.
        durable = statistics.median([timed(save, 0) for _ in range(3 + turns)][3:])
        # Training goes on until long after the write has ended, so that all it takes away is counted.
        steps = int(max(3 * durable, 0.1) / step_time)
        repeats = turns * max(int(1 / (steps * step_time)), 1)
        stalls = [timed(save, steps) - timed(nothing, steps) for _ in range(repeats)]
        figures[name] = statistics.median(stalls), durable
        barrier()
        if dist.get_rank() == 0:
            shutil.rmtree("theirs", ignore_errors=True)
    if dist.get_rank() == 0:
        print("figures", json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
