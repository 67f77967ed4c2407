"""`--detach`: the run's id is printed, and the run goes on in the background or on a cluster."""

import json
import os
import signal
import sys
from collections.abc import Callable
from typing import TextIO

from oarlock import _client, _image


def announce(run: str, out: TextIO, as_json: bool) -> None:
    answer: dict[str, object] = {"run": run, "status": "running", "result": None, "jobs": []}
    print(json.dumps(answer) if as_json else run, file=out, flush=True)


def _storing_output() -> Callable[[], None]:
    """Starts a driver that stores what this process prints, from when the returned function is called."""
    for_driver, own_output = os.pipe()
    _client.use(_client.Driver(own_output=for_driver))
    os.close(for_driver)

    def redirect() -> None:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        for fd in 1, 2:
            os.dup2(own_output, fd)

    return redirect


def here(out: TextIO, as_json: bool) -> Callable[[str], None]:
    """Returns in a child. The parent stays until that has a run, or has failed to begin one."""
    hear, tell = os.pipe()
    if child := os.fork():
        os.close(tell)
        if run := os.read(hear, 100).decode():
            announce(run, out, as_json)
        os._exit(0 if run else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    redirect = _storing_output()

    def let_go(run: str) -> None:
        os.dup2(nowhere, out.fileno())
        redirect()
        os.write(tell, run.encode())

    return let_go


def to_cluster(out: TextIO, as_json: bool) -> Callable[[str], None]:
    """A job on the cluster resumes the run that has just begun."""

    from oarlock._code import variables
    from oarlock._code.snapshot import Snapshot

    def let_go(run: str) -> None:
        driver, images, env = _client.driver(), [], {}
        if driver.address["in_pods"]:
            images, words = list(map(_image.request, _image.named)), variables.named(Snapshot({}))
            env = variables.for_pods(_client.variables(), words, driver.address["pod_variables"])
        driver.ask("defer", run=run, image=next(iter(images), None), images=images, env=env)
        announce(run, out, as_json)
        raise SystemExit

    return let_go


def on_cluster(sources: str) -> Callable[[str], None]:
    """In that job."""
    from oarlock._rank import submitted

    submitted.install(sources)
    # Slurm sends it to all processes of a job, and that job's steward decides what follows.
    signal.signal(signal.SIGTERM, lambda *_: None)
    redirect = _storing_output()
    return lambda _: redirect()
