"""A workflow as a pipeline for Kubeflow Pipelines 2. Each step runs `oarlock._compile.step`."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from oarlock import _image, _inputs, _native
from oarlock._command import WrongCall
from oarlock._compile import graph
from oarlock._compile.trace import Trace
from oarlock._gangs import Resources
from oarlock._run import Manner, Run
from oarlock._task import Runnable, Task, Workflow
from oarlock._values.contents import Contents
from oarlock._values.storage import Json, Storage

_SDK = "2.18.2"
# The form of a lightweight Python component, which is the only one that the SDK's subprocess runner takes.
_SHELL = f"""\
program_path=$(mktemp -d)
export _KFP_RUNTIME=true PYTHONPATH="$program_path${{PYTHONPATH:+:$PYTHONPATH}}"
python3 -c 'import kfp' 2>/dev/null || python3 -m pip install --quiet --no-deps --target "$program_path" kfp=={_SDK}
printf %s "$0" > "$program_path/ephemeral_component.py"
python3 -m kfp.dsl.executor_main --component_module_path "$program_path/ephemeral_component.py" "$@"
"""
_FUNCTION = """\
def step(call: str{parameters}) -> str:
    import subprocess, tempfile
    with tempfile.NamedTemporaryFile("r") as run:
        subprocess.run([{python!r}, "-P", "-m", "oarlock._compile.step", run.name, call{arguments}], check=True)
        return run.read()
"""
_STRING = {"parameterType": "STRING"}


class _Step(NamedTuple):
    name: str
    # Those whose needs it must meet.
    tasks: list[Task[..., object]]
    value: Json
    sources: list[int]
    after: list[int]


def _stored(storage: Storage, target: Runnable[..., object], args: Any, kwargs: Any) -> Json:
    """With its document in a blob, since that may hold a task's `env`."""
    value, _ = _inputs.store_result(
        [target, list(args), dict(kwargs)], f"{target._name}()", Contents(storage)
    )
    if text := value["document"].get("text"):
        value["document"] = {"blob": storage.put([text.encode()])}
    return value


def _total(task: Task[..., object], option: str, amount: str) -> float:
    """All of its nodes run in the step's one pod."""
    own = getattr(task._options, option) or Resources()
    gang: Any = task._options.gang._request(own) if task._options.gang else {"nodes": 1}
    groups = (option == "resources" and gang.get("roles")) or [
        {"count": gang["nodes"], "resources": own.amounts()}
    ]
    return sum(group["count"] * (group["resources"][amount] or 0) for group in groups)


def _resources(tasks: list[Task[..., object]], profile: Json) -> Json:
    def most(option: str, amount: str) -> float:
        return max((_total(task, option, amount) for task in tasks), default=0)

    resources: Json = {}
    for option, word in ("resources", "Request"), ("limits", "Limit"):
        if cpus := most(option, "cpu"):
            resources |= {f"cpu{word}": cpus, f"resourceCpu{word}": f"{round(cpus * 1000)}m"}
        if memory := most(option, "memory"):
            resources |= {
                f"memory{word}": memory / 1e9,
                f"resourceMemory{word}": f"{math.ceil(memory / 2**20)}Mi",
            }
    gangs = (task._options.gang for task in tasks if (task._options.resources or Resources()).gpu is None)
    nodes: list[Any] = [gang._request(Resources())["nodes"] for gang in gangs if gang]
    if gpus := int(max(most("resources", "gpu"), (profile["gpus"] or 0) * max(nodes, default=0))):
        kind = dict.fromkeys(("type", "resourceType"), profile["gpu_resource"])
        resources["accelerator"] = kind | {"count": str(gpus), "resourceCount": str(gpus)}
    return resources


