"""Runs a workflow's function with placeholders for results, to find its calls without making them."""

import ast
import contextlib
import functools
import itertools
import linecache
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from oarlock import _engine, _task
from oarlock._compile.placeholders import Path, PendingJob, Placeholder
from oarlock._rank.libraries import is_own_directory
from oarlock._task import Runnable, Task
from oarlock._values import pickling

MOST_CALLS = 10_000


class Edge(NamedTuple):
    source: int
    path: Path
    input: str


class Call(NamedTuple):
    task: Task[..., object]
    edges: list[Edge]
    # The calls that the workflow waited for last before it made this one.
    after: list[int]


class _Branch(BaseException):
    pass


def _is_users(frame: types.FrameType) -> bool:
    file = frame.f_code.co_filename
    is_theirs = file.startswith((_engine.PACKAGE, "<", os.path.dirname(os.__file__))) or "-packages/" in file
    return not is_theirs and is_own_directory(os.path.dirname(file))


@functools.cache
def _silent_tests(file: str) -> tuple[list[ast.expr], set[int]]:
    """No object hears of these: the operands of `is`, `match` and the like, and the lines whose failure is caught."""
    operands, guarded = list[ast.expr](), set[int]()
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Compare) and any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            operands += [node.left, *node.comparators]
        elif isinstance(node, ast.Try) and node.handlers:
            guarded.update(range(node.lineno, node.handlers[0].lineno))
        elif isinstance(node, ast.With) and any("suppress(" in ast.unparse(each) for each in node.items):
            guarded.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
        elif isinstance(node, ast.Match):
            operands += node.subject.elts if isinstance(node.subject, ast.Tuple) else [node.subject]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in (
            "hasattr",
            "getattr",
            "type",
            "callable",
        ):
            operands += node.args[:1] if ast.unparse(node.func) != "getattr" or node.args[2:] else []
    return operands, guarded


def _operands_at(frame: types.FrameType) -> Iterator[tuple[ast.expr, bool]]:
    """Each with whether it calls anything."""
    for each in _silent_tests(frame.f_code.co_filename)[0]:
        if each.lineno <= frame.f_lineno <= (each.end_lineno or each.lineno):
            yield each, any(isinstance(node, ast.Call) for node in ast.walk(each))


class Trace:
    """`on_call` is shown each call as it is made, since its arguments may change afterwards."""

    def __init__(
        self, on_call: Callable[[Runnable[..., object], Any, Any], object] = lambda *_: None
    ) -> None:
        self.calls: list[Call] = []
        self.result: list[Edge] = []
        # The line that needs a result's value, which ends the trace.
        self.branched_at: str | None = None
        # The workflow's own code is running, and not ours.
        self.is_armed = False
        self._on_call = on_call
        self._uses: list[tuple[int, Path]] = []
        self._waited: list[int] = []
        self._outer: types.FrameType | None = None

    def _frames(self) -> Iterator[types.FrameType]:
        frame: types.FrameType | None = sys._getframe()
        while frame and frame is not self._outer:
            if _is_users(frame):
                yield frame
            frame = frame.f_back

    def _stop_at(self, frame: types.FrameType | None, line: int) -> NoReturn:
        file = frame.f_code.co_filename if frame else ""
        text = f"{os.path.relpath(file or '.')}, line {line}: {linecache.getline(file, line).strip()}"
        self.branched_at = self.branched_at or text
        raise _Branch

    def branch(self) -> NoReturn:
        frame = next(self._frames(), None)
        self._stop_at(frame, frame.f_lineno if frame else 0)

    def note_use(self, call: int, path: Path) -> None:
        self._uses.append((call, path))

    @contextlib.contextmanager
    def _disarmed(self) -> Iterator[None]:
        was_armed, self.is_armed, watcher = self.is_armed, False, sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            self.is_armed = was_armed
            sys.settrace(watcher)

    def _edges(self, values: Mapping[str, object]) -> list[Edge]:
        """Pickling finds a placeholder wherever it is."""
        edges = []
        for name, value in values.items():
            self._uses = []
            pickling.dumps(value)
            edges += [Edge(call, path, name) for call, path in self._uses]
        return edges

    def _add(self, task: Task[..., object], args: Any, kwargs: Any) -> int:
        if len(self.calls) == MOST_CALLS:
            raise ValueError(f"an export can have {MOST_CALLS} jobs")
        with self._disarmed():
            edges = self._edges({"its function": task.fn, **task._signature.bind(*args, **kwargs).arguments})
            self.calls.append(Call(task, edges, list(self._waited)))
            self._on_call(task, args, kwargs)
        return len(self.calls) - 1

    def wait_for(self, calls: list[int]) -> list[Placeholder]:
        for frame in self._frames():
            is_guarded = frame.f_lineno in _silent_tests(frame.f_code.co_filename)[1]
            if is_guarded or any(has_call for _, has_call in _operands_at(frame)):
                self._stop_at(frame, frame.f_lineno)
        implied = {earlier for call in calls for earlier in self.calls[call].after}
        self._waited = sorted({*self._waited, *calls} - implied)
        return [Placeholder(self, call) for call in calls]

    def call(self, task: Task[..., object], args: Any, kwargs: Any, wait: bool) -> object:
        call = self._add(task, args, kwargs)
        return self.wait_for([call])[0] if wait else PendingJob(self, call)

    def map(self, task: Task[..., object], columns: Iterable[Iterable[object]], shared: Any) -> list[Any]:
        rows = itertools.islice(zip(*columns, strict=False), MOST_CALLS + 1)
        return self.wait_for([self._add(task, row, shared) for row in rows])

    def _watch(self, frame: types.FrameType, event: str, _: object) -> Any:
        if event == "call" and not _is_users(frame):
            return None
        operands = list(_operands_at(frame)) if event in ("line", "opcode") else []
        # A name may be bound on the same line, as in a comprehension.
        frame.f_trace_opcodes = bool(operands)
        for operand, has_call in operands:
            # A call cannot be made twice, so it counts if anything that it is given holds a placeholder.
            for part in (
                (each for each in ast.walk(operand) if isinstance(each, ast.Name)) if has_call else [operand]
            ):
                with contextlib.suppress(Exception):
                    value = eval(
                        compile(ast.Expression(part), "", "eval"), frame.f_globals, dict(frame.f_locals)
                    )
                    with self._disarmed():
                        is_needed = type(value) is Placeholder or (has_call and self._edges({"": value}))
                    if is_needed:
                        self._stop_at(frame, frame.f_lineno)
        return self._watch

    def run(self, target: Any, args: Any, kwargs: Any) -> None:
        self._outer, _task.trace, self.is_armed, result = sys._getframe(), self, True, None
        sys.settrace(self._watch)
        try:
            result = target(*args, **kwargs)
        except _Branch:
            pass
        except Exception as error:
            # A function in C has refused one, or a branch was caught.
            last = [each for each in traceback.walk_tb(error.__traceback__) if _is_users(each[0])][-1:]
            if not (self.branched_at or (last and Placeholder.__name__ in str(error))):
                raise
            with contextlib.suppress(_Branch):
                self._stop_at(*(last[0] if last else (None, 0)))
        finally:
            sys.settrace(None)
            _task.trace, self.is_armed = None, False
        self.result = self._edges({"result": result})
