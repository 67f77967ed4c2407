"""Ranks, pods and watches that fail on a real cluster."""

import contextlib
import json
import socket
import threading
from pathlib import Path

import pytest
from harness import until
from kubernetes_bed import BASE

pytestmark = pytest.mark.kubernetes

COUNTER = """
    import socket, subprocess

    def count(greedy: bool = False) -> int:
        place = ol.context()
        if greedy:
            subprocess.run([sys.executable, "-c", "b'x' * 2**30"])
        probe.note("up", host=socket.gethostname(), number=place.attempt, size=place.world_size)
        probe.wait_for_notes("go", 1)
        return place.attempt

    @ol.task(limits=ol.Resources(memory="200Mi"))
    def eat():
        return len(b"x" * 2**30)
"""


def start(project, *words, nodes=2, **options):
    """Returns once all ranks are up, with their pods' host names."""
    given = "".join(f", {name}={value}" for name, value in options.items())
    project.flow(f"{COUNTER}\n    task = ol.task(count, gang=ol.Torch({nodes}, 1){given})")
    run = project.start("oarlock", "run", "flow.py", "task", *words)
    return run, [note["host"] for note in project.notes("up", 2 if nodes != 1 else 1)]


def failures(project):
    return [each["failure"] for each in project.attempts() if each["failure"]]


def test_a_rank_or_an_agent_restarts_inside_its_pod(project, cluster):
    run, hosts = start(project, retries=2)
    pods = [cluster.pod(host) for host in hosts]
    inside = f"\t{project.notes('up', rank=1)[0]['pid']}\nNSpgid"
    cluster.processes(hosts[1], lambda each: inside in Path(f"/proc/{each.pid}/status").read_text())[0].kill()
    project.notes("up", 2, number=1)
    cluster.processes(hosts[1], lambda each: each.name() == "oarlock-agent")[0].kill()
    project.notes("up", 2, number=2)
    assert [cluster.pod(host) for host in hosts] == pods
    project.say("go")
    assert run.finish().out == "2\n"
    assert [(each["kind"], each["rank"]) for each in failures(project)] == [
        ("signal", 1),
        ("node_lost", None),
    ]
    assert ["(retry 1 of 2)" in run.err, "(retry 2 of 2)" in run.err] == [True, True]


def test_evicted_and_deleted_pods_are_replaced_and_use_no_retry(project, cluster):
    run, hosts = start(project)
    cluster.evict(hosts[1])
    project.notes("up", 2, number=1)
    cluster.kubectl("delete", "pod", cluster.pod(hosts[0]), "--wait=false")
    project.notes("up", 2, number=2)
    project.say("go")
    assert run.finish().out == "2\n"
    evicted, deleted = failures(project)
    assert (evicted["kind"], deleted["kind"]) == ("preempted", "preempted")
    assert f"pod {hosts[1]}-" in evicted["message"]
    assert "was evicted (EvictionByEvictionAPI)" in evicted["message"]
    assert run.err.count("which uses no retry") == 2


def test_a_killed_first_pod_uses_a_retry_with_nobody_watching(project, cluster):
    cluster.profile(pod={"serviceAccountName": "oarlock"}, keep=1)
    _, hosts = start(project, "--detach", retries=1)
    cluster.kill(hosts[0])
    project.notes("up", 2, number=1)
    cluster.kill(hosts[1])
    cluster.drain()
    assert "was killed by SIGKILL (attempt 2 of 2)" in project.oarlock("wait", "last", status=1).err
    assert [each["node"][: len(hosts[0])] for each in failures(project)] == hosts


def test_an_elastic_gang_goes_on_smaller_and_grows_again(project, cluster):
    run, hosts = start(project, nodes=(1, 2))
    cluster.kill(hosts[1])
    project.notes("up", 1, number=1, size=1)
    project.notes("up", 2, number=2, size=2)
    project.say("go")
    run.finish()


