"""Forks a copy of this interpreter that has nothing in common with its siblings but its imports."""

import multiprocessing
import os
import sys
import threading
import warnings

from oarlock import _native
from oarlock._rank.channel import Channel
from oarlock._rank.shelf import Shelf

# A Unix socket's path holds 108 bytes, and `multiprocessing` adds up to 25 to its directory's.
_LONGEST_SOCKET_DIRECTORY = 80


def quietly() -> int:
    """`os.fork` without its warning about threads, which `preload` has checked for."""
    with warnings.catch_warnings(action="ignore"):
        return os.fork()


def fork(channel: Channel, socket: int, shelf: Shelf) -> None:
    """Returns in the server and in the copy, which serves `socket` from then on."""
    # The agent inherits an orphan, and so sees its end whatever becomes of the server.
    if not _native.fork_orphan():
        os.close(socket)
        return
    channel.move_to(socket)
    channel.send("forked", pid=os.getpid())
    _renew(shelf)


def _renew(shelf: Shelf) -> None:
    """Gives the copy what a new process would have drawn for itself. `random` does so on its own."""
    if numpy_random := shelf.module("numpy.random"):
        numpy_random.seed()
    if torch := shelf.module("torch"):
        torch.default_generator.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    if sys.version_info < (3, 14):
        threading.main_thread()._set_native_id()  # type: ignore[attr-defined]


def keep_sockets_in(scratch: str) -> None:
    """A killed rank cannot remove the sockets that its loader workers use, so they go with the job."""
    if len(os.fsencode(scratch)) <= _LONGEST_SOCKET_DIRECTORY:
        multiprocessing.current_process()._config["tempdir"] = scratch  # type: ignore[attr-defined]
