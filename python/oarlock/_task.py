"""The `task` decorator."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar, Unpack, cast, overload

from oarlock._options import Options, TaskOptions

P = ParamSpec("P")
R = TypeVar("R")


class Task(Generic[P, R]):
    """A function that runs as a job when it is called. `fn` is the bare function."""

    def __init__(self, fn: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn
        self._options = options

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        from oarlock._driver import run

        try:
            inspect.signature(self.fn, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._options.name}(): {error}") from None
        return cast(R, run(self._options, self, args, kwargs))

    def options(self, **options: Unpack[TaskOptions]) -> "Task[P, R]":
        """The same function with other options."""
        return Task(self.fn, _with(self._options, options))

    def __reduce__(self) -> tuple[object, ...]:
        """A task that its module exports travels by name, so that its globals are the module's own."""
        module, name = self.fn.__module__, getattr(self.fn, "__qualname__", "")
        exported = getattr(sys.modules.get(module), name, None)
        if module != "__main__" and isinstance(exported, Task) and exported.fn is self.fn:
            return _exported, (sys.modules[module], name, self._options)
        return Task, (self.fn, self._options)

    def __repr__(self) -> str:
        return f"<task {self._options.name}>"


def _exported(module: object, name: str, options: Options) -> Task[..., object]:
    return Task(getattr(module, name).fn, options)


def _with(options: Options, changes: TaskOptions) -> Options:
    known = list(TaskOptions.__annotations__)
    for name in changes:
        if name not in known:
            raise TypeError(f"a task has no option {name!r}; its options are {', '.join(known)}")
    return dataclasses.replace(options, **changes)


@overload
def task(fn: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(
    fn: Callable[P, R] | None = None, /, **options: Unpack[TaskOptions]
) -> Task[P, R] | Callable[[Callable[P, R]], Task[P, R]]:
    """Makes a function a task: calling it runs a job and returns the result.

    Args:
        name: What runs are listed under. The function's name by default.
        gang: The processes to run it on. One by default.
        env: Variables for the ranks, set before their interpreter starts.
        retries: How often the whole gang is restarted after a failure.
        timeout: The longest that one attempt may take: seconds, a `timedelta` or text such as "4h".
        fork: False starts every rank as a fresh interpreter.
    """

    def decorate(fn: Callable[P, R]) -> Task[P, R]:
        if isinstance(fn, Task):
            return fn.options(**options)
        if not callable(fn):
            raise TypeError(f"task takes a function, and options by keyword; got {fn!r}")
        lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_lazy(fn) for is_lazy in lazy):
            raise TypeError(f"{fn.__name__} cannot be a task: calling it does not run its body")
        return Task(fn, _with(Options(name=getattr(fn, "__name__", type(fn).__name__)), options))

    return decorate if fn is None else decorate(fn)
