"""A rank's way to its agent's desk, which any process that has the rank's variables can find."""

import json
import os
import socket
from typing import Any


def place() -> dict[str, Any]:
    """What the agent has told this rank. Outside a job it is empty but for `engine`."""
    given: dict[str, Any] = json.loads(os.environ.get("OARLOCK_CONTEXT") or '{"engine": {}}')
    return given


def connect(given: dict[str, Any], is_watcher: bool) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    connection.connect("\0" + given["engine"]["desk"])
    send(connection, {"attempt": given["attempt"], "rank": given["rank"], "is_watcher": is_watcher})
    return connection


def send(connection: socket.socket, message: object) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
