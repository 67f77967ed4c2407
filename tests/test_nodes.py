"""Jobs whose nodes are separate launchers."""

import json
import os
import signal
import subprocess
import uuid

import pytest
from harness import reserved_port, until

HOLD = "import os, probe; probe.note('up', size=int(os.environ['WORLD_SIZE'])); print('hi'); probe.wait_for('go')"
SUM = """
    import torch, torch.distributed as dist, probe
    dist.init_process_group("gloo")
    total = torch.tensor(probe.RANK + 1)
    dist.all_reduce(total)
    probe.note("sum", total=int(total))
    dist.destroy_process_group()
"""


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def node(project, port):
    project.write("train.py", HOLD)

    def start(rank, *flags, **options):
        static = ["--nnodes=2", f"--node-rank={rank}", f"--master-port={port}"]
        return project.start("oarlock", "launch", *static, *flags, "train.py", **options)

    return start


def test_launchers_that_share_a_store_record_one_run(project, node):
    project.write("go", "")
    for each in node(1), node(0):
        each.finish()
    assert len(json.loads(project.run("oarlock", "ls", "--json").out)) == 1
    assert sorted(project.run("oarlock", "logs", "last").out.splitlines()) == ["[rank 0] hi", "[rank 1] hi"]


def test_a_launcher_with_its_own_store_records_the_run_too(project, node):
    project.write("go", "")
    elsewhere = {"OARLOCK_STORE": str(project.base / "elsewhere")}
    for each in node(0), node(1, env=elsewhere):
        each.finish()
    there = json.loads(project.run("oarlock", "show", "last", "--json", env=elsewhere).out)
    assert (there["run"], there["status"]) == (project.show()["run"], "succeeded")


def test_a_replaced_agent_joins_the_same_attempt_as_the_others(project, node):
    first, second = node(0, "--max-restarts=2"), node(1, "--max-restarts=2")
    os.kill(project.notes("up", 2)[0]["pid"], signal.SIGKILL)
    project.notes("up", 2, attempt=1)
    second.agents()[0].kill()
    second.finish(1)
    replacement = node(1, "--max-restarts=2")
    assert [note["rank"] for note in project.notes("up", 2, attempt=2)] == [0, 1]
    project.write("go", "")
    first.finish(), replacement.finish()
    assert [attempt["failure"] and attempt["failure"]["kind"] for attempt in project.attempts()] == [
        "signal",
        "node_lost",
        None,
    ]


def test_losing_the_coordinator_ends_the_other_nodes(project, node):
    first, second = node(0), node(1)
    project.notes("up", 2)
    first.agents()[0].kill()
    first.finish(1)
    assert "the coordinator's node was lost" in second.finish(1).err


def test_stopping_one_node_is_reported_as_that(project, node):
    first, second = node(0), node(1)
    project.notes("up", 2)
    second.process.terminate()
    second.finish(143)
    assert "/1 was stopped by SIGTERM" in first.finish(1).err


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--rdzv-id=other"], {}, "is in use by another job"),
        ([], {"OARLOCK_SECRET": "guess"}, "is in use by another job"),
        (["--nnodes=3"], {}, "this node has --nnodes 3, but the job has --nnodes 2"),
    ],
)
def test_a_node_of_another_job_is_turned_away(project, node, flags, env, message):
    project.write("go", "")
    first = node(0)
    assert message in node(1, *flags, env=env).finish(2).err
    node(1).finish(), first.finish()


def test_waiting_for_nodes_has_a_deadline(node):
    assert "node 1 is missing" in node(0, "--rdzv-conf=timeout=0.2").finish(1).err
    assert "could not reach the coordinator" in node(1, "--rdzv-conf=timeout=0.2").finish(2).err


def test_a_range_of_nodes_starts_small_and_grows(project, port):
    project.write("train.py", HOLD)
    command = [
        "oarlock",
        "launch",
        "--nnodes=1:2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=localhost:{port}",
    ]
    command += ["--rdzv-conf=last_call_timeout=0.1", "train.py"]
    first = project.start(*command)
    project.notes("up", 1, size=1)
    second = project.start(*command)
    project.notes("up", 2, size=2)
    project.write("go", "")
    first.finish(), second.finish()
    assert [attempt["world_size"] for attempt in project.attempts()] == [1, 2]


@pytest.fixture
def two_machines(root):
    """Two network namespaces joined by one cable, at 192.0.2.1 and 192.0.2.2."""
    names = [f"oarlock-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands += [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        commands += [f"-n {name} addr add 192.0.2.{number}/24 dev wire"]
        commands += [f"-n {name} link set {device} up" for device in ("lo", "wire")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "flags",
    ["--node-rank={} --master-addr=head", "--rdzv-backend=c10d --rdzv-endpoint=head"],
    ids=["static", "c10d"],
)
@pytest.mark.usually("c10d")
def test_machines_whose_names_resolve_late_or_never_still_train(project, two_machines, flags):
    project.write("train.py", SUM)
    hosts = project.write("hosts", "127.0.0.1 localhost\n")
    project.write("nsswitch.conf", "hosts: files\n")
    nodes = []
    for rank, machine in enumerate(two_machines):
        setup = f"hostname nameless{rank} && mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf"
        launch = f"oarlock launch --nnodes=2 --nproc-per-node=2 {flags.format(rank)} train.py"
        nodes.append(
            project.start(
                "ip", "netns", "exec", machine, "unshare", "-um", "sh", "-c", f"{setup} && exec {launch}"
            )
        )
    until(lambda: "waiting for the coordinator at head" in nodes[1].err, "the look-up to have failed")
    with hosts.open("a") as file:
        file.write("192.0.2.1 head\n")
    for node in nodes:
        node.finish()
    assert [note["total"] for note in project.notes("sum")] == [10] * 4
