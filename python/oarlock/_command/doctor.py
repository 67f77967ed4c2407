"""`oarlock doctor`: checks a profile by a tiny real job."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TextIO

from oarlock import _client
from oarlock._command import FAILED_RUN, SUCCESS, probe
from oarlock._command.probe import Facts
from oarlock._errors import OarlockError
from oarlock._files import File
from oarlock._gangs import Torch
from oarlock._task import task

_LEAST_SHARED_MEMORY = 1 << 30
_SAME_SOFTWARE = "point `venv`, `python` or `setup` in the profile at an environment like this one"
_SAME_IMAGE = "use an image with the Python and the Oarlock of this machine, as `oarlock.Image` builds"
# By words of the failure: what was wrong, and its fix.
_FAILURES_OF_PODS = (
    ("needs a container image", "image", "set `image` in the profile to one that has Python and Oarlock"),
    ("cannot get its image", "image", "check its name, and `imagePullSecrets` in the profile's `pod`"),
    ("has Python", "python", _SAME_IMAGE),
    ("has Oarlock", "oarlock", _SAME_IMAGE),
    ("No module named oarlock", "oarlock", _SAME_IMAGE),
    ("StartError", "python", "set `python` in the profile to the image's interpreter"),
    ("S3", "store", "give the pods credentials, as by `envFrom` in the profile's `container`"),
    ("s3://", "store", "give the pods credentials, as by `envFrom` in the profile's `container`"),
    ("joined within", "network", "the pods must reach each other on all ports; check the network policies"),
)
_FAILURES = (
    ("no sbatch on PATH", "slurm", "run this on a login node, or load Slurm's module"),
    (
        "Slurm did not take",
        "slurm",
        "set `partition`, `account`, `qos` and `time` as the cluster wants, or try --nodes 1",
    ),
    ("this allocation has", "slurm", "try --nodes 1"),
    ("has Python", "python", _SAME_SOFTWARE),
    ("has Oarlock", "oarlock", "install this version of Oarlock in the nodes' environment"),
    ("No module named oarlock", "oarlock", "install Oarlock in the nodes' environment"),
    ("see that directory", "store", "set `store` in the profile to a directory that all nodes share"),
    ("from: cd ", "store", "work in a directory that all nodes share"),
    (" from: ", "set-up", "mend that line of the profile's `setup`"),
    ("execve()", "container", "the nodes must have that program; load its module in `setup`"),
    (
        "No such file",
        "python",
        "the nodes must see this Python, the project and the store; bind them into a container",
    ),
    ("coordinator", "network", "the nodes must resolve each other's names, and reach ports 15000 to 30002"),
    ("ended before Oarlock", "set-up", "try the profile's `setup` lines in `srun --pty bash`"),
)


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]
    message: str
    fix: str | None = None


def _findings(nodes: list[Facts], sample: str) -> Iterator[Finding]:
    here, in_pods = probe.software(), _client.driver().address["in_pods"]

    def check(
        name: str, good: str, fault: Callable[[Facts], object], fix: str, is_grave: bool = True
    ) -> Finding:
        faults = dict.fromkeys(f"{node['node']} {fault(node)}" for node in nodes if fault(node))
        if not faults:
            return Finding(name, "ok", good)
        return Finding(name, "problem" if is_grave else "warning", "; ".join(list(faults)[:4]), fix)

    def same(name: str, is_grave: bool) -> Finding:
        def fault(node: Facts) -> object:
            return (
                node.get(name) != here.get(name)
                and f"has {node.get(name)}, and this machine {here.get(name)}"
            )

        good = f"{here.get(name, 'not installed')}, as on this machine"
        return check(name, good, fault, _SAME_IMAGE if in_pods else _SAME_SOFTWARE, is_grave)

    yield from (same("python", False), same("oarlock", True), same("torch", False))
    yield check(
        "store",
        f"the nodes read and write {_client.driver().address['store']}",
        lambda node: node["sample"] != sample and "read other bytes than were stored",
        "set `store` in the profile to a directory that all nodes share",
    )
    gpus = min(node["usable_gpus" if "usable_gpus" in node else "granted_gpus"] for node in nodes)
    yield check(
        "gpus",
        f"{gpus} on each node" if gpus else "none; on a cluster, `gpus` in the profile asks for them",
        lambda node: (
            node.get("usable_gpus", node["granted_gpus"]) < node["granted_gpus"]
            and f"has {node['granted_gpus']}, and PyTorch can use {node['usable_gpus']}"
        ),
        "install a PyTorch built for the nodes' driver, load CUDA in `setup`, or give Apptainer --nv",
    )
    yield check(
        "shared memory",
        f"{min(node['shared_memory'] for node in nodes) / 2**30:.1f} GiB free in /dev/shm",
        lambda node: (
            node["shared_memory"] < _LEAST_SHARED_MEMORY
            and f"has {node['shared_memory'] >> 20} MiB free in /dev/shm"
        ),
        "loaders' workers need more: enlarge it, as with Docker's --shm-size, or use num_workers=0",
        is_grave=False,
    )
    yield check(
        "network",
        "ranks reach each other" + (", and PyTorch sums across them" if "usable_gpus" in nodes[0] else ""),
        lambda node: (
            (node["unreached"] and f"cannot reach {node['unreached']}")
            or (node.get("collective") and f"failed in a collective: {node['collective']}")
        ),
        "export GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME in `setup`, with an interface that joins the nodes",
    )
    if not all(node["submits"] for node in nodes):
        yield Finding(
            "slurm", "warning", "ranks have no sbatch", "call tasks from the workflow, not from other tasks"
        )
    if in_pods:
        yield check(
            "pods' rights",
            "they can run detached workflows, and tasks that call tasks",
            lambda node: node is nodes[0] and node["refusal"] and f"cannot submit: {node['refusal']}",
            "for --detach and tasks that call tasks, set `serviceAccountName` in `pod` to an account with the Role",
            is_grave=False,
        )


def _examine(nodes: int) -> list[Finding]:
    before = [Finding(**each) for each in _client.driver().ask("examine") or ()]
    is_hopeless = any(each.status == "problem" and each.check != "registry" for each in before)
    return before if is_hopeless else before + _try_a_job(nodes)


def _try_a_job(nodes: int) -> list[Finding]:
    sample = os.urandom(8).hex()
    with tempfile.NamedTemporaryFile("w") as file:
        print(sample, end="", file=file, flush=True)
        try:
            found = task(probe.doctor, gang=Torch(nodes, procs_per_node=1), timeout="5m")(File(file.name))
        except OarlockError as error:
            failures = _FAILURES_OF_PODS if _client.driver().address["in_pods"] else _FAILURES
            known = (each[1:] for each in failures if each[0] in str(error))
            name, fix = next(known, ("job", "mend what the message names, and run this again"))
            return [Finding(name, "problem", str(error), fix)]
    names = ", ".join(dict.fromkeys(node["node"] for node in found))
    return [Finding("job", "ok", f"it ran on {names}"), *_findings(found, sample)]


def main(options: dict[str, Any], out: TextIO) -> int:
    _client.use(_client.driver())
    findings = _examine(options["nodes"])
    is_sound = all(each.status != "problem" for each in findings)
    if options["json"]:
        print(
            json.dumps({"ok": is_sound, "findings": [each._asdict() for each in findings]}, indent=2),
            file=out,
        )
    for each in () if options["json"] else findings:
        print(
            f"{each.status:8} {each.check}: {each.message}" + (f"\n{'fix':8} {each.fix}" if each.fix else ""),
            file=out,
        )
    return SUCCESS if is_sound else FAILED_RUN
