"""A handle on a job, from the process that submitted it or from any other that has the store."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from oarlock._errors import Cancelled, DryRunEnds, OarlockError, TaskFailed

if TYPE_CHECKING:
    from oarlock._client import Driver
    from oarlock._metrics import Curve
    from oarlock._scope import Scope

R = TypeVar("R", covariant=True)
Status = Literal["pending", "running", "succeeded", "failed", "cancelled"]


class Job(Generic[R]):
    """`id` is a job's id, a start of it that is unique, or the id of a run that is one job."""

    __module__ = "oarlock"

    # The hint of its task's result, where that is known.
    _returns: Any = Any
    _scope: "Scope | None" = None
    # It was submitted outside a workflow, by this process.
    _is_lone = False

    def __init__(self, id: str) -> None:
        if not isinstance(id, str):
            raise TypeError(f"Job takes an id as a string, not {id!r}")
        self.id: str = self._driver.ask("find", query=id)

    @classmethod
    def _known(cls, id: str, scope: "Scope | None" = None, returns: Any = Any) -> "Job[Any]":
        job = cls.__new__(cls)
        job.id, job._scope, job._returns = id, scope, returns
        return job

    def _place(self) -> "Scope | None":
        from oarlock._scope import current

        return self._scope if self._scope and self._scope.pid == os.getpid() else current()

    @property
    def _driver(self) -> "Driver":
        from oarlock._client import driver

        scope = self._place()
        return scope.driver if scope and (not self._is_lone or scope.driver.is_running) else driver()

    @property
    def _waiter(self) -> str | None:
        scope = self._place()
        return scope.place["parent"] if scope else None

    @property
    def status(self) -> Status:
        if self._scope and self._scope.is_dry:
            return self.wait()
        status: Status = self._driver.ask("status", job=self.id, waiter=self._waiter)
        return status

    def _ending(self, with_value: bool) -> Any:
        try:
            return self._driver.ask("wait", jobs=[self.id], waiter=self._waiter, values=with_value)[0]
        except KeyboardInterrupt:
            # A second Ctrl-C kills the ranks at once.
            while self._is_lone:
                with contextlib.suppress(KeyboardInterrupt):
                    self._driver.ask("cancel", jobs=[self.id], signal=signal.SIGINT)
                    break
            raise

    def wait(self) -> Status:
        """Waits until the job has ended, and returns how. A failure that was seen so does not fail the run."""
        status: Status = self._ending(with_value=False)["status"]
        if status == "pending":
            raise DryRunEnds
        return status

    def result(self) -> R:
        """Waits for the job. Raises `TaskFailed` if it failed, and `Cancelled` if it was."""
        if "_result" not in vars(self):
            self._result: R = self._take(self._ending(with_value=True))
        return self._result

    def _take(self, ending: Any) -> Any:
        from oarlock._values.decode import decode
        from oarlock._values.storage import Storage

        scope, run = self._place(), self.id.partition("-")[0]
        storage = scope.storage if scope else Storage(self._driver, run)
        if ending["refusal"]:
            raise OarlockError(ending["refusal"])
        match ending["status"]:
            case "succeeded":
                if scope:
                    scope.note(ending["uses"])
                return decode(ending["value"], storage)
            case "failed":
                failure, cause = ending["failure"], None
                # The report stands without the exception, whose class the caller may lack.
                with contextlib.suppress(Exception):
                    cause = decode(ending["value"], storage)
                raise TaskFailed(
                    ending["report"], failure["kind"], failure["rank"], failure["node"], ending["job"]
                ) from (cause if isinstance(cause, BaseException) else None)
            case "cancelled":
                raise Cancelled(ending["report"] or f"job {self.id} of {ending['task']} was cancelled")
        raise DryRunEnds

    @overload
    def logs(self, follow: Literal[False] = False) -> str: ...
    @overload
    def logs(self, follow: Literal[True]) -> Iterator[str]: ...
    def logs(self, follow: bool = False) -> str | Iterator[str]:
        """What its ranks have written. With `follow`, its lines as they come, until it has ended."""
        self._driver.ask("status", job=self.id, waiter=self._waiter if follow else None)
        self._driver.ask("flush", job=self.id)
        lines = self._log_lines(follow)
        return (line.removesuffix("\n") for line in lines) if follow else "".join(lines)

    def _log_lines(self, follow: bool) -> Iterator[str]:
        import subprocess

        from oarlock import _engine

        command = _engine.command("logs", self.id, *["--follow"] * follow)
        variables = {**os.environ, "OARLOCK_STORE": self._driver.address["store"], "OARLOCK_ON": ""}
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as reader:
            assert reader.stdout
            assert reader.stderr
            try:
                yield from (line.decode(errors="replace") for line in reader.stdout)
                if reader.wait():
                    raise OarlockError(
                        reader.stderr.read().decode(errors="replace").strip().removeprefix("error: ")
                    )
            finally:
                reader.kill()

    def metrics(self, rank: int | None = None, system: bool = False) -> dict[str, "Curve"]:
        """What it has logged so far, by name: each from `rank`, or from the lowest that logged it.

        With `system`, also what Oarlock has measured of that rank.
        """
        from oarlock._metrics import Curve

        if rank is not None and (type(rank) is not int or not 0 <= rank < 2**32):
            raise ValueError(f"rank must be a whole number from 0, not {rank!r}")
        return {
            each["name"]: Curve(each["steps"], list(map(float, each["values"])), each["times"], each["rank"])
            for each in self._driver.ask("metrics", job=self.id, rank=rank, system=bool(system))
        }

    def cancel(self) -> None:
        """Stops the job in stages, and returns once it has ended. The jobs that it submitted go on."""
        self._driver.ask("cancel", jobs=[self.id], signal=signal.SIGTERM)

    def delete(self) -> None:
        """Cancels the job if it still runs, and removes it and its logs. `oarlock gc` then frees its values."""
        self._driver.ask("delete", job=self.id)

    def __reduce__(self) -> tuple[object, ...]:
        return Job._known, (self.id,)

    def __copy__(self) -> "Job[R]":
        return Job._known(self.id, self._scope, self._returns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Job({self.id!r})"


def results(jobs: list[Job[Any]]) -> list[Any]:
    """Waits for all of one submission's jobs, and then raises for the first that did not succeed."""
    endings = jobs[0]._driver.ask("wait", jobs=[job.id for job in jobs], waiter=jobs[0]._waiter, values=True)
    return [job._take(ending) for job, ending in zip(jobs, endings, strict=True)]
