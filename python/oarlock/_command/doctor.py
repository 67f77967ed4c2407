"""`oarlock doctor`: checks a profile by a tiny real job."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TextIO

from oarlock import _client
from oarlock._command import FAILED_RUN, SUCCESS, probe
from oarlock._command.probe import Facts
from oarlock._errors import OarlockError, TaskFailed
from oarlock._files import File
from oarlock._gangs import Torch
from oarlock._task import task

_LEAST_SHARED_MEMORY = 1 << 30
_SAME_SOFTWARE = "point `venv`, `python` or `setup` in the profile at an environment like this one"
# By words of the failure: what was wrong, and its fix.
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
    here = probe.software()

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

        return check(
            name, f"{here.get(name, 'not installed')}, as on this machine", fault, _SAME_SOFTWARE, is_grave
        )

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
        f"{gpus} on each node" if gpus else "none; on Slurm, `gpus` in the profile asks for them",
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


def _examine(nodes: int) -> list[Finding]:
    sample = os.urandom(8).hex()
    with tempfile.NamedTemporaryFile("w") as file:
        print(sample, end="", file=file, flush=True)
        try:
            found = task(probe.doctor, gang=Torch(nodes, procs_per_node=1), timeout="5m")(File(file.name))
        except (TaskFailed, OarlockError) as error:
            known = (each[1:] for each in _FAILURES if each[0] in str(error))
            name, fix = next(known, ("job", "mend what the message names, and run this again"))
            return [Finding(name, "problem", str(error), fix)]
    names = ", ".join(dict.fromkeys(node["node"] for node in found))
    return [Finding("job", "ok", f"it ran on {names}"), *_findings(found, sample)]


def main(options: dict[str, Any], out: TextIO) -> int:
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
