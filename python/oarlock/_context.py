"""A rank's place in its job."""

import functools
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Context:
    """`workdir` is this rank's own directory. It starts empty in each attempt and goes with the job."""

    rank: int
    world_size: int
    local_rank: int
    node_rank: int
    role: str
    attempt: int
    run_id: str
    job_id: str
    workdir: Path
    _statedir: str = field(repr=False)

    @property
    def statedir(self) -> Path:
        """A directory that all ranks share, and that lasts through the job's attempts and resumes."""
        os.makedirs(self._statedir, exist_ok=True)
        return Path(self._statedir)

    @property
    def is_main(self) -> bool:
        return self.rank == 0


def context() -> Context:
    """This rank's place in its job.

    Outside a job the ids are empty, and the rest is what torchrun's variables say, or rank 0 of 1.
    """
    if given := os.environ.get("OARLOCK_CONTEXT"):
        fields = json.loads(given)
        del fields["engine"]
        os.makedirs(fields["workdir"], exist_ok=True)
        return Context(**{**fields, "workdir": Path(fields["workdir"])})
    return Context(
        rank=int(os.environ.get("RANK", 0)),
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        node_rank=int(os.environ.get("GROUP_RANK", 0)),
        role=os.environ.get("ROLE_NAME", "default"),
        attempt=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
        run_id="",
        job_id="",
        workdir=Path(_own("work").name),
        _statedir=_own("state").name,
    )


@functools.cache
def _own(_purpose: str) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="oarlock-")
