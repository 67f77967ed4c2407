"""An interpreter's socket to its agent. Messages are lines of JSON, and may carry descriptors."""

import contextlib
import json
import os
import socket
from typing import Any


class Channel:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        self._owner = os.getpid()
        self._unread = bytearray()
        self._fds: list[list[int]] = []

    def move_to(self, fd: int) -> None:
        """In a fork, which has a socket of its own."""
        for inherited in self._fd, *(fd for fds in self._fds for fd in fds):
            os.close(inherited)
        self._fd, self._owner, self._unread, self._fds = fd, os.getpid(), bytearray(), []

    @property
    def is_ours(self) -> bool:
        """False in the processes that a rank forks."""
        return os.getpid() == self._owner

    def receive(self) -> Any:
        """The next request. Exits if the agent is gone."""
        connection = socket.socket(fileno=self._fd)
        data = bytes(self._unread)
        while b"\n" not in data:
            data, fds, _, _ = socket.recv_fds(connection, 1 << 16, 4)
            if not data:
                os._exit(0)
            self._unread += data
            if fds:
                self._fds.append(fds)
        connection.detach()
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def take_fds(self) -> list[int]:
        """The descriptors of the request that was received last. They arrive ahead of it, in order."""
        fds = self._fds.pop(0)
        for fd in fds:
            os.set_inheritable(fd, False)
        return fds

    def send(self, kind: str, **fields: object) -> None:
        if self.is_ours:
            self.send_from_any_process(kind, **fields)

    def send_from_any_process(self, kind: str, **fields: object) -> None:
        data = json.dumps({kind: fields}, ensure_ascii=False).encode(errors="replace") + b"\n"
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._fd, data) :]
