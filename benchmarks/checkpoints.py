"""`Checkpointer` beside `dcp.async_save`, and beside torchrun with `torch.save`."""

import itertools
import json
import math
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from timing import BIN, Row
from workflows import home, start

HERE = Path(__file__).parent
BETWEEN_KILLS = 10


def _states() -> list[str]:
    from ballast import STATES

    return list(STATES)


def saving(trials: int) -> Iterator[Row]:
    for state in _states():
        with home() as directory:
            command = [
                BIN / "oarlock",
                "launch",
                "--share-gpus",
                "--nproc-per-node=2",
                HERE / "saves.py",
                state,
                trials,
            ]
            output, _ = start(command, directory).communicate()
            if "figures" not in output:
                raise RuntimeError((directory / "errors").read_text()[-3000:])
        figures = json.loads(output.split("figures")[1].splitlines()[0])
        ours = figures.pop("oarlock")
        for column, name in enumerate(("Stall", "Until durable")):
            kind, theirs = min(
                ((kind, each[column]) for kind, each in figures.items()), key=lambda peer: peer[1]
            )
            ratio = ours[column] / theirs
            beside = f"`async_save` by {kind} {theirs * 1e3:,.1f} ms"
            yield (
                f"{name}, {state}",
                f"{ours[column] * 1e3:,.1f} ms",
                beside,
                f"{ratio:.2f} (0.5)",
                ratio <= 0.5,
            )


class _Step(NamedTuple):
    pid: float
    step: float
    began: float
    ended: float


def _survive(launcher: list[object], state: str, every: object, kills: int) -> list[_Step]:
    with home() as directory:
        (progress := directory / "progress").touch()

        def steps() -> list[_Step]:
            return [_Step(*map(float, line.split())) for line in progress.read_text().split("\n")[:-1]]

        def await_steps(since: float) -> _Step:
            while not (last := steps()[-1:]) or last[0].began < since:
                if process.poll() is not None:
                    raise RuntimeError((directory / "errors").read_text()[-3000:])
                time.sleep(0.2)
            return last[0]

        flags = "--standalone", "--nproc-per-node=2", f"--max-restarts={kills}"
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if every != "auto" else {}
        process = start(
            [*launcher, *flags, HERE / "survivor.py", progress, state, every], directory, **variables
        )
        due = await_steps(0).ended
        for _ in range(kills):
            time.sleep(max((due := due + BETWEEN_KILLS) - time.monotonic(), 0))
            victim = await_steps(due - BETWEEN_KILLS)
            os.kill(int(victim.pid), signal.SIGKILL)
            await_steps(time.monotonic() + 0.05)
        time.sleep(3)
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        process.communicate()
        psutil.wait_procs(family, timeout=60)
        return steps()


def _lost(steps: list[_Step]) -> tuple[float, float]:
    """The seconds for each kill that went into no lasting step, and the share that did, from the second restart to the last."""
    firsts = [after for before, after in itertools.pairwise(steps) if before.pid != after.pid][1:]
    within = [each for each in steps if firsts[0].began <= each.began < firsts[-1].began]
    lasting = {each.step: each.ended - each.began for each in within if each.step < firsts[-1].step}
    whole, useful = firsts[-1].began - firsts[0].began, sum(lasting.values())
    return (whole - useful) / (len(firsts) - 1), useful / whole


def kills(trials: int) -> Iterator[Row]:
    torchrun: list[object] = [BIN / "torchrun", "--monitor-interval=0.01"]
    for state in _states():
        # A first run, which saves at every fifth step, finds what Young's interval needs.
        probe = _survive(torchrun, state, 5, 0)
        gaps = [
            after.ended - before.ended for before, after in itertools.pairwise(probe) if before.step % 5 == 0
        ]
        step = statistics.median(each.ended - each.began for each in probe)
        cost = statistics.median(gaps or [probe[1].ended - probe[0].ended]) - step
        every = max(round(math.sqrt(2 * cost * BETWEEN_KILLS) / step), 1)
        theirs, _ = _lost(_survive(torchrun, state, every, min(trials, 3) + 2))
        ours, useful = _lost(_survive([BIN / "oarlock", "launch"], state, "auto", min(trials, 3) + 2))
        beside = f"torchrun {theirs:.2f} s"
        yield (
            f"Lost to each SIGKILL, {state}",
            f"{ours:.2f} s",
            beside,
            f"{ours / theirs:.2f} (0.1)",
            ours <= theirs / 10,
        )
        yield f"Useful with a kill every 10 s, {state}", f"{useful:.1%}", "", "(95%)", useful >= 0.95


def coordinator(trials: int) -> Iterator[Row]:
    command = ["cargo", "bench", "--quiet", "--package=oarlock-gang", "--bench=restart"]
    output = subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.PIPE, text=True).stdout
    small, large, largest = map(float, output.split())
    name = "A restart of 1,024 simulated nodes of 8 ranks"
    yield name, f"{large * 1e3:.1f} ms", f"128 nodes {small * 1e3:.1f} ms", "(1 s)", large < 1
    yield (
        "The same with 8,192 nodes",
        f"{largest * 1e3:.1f} ms",
        "",
        f"{largest / large:.1f}x (about 8x)",
        largest < 12 * large,
    )
