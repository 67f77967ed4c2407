"""Runs one call through a driver process, so that no async runtime lives in the caller's."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

from oarlock import _engine
from oarlock._call import write_call
from oarlock._errors import OarlockError, TaskFailed
from oarlock._options import Options


def run(options: Options, task: object, args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
    with _memory_file() as call, _memory_file() as answer:
        write_call(call, task, args, kwargs)
        call.seek(0)
        reply = _ask_driver(options, call, answer)
        has_answer = answer.seek(0, os.SEEK_END) > 0
        answer.seek(0)
        match reply["status"]:
            case "succeeded":
                return pickle.load(answer) if has_answer else None
            case "failed":
                failure, cause = reply["failure"], None
                # The report stands without the exception, whose class the caller may lack.
                with contextlib.suppress(Exception):
                    cause = pickle.load(answer)
                raise TaskFailed(
                    reply["report"], failure["kind"], failure["rank"], failure["node"], reply["run"]
                ) from cause
            case "cancelled":
                raise OarlockError(f"{options.name} was cancelled by {signal.Signals(reply['signal']).name}")
            case _:
                raise OarlockError(f"{options.name} cannot run: {reply['message']}")


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("oarlock"), "w+b")


def _ask_driver(options: Options, call: IO[bytes], answer: IO[bytes]) -> Any:
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(None)
        with theirs:
            theirs.setblocking(True)
            fds = [theirs.fileno(), call.fileno(), answer.fileno()]
            command = [sys.executable, "-S", "-P", _engine.__file__, "drive", *map(str, fds)]
            driver = subprocess.Popen(command, pass_fds=fds, start_new_session=True)
        with _signals_go_to(driver), contextlib.suppress(ConnectionError), ours.makefile("rb") as replies:
            ours.sendall(json.dumps(options.request()).encode() + b"\n")
            reply = replies.readline()
            driver.wait()
            if reply:
                return json.loads(reply)
    raise OarlockError(f"{options.name} has no result: its driver died (status {driver.wait()})")


@contextlib.contextmanager
def _signals_go_to(driver: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Ctrl-C and SIGTERM stop the job in stages, and take effect here once its ranks are gone."""
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        driver.send_signal(number)

    # Off the main thread no handler can be set. The driver then stops when this process ends.
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    handled = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, forward) for number in handled}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
