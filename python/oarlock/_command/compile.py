"""`oarlock compile`."""

import os
import sys
from typing import Any, TextIO

from oarlock import _calls, _client
from oarlock._command import SUCCESS, WrongCall, flags, loading
from oarlock._compile import graph, kfp
from oarlock._compile.trace import Trace
from oarlock._errors import DryRunEnds
from oarlock._inputs import Inputs
from oarlock._run import Manner
from oarlock._task import Runnable, Task

_GRAPHS = "graph", "mermaid"


def _say(message: str) -> None:
    print("oarlock:", message, file=sys.stderr)


def _resource(target: Runnable[..., object], inputs: Inputs, operator: str) -> str:
    if not isinstance(target, Task):
        raise WrongCall(
            f"{target._name} is a workflow, and a {operator} is one task's; name a task, or use --to kfp"
        )
    manner = Manner(no_cache=True, dry_run=True, is_command=True, operator=operator)
    try:
        _calls.start(target, inputs, manner)
    except DryRunEnds:
        return str(manner.plan[0]["script"])
    raise AssertionError("a dry run that may use no cache has no result")


def _text(options: dict[str, Any]) -> str:
    if options["to"] not in _GRAPHS:
        os.environ["OARLOCK_ON"] = os.environ.get("OARLOCK_ON") or "kubernetes"
        _client.use(_client.driver())
    file, _, target, words = loading.named(options["words"])
    inputs = flags.inputs(target, words, options)
    if options["to"] in _GRAPHS:
        (trace := Trace()).run(target, *inputs.arguments())
        if trace.branched_at:
            _say(f"the graph ends where {target._name} needs a result's value, at {trace.branched_at}")
        return graph.yaml(trace, target._name) if options["to"] == "graph" else graph.mermaid(trace)
    if options["to"] != "kfp":
        return _resource(target, inputs, options["to"])
    text, trace = kfp.pipeline(target, *inputs.arguments(), file)
    if trace.branched_at:
        _say(f"{target._name} becomes one step, since it needs a result's value at {trace.branched_at}")
    return text


def main(options: dict[str, Any], out: TextIO) -> int:
    out.write(_text(options))
    return SUCCESS
