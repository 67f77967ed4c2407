"""This process's line to its driver. The driver is a process of its own, so no async runtime lives in ours.

Each thread has a connection, on which it asks and then waits for the reply. The other half is the
driver's `session/protocol.rs`.
"""

import codecs
import contextlib
import functools
import json
import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from typing import Any

from oarlock import _engine, _native
from oarlock._errors import OarlockError

# A driver reads these once, so a change to one of them calls for a new driver.
_DRIVERS_VARIABLES = (b"OARLOCK_", b"AWS_", b"CUDA_VISIBLE_DEVICES", b"HOME", b"TMPDIR", b"XDG_CACHE_HOME")


class _Connection:
    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        self.socket = connected
        self._unread = bytearray()
        _connections.add(self)

    def __del__(self) -> None:
        self.socket.close()

    def receive(self, relay: "_Relay | None") -> Any:
        while not self._unread.endswith(b"\n"):
            if relay:
                relay.pass_on_until_readable(self.socket)
            if not (data := self.socket.recv(1 << 20)):
                raise ConnectionResetError
            self._unread += data
        answer, self._unread = json.loads(self._unread), bytearray()
        if "error" in answer:
            raise OarlockError(answer["error"])
        return answer["reply"]


class _Relay:
    """Brings the driver's output to a `sys.stdout` and `sys.stderr` that are not files, as in a notebook."""

    def __init__(self) -> None:
        pairs = socket.socketpair(), socket.socketpair()
        self.theirs = [theirs for _, theirs in pairs]
        self._ours = [_Connection(ours) for ours, _ in pairs]
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in pairs]
        self._lock = threading.Lock()

    def pass_on_until_readable(self, connection: socket.socket) -> None:
        waiting = select.poll()
        for each in connection, *(ours.socket for ours in self._ours):
            waiting.register(each, select.POLLIN)
        while True:
            is_readable = connection.fileno() in dict(waiting.poll())
            with self._lock:
                for ours, decoder, stream in zip(
                    self._ours, self._decoders, (sys.stdout, sys.stderr), strict=True
                ):
                    with contextlib.suppress(BlockingIOError):
                        text = decoder.decode(ours.socket.recv(1 << 22, socket.MSG_DONTWAIT))
                        print(text, end="", file=stream, flush=True)
            if is_readable:
                return


