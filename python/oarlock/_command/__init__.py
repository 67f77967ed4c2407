"""The commands that call tasks, from where the engine has read their options."""

import contextlib
import importlib
import json
import os
import signal
import sys
from typing import Any

from oarlock import _client
from oarlock._errors import Cancelled, OarlockError, TaskFailed, Terminated

SUCCESS, FAILED_RUN, WRONG_CALL = 0, 1, 2


class WrongCall(Exception):
    pass


def main(command: str) -> int:
    options: dict[str, Any] = {"detach": False, "json": False} | json.loads(command)
    if options["on"]:
        os.environ["OARLOCK_ON"] = options["on"]
    # Then standard output is for this command's answer alone.
    out = sys.stdout
    if options["json"] or options["detach"] or options["command"] == "compile":
        out = open(os.dup(1), "w")  # noqa: SIM115
        os.dup2(2, 1)
    began: list[str] = []
    try:
        if options["wants_help"]:
            from oarlock._command import loading, usage

            file, name, target, _ = loading.named(options["words"])
            print(usage.text(target, file, name, options["command"]), file=out)
            return SUCCESS
        if options["command"] in ("scale", "compile", "doctor"):
            status: int = importlib.import_module(f"{__name__}.{options['command']}").main(options, out)
            return status
        from oarlock._command import run

        return run.main(options, out, began)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Terminated:
        return 128 + signal.SIGTERM
    except Exception as error:
        from oarlock._run import describe, users_traceback

        if isinstance(error, WrongCall | TaskFailed | Cancelled) or (
            isinstance(error, OarlockError) and not error.__cause__
        ):
            message = str(error)
        elif began:
            message = describe(error, began[1], began[0])
        else:
            message = users_traceback(error).removeprefix("TypeError: ")
        print(
            "error:",
            "".join(each if each.isprintable() or each in "\n\t" else "\ufffd" for each in message),
            file=sys.stderr,
        )
        return FAILED_RUN if began else WRONG_CALL
    finally:
        with contextlib.suppress(OarlockError, BrokenPipeError):
            if began and options["json"] and not (options["detach"] or options.get("dry_run")):
                print(json.dumps(_client.driver().ask("view", run=began[0]), indent=2), file=out)
            out.flush()
