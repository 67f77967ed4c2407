"""Starts a run for a workflow or a lone task, and ends it however the caller's code ends."""

import atexit
import contextlib
import copy
import dataclasses
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, Literal

from oarlock import _client, _engine, _inputs, _scope
from oarlock._errors import Cancelled, DryRunEnds, OarlockError, TaskFailed, Terminated
from oarlock._inputs import Inputs
from oarlock._job import Job, results
from oarlock._scope import MOST_JOBS, Scope
from oarlock._task import Runnable, Task, Workflow
from oarlock._values.check import Checker, Mismatch
from oarlock._values.contents import Contents
from oarlock._values.decode import decode
from oarlock._values.storage import Json, Storage

Kind = Literal["workflow", "call", "command", "submission"]


@dataclasses.dataclass
class Manner:
    """How `oarlock run` and `resume` differ from a plain call."""

    resume: str | None = None
    no_cache: bool = False
    dry_run: bool = False
    is_command: bool = False
    on_begin: Callable[[str], None] = lambda _: None
    # Filled in by a dry run.
    plan: list[Json] = dataclasses.field(default_factory=list)


def _terminate(_number: int, _frame: FrameType | None) -> None:
    raise Terminated


class _Run:
    def __init__(self, target: Runnable[..., object], kind: Kind, manner: Manner) -> None:
        place = {
            "run": manner.resume or os.urandom(6).hex(),
            "generation": 0,
            "parent": None,
            "depth": 0,
            "no_cache": manner.no_cache,
        }
        self.scope = Scope(_client.driver(), place, manner.dry_run)
        self.how: object = "as_its_job"
        self._target = target
        self._kind = kind
        self._manner = manner

    def begin(self, inputs: Json, positional: list[str], is_map: bool = False) -> None:
        main, target = sys.modules["__main__"], self._target
        home = getattr(target.fn, "__module__", None) or "__main__"
        file = getattr(main, "__file__", None) if home == "__main__" else None
        names = [
            name
            for name, each in getattr(sys.modules.get(home), "__dict__", {}).copy().items()
            if each is target
        ]
        origin = {
            "directory": os.getcwd(),
            "path": list(map(os.fspath, sys.path)),
            "module": home,
            "file": file and os.path.abspath(file),
            "package": getattr(main, "__package__", None),
            "name": names[0] if names and (file or home != "__main__") else None,
            "positional": positional,
            "is_map": is_map,
            "no_cache": self._manner.no_cache,
        }
        self.scope.place["generation"] = self.scope.driver.ask(
            "begin",
            run=self.scope.place["run"],
            name=target._name,
            experiment=getattr(target, "_experiment", None),
            origin=origin,
            inputs=inputs,
            kind=self._kind,
            resume=self._manner.resume is not None,
            dry_run=self._manner.dry_run,
        )

    def end(self, how: object, wait: bool = True) -> Any:
        return self.scope.driver.ask("end", run=self.scope.place["run"], how=how, wait=wait)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM stop the jobs in stages, and take effect here once their ranks are gone."""
        is_ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        )
        if is_ours:
            signal.signal(signal.SIGTERM, _terminate)
        try:
            with self._ending():
                self._manner.on_begin(self.scope.place["run"])
                yield
        except (KeyboardInterrupt, Terminated) as interrupt:
            self._stop(interrupt)
            if is_ours:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            atexit.register(self.scope.driver.close)
            if isinstance(interrupt, Terminated) and not self._manner.is_command:
                self.scope.driver.close()
                signal.raise_signal(signal.SIGTERM)
            raise
        finally:
            if is_ours and signal.getsignal(signal.SIGTERM) is _terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _stop(self, interrupt: BaseException) -> None:
        while True:
            try:
                with contextlib.suppress(OarlockError):
                    self.end(
                        {
                            "interrupted": signal.SIGINT
                            if isinstance(interrupt, KeyboardInterrupt)
                            else signal.SIGTERM
                        }
                    )
                return
            except (KeyboardInterrupt, Terminated) as again:
                interrupt = again

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except DryRunEnds:
            self._manner.plan = self.end("as_its_job")["plan"]
            raise
        except SystemExit as error:
            self.end({"interrupted": signal.SIGTERM} if error.code else {"returned": None})
            raise
        except Exception as error:
            is_of_job = self._kind != "workflow" and isinstance(error, TaskFailed | Cancelled)
            run, was_cancelled = self.scope.place["run"], False
            with contextlib.suppress(OarlockError):
                closing = self.end(
                    "as_its_job" if is_of_job else {"raised": describe(error, self._target._name, run)}
                )
                was_cancelled = closing is None or closing["status"] == "cancelled"
            if was_cancelled:
                raise Cancelled(f"run {run} was cancelled") from None
            raise
        closing = self.end(self.how, wait=self._kind != "submission")
        if self._kind != "submission":
            self._check(closing)

    def _check(self, closing: Json | None) -> None:
        run = self.scope.place["run"]
        if self._manner.dry_run and closing:
            self._manner.plan = closing["plan"]
        elif closing is None or closing["status"] == "cancelled":
            raise Cancelled(f"run {run} was cancelled")
        elif closing["unobserved"]:
            Job._known(closing["unobserved"]["job"], self.scope)._take(closing["unobserved"])
        elif closing["status"] == "failed":
            raise OarlockError(f"run {run} failed; `oarlock show {run}` says why")


def users_traceback(error: BaseException) -> str:
    """Without Oarlock's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith((_engine.PACKAGE, "<frozen", contextlib.__file__))
    ]
    return "".join(report.format()).rstrip().encode(errors="replace").decode()


def describe(error: Exception, name: str, run: str) -> str:
    if isinstance(error, TaskFailed):
        return str(error)
    lines = [*users_traceback(error)[-16384:].splitlines(), "", f"resume: oarlock resume {run}"]
    return f"{name} raised {type(error).__name__}\n\n" + "\n".join(line and f"  {line}" for line in lines)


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
    run = _Run(workflow, "workflow", manner or Manner())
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
    run = _Run(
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
    run = _Run(task, "workflow", manner or Manner())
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
