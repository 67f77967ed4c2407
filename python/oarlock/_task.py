"""The `task` and `workflow` decorators."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack, cast, overload

from oarlock import _annotations
from oarlock._options import Options, TaskOptions

if TYPE_CHECKING:
    from oarlock._compile.trace import Trace
    from oarlock._job import Job

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

# Set while `oarlock run` loads a file, to that file's name.
loading: str | None = None
# Set while `oarlock compile` looks for a workflow's calls.
trace: "Trace | None" = None


class Runnable(Generic[P, R]):
    """What tasks and workflows have in common. `fn` is the bare function."""

    def __init__(self, fn: Callable[P, R], name: str) -> None:
        functools.update_wrapper(cast(Any, self), fn, updated=())
        self.fn = fn
        self._name = name

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return _annotations.signature(self.fn)
        except ValueError:
            return inspect.signature(lambda *args, **kwargs: None)

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        from oarlock._values import hints

        return hints.of_function(self.fn, self._signature)

    def _key_options(self) -> object:
        """Those that can change what another task gets from calling this."""
        return None

    def _get_ready(self) -> None:
        """Has the driver start up while the rest of the SDK is imported."""
        if loading:
            raise RuntimeError(
                f'{loading} calls {self._name} as it is loaded; put that call under `if __name__ == "__main__":`'
            )
        if "oarlock._scope" not in sys.modules and "OARLOCK_CONTEXT" not in os.environ:
            from oarlock._client import driver

            driver()

    def resume(self, run: str) -> R:
        """Goes on with a run of this function, as `oarlock resume` does, and returns its result."""
        self._get_ready()
        from oarlock import _calls
        from oarlock._run import Manner

        found = _calls.inspect(run)
        if found["name"] != self._name:
            raise ValueError(f"run {found['run']} is one of {found['name']}, not of {self._name}")
        return cast(R, _calls.resume(self, found, Manner()))

    def _reduce(self, *settings: object) -> tuple[object, ...]:
        """One that its module exports travels by name, so that its globals are the module's own."""
        module, name = self.fn.__module__, getattr(self.fn, "__qualname__", "")
        exported = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if module != "__main__" and isinstance(exported, Runnable) and exported.fn is self.fn:
            return _exported, (type(self), sys.modules[module], name, *settings)
        return type(self), (self.fn, *settings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self._name}>"


def _exported(kind: Callable[..., object], module: object, name: str, *settings: object) -> object:
    """Stored pickles name this function."""
    return kind(getattr(module, name).fn, *settings)


class Task(Runnable[P, R]):
    """A function that runs as a job when it is called."""

    def __init__(self, fn: Callable[P, R], options: Options) -> None:
        super().__init__(fn, options.name)
        self._options = options

    def _start(self, args: Any, kwargs: Any, wait: bool) -> Any:
        if trace:
            return trace.call(self, args, kwargs, wait)
        self._get_ready()
        from oarlock import _calls, _inputs

        return _calls.run_task(self, _inputs.bind(self, args, kwargs), wait)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, self._start(args, kwargs, wait=True))

    def submit(self, /, *args: Any, **kwargs: Any) -> "Job[R]":
        """Returns a job at once. A `Job` among the arguments stands for its result, unless its hint is `Job`."""
        return cast("Job[R]", self._start(args, kwargs, wait=False))

    def map(self, items: Iterable[Any], /, *more: Iterable[Any], **shared: Any) -> list[R]:
        """Like the built-in `map`, with the jobs side by side. Every job gets the keyword arguments."""
        if trace:
            return trace.map(self, (items, *more), shared)
        self._get_ready()
        from oarlock import _calls

        return _calls.run_map(self, (items, *more), shared)

    def options(self, **options: Unpack[TaskOptions]) -> "Task[P, R]":
        """The same function with other options."""
        return Task(self.fn, _with(self._options, options))

    def _key_options(self) -> object:
        return (
            self._options.parts(),
            repr(self._options.gang),
            repr(self._options.image),
            self._options.resources and self._options.resources.gpu,
        )

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduce(self._options)


