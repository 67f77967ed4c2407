"""Who holds snapshots and stores them: the rank's agent, or the process itself where it has none."""

import enum
import json
import mmap
import os
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

from oarlock import _native
from oarlock._context import context
from oarlock._rank import desk
from oarlock.torch import _group

Json = dict[str, Any]


class Word(enum.IntEnum):
    """Of the page that a rank shares with its agent. `keeper/page.rs` has the same order."""

    WIND_UP = 0
    FAILURES = 1
    FIRST_STEP = 2
    LAST_STEP = 3
    BEGAN = 4
    ENDED = 5
    SAVING = 6
    SNAPSHOTS = 7
    RESTORED_FROM = 8


def _mapped(path: str) -> memoryview:
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE))


def _is_unhandled(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_DFL


class Agent:
    """The other half is the agent's `keeper/requests.rs`."""

    def __init__(self, series: str) -> None:
        self._series, place = series, desk.place()
        self.node = place["engine"]["desk"]
        self._connection = desk.connect(place, is_watcher=False)
        self._replies = self._connection.makefile("rb")
        self._slots: dict[tuple[str, int], memoryview] = {}
        opened = self._ask("open", series=series)
        self.words = _mapped(opened["page"]).cast("Q")
        self.seconds_per_failure: float | None = opened["seconds_per_failure"]
        agent = int.from_bytes(
            self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4], sys.byteorder
        )
        for number in filter(_is_unhandled, (signal.SIGUSR1, signal.SIGTERM) if agent else ()):
            _native.pass_warnings_on(number, agent)

    def __del__(self) -> None:
        for each in filter(None, map(vars(self).get, ("_replies", "_connection"))):
            each.close()

    def _ask(self, request: str, **fields: object) -> Any:
        desk.send(self._connection, {request: fields})
        answer = json.loads(self._replies.readline() or '{"error": "the agent is gone", "is_damage": false}')
        if "error" in answer:
            raise (ValueError if answer["is_damage"] else OSError)(answer["error"])
        return answer["reply"]

    def newest(self, after: int) -> tuple[Json | None, int]:
        """The newest complete snapshot in memory, once that is `after` at least, and the highest index in use."""
        found = self._ask("newest", series=self._series, after=after)
        return found["newest"], found["taken"]

    def listing(self) -> Json:
        return self._ask("list", series=self._series)  # type: ignore[no-any-return]

    def fetch(self, manifest: Json, part: int) -> str:
        """Raises ValueError if it is damaged."""
        return self._ask("fetch", series=self._series, manifest=manifest, rank=part)  # type: ignore[no-any-return]

    def memory(self, size: int) -> tuple[memoryview, bool]:
        """With whether it is new to this process."""
        found = self._ask("slot", series=self._series, size=size)
        slots = [(path, size) for path, size in found["slots"]]
        self._slots = {slot: self._slots[slot] for slot in slots if slot in self._slots}
        if is_new := (free := slots[found["free"]]) not in self._slots:
            self._slots[free] = _mapped(free[0])
        return self._slots[free], is_new

    def captured(self, snapshot: Json, length: int) -> None:
        self._ask("captured", snapshot=snapshot | {"series": self._series}, len=length)

    def wait(self, index: int) -> Json:
        return self._ask("wait", series=self._series, index=index)  # type: ignore[no-any-return]

    def park(self) -> NoReturn:
        self._ask("park")
        sys.exit(128 + signal.SIGTERM)


class Alone:
    """It writes each snapshot at once."""

    seconds_per_failure = None

    def __init__(self, series: str) -> None:
        if "://" in series:
            raise ValueError(f"{series} needs a job: start this with `oarlock launch`, or give a directory")
        if series.isdigit():
            if _group.world_size() > 1:
                raise ValueError(
                    "there is no job for the checkpoints to belong to; give a path, or use `oarlock launch`"
                )
            print(
                "oarlock: this Checkpointer has no job and no path, so its checkpoints go with the process",
                file=sys.stderr,
            )
            series = os.path.join(context().workdir, f"checkpoints-{series}")
        self.node = socket.gethostname()
        self._series, self._shelf, self._memory = series, _native.Shelf(series), memoryview(b"")
        self.words = memoryview(bytearray(8 * len(Word))).cast("Q")
        if _is_unhandled(signal.SIGUSR1) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR1, lambda *_, words=self.words: words.__setitem__(Word.WIND_UP, 1))

    def newest(self, after: int) -> tuple[Json | None, int]:
        return None, after

    def listing(self) -> Json:
        return json.loads(self._shelf.listing())  # type: ignore[no-any-return]

    def fetch(self, manifest: Json, part: int) -> str:
        return str(self._shelf.fetch(json.dumps(manifest), part))

    def memory(self, size: int) -> tuple[memoryview, bool]:
        if is_new := len(self._memory) < size:
            self._memory = memoryview(
                mmap.mmap(-1, size + size // 64, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
            )
        return self._memory, is_new

    def captured(self, snapshot: Json, length: int) -> None:
        parts = _group.together(self._shelf.write, snapshot["index"], _group.rank(), self._memory[:length])
        described = json.dumps(snapshot | {"series": self._series})
        _group.by_main(self._shelf.commit, described, f"[{','.join(parts)}]")

    def wait(self, index: int) -> Json:
        return {"is_durable": True, "failures": 0}

    def park(self) -> NoReturn:
        sys.exit(128 + signal.SIGUSR1)


Keeper = Agent | Alone