class Driver:
    """The driver goes on without us, once this object or this process is gone, until its jobs have ended."""

    def __init__(
        self, address: dict[str, str] | None = None, own_output: int | None = None, store: str | None = None
    ) -> None:
        """A rank has the `address` of the driver that started it, and a launched script only its job's `store`."""
        self.variables = variables()
        self._address = address
        self._is_pinned = address is not None
        self._process: subprocess.Popen[bytes] | None = None
        self._relay: _Relay | None = None
        self._threads = threading.local()
        self._lock = threading.Lock()
        if address is None:
            chosen = {b"OARLOCK_STORE": os.fsencode(store), b"OARLOCK_ON": b"local"} if store else {}
            self._start(own_output, self.variables | chosen if store else None)

    def _start(self, own_output: int | None, env: dict[bytes, bytes] | None) -> None:
        self._surroundings = _surroundings()
        ours, theirs = socket.socketpair()
        streams: list[Any] = [None, None]
        if own_output is not None:
            streams = [subprocess.DEVNULL] * 2
        elif _is_redirected():
            self._relay = _Relay()
            streams = self._relay.theirs
        fds = [theirs.fileno(), *([] if own_output is None else [own_output])]
        within = ["--within", self._address["scratch"]] if self._address else []
        with theirs:
            self._process = subprocess.Popen(
                _engine.command("drive", *map(str, fds), *within),
                stdout=streams[0],
                stderr=streams[1],
                env=env,
                pass_fds=fds,
                start_new_session=True,
            )
        for stream in self._relay.theirs if self._relay else ():
            stream.close()
        # Kept, since Python warns of a child that is still running when its object goes.
        _processes[:] = [process for process in _processes if process.poll() is None] + [self._process]
        self._lifeline, self._address = _Connection(ours), None

    @property
    def address(self) -> dict[str, str]:
        """Waits for the driver to start."""
        with self._lock:
            if self._address is None:
                try:
                    self._address = self._lifeline.receive(self._relay)
                except ConnectionError:
                    raise OarlockError("Oarlock's driver did not start") from None
            return self._address

    @functools.cached_property
    def blobs(self) -> _native.Blobs:
        return _native.Blobs(self.address["blobs"])

    @property
    def is_running(self) -> bool:
        return self._process is None or (self._lifeline.socket.fileno() >= 0 and self._process.poll() is None)

    @property
    def is_usable(self) -> bool:
        return self._is_pinned or (self.is_running and self._surroundings == _surroundings())

    def _connect(self) -> _Connection:
        connection = _Connection(socket.socket(socket.AF_UNIX))
        # A socket's path may be only 107 bytes long.
        directory = os.open(self.address["scratch"], os.O_PATH)
        try:
            connection.socket.connect(f"/proc/self/fd/{directory}/driver")
        finally:
            os.close(directory)
        return connection

    def ask(self, request: str, **fields: object) -> Any:
        try:
            line = json.dumps({request: fields}, ensure_ascii=False).encode() + b"\n"
        except UnicodeEncodeError as error:
            text = error.object[max(error.start - 30, 0) : error.end]
            raise OarlockError(f"a name, a path or a variable is not UTF-8: {text!a}") from None
        for stream in sys.stdout, sys.stderr:
            if stream and not stream.closed:
                stream.flush()
        try:
            # It is put back only with its reply read. Dropping it tells the driver that we no longer wait.
            connection = vars(self._threads).pop(str(os.getpid()), None) or self._connect()
            try:
                connection.socket.sendall(line, socket.MSG_NOSIGNAL)
                reply = connection.receive(self._relay)
            except BaseException:
                connection.socket.close()
                raise
            vars(self._threads)[str(os.getpid())] = connection
            return reply
        except (ConnectionError, FileNotFoundError):
            if self._process:
                raise OarlockError(
                    "the driver died; its running jobs go on, and `oarlock resume` picks them up"
                ) from None
        with self._lock:
            # A job needs nobody watching, so a rank that has lost its driver starts another.
            if self._process is None and self._address:
                # Its agent's variables are those of the job, without the task's and the rank's own.
                agent = json.loads(self.variables[b"OARLOCK_CONTEXT"])["engine"]["agent"]
                env = first_variables(agent)
                self._start(None, env | {b"OARLOCK_STORE": os.fsencode(self._address["store"])})
        return self.ask(request, **fields)

    def settle(self) -> None:
        """Before this process ends: a rank's own driver goes with the rank."""
        if self._process:
            self.ask("settle")

    def close(self) -> None:
        """Waits a moment for a driver that has no more jobs, so that nothing of it is left when we are."""
        if self._process:
            self._lifeline.socket.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)


def variables() -> dict[bytes, bytes]:
    """A copy of the environment, at a hundredth of the cost of `dict(os.environ)`."""
    return dict(vars(os.environ)["_data"])


def first_variables(process: int | str) -> dict[bytes, bytes]:
    """As they were when it started."""
    with open(f"/proc/{process}/environ", "rb") as file:
        return dict(each.split(b"=", 1) for each in file.read().split(b"\0") if b"=" in each)


def _is_redirected() -> bool:
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__


def _surroundings() -> object:
    its_own = {name: value for name, value in variables().items() if name.startswith(_DRIVERS_VARIABLES)}
    streams = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in (1, 2)]
    return os.getcwd(), its_own, _is_redirected() or streams


_connections: "weakref.WeakSet[_Connection]" = weakref.WeakSet()
_processes: "list[subprocess.Popen[bytes]]" = []
_current: Driver | None = None
_choosing = threading.Lock()


def driver() -> Driver:
    """The driver for a new run. It is the last one's where that suits, with its warm fork servers."""
    global _current
    with _choosing:
        if _current is None or not _current.is_usable:
            _current = Driver()
        return _current


def use(chosen: Driver) -> None:
    """For all of this process's runs, whatever changes around it."""
    global _current
    _current, chosen._is_pinned = chosen, True


def _forget_in_fork() -> None:
    """A fork that held our sockets open would hide our death from the driver."""
    global _current, _choosing
    for connection in _connections:
        connection.socket.close()
    _current, _choosing = (_current if _current and _current._process is None else None), threading.Lock()


os.register_at_fork(after_in_child=_forget_in_fork)
