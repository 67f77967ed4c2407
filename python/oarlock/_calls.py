"""Calls of workflows and tasks: each joins the run that it is made in, or starts one."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock import _client, _inputs, _scope
from oarlock._inputs import Inputs
from oarlock._job import Job, results
from oarlock._run import Manner, Run
from oarlock._scope import MOST_JOBS
from oarlock._task import Runnable, Task, Workflow
from oarlock._values.check import Checker, Mismatch
from oarlock._values.contents import Contents
from oarlock._values.decode import decode
from oarlock._values.storage import Json, Storage


def _resolved(value: Any, handles: set[int], depth: int = 0) -> Any:
    """With each `Job` in it replaced by its result. What holds none stays the very same object."""
    if isinstance(value, Job):
        return value if id(value) in handles else value.result()
    is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    if depth > 32 or not (is_record or type(value) in (dict, list) or isinstance(value, tuple)):
        return value
    named = vars(value) if is_record else value
    before = list(named.values() if isinstance(named, dict) else named)
    if set(map(type, before)) <= {int, float, str, bool}:
        return value
    after = [_resolved(item, handles, depth + 1) for item in before]
    if all(a is b for a, b in zip(before, after, strict=True)):
        return value
    if is_record:
        value = copy.copy(value)
        vars(value).update(zip(named, after, strict=True))
        return value
    return (
        dict(zip(named, after, strict=True))
        if isinstance(named, dict)
        else after
        if type(value) is list
        else tuple.__new__(type(value), after)
    )


def _call_workflow(workflow: Workflow[..., object], inputs: Inputs, resolve: bool) -> object:
    args, kwargs = inputs.arguments()
    result, hint = workflow.fn(*args, **kwargs), workflow._hints.get("return", Any)
    try:
        (checker := Checker(takes_jobs=True)).check(result, hint, "its result")
        if resolve:
            result = _resolved(result, checker.handles)
            Checker().check(result, hint, "its result")
    except Mismatch as mismatch:
        raise TypeError(f"{workflow._name}(): {mismatch}") from None
    return result


def run_workflow(workflow: Workflow[..., object], inputs: Inputs, manner: Manner | None = None) -> object:
    if manner is None and _scope.current(in_any_thread=False):
        return _call_workflow(workflow, inputs, resolve=False)
    run = Run(workflow, "workflow", manner or Manner())
    scope = run.scope
    # The run's source is what is there now, however late its first call comes.
    _ = scope.project
    run.begin(_inputs.store(inputs, workflow, Contents(scope.storage)).value, inputs.positional)
    with run.open():
        token = _scope.of_thread.set(scope)
        _scope.of_workflows.append(scope)
        try:
            result = _call_workflow(workflow, inputs, resolve=True)
        finally:
            _scope.of_workflows.remove(scope)
            _scope.of_thread.reset(token)
        run.how = {
            "returned": _inputs.store_result(result, f"{workflow._name}()", Contents(scope.storage))[0]
        }
    return result


def run_task(task: Task[..., object], inputs: Inputs, wait: bool, manner: Manner | None = None) -> Any:
    """The result, or without `wait` the job."""
    if scope := _scope.current():
        [job] = scope.submit(scope.prepare(task, [inputs]))
        return job.result() if wait else job
    manner = manner or Manner()
    run = Run(
        task, "command" if manner.is_command or manner.resume else "call" if wait else "submission", manner
    )
    prepared = run.scope.prepare(task, [inputs])
    run.begin(prepared.stored[0].value, inputs.positional)
    with run.open():
        [job] = run.scope.submit(prepared)
        job._is_lone = not wait
        return job.result() if wait else job


def run_map(
    task: Task[..., object],
    columns: Iterable[Iterable[object]],
    shared: Mapping[str, object],
    manner: Manner | None = None,
) -> list[Any]:
    rows = list(itertools.islice(zip(*columns, strict=False), MOST_JOBS + 1))
    if len(rows) > MOST_JOBS:
        raise ValueError(
            f"{task._name}.map(): a run can have {MOST_JOBS} jobs; give each job more of the work"
        )
    calls = [_inputs.bind(task, row, shared) for row in rows]
    if not calls:
        return []
    if scope := _scope.current():
        return results(scope.submit(scope.prepare(task, calls)))
    run = Run(task, "workflow", manner or Manner())
    prepared, contents = run.scope.prepare(task, calls), Contents(run.scope.storage)
    whole = Inputs({"rows": rows, "shared": dict(shared)}, [])
    run.begin(_inputs.store(whole, task, contents).value, [], is_map=True)
    with run.open():
        values = results(run.scope.submit(prepared))
        run.how = {"returned": _inputs.store_result(values, f"{task._name}.map()", contents)[0]}
    return values


def inspect(query: str) -> Json:
    """The id, name, origin and stored inputs of a run."""
    found: Json = _client.driver().ask("inspect", run=query)
    return found


def resume(target: Runnable[..., object], found: Json, manner: Manner) -> object:
    origin = found["origin"]
    manner.resume, manner.no_cache = found["run"], origin["no_cache"]
    stored = Inputs(decode(found["inputs"], Storage(_client.driver(), found["run"])), origin["positional"])
    if isinstance(target, Task) and origin["is_map"]:
        return run_map(target, zip(*stored.values["rows"], strict=True), stored.values["shared"], manner)
    return start(target, _inputs.bind(target, *stored.arguments()), manner)


def start(target: Any, inputs: Inputs, manner: Manner) -> object:
    return (
        run_task(target, inputs, True, manner)
        if isinstance(target, Task)
        else run_workflow(target, inputs, manner)
    )
