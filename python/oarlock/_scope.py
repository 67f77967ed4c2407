"""Where calls are made: in a run's own function, or in a rank of one of its jobs."""

import collections
import contextvars
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock import _client, _native
from oarlock._code import variables
from oarlock._code.parcel import Code, Project
from oarlock._inputs import Inputs, Stored, store
from oarlock._job import Job
from oarlock._rank.reads import place_of
from oarlock._task import Task
from oarlock._values import frameworks
from oarlock._values.contents import Contents
from oarlock._values.digest import digest_of
from oarlock._values.storage import Json, Storage

_BATCH = 256
# A file's time may lag the clock by this much.
_CLOCK_TICK = 0.01


class Prepared(NamedTuple):
    task: Task[..., object]
    code: Code
    calls: Sequence[Inputs]
    stored: list[Stored]


class Scope:
    """`place` is the driver's `Scope`: the run, its generation, and the job that calls, if one does."""

    def __init__(
        self, driver: _client.Driver, place: Json, is_dry: bool = False, files: dict[str, bytes] | None = None
    ) -> None:
        self.driver = driver
        self.place = place
        self.is_dry = is_dry
        # A dry run's batch script can be submitted, and then needs its inputs.
        self.storage = Storage(
            driver, place["parent"] or place["run"], is_dry and not driver.address["queues"]
        )
        self.pid = os.getpid()
        # In a rank: what its job depends on through the jobs that it calls.
        self.uses: dict[str, dict[str, str]] = {}
        self._began = time.time()
        self.thread = threading.current_thread()
        self._files = files
        self._project: Project | None = None
        self._counts: collections.Counter[str] = collections.Counter()
        self._written: set[str] = set()
        self._lock = threading.RLock()

    @property
    def project(self) -> Project:
        with self._lock:
            self._project = self._project or Project(self.storage, self._files)
            return self._project

    def note(self, uses: dict[str, dict[str, str]]) -> None:
        for kind, used in uses.items():
            known = self.uses.setdefault(kind, {})
            # A name may come to mean another model while the job runs, and the cache must go by the first.
            known.update({name: used[name] for name in used if kind != "models" or name not in known})

    def _note_files(self, contents: Contents) -> None:
        """Those that the job has neither been given nor written."""
        given = self.driver.address["blobs"]
        for data in contents.data:
            if (
                not data.is_remote
                and not data.location.startswith(given)
                and os.path.getmtime(data) < self._began - _CLOCK_TICK
            ):
                self.note({"files": {place_of(data): _native.fingerprint(data.location)}})

    def prepare(self, task: Task[..., object], calls: Sequence[Inputs]) -> Prepared:
        """Fails for anything that cannot travel, and starts nothing."""
        contents = Contents(self.storage)
        stored = [store(inputs, task, contents) for inputs in calls]
        if self.place["parent"]:
            self._note_files(contents)
        with self._lock:
            # First, so that the snapshot has all that the inputs need.
            for each in stored:
                self.project.reach(each.uses)
            return Prepared(task, self.project.pack(task), calls, stored)

    def _job_id(self, name: str, *digests: str) -> str:
        """A call is known by its parent, its task's name, its inputs, and how many such calls came before."""
        call = repr(((self.place["parent"] or "").partition("-")[2], name, digests))
        self._counts[call] += 1
        return f"{self.place['run']}-{digest_of(f'{call} {self._counts[call]}')[:16]}"

    def _write(self, code: Code) -> list[str]:
        """The task's own file comes last."""
        directory = f"{self.driver.address['code']}/{self.place['run']}.{self.place['generation']}"
        for name, data in code.files.items():
            if (path := f"{directory}/{name}") not in self._written:
                # A task's `env` is in there.
                os.makedirs(directory, 0o700, exist_ok=True)
                # Several ranks may write it at once.
                with open(f"{path}.{os.urandom(4).hex()}", "wb") as file:
                    file.write(data)
                os.replace(file.name, path)
                self._written.add(path)
        return [f"{directory}/{name}" for name in code.files]

    def _variables(self, code: Code) -> tuple[dict[str, str], list[str]]:
        """Those that ranks are to get on top of what they have anyway, and those that they are to lose."""
        before, now = self.driver.variables, _client.variables()
        if not self.driver.address["in_pods"]:
            changed = {os.fsdecode(name): os.fsdecode(value) for name, value in now.items() - before.items()}
            return changed, sorted(map(os.fsdecode, before.keys() - now.keys()))
        before = before if self.place["parent"] else _client.first_variables("self")
        # A notebook's source is in the task's own file alone.
        words = self.project.words | variables.quoted([*code.files.values()][-1])
        return variables.for_pods(before, words, self.driver.address["pod_variables"]), []

    def submit(self, prepared: Prepared) -> list[Job[Any]]:
        task, code, calls = prepared.task, prepared.code, list[Json]()
        with self._lock:
            in_pods, files = bool(self.driver.address["in_pods"]), self._write(code)
            changed, unset = self._variables(code)
            definition = task._options.request(in_pods) | {
                "env": changed | frameworks.variables() | dict(task._options.env),
                "parts": {f"env {name}": value for name, value in frameworks.variables().items()}
                | code.parts,
                "code": files[-1],
                "files": files,
                "setting": {
                    "directory": os.getcwd(),
                    "path": list(map(os.fspath, sys.path)),
                    "unset": unset,
                },
            }
            for inputs, stored in zip(prepared.calls, prepared.stored, strict=True):
                reach = self.project.reach(stored.uses)
                calls.append(
                    {
                        "job": self._job_id(task._name, stored.value["digest"], code.closure),
                        "inputs": stored.value,
                        "parts": reach.parts | stored.parts,
                        "after": stored.after,
                        "for_ranks": {
                            "positional": inputs.positional,
                            "reached": reach.names,
                            "python": code.parts["Python"],
                        },
                    }
                )
        for start in range(0, len(calls), _BATCH):
            self.driver.ask("submit", scope=self.place, task=definition, calls=calls[start : start + _BATCH])
        return [Job._known(call["job"], self, task._hints.get("return", Any)) for call in calls]


# The workflow that this thread is in, those of all threads, and the job whose rank this process is.
of_thread: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("oarlock_scope", default=None)
of_workflows: list[Scope] = []
of_rank: Scope | None = None


def current(is_workflow: bool = False) -> Scope | None:
    """A thread that a workflow has started belongs to it, unless several workflows could have.

    Workflows that a program starts from threads of its own are runs of their own.
    """
    scope = of_thread.get() or of_rank
    if (
        scope is None
        and len(of_workflows) == 1
        and (not is_workflow or of_workflows[0].thread is threading.main_thread())
    ):
        scope = of_workflows[0]
    # A fork would count its calls apart from its parent's.
    return scope if scope and scope.pid == os.getpid() else None


def any_storage() -> Storage:
    scope = of_rank or current()
    return scope.storage if scope else Storage(_client.driver(), os.urandom(6).hex())
