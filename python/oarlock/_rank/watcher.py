"""A thread that tells the agent, when asked, whether this rank gets anywhere, and where it is."""

import _thread
import atexit
import contextlib
import faulthandler
import os
import signal
import socket
import sys
import time
from typing import Any

from oarlock import _native
from oarlock._rank import desk

# The agent's `watch/stacks.rs` has the same number.
_DUMP_NOW = 41
# A rank that only polls for something uses less of a CPU than this.
_LEAST_SHARE = 0.02
# How many a `Loader` has given out.
batches = 0
# The agent has told the rank to stop.
is_stopping = False
# A failure of this attempt is followed by another.
may_restart = False


def _seen(*_: object) -> None:
    """Marks a frame, as the trace function that traces nothing. A reference would keep its tensors alive."""


class _Watcher:
    def __init__(self, dump: int, place: dict[str, Any]) -> None:
        self._dump, self._framework = dump, place["engine"]["framework"]
        self._main = _thread.get_ident()
        self._times, self._lines = (0.0, 0.0), dict[int, int]()
        # A thread that is inside PyTorch while Python shuts down aborts the process.
        self._in_torch = _thread.allocate_lock()
        self._pid, self._connection = os.getpid(), desk.connect(place, is_watcher=True)
        atexit.register(self._leave)

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            self._in_torch.acquire(timeout=5)
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.detach()

    def serve(self) -> None:
        # The program's signals must interrupt the program.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {_DUMP_NOW})
        with contextlib.suppress(OSError):
            while questions := self._connection.recv(4096):
                for question in questions.split():
                    if question == b'"stopping"':
                        self._stop()
                    else:
                        desk.send(self._connection, self._answer(question))

    def _stop(self) -> None:
        global is_stopping
        is_stopping = True
        # TensorFlow catches SIGTERM in native code, and then waits ten seconds for its peers.
        if self._framework == "tensorflow" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            os.kill(self._pid, signal.SIGKILL)

    def _answer(self, question: bytes) -> object:
        counts = self._collectives()
        if question == b'"stacks"':
            faulthandler.dump_traceback(self._dump)
            return {"stacks": {"collectives": counts[0] if counts else None}}
        return {
            "pulse": {
                "collectives": sum(counts) if counts else None,
                "milestones": batches + len(sys.modules),
                "is_computing": self._is_computing(),
            }
        }

    def _collectives(self) -> list[int]:
        """How many it has begun in each group that has peers, the default one first."""
        c10d, counts = sys.modules.get("torch.distributed.distributed_c10d"), []
        if c10d and self._in_torch.acquire(blocking=False):
            # The module may be half imported, a group half destroyed, or a backend may not count.
            with contextlib.suppress(Exception):
                for group in [group for group in list(c10d._world.pg_map) if group.size() > 1]:
                    counts.append(group._get_sequence_number_for_group())
            self._in_torch.release()
        return counts

    def _is_computing(self) -> bool:
        """The process has used the CPU, and its main thread is in another call or on another line."""
        used_before, before = self._times
        used, now = self._times = time.process_time(), time.monotonic()
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        # A main thread that waits for others is as busy as they are.
        if self._main in frames and not frames[self._main].f_code.co_filename.endswith("/threading.py"):
            frames = {self._main: frames[self._main]}
        lines, self._lines = self._lines, {thread: frame.f_lineno for thread, frame in frames.items()}
        has_moved = lines != self._lines or any(frame.f_trace is not _seen for frame in frames.values())
        for frame in frames.values():
            frame.f_trace = frame.f_trace or _seen
        return has_moved and used - used_before >= _LEAST_SHARE * (now - before)


def start() -> None:
    dump = _native.memory_file("oarlock-stacks")
    # The agent empties it before each dump.
    dump, unappending = os.open(f"/proc/self/fd/{dump}", os.O_WRONLY | os.O_APPEND), dump
    os.close(unappending)
    faulthandler.register(_DUMP_NOW, dump)
    global may_restart
    may_restart = (place := desk.place())["engine"]["may_restart"]
    if place["engine"]["is_watched"]:
        _thread.start_new_thread(_Watcher(dump, place).serve, ())
