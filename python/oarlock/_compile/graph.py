"""A trace as YAML and as Mermaid."""

import collections
import json
import re

from oarlock import _native
from oarlock._compile.placeholders import describe
from oarlock._compile.trace import Edge, Trace


def names(trace: Trace) -> list[str]:
    """As the terminal numbers a task's jobs."""
    counts, found = collections.Counter[str](), []
    for call in trace.calls:
        counts[call.task._name] += 1
        found.append(call.task._name + f" #{counts[call.task._name]}" * (counts[call.task._name] > 1))
    return found


def _waits(trace: Trace, call: int) -> list[int]:
    """Those that it follows although it takes nothing from them."""
    sources = {edge.source for edge in trace.calls[call].edges}
    return [earlier for earlier in trace.calls[call].after if earlier not in sources]


def _label(text: str) -> str:
    return '"' + re.sub(r"[^\w .\-]", lambda found: f"#{ord(found[0])};", text) + '"'


def mermaid(trace: Trace) -> str:
    lines = [f"job{call}[{_label(name)}]" for call, name in enumerate(names(trace))]
    for call, each in enumerate(trace.calls):
        for edge in each.edges:
            text = f"{describe(edge.path)} as {edge.input}" if edge.path else edge.input
            lines.append(f"job{edge.source} -->|{_label(text)}| job{call}")
        lines += [f"job{earlier} -.-> job{call}" for earlier in _waits(trace, call)]
    return "".join(["flowchart TD\n", *(f"  {line}\n" for line in lines)])


def yaml(trace: Trace, name: str) -> str:
    known = names(trace)

    def source(edge: Edge) -> dict[str, str]:
        return {"from": known[edge.source]} | ({"part": describe(edge.path)} if edge.path else {})

    jobs = [
        {"name": known[call], "task": each.task._name}
        | ({"gang": repr(each.task._options.gang)} if each.task._options.gang else {})
        | ({"after": [known[earlier] for earlier in waits]} if (waits := _waits(trace, call)) else {})
        for call, each in enumerate(trace.calls)
    ]
    edges = [
        source(edge) | {"to": known[call], "input": edge.input}
        for call, each in enumerate(trace.calls)
        for edge in each.edges
    ]
    graph = {"name": name, "complete": not trace.branched_at, "jobs": jobs, "edges": edges}
    return _native.as_yaml(
        json.dumps(graph | {"result": [*map(source, trace.result)], "mermaid": mermaid(trace)})
    )
