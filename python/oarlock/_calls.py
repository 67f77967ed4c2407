"""Calls of workflows and tasks: each joins the run that it is made in, or starts one."""

import copy
import itertools
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

from oarlock import _client, _inputs, _scope
from oarlock._inputs import Inputs
from oarlock._job import Job, results
from oarlock._run import Manner, Run
from oarlock._task import Runnable, Task, Workflow
from oarlock._values import hints
from oarlock._values.check import Checker, Mismatch
from oarlock._values.contents import Contents
from oarlock._values.decode import decode
from oarlock._values.storage import Json, Storage

_DEEPEST = 32
_MOST_JOBS = 200_000


def _resolved(value: Any, handles: Collection[int], within: tuple[int, ...] = ()) -> Any:
    """With each `Job` in its containers and records replaced by its result. What holds none stays the same object."""
    if isinstance(value, Job):
        return value if id(value) in handles else value.result()
    is_container = isinstance(value, dict | list | tuple | set | frozenset)
    names = () if is_container else hints.fields(cast(Any, type(value))) or ()
    if id(value) in within or len(within) > _DEEPEST or not (is_container or names):
        return value
    before = list(
        value.values()
        if isinstance(value, dict)
        else value
        if is_container
        else (getattr(value, name, None) for name in names)
    )
    if set(map(type, before)) <= {int, float, str, bool}:
        return value
    after = [_resolved(item, handles, (*within, id(value))) for item in before]
    if all(a is b for a, b in zip(before, after, strict=True)):
        return value
    if isinstance(value, tuple | set | frozenset):
        return tuple.__new__(type(value), after) if isinstance(value, tuple) else type(value)(after)
    resolved = copy.copy(value)
    put: Any = operator.setitem if is_container else object.__setattr__
    for key, item in zip(
        value if isinstance(value, dict) else names or range(len(after)), after, strict=True
    ):
        put(resolved, key, item)
    return resolved


def _with_results(workflow: Workflow[..., object], inputs: Inputs) -> Inputs:
    values = _resolved(inputs.values, inputs.handles)
    return (
        inputs
        if values is inputs.values
        else _inputs.bind(workflow, *Inputs(values, inputs.positional).arguments())
    )


def _call_workflow(workflow: Workflow[..., object], inputs: Inputs) -> object:
    args, kwargs = inputs.arguments()
    result, hint = workflow.fn(*args, **kwargs), workflow._hints.get("return", Any)
    try:
        (checker := Checker(takes_jobs=True)).check(result, hint, "its result")
        result = _resolved(result, checker.handles)
        Checker().check(result, hint, "its result")
    except Mismatch as mismatch:
        raise TypeError(f"{workflow._name}(): {mismatch}") from None
    return result


def run_workflow(workflow: Workflow[..., object], inputs: Inputs, manner: Manner | None = None) -> object:
    inputs = _with_results(workflow, inputs)
    if manner is None and _scope.current(is_workflow=True):
        return _call_workflow(workflow, inputs)
    run = Run(workflow, "workflow", manner or Manner())
    scope = run.scope
    # The run's source is what is there now, however late its first call comes.
    _ = scope.project
    run.begin(_inputs.store(inputs, workflow, Contents(scope.storage)).value, inputs.positional)
    with run.open():
        token = _scope.of_thread.set(scope)
        _scope.of_workflows.append(scope)
        try:
            result = _call_workflow(workflow, inputs)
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
    rows = list(itertools.islice(zip(*columns, strict=False), _MOST_JOBS + 1))
    if len(rows) > _MOST_JOBS:
        raise ValueError(
            f"{task._name}.map(): a run can have {_MOST_JOBS} jobs; give each job more of the work"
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
    stored = Inputs(
        decode(found["inputs"], Storage(_client.driver(), found["run"]), as_of_today=True),
        origin["positional"],
    )
    if isinstance(target, Task) and origin["is_map"]:
        return run_map(target, zip(*stored.values["rows"], strict=True), stored.values["shared"], manner)
    return start(target, _inputs.bind(target, *stored.arguments()), manner)


def start(target: Any, inputs: Inputs, manner: Manner) -> object:
    return (
        run_task(target, inputs, True, manner)
        if isinstance(target, Task)
        else run_workflow(target, inputs, manner)
    )
