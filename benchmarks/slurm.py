"""Oarlock on Slurm, beside submitit and a batch script with `srun torchrun`. `make bench-slurm` starts a cluster."""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gang import SCRIPT, Gang
from launching import KILLS, kill_in_turn, recovery_row
from timing import BIN, Row, medians

BY_HAND = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
srun torchrun --nnodes=2 --nproc-per-node=2 --monitor-interval=0.01 --rdzv-backend=c10d \\
    --rdzv-endpoint="$first:$((20000 + SLURM_JOB_ID))" --rdzv-id="$SLURM_JOB_ID" "$@"
"""


@contextlib.contextmanager
def submitted(subject: str, steps: int, restarts: int = 0) -> Iterator[Gang]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "job.sh").write_text(BY_HAND)
        words = [f"--max-restarts={restarts}", str(SCRIPT), str(directory / "progress"), str(steps), "0"]
        command = {
            "launch": [str(BIN / "oarlock"), "launch", "--nnodes=2", "--nproc-per-node=2", *words],
            "sbatch": ["sbatch", "--wait", "job.sh", *words],
        }.get(subject, [sys.executable, str(SCRIPT.with_name("flows") / "on_slurm.py"), subject, *words[2:4]])
        env = {
            "OARLOCK_ON": "slurm",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(SCRIPT.parent),
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }
        # Slurm starts jobs once a second, and no subject is to keep step with that.
        time.sleep(random.random())
        gang = Gang(command, env, 4, directory)
        try:
            yield gang
        finally:
            subprocess.run(["scancel", "--me"], check=True)
            gang.process.wait()
            while subprocess.check_output(["squeue", "--me", "--noheader"]):
                time.sleep(0.2)


def slurm(trials: int) -> Iterator[Row]:
    samples: dict[str, list[float]] = {}

    def measure(subject: str) -> list[float]:
        with submitted(subject, steps := random.randrange(2, 100)) as gang:
            gang.process.wait()
            result, ended = gang.directory / "result", time.monotonic()
            first, last = (max(step.time for step in gang.reach(0, number)) for number in (0, steps - 1))
            samples.setdefault(subject, []).append(
                (float(result.read_text()) if result.exists() else ended) - last
            )
            return [first - gang.started]

    subjects = "task", "launch", "submitit", "polled", "sbatch"
    starts = dict(zip(subjects, medians(trials, measure, *subjects), strict=True))
    ends = dict(zip(subjects, medians(1, samples.__getitem__, *subjects), strict=True))
    for name, times in ("Command to first finished step", starts), ("Last step to the result", ends):
        for ours, how, peers in (
            ("task", "a task", {"submitit": "submitit", "polled": "submitit polled every 10 ms"}),
            ("launch", "`launch`", {"sbatch": "`sbatch --wait` with torchrun"}),
        ):
            ratio = min(times[peer] for peer in peers) / times[ours]
            beside = ", ".join(f"{label} {times[peer]:.2f} s" for peer, label in peers.items())
            yield f"{name}, {how}", f"{times[ours]:.2f} s", beside, f"{ratio:.1f}x faster (1x)", ratio > 1

    def recover(subject: str) -> list[float]:
        with submitted(subject, 10**9, restarts=4 * KILLS) as gang:
            return kill_in_turn(gang)

    ours_s, theirs = medians(max(trials // 2, 1), recover, "launch", "sbatch")
    yield recovery_row(ours_s, theirs)
