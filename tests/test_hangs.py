"""Stalls: who is blamed for them, and what is not one."""

import pytest
from harness import until

# Rank 1 does as its argument says in the third step. Nothing here knows of Oarlock.
DDP = """
    import ctypes, datetime, os, signal, sys, time, probe, torch, torch.distributed as dist
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=float(os.environ.get("PATIENCE", 999))))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

    def misbehave():
        probe.note("struck")
        exec(sys.argv[1])

    for step in range(5):
        loss = model(torch.ones(2)).sum()
        if (step, probe.RANK, probe.ATTEMPT) == (2, 1, 0):
            misbehave()
        loss.backward()
    dist.destroy_process_group()
"""


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("code", "how"),
    [
        ("time.sleep(999)", "has not reached the collective"),
        (
            "while True: print('waiting'); sorted(map(lambda x: -x, range(10**5)))",
            "has not reached the collective",
        ),
        ("ctypes.PyDLL(None).getpid(); sum(range(10**15))", "holds the GIL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "is stopped by a signal"),
    ],
    ids=["sleeps", "spins", "gil", "stopped"],
)
@pytest.mark.usually("gil", "stopped")
def test_a_stall_ends_the_attempt_and_names_the_absent_rank(project, code, how):
    project.write("train.py", DDP)
    project.launch("--nproc-per-node=3", "--stall-timeout=3", "--max-restarts=1", "train.py", code)
    failure, none = (each["failure"] for each in project.attempts())
    assert (failure["kind"], failure["rank"], none) == ("hang", 1, None)
    assert how in failure["message"]
    own, peers = failure["detail"].split("ranks 0, 2:")
    assert ("in misbehave" in own) == ("SIGSTOP" not in code)
    assert "in backward" in peers


@pytest.mark.frameworks
def test_without_a_timeout_a_stall_is_described_and_stacks_can_be_asked_for(project):
    project.write("train.py", DDP)
    command = "oarlock", "launch", "--nproc-per-node=3", "train.py", "probe.wait_for('go')"
    run = project.start(*command, env={"OARLOCK_STALL_WARNING": "3"})
    until(lambda: "has not reached the collective" in run.err, "the diagnosis")
    own, peers = project.oarlock("stacks", "last").out.split("ranks 0, 2:")
    assert "in misbehave" in own
    assert "in backward" in peers
    project.write("go", "")
    assert run.finish().err.count("Nothing is stopped") == 1
    assert "no job that is running" in project.oarlock("stacks", "last", status=2).err


@pytest.mark.frameworks
def test_a_collective_s_timeout_is_blamed_on_the_absent_rank(project):
    project.write("train.py", DDP)
    project.launch("--nproc-per-node=3", "train.py", "time.sleep(999)", env={"PATIENCE": "4"}, status=1)
    failure = project.failure()
    assert (failure["kind"], failure["rank"]) == ("hang", 1)
    assert "in misbehave" in failure["detail"]


@pytest.mark.parametrize(
    "work",
    [
        "sorted(map(lambda x: -x, range(999)))",
        "time.sleep(0.1); print('.')",
        "import threading as t; x = t.Thread(target=exec, args=(SPIN, {})); x.start(); x.join()",
        pytest.param("time.sleep(0.1); dist.barrier()", marks=pytest.mark.frameworks),
        pytest.param("time.sleep(0.1); next(batches); dist", marks=pytest.mark.frameworks),
    ],
    ids=["computes", "prints", "thread", "communicates", "loads"],
)
def test_slow_progress_is_no_stall(project, work):
    setup = "import torch.distributed as dist; dist.init_process_group('gloo')" if "dist" in work else ""
    setup += "; import oarlock.torch as ot; batches = iter(ot.Loader(range(999), 1))" * ("batches" in work)
    setup += "\nSPIN = 'import time\\nend = time.time() + 5\\nwhile time.time() < end: sorted(map(lambda x: -x, range(999)))'"
    loop = "for _ in range(50):" if "sleep" in work else "while time.monotonic() < end:"
    project.write("train.py", f"import time\n{setup}\nend = time.monotonic() + 5\n{loop}\n    {work}")
    project.launch("--nproc-per-node=2", "--stall-timeout=2", "train.py")


@pytest.mark.parametrize("importer", ["fork server", "rank"])
def test_waiting_for_a_peer_s_imports_is_no_stall(project, importer):
    # Only libraries with a known name are preloaded.
    project.library(
        "scipy",
        """
        import os, time
        try:
            os.mkdir("warm")
        except FileExistsError:
            end = time.monotonic() + 5
            while time.monotonic() < end: pass
        """,
    )
    for number in range(50):
        project.library(f"part{number}", "import time; time.sleep(0.1)")
    imports = {
        "fork server": "import scipy",
        "rank": "[__import__(f'part{number}') for number in range(50 * probe.RANK)]",
    }
    project.flow(f"""
        @ol.task(gang=ol.Torch(nodes=2, procs_per_node=1), stall_timeout=2)
        def meet():
            {imports[importer]}
            probe.note("up")
            probe.wait_for_notes("up", 2)
    """)
    [attempt] = project.result("meet")["jobs"][0]["attempts"]
    assert all(bool(start["preloaded"]) == (importer == "fork server") for start in attempt["starts"])


@pytest.mark.parametrize(("linger", "status"), [(0.5, 0), (999, 1)])
def test_a_rank_that_waited_for_a_peer_that_has_finished_gets_its_time(project, linger, status):
    project.flow(f"""
        import time
        @ol.task(gang=ol.Torch(nodes=2, procs_per_node=1), stall_timeout=3)
        def meet():
            if probe.RANK == 0:
                probe.wait_for("done")
                return time.sleep({linger})
            for _ in range(40):
                print(time.sleep(0.1))
            open("done", "w").close()
    """)
    run = project.oarlock("run", "flow.py", "meet", status=status)
    assert ("rank 0" in run.err and "is stuck" in run.err) == bool(status)


@pytest.mark.stores
def test_tasks_have_stall_timeouts_and_stacks(project):
    project.flow("""
        @ol.task
        def waits():
            probe.note("up")
            probe.wait_for("go")

        @ol.workflow
        def main():
            waits.options(stall_timeout="1s").submit().wait()
            waits()
    """)
    run = project.start("oarlock", "run", "flow.py", "main")
    project.notes("up", 2)
    until(
        lambda: [job["status"] for job in project.show()["jobs"]] == ["failed", "running"],
        "the store to know",
    )
    assert "in waits" in project.oarlock("stacks", "last").out
    project.write("go", "")
    assert "is stuck: no progress for 1s" in run.finish().err


def test_a_lone_agent_that_is_stopped_is_replaced(project):
    project.write("job.py", "import probe\nprobe.note('up')\nprobe.ATTEMPT or probe.wait_for('never')")
    run = project.start(
        "oarlock", "launch", "--max-restarts=1", "--rdzv-conf=keep_alive_interval=0.3", "job.py"
    )
    project.notes("up", 1)
    run.agents()[0].suspend()
    run.finish()
    lost, last = (each["failure"] for each in project.attempts())
    assert (lost["kind"], lost["message"].endswith("its agent was stopped"), last) == (
        "node_lost",
        True,
        None,
    )
