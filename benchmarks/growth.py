"""What users call, at a usual size and at ten times that. Nothing may grow faster than its work."""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from timing import BIN, Row
from workflows import FLOWS, copy_run, home, start

_JOB = "ol.Job(open('job').read())"
# Each flow of `flows/sized.py`: what it has many of, how many usually, and the calls that follow its run.
_CASES = {
    "ranks": ("ranks", 16, ["show last"]),
    "nodes": ("nodes", 4, ["show last"]),
    "attempts": ("attempts", 50, ["show last", "logs last"]),
    "side_by_side": (
        "jobs side by side",
        500,
        ["run", "show last", "logs last", "resume last", "gc", "rm last"],
    ),
    "in_a_row": ("jobs in a row", 100, ["run", "show last"]),
    "lines": ("lines of output", 200_000, ["logs last", "logs last --json", f"{_JOB}.logs()"]),
    "points": (
        "points of a metric",
        100_000,
        ["show last", "metrics last", "metrics last --tensorboard out"],
    ),
    "files": ("files in a `Dir`", 3000, ["run", "get last out", "gc"]),
    "records": ("dataclasses in a list", 20_000, ["run", "show last-make_records", f"{_JOB}.result()"]),
    "tensors": ("tensors in a result", 2000, ["run", "get last out"]),
    "versions": ("tensors in a saved model", 2000, ["models layers:1"]),
    "checkpoints": ("tensors in a checkpoint", 2000, ["get last out --checkpoint"]),
}
_AMONG_RUNS = "ls", "show last", "gc", "run"


def _timed(call: str, run: list[object], directory: Path) -> float:
    command: list[object] = [BIN / "oarlock", *(run if call == "run" else call.split())]
    if call.startswith(_JOB):
        shown = start([BIN / "oarlock", "show", "last", "--json"], directory).communicate()[0]
        (directory / "job").write_text(json.loads(shown)["jobs"][0]["id"])
        command = [sys.executable, "-c", f"import oarlock as ol; {call}"]
    began = time.monotonic()
    (process := start(command, directory, PYTHONPATH=str(FLOWS))).communicate()
    if process.returncode:
        raise RuntimeError(f"{call} failed:\n{(directory / 'errors').read_text()[-2000:]}")
    return time.monotonic() - began


def _case(flow: str, size: int, calls: list[str]) -> list[float]:
    with home() as directory:
        run = ["run", FLOWS / "sized.py", flow, "--size", size]
        return [_timed(call, run, directory) for call in calls]


def _runs(count: int) -> list[float]:
    with home() as directory:
        run = ["run", FLOWS / "sized.py", "in_a_row", "--size", 3]
        _timed("run", run, directory)
        copy_run(directory / "store", count)
        return [_timed(call, run, directory) for call in _AMONG_RUNS]


def _row(what: str, size: int, calls: list[str], usual: list[list[float]], large: list[list[float]]) -> Row:
    small, big = (
        [statistics.median(each) for each in zip(*trials, strict=True)] for trials in (usual, large)
    )
    names = [
        call.replace(_JOB, "Job").partition(" last-")[0].replace(" last", "").replace(" out", "")
        for call in calls
    ]
    names = [
        "cached" if name == "run" and "run" in names[:at] else f"`{name}`" for at, name in enumerate(names)
    ]
    worst = max(after / before for before, after in zip(small, big, strict=True))
    ours, beside = (
        ", ".join(f"{name} {took:.2f} s" for name, took in zip(names, times, strict=True))
        for times in (big, small)
    )
    return f"{10 * size:,} {what}", ours, f"a tenth: {beside}", f"{worst:.1f}x at worst (10x)", worst <= 10


def growth(trials: int) -> Iterator[Row]:
    for flow, (what, size, later) in _CASES.items():
        calls = ["run", *later]
        yield _row(
            what,
            size,
            calls,
            *([_case(flow, each, calls) for _ in range(trials)] for each in (size, 10 * size)),
        )
    yield _row(
        "runs in a store",
        2000,
        list(_AMONG_RUNS),
        *([_runs(each) for _ in range(trials)] for each in (2000, 20_000)),
    )
