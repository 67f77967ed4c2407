"""Serves the agent's requests until this process is to be a rank."""

import atexit
import gc
import json
import logging
import os
import sys
from typing import Any

from oarlock._rank import fork, leaving, report, submitted, watcher
from oarlock._rank.channel import Channel
from oarlock._rank.imports import Importer
from oarlock._rank.libraries import origin_of
from oarlock._rank.predict import predict
from oarlock._rank.preload import preload
from oarlock._rank.program import Program
from oarlock._rank.shelf import Shelf

# Set once this process is a rank.
current: Channel
brief: str


def serve() -> None:
    boot = json.loads(os.environ.pop("OARLOCK_BOOT"))
    if boot["had_pythonpath"]:
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(":")[2]
    else:
        del os.environ["PYTHONPATH"]
    channel = Channel(boot["fd"])
    if boot["sources"]:
        submitted.install(boot["sources"])
    if boot["kind"] == "script" and sys.argv[0] == "-c":
        del sys.argv[0], sys.orig_argv[2:4]
    if boot["keeps_path"]:
        boot["path"] += [entry for entry in sys.path if entry not in boot["path"]]
    program = Program(boot["kind"], boot["path"])
    if program.kind == "task":
        # Once here, and not in each fork.
        import oarlock._rank.task  # noqa: F401

    gc.freeze()
    gc.enable()
    report.install(channel)
    fork.keep_sockets_in(boot["scratch"])
    atexit.register(at_exit)
    shelf = Shelf()
    importer = Importer(shelf)
    startup_path, sys.path[:] = list(sys.path), program.path

    while True:
        request = channel.receive()
        match request["request"]:
            case "predict":
                steps, reason, reaches = predict(program, request["code"])
                channel.send(
                    "predicted", steps=[step.to_wire() for step in steps], reason=reason, reaches=reaches
                )
            case "preload":
                _forget_shadowed(startup_path, importer)
                os.environ.update(request["env"])
                preload(channel, program, importer, request["steps"], request["withheld"], request["to_fork"])
            case "fork":
                fork.fork(channel, channel.take_fds()[0], shelf)
            case "run":
                break

    _forget_shadowed(startup_path, importer)
    if program.kind != "task":
        sys.path[:] = startup_path
    _become_rank(request, channel.take_fds())
    importer.start(channel, request["reaches"])
    global current, brief
    current, brief = channel, request["brief"]


def at_exit() -> None:
    """It runs after the exit handlers of the program and its libraries."""
    if (watcher.is_stopping or (report.has_reported and watcher.may_restart)) and current.is_ours:
        # The next attempt is waiting.
        logging.shutdown()
        leaving.now(1)
    # What `preload` froze must be collected at the end, or libraries report it as leaked.
    gc.unfreeze()


def _become_rank(request: Any, fds: list[int]) -> None:
    if os.getsid(0) != os.getpid():
        os.setsid()
    # The third descriptor is the lifeline, which only has to stay open.
    stdout, stderr, lifeline = fds
    os.set_inheritable(lifeline, True)
    for fd, target in (stdout, 1), (stderr, 2):
        os.dup2(fd, target)
        os.close(fd)
    os.environ.update(request["env"])
    if request["args"]:
        args = [os.fsdecode(bytes(arg)) for arg in request["args"]]
        sys.argv[-len(args) :] = sys.orig_argv[-len(args) :] = args
    report.dump_stack_on_crash()
    watcher.start()


def _forget_shadowed(startup_path: list[str], importer: Importer) -> None:
    """The user's own `token.py` or `select.py` must win over the standard one that we imported."""
    for directory in set(sys.path) - set(startup_path):
        try:
            names = {entry.partition(".")[0] for entry in os.listdir(directory or ".")}
        except OSError:
            continue
        for name in names & sys.stdlib_module_names & sys.modules.keys():
            if origin_of(name, after=importer)[0] == "own":
                for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                    del sys.modules[loaded]