def test_a_lack_of_memory_names_the_limit_whoever_is_killed(project, cluster):
    run, hosts = start(project, "--greedy", limits='ol.Resources(memory="200Mi")')
    # With cgroup v2 the kernel would have done this, and no process of the pod could tell why.
    cluster.kill(hosts[1])
    assert "was killed for lack of memory (OOMKilled; its limit is 200Mi)" in run.finish(1).err
    assert project.failure()["kind"] == "oom"
    assert "lack of memory (the limit is 200 MiB)" in project.oarlock("run", "flow.py", "eat", status=1).err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"image": f"{BASE}:absent"}, ["cannot get its image", "base:absent: not found"]),
        ({"python": "python9"}, ["StartError", "executable file not found"]),
        ({"python": "/usr/bin/python3"}, ["exited with status 1", "No module named oarlock"]),
        (
            {"variables": {"AWS_SECRET_ACCESS_KEY": "wrong"}},
            ["exited with status 75", "s3://test", "signature"],
        ),
    ],
)
def test_a_pod_that_cannot_start_fails_its_job_in_the_cluster_s_words(project, cluster, settings, words):
    cluster.profile(**settings)
    project.flow(COUNTER)
    errors = project.oarlock("run", "flow.py", "eat", status=1).err
    assert all(each in errors for each in words), errors
    assert words[0] in project.show()["error"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (
            {"container": {"resources": {"requests": {"cpu": "999"}}}},
            "Unschedulable: 0/1 nodes are available: 1 Insufficient cpu",
        ),
        ({"container": {"envFrom": [{"secretRef": {"name": "absent"}}]}}, 'secret "absent" not found'),
        ({"pod": {"priorityClassName": "absent"}}, "is forbidden: no PriorityClass"),
    ],
)
def test_a_job_that_waits_shows_the_cluster_s_reason(project, cluster, settings, reason):
    cluster.profile(**settings)
    project.flow(COUNTER)
    run = project.start("oarlock", "run", "flow.py", "eat")
    until(lambda: reason in run.err, lambda: f"the reason in {run.err}")
    shown = project.show()
    assert (shown["status"], reason in shown["jobs"][0]["waiting"]) == ("pending", True)
    project.oarlock("cancel", "last")
    run.finish(1)


def test_a_detached_job_that_cannot_get_its_image_is_ended_and_deleted_by_a_later_command(project, cluster):
    cluster.profile(image=f"{BASE}:absent", keep=600)
    project.flow(COUNTER)
    project.oarlock("run", "--detach", "flow.py", "eat")
    assert "cannot get its image" in project.oarlock("wait", "last", status=1).err
    cluster.drain()


def test_a_job_that_its_queue_suspends_goes_on_when_it_is_admitted_again(project, cluster):
    run, hosts = start(project)
    for is_suspended in True, False:
        cluster.kubectl("patch", "job", hosts[0][:-2], "-p", json.dumps({"spec": {"suspend": is_suspended}}))
        until(lambda: "its queue has not admitted it" in run.err, "the reason")
    project.notes("up", 2, number=1)
    project.say("go")
    run.finish()
    assert [each["kind"] for each in failures(project)] == ["preempted"]


def test_pods_stop_waiting_for_a_first_pod_that_never_comes(project, cluster):
    cluster.profile(join_timeout=1, keep=1)
    gang = 'ol.TensorFlow(chief=1, workers=1, resources={"chief": ol.Resources(cpu=999)})'
    project.flow(f"@ol.task(gang={gang})\ndef train(): ...")
    assert "pod 0 has not started within 1" in project.oarlock("run", "flow.py", status=1).err


def test_a_task_s_calls_are_made_once_though_its_pod_is_killed_among_them(project, cluster):
    cluster.profile(pod={"serviceAccountName": "oarlock"}, max_jobs=1, keep=1)
    project.flow("""
        @ol.task
        def child(number: int) -> int:
            probe.note("child", number=number)
            probe.wait_for_notes("parent", 2)
            return number

        @ol.task(retries=1)
        def parent() -> list[int]:
            probe.note("parent", host=os.environ["HOSTNAME"])
            return child.map(range(3))
    """)
    run = project.start("oarlock", "run", "flow.py", "parent")
    project.notes("child", 1)
    cluster.kill(project.notes("parent")[0]["host"])
    assert run.finish().out == "[0, 1, 2]\n"
    assert sorted(note["number"] for note in project.notes("child")) == [0, 1, 2]


@contextlib.contextmanager
def relay(to):
    """Yields its port, and the connections that it has made."""
    made = []

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                made.extend(pair := (server.accept()[0], socket.create_connection(to)))
                for ends in pair, pair[::-1]:
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server((to[0], 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield server.getsockname()[1], made
    for each in made:
        each.close()


def test_broken_watches_reconnect(project, cluster):
    with relay(("10.244.0.1", 6443)) as (port, connections):
        cluster.log_in("oarlock", f"https://10.244.0.1:{port}")
        run, hosts = start(project, nodes=1)
        for each in list(connections):
            each.shutdown(socket.SHUT_RDWR)
        cluster.kubectl("delete", "job", hosts[0][:-2])
        assert "its Job was deleted" in run.finish(1).err
