"""`oarlock run` and `oarlock resume`, from where the engine has read their options."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO

from oarlock import _client
from oarlock._errors import Cancelled, DryRunEnds, OarlockError, TaskFailed, Terminated

SUCCESS, FAILED_RUN, WRONG_CALL = 0, 1, 2


class WrongCall(Exception):
    pass


def main(command: str) -> int:
    options = json.loads(command)
    if options["on"]:
        os.environ["OARLOCK_ON"] = options["on"]
    # With either option, standard output is for this command's answer alone.
    out = sys.stdout
    if options["json"] or options["detach"]:
        out = open(os.dup(1), "w")  # noqa: SIM115
        os.dup2(2, 1)
    began: list[str] = []
    try:
        return _run(options, out, began)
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


def _run(options: dict[str, Any], out: TextIO, began: list[str]) -> int:
    """`began` gets the run's id and name."""
    let_go = _detach(out, options["json"]) if options["detach"] else None
    _client.use(_client.driver())
    from oarlock import _calls
    from oarlock._command import loading, output
    from oarlock._run import Manner

    def on_begin(run: str) -> None:
        began[:] = run, target._name
        if let_go:
            let_go(run)

    manner = Manner(
        no_cache=options.get("no_cache", False),
        dry_run=options.get("dry_run", False),
        is_command=True,
        on_begin=on_begin,
    )
    if options["command"] == "resume":
        found = _calls.inspect(options["run"])
        target = loading.origin(found)
        result = _calls.resume(target, found, manner)
    else:
        from oarlock._command import flags

        file, *words = options["words"]
        name = words.pop(0) if words and not words[0].startswith("-") else None
        target = loading.pick(loading.script(file), file, name)
        if flags.wants_help(words):
            print(output.help_text(target, file, name or target._name), file=out)
            return SUCCESS
        inputs = flags.inputs(target, words, options["config"], options["late"])
        try:
            result = _calls.start(target, inputs, manner)
        except DryRunEnds:
            print(output.plan(manner.plan, False, options["json"]), file=out)
            return SUCCESS
    if manner.dry_run:
        print(output.plan(manner.plan, True, options["json"]), file=out)
    elif result is not None and not (options["json"] or options["detach"]):
        print(str(result).encode(out.encoding, "backslashreplace").decode(out.encoding), file=out)
    return SUCCESS


def _detach(out: TextIO, as_json: bool) -> Callable[[str], None]:
    """Returns in a child. The parent stays until that has a run, or has failed to begin one."""
    hear, tell = os.pipe()
    if child := os.fork():
        os.close(tell)
        if run := os.read(hear, 100).decode():
            print(
                json.dumps({"run": run, "status": "running", "result": None, "jobs": []}) if as_json else run,
                file=out,
                flush=True,
            )
        os._exit(SUCCESS if run else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    for_driver, own_output = os.pipe()
    _client.use(_client.Driver(own_output=for_driver))
    os.close(for_driver)

    def let_go(run: str) -> None:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        for source, fd in (nowhere, out.fileno()), (own_output, 1), (own_output, 2):
            os.dup2(source, fd)
        os.write(tell, run.encode())

    return let_go