class Workflow(Runnable[P, R]):
    """A function that calls tasks. Calling it starts a run, unless it is called within one."""

    def __init__(self, fn: Callable[P, R], name: str, experiment: str | None) -> None:
        super().__init__(fn, name)
        self._experiment = experiment

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if trace:
            return self.fn(*args, **kwargs)
        self._get_ready()
        from oarlock import _calls, _inputs

        return cast(R, _calls.run_workflow(self, _inputs.bind(self, args, kwargs)))

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduce(self._name, self._experiment)


def _with(options: Options, changes: TaskOptions) -> Options:
    known = list(TaskOptions.__annotations__)
    for name in changes:
        if name not in known:
            raise TypeError(f"a task has no option {name!r}; its options are {', '.join(known)}")
    return dataclasses.replace(options, **changes)


def _name_of(fn: object, kind: str) -> str:
    if not callable(fn):
        raise TypeError(f"{kind} takes a function, and options by keyword; got {fn!r}")
    name = str(getattr(fn, "__name__", type(fn).__name__))
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_lazy(fn) for is_lazy in lazy):
        raise TypeError(f"{name} cannot be a {kind}: calling it does not run its body")
    return name


@overload
def task(fn: Callable[P, T], /, **options: Unpack[TaskOptions]) -> Task[P, T]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[Callable[P, T]], Task[P, T]]: ...
def task(
    fn: Callable[P, T] | None = None, /, **options: Unpack[TaskOptions]
) -> Task[P, T] | Callable[[Callable[P, T]], Task[P, T]]:
    """Makes a function a task: calling it runs a job and returns the result.

    Args:
        name: What its jobs are listed under. The function's name by default.
        gang: The processes to run it on. One by default.
        resources: What each node needs. One CPU for each rank by default.
        limits: The most that each node may use, where a cluster enforces that.
        image: What its pods run on Kubernetes: an `Image`, or the name of a ready one that has Oarlock.
        env: Variables for the ranks, set before their interpreter starts.
        retries: How often the whole gang is restarted after a failure.
        cache: Reuse the result of an earlier call with the same inputs, code and libraries.
        version: Part of the cache's key, for a change that Oarlock cannot see.
        timeout: The longest that one attempt may take: seconds, a `timedelta` or text such as "4h".
        stall_timeout: Ends an attempt that has made no progress for this long, and names the rank that it waits for.
        fork: False starts every rank as a fresh interpreter.
    """

    def decorate(fn: Callable[P, T]) -> Task[P, T]:
        if isinstance(fn, Task):
            return fn.options(**options)
        return Task(fn, _with(Options(name=_name_of(fn, "task")), options))

    return decorate if fn is None else decorate(fn)


@overload
def workflow(
    fn: Callable[P, T], /, *, name: str | None = None, experiment: str | None = None
) -> Workflow[P, T]: ...
@overload
def workflow(
    *, name: str | None = None, experiment: str | None = None
) -> Callable[[Callable[P, T]], Workflow[P, T]]: ...
def workflow(
    fn: Callable[P, T] | None = None, /, *, name: str | None = None, experiment: str | None = None
) -> Workflow[P, T] | Callable[[Callable[P, T]], Workflow[P, T]]:
    """Makes a function a workflow: plain Python whose calls of tasks form one run, which can be resumed.

    Args:
        name: What its runs are listed under. The function's name by default.
        experiment: A label that groups runs.
    """
    for option, value in ("name", name), ("experiment", experiment):
        if not isinstance(value, str | None):
            raise TypeError(f"{option} must be a string, not {value!r}")

    def decorate(fn: Callable[P, T]) -> Workflow[P, T]:
        own_name = _name_of(fn, "workflow")
        return Workflow(fn, name or own_name, experiment)

    return decorate if fn is None else decorate(fn)
