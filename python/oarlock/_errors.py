"""The exceptions that ranks raise to Oarlock, and that Oarlock raises to callers."""

from typing import Literal

FailureKind = Literal[
    "exception", "exit", "signal", "oom", "hang", "timeout", "node_lost", "preempted", "startup"
]


class Fatal(Exception):
    """Raise it in a rank to fail the job without retries."""

    __module__ = "oarlock"


class IgnoreOutputs(Exception):
    """Raise it in a rank to give no result. The result is that of the lowest rank that returned."""

    __module__ = "oarlock"


class OarlockError(Exception):
    """A job could not be run, or gave no result."""

    __module__ = "oarlock"


class Cancelled(OarlockError):
    """A job or a run was cancelled from elsewhere."""

    __module__ = "oarlock"


class Terminated(BaseException):
    """SIGTERM, while a run is open."""


class DryRunEnds(BaseException):
    """A dry run's workflow needs a result that only running a task would give."""


class TaskFailed(OarlockError):
    """A job failed. The message is the failure report, and `__cause__` is the rank's own exception."""

    __module__ = "oarlock"

    def __init__(
        self, report: str, kind: FailureKind, rank: int | None, node: str | None, job_id: str
    ) -> None:
        super().__init__(report, kind, rank, node, job_id)
        self.kind = kind
        self.rank = rank
        self.node = node
        self.job_id = job_id
        self.run_id = job_id.partition("-")[0]

    def __str__(self) -> str:
        return str(self.args[0])
