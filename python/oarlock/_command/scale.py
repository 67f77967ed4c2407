"""`oarlock scale`: times a task at several numbers of nodes."""

import dataclasses
import itertools
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from oarlock import _calls, _client, _inputs, _native
from oarlock._command import FAILED_RUN, SUCCESS, WrongCall, flags, loading
from oarlock._errors import OarlockError
from oarlock._gangs import Gang, TensorFlow
from oarlock._run import Manner
from oarlock._task import Task, Workflow

_TOOK = "oarlock: the function took "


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


def _measure(task: Task[..., None], inputs: _inputs.Inputs) -> float:
    args, kwargs = inputs.arguments()
    job = task.submit(*args, **kwargs)
    job.result()
    # Only one rank's result comes back, and the slowest counts.
    if not (each_rank := re.findall(rf"{_TOOK}([\d.]+) s", job.logs())):
        raise OarlockError("no rank returned")
    jobs = _client.driver().ask("view", run=job.id)["jobs"]
    if any(each["id"] == job.id and len(each["attempts"]) > 1 for each in jobs):
        raise OarlockError("it was restarted, so its time is that of a part")
    return max(map(float, each_rank))


def main(options: dict[str, Any], out: TextIO) -> int:
    _client.use(_client.driver())
    _, _, target, words = loading.named(options["words"])
    if not isinstance(target, Task) or not (gang := target._options.gang):
        raise WrongCall(f"{target._name} has no gang; name a task that has one, such as gang=ol.Torch()")
    cases = [
        (case, flags.inputs(target, [*words, *(f"--{key}={value}" for key, value in case.items())], options))
        for case in options["cases"]
    ]
    task = Task(_timed(target.fn), target._options).options(cache=False, retries=0)
    rows, began = list[dict[str, object]](), list[str]()

    def scale() -> None:
        # One at a time, so that none slows another.
        for (case, inputs), nodes in itertools.product(cases, options["nodes"]):
            rows.append(row := {"inputs": case, "nodes": nodes})
            try:
                sized = task.options(gang=_resized(gang, nodes))
                row["seconds"] = statistics.median(_measure(sized, inputs) for _ in range(options["repeat"]))
            except OarlockError as error:
                row["error"] = str(error).partition("\n")[0]

    _calls.start(
        Workflow(scale, f"scale {target._name}", None),
        _inputs.Inputs({}, []),
        Manner(is_command=True, on_begin=began.append),
    )
    measured = options | {"run": began[0], "task": target._name, "rows": rows}
    answer, is_written, message = _native.report_scaling(json.dumps(measured))
    print(answer, file=out)
    if not is_written:
        raise WrongCall(message)
    print("oarlock:", message, file=sys.stderr)
    return FAILED_RUN if any("error" in row for row in rows) else SUCCESS
