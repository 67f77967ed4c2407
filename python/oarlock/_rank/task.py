"""Runs a task's function in a rank."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import IO

import cloudpickle

from oarlock._call import MissingResult, dump_exception, read_call
from oarlock._context import context
from oarlock._errors import Fatal, IgnoreOutputs
from oarlock._rank import interpreter

_LONGEST_SHOWN_RESULT = 4096


def main() -> None:
    channel, program = interpreter.current
    place = context()

    def path(kind: str, rank: int = place.rank) -> str:
        return os.path.join(program.scratch, f"{kind}-{place.attempt}-{rank}")

    try:
        with open(program.call_file, "rb") as file:
            fn, args, kwargs = read_call(file)
        try:
            result = fn(*args, **kwargs)
        except IgnoreOutputs:
            has_result = False
        else:
            # Once rank 0 has a result, no other will be asked for.
            has_result = place.is_main or not os.path.exists(path("result", 0))
            if has_result and channel.is_ours:
                _save_result(result, path("result"), place.rank)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            with contextlib.suppress(OSError):
                _write(path("exception"), lambda file: file.write(dump_exception(error)))  # noqa: F821
        raise
    channel.send("returned", has_result=has_result)
    _leave_process_group()


def _write(path: str, write: Callable[[IO[bytes]], object]) -> None:
    with open(path + ".part", "wb") as file:
        write(file)
    os.replace(path + ".part", path)


def _save_result(result: object, path: str, rank: int) -> None:
    try:
        _write(path, lambda file: cloudpickle.dump(result, file))
    except OSError:
        raise
    except Exception as error:
        problem = f"the task's result, of type {type(result).__name__}, cannot be pickled"
        if rank == 0:
            # Training again would end the same way.
            raise Fatal(problem) from error
        # Most likely a lower rank's result is the one that counts.
        missing = MissingResult(f"rank {rank}: {problem}: {error}")
        _write(path, lambda file: cloudpickle.dump(missing, file))
    if (text := _small_json(result)) is not None:
        _write(path + ".json", lambda file: file.write(text.encode()))


def _small_json(result: object) -> str | None:
    """What `oarlock show` prints as the result. Stops early on a large one."""
    text = ""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        for piece in json.JSONEncoder(allow_nan=False).iterencode(result):
            if len(text := text + piece) > _LONGEST_SHOWN_RESULT:
                return None
        return text
    return None


def _leave_process_group() -> None:
    """A group that is still open can abort the process while Python shuts down."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
