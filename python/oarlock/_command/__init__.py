"""The commands that call tasks, from where the engine has read their options."""

import contextlib
import importlib
import json
import os
import signal
import sys
from typing import Any, TextIO

from oarlock import _client
from oarlock._command import detach
from oarlock._errors import Cancelled, DryRunEnds, OarlockError, TaskFailed, Terminated

SUCCESS, FAILED_RUN, WRONG_CALL = 0, 1, 2


class WrongCall(Exception):
    pass


def main(command: str) -> int:
    options = json.loads(command)
    if options["command"] in ("scale", "compile"):
        options |= importlib.import_module(f"{__name__}.{options['command']}").options(options["words"])
    options.setdefault("detach", False)
    if options["on"]:
        os.environ["OARLOCK_ON"] = options["on"]
    # Then standard output is for this command's answer alone.
    out = sys.stdout
    if options["json"] or options["detach"] or options["command"] == "compile":
        out = open(os.dup(1), "w")  # noqa: SIM115
        os.dup2(2, 1)
    began: list[str] = []
    try:
        if options["command"] in ("scale", "compile", "doctor"):
            if options.get("needs_driver", True):
                _client.use(_client.driver())
            status: int = importlib.import_module(f"{__name__}.{options['command']}").main(options, out)
            return status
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
    let_go = None
    if options["detach"]:
        let_go = (detach.to_cluster if options["queues"] else detach.here)(out, options["json"])
    elif options["command"] == "resume" and (sources := os.environ.get("OARLOCK_SOURCES")):
        let_go = detach.on_cluster(sources)
    _client.use(_client.driver())
    from oarlock import _calls
    from oarlock._command import loading, output
    from oarlock._run import Manner
    from oarlock._task import Task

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
        if options["queues"] and isinstance(target, Task):
            # A lone job needs no second one to watch it.
            job = _calls.run_task(target, inputs, False, Manner(no_cache=manner.no_cache))
            _client.driver().settle()
            if job.status == "failed":
                job.result()
            detach.announce(job.id.partition("-")[0], out, options["json"])
            return SUCCESS
        try:
            result = _calls.start(target, inputs, manner)
        except DryRunEnds:
            output.print_plan(manner.plan, False, options["json"], out)
            return SUCCESS
    if manner.dry_run:
        output.print_plan(manner.plan, True, options["json"], out)
    elif result is not None and not (options["json"] or options["detach"]):
        print(str(result).encode(out.encoding, "backslashreplace").decode(out.encoding), file=out)
    return SUCCESS
