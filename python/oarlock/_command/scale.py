"""`oarlock scale`: times a task at several numbers of nodes."""

import argparse
import csv
import dataclasses
import itertools
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from oarlock import _calls, _client, _inputs
from oarlock._command import FAILED_RUN, SUCCESS, WrongCall, flags, loading, plot
from oarlock._command.among import Parser
from oarlock._errors import OarlockError
from oarlock._gangs import Gang, TensorFlow
from oarlock._run import Manner
from oarlock._task import Task, Workflow

_MOST_JOBS = 1000
_TOOK = "oarlock: the function took "


@dataclasses.dataclass
class Row:
    inputs: dict[str, str]
    nodes: int
    seconds: float | None = None
    speedup: float | None = None
    efficiency: float | None = None
    error: str | None = None


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def options(words: list[str]) -> dict[str, Any]:
    parser = Parser()
    parser.add_argument("--nodes", required=True, type=lambda text: sorted({*map(_count, text.split(","))}))
    parser.add_argument("--vary", action="append", default=[])
    parser.add_argument("--repeat", type=_count, default=1)
    parser.add_argument("--json", action="store_true")
    for name in "--out", "--on":
        parser.add_argument(name)
    return parser.among(words)


def _timed(fn: Callable[..., object]) -> Callable[..., None]:
    """Neither the queue nor the start of the ranks counts, and no result is stored."""

    def timed(*args: object, **kwargs: object) -> None:
        began = time.perf_counter()
        fn(*args, **kwargs)
        print(f"\n{_TOOK}{time.perf_counter() - began:.6f} s", file=sys.stderr)

    return timed


def _resized(gang: Gang, nodes: int) -> Gang:
    if isinstance(gang, TensorFlow):
        return dataclasses.replace(gang, workers=nodes - gang.chief)
    return dataclasses.replace(gang, nodes=nodes)


def _cases(varied: list[str]) -> list[dict[str, str]]:
    choices = {}
    for text in varied:
        name, _, values = text.partition("=")
        if not values:
            raise WrongCall(f"--vary {text}: name an input and its values, as in strategy=ddp,fsdp")
        choices[name] = list(dict.fromkeys(values.split(",")))
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _measure(task: Task[..., None], inputs: _inputs.Inputs, row: Row, repeat: int) -> None:
    args, kwargs = inputs.arguments()
    times = []
    try:
        for _ in range(repeat):
            job = task.submit(*args, **kwargs)
            job.result()
            # Only one rank's result comes back, and the slowest counts.
            if not (each_rank := re.findall(rf"{_TOOK}([\d.]+) s", job.logs())):
                raise OarlockError("no rank returned")
            times.append(max(map(float, each_rank)))
            jobs = _client.driver().ask("view", run=job.id)["jobs"]
            if any(each["id"] == job.id and len(each["attempts"]) > 1 for each in jobs):
                raise OarlockError("it was restarted, so its time is that of a part")
    except OarlockError as error:
        row.error = str(error).partition("\n")[0]
    else:
        row.seconds = statistics.median(times)


def _compare(rows: list[Row]) -> None:
    """Each with the fewest nodes that the same inputs ran on."""
    for row in rows:
        base = next((each for each in rows if each.inputs == row.inputs and each.seconds), None)
        if base and base.seconds and row.seconds:
            row.speedup = base.seconds / row.seconds
            row.efficiency = row.speedup * base.nodes / row.nodes


def _table(rows: list[Row]) -> str:
    lines = [[*map(str.upper, rows[0].inputs), "NODES", "SECONDS", "SPEED-UP", "EFFICIENCY", ""]]
    for row in rows:
        figures = f"{row.seconds or 0:.2f}", f"{row.speedup or 0:.2f}x", f"{row.efficiency or 0:.0%}"
        lines.append(
            [*row.inputs.values(), str(row.nodes), *(["-"] * 3 if row.error else figures), row.error or ""]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    return "\n".join("  ".join([*map(str.rjust, line, widths), line[-1]]).rstrip() for line in lines)


def _cell(value: object) -> object:
    """A spreadsheet would take some text for a formula."""
    is_formula = (
        isinstance(value, str)
        and value.startswith(tuple("=+-@\t\r"))
        and not value[1:].replace(".", "", 1).isdecimal()
    )
    return f"'{value}" if is_formula else value


def _write(rows: list[Row], name: str, stem: str) -> None:
    with open(f"{stem}.csv", "w", newline="") as file:
        header = [*rows[0].inputs, "nodes", "seconds", "speedup", "efficiency", "error"]
        lines = [[*row.inputs.values(), *dataclasses.astuple(row)[1:]] for row in rows]
        csv.writer(file).writerows(map(_cell, line) for line in [header, *lines])
    curves: dict[str, list[plot.Point]] = {}
    for row in rows:
        label = ", ".join(f"{key}={value}" for key, value in row.inputs.items()) or name
        if row.seconds and row.speedup and row.efficiency:
            curves.setdefault(label, []).append(
                plot.Point(row.nodes, row.seconds, row.speedup, 100 * row.efficiency)
            )
    with open(f"{stem}.svg", "w", encoding="utf-8") as file:
        file.write(plot.svg(f"How {name} scales", curves))


def main(options: dict[str, Any], out: TextIO) -> int:
    _, _, target, words = loading.named(options["words"], "scale")
    if not isinstance(target, Task) or not (gang := target._options.gang):
        raise WrongCall(f"{target._name} has no gang; name a task that has one, such as gang=ol.Torch()")
    name, cases = target._name, _cases(options["vary"])
    if len(cases) * len(options["nodes"]) * options["repeat"] > _MOST_JOBS:
        raise WrongCall(f"that is more than {_MOST_JOBS} jobs")
    stem = options["out"] or f"scale-{name.replace('/', '_')}"
    if not os.access(os.path.dirname(os.path.abspath(stem)), os.W_OK):
        raise WrongCall(f"--out {stem}: its directory is missing, or cannot be written to")
    given = [
        flags.inputs(target, [*words, *(f"--{key}={value}" for key, value in case.items())], None, [])
        for case in cases
    ]
    task = Task(_timed(target.fn), target._options).options(cache=False, retries=0)
    rows, began = list[Row](), list[str]()

    def scale() -> None:
        # One at a time, so that none slows another.
        for (case, inputs), nodes in itertools.product(zip(cases, given, strict=True), options["nodes"]):
            rows.append(Row(case, nodes))
            _measure(task.options(gang=_resized(gang, nodes)), inputs, rows[-1], options["repeat"])

    _calls.start(
        Workflow(scale, f"scale {name}", None),
        _inputs.Inputs({}, []),
        Manner(is_command=True, on_begin=began.append),
    )
    _compare(rows)
    answer = {
        "run": began[0],
        "rows": list(map(dataclasses.asdict, rows)),
        "csv": f"{stem}.csv",
        "plot": f"{stem}.svg",
    }
    print(json.dumps(answer, indent=2) if options["json"] else _table(rows), file=out)
    _write(rows, name, stem)
    print(f"oarlock: wrote {stem}.csv and {stem}.svg", file=sys.stderr)
    return FAILED_RUN if any(row.error for row in rows) else SUCCESS
