"""`oarlock run` and `oarlock resume`."""

import os
from typing import Any, TextIO

from oarlock import _client
from oarlock._command import SUCCESS, detach
from oarlock._errors import DryRunEnds


def main(options: dict[str, Any], out: TextIO, began: list[str]) -> int:
    """`began` gets the run's id and name."""
    let_go = None
    if options["detach"]:
        let_go = (detach.to_cluster if options["queues"] else detach.here)(out, options["json"])
    elif options["command"] == "resume" and (sources := os.environ.get("OARLOCK_SOURCES")):
        let_go = detach.on_cluster(sources)
    _client.use(_client.driver())
    # The driver starts up meanwhile.
    from oarlock import _calls
    from oarlock._command import loading, plan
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

        _, _, target, words = loading.named(options["words"])
        inputs = flags.inputs(target, words, options)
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
            plan.show(manner.plan, False, options["json"], out)
            return SUCCESS
    if manner.dry_run:
        plan.show(manner.plan, True, options["json"], out)
    elif result is not None and not (options["json"] or options["detach"]):
        print(str(result).encode(out.encoding, "backslashreplace").decode(out.encoding), file=out)
    return SUCCESS
