"""One run from the caller's side: it is begun, and ended however the caller's code ends."""

import atexit
import contextlib
import dataclasses
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

from oarlock import _client, _engine
from oarlock._errors import Cancelled, DryRunEnds, OarlockError, TaskFailed, Terminated
from oarlock._job import Job
from oarlock._scope import Scope
from oarlock._task import Runnable
from oarlock._values.storage import Json

Kind = Literal["workflow", "call", "command", "submission"]


@dataclasses.dataclass
class Manner:
    """How `oarlock run` and `resume` differ from a plain call."""

    resume: str | None = None
    no_cache: bool = False
    dry_run: bool = False
    is_command: bool = False
    # The dry run's job is to become a resource of this operator of Kubeflow's.
    operator: str | None = None
    on_begin: Callable[[str], None] = lambda _: None
    # Filled in by a dry run.
    plan: list[Json] = dataclasses.field(default_factory=list)


def _terminate(_number: int, _frame: FrameType | None) -> None:
    raise Terminated


def _numbers(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if type(value) in (bool, int, float) and abs(value) < 2**63:
            yield prefix + name, value
        elif dataclasses.is_dataclass(type(value)) and prefix.count(".") < 4:
            fields = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
            yield from _numbers(fields, f"{prefix}{name}.")


class Run:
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
            "profile": os.environ.get("OARLOCK_ON") or None,
            "defaults": dict(
                _numbers({each.name: each.default for each in target._signature.parameters.values()})
            ),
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
            export=self._manner.operator,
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
            text = f"{self._target._name} exited: {error.code}"
            # As a program's own signal handler does.
            is_stopped = error.code in (128 + signal.SIGINT, 128 + signal.SIGTERM)
            self.end(
                {"interrupted": signal.SIGTERM}
                if is_stopped
                else {"raised": text}
                if error.code
                else {"returned": None}
            )
            raise
        except Exception as error:
            is_of_job = self._kind != "workflow" and isinstance(error, TaskFailed | Cancelled)
            run, was_cancelled = self.scope.place["run"], False
            with contextlib.suppress(OarlockError):
                closing = self.end(
                    "as_its_job" if is_of_job else {"raised": describe(error, self._target._name, run)}
                )
                was_cancelled = closing is None or closing["status"] == "cancelled"
            # Unless the error says who did it.
            if was_cancelled and not (isinstance(error, Cancelled) and " was cancelled: " in str(error)):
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