def _slug(name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", name.lower()))[:50].strip("-") or "job"


def _spec(name: str, steps: list[_Step], exported: Json, common: Json) -> Json:
    ids = [f"{_slug(step.tasks[0]._name if len(steps) > 1 else name)}-{at}" for at, step in enumerate(steps)]
    profile, components, executors, tasks = exported["profile"], {}, {}, {}
    env = [each for each in profile["container"].get("env", []) if "value" in each]
    for step, id, image in zip(steps, ids, exported["images"], strict=True):
        runs = {f"run_{source}": ids[source] for source in step.sources}
        components[f"comp-{id}"] = {
            "executorLabel": f"exec-{id}",
            "inputDefinitions": {"parameters": dict.fromkeys(["call", *runs], _STRING)},
            "outputDefinitions": {"parameters": {"Output": _STRING}},
        }
        function = _FUNCTION.format(
            parameters="".join(f", {run}: str" for run in runs),
            arguments="".join(f", {run}" for run in runs),
            python=profile["python"],
        )
        executors[f"exec-{id}"] = {
            "container": {
                "image": image,
                "command": ["sh", "-ec", _SHELL, function],
                "args": ["--executor_input", "{{$}}", "--function_to_execute", "step"],
                "env": env,
                "resources": _resources(step.tasks, profile),
            }
        }
        # Kubeflow would take "{{$" in a path for a placeholder.
        call = json.dumps(common | {"value": step.value, "sources": step.sources}).replace("$", r"\u0024")
        inputs = {
            run: {"taskOutputParameter": {"producerTask": source, "outputParameterKey": "Output"}}
            for run, source in runs.items()
        }
        tasks[id] = {
            "taskInfo": {"name": step.name},
            "componentRef": {"name": f"comp-{id}"},
            "dependentTasks": [ids[earlier] for earlier in sorted({*step.sources, *step.after})],
            "inputs": {"parameters": {"call": {"runtimeValue": {"constant": call}}, **inputs}},
            # Oarlock's own cache knows more of what a result depends on.
            "cachingOptions": {},
        }
    return {
        "pipelineInfo": {"name": _slug(name)},
        "schemaVersion": "2.1.0",
        "sdkVersion": f"kfp-{_SDK}",
        "components": components,
        "deploymentSpec": {"executors": executors},
        "root": {"dag": {"tasks": tasks}},
    }


def _losses(steps: list[_Step], profile: Json, store: str) -> Iterator[str]:
    """What a pipeline cannot carry."""
    if "://" not in store:
        yield f"the steps must see the store {store}; for a cluster, use one on S3"
    if any(len({task._options.image for task in step.tasks} - {None}) > 1 for step in steps):
        yield "its one step runs all tasks in the first one's image"
    kinds = any((task._options.resources or Resources()).gpu_type for step in steps for task in step.tasks)
    if left := [
        *(f"pod.{key}" for key in profile["pod"]),
        *(f"container.{key}" for key in profile["container"].keys() - {"env"}),
        *["gpu_type"] * kinds,
    ]:
        yield f"the pipeline goes without {', '.join(sorted(left))}"


def pipeline(target: Runnable[..., object], args: Any, kwargs: Any, file: str) -> tuple[str, Trace]:
    """What its steps need is stored with a run of its own."""
    run = Run(Workflow(target.fn, f"{target._name} as a pipeline", None), "workflow", Manner())
    storage, driver, values = run.scope.storage, run.scope.driver, list[Json]()
    whole = _stored(storage, target, args, kwargs)
    trace = Trace(lambda *call: values.append(_stored(storage, *call)))
    trace.run(target, args, kwargs)
    steps = [
        _Step(name, [call.task], value, sorted({edge.source for edge in call.edges}), call.after)
        for name, call, value in zip(graph.names(trace), trace.calls, values, strict=True)
    ]
    if trace.branched_at or not steps:
        others = [each for each in vars(sys.modules["__main__"]).values() if isinstance(each, Task)]
        steps = [_Step(target._name, [*(call.task for call in trace.calls), *others], whole, [], [])]
    images = [next(filter(None, (task._options.image for task in step.tasks)), None) for step in steps]
    run.begin(_inputs.store_result({}, "", Contents(storage))[0], [])
    with run.open():
        id, requests = run.scope.place["run"], list(map(_image.request, images))
        exported = driver.ask("export", run=id, values=[step.value for step in steps], images=requests)
        places = [os.path.relpath(each, exported["root"]) for each in (file, ".", *sys.path)]
        if places[0].startswith(".."):
            raise WrongCall(f"{file} is outside the project, {exported['root']}, whose files the steps get")
        run.how = {"returned": None}
    for loss in _losses(steps, exported["profile"], driver.address["store"]):
        print("oarlock:", loss, file=sys.stderr)
    common = {name: exported[name] for name in ("source", "endpoint", "region")} | {
        "store": driver.address["store"],
        "run": id,
        "file": places[0],
        "directory": places[1],
        "path": [each for each in places[2:] if not each.startswith("..") and "/lib/python3" not in each],
    }
    return _native.as_yaml(json.dumps(_spec(target._name, steps, exported, common))), trace
