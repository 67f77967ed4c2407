"""What a real Slurm does to jobs, and how they go on or end."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest
from harness import is_gone, until
from slurm_bed import ask, drain, kinds, profile, queue, stand_in, start_counter
from test_examples import EXAMPLES

pytestmark = pytest.mark.slurm


def preempt():
    ask("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


def warn(job):
    """As Slurm does before a time limit."""
    ask("scancel", "--batch", "--signal=USR1", job)


def test_a_lost_rank_or_agent_restarts_in_the_allocation(project):
    profile(project)
    run, job = start_counter(project, "--max-restarts=3")
    os.kill(project.notes("up")[1]["pid"], signal.SIGKILL)
    for number, rank in (1, 1), (2, 0):
        psutil.Process(project.notes("up", 2, number=number)[rank]["pid"]).parent().kill()
    project.notes("up", 2, number=3)
    project.write("go", "")
    assert run.finish().err.count("retry 1 of 3") == 1
    assert kinds(project) == ["signal", "node_lost", "node_lost", None]
    assert "Restarts=0" in ask("scontrol", "show", "job", job)


def test_a_rank_s_error_is_reported_on_the_login_node(project):
    project.flow(
        "@ol.task(gang=ol.Torch(nodes=2))\ndef train():\n    assert ol.context().rank == 0, 'bad batch'"
    )
    error = project.oarlock("run", "--on=slurm", "flow.py", status=1).err
    assert "error: train failed: rank 1 on node2/1 raised AssertionError" in error
    drain()
    assert "JobState=FAILED" in ask("scontrol", "show", "job", project.show()["jobs"][0]["slurm_job"])


@pytest.mark.parametrize("manner", ["heeds", "deaf"])
def test_a_job_outlasts_its_partition_s_time_limit(project, manner):
    profile(project, partition="short")
    run, _ = start_counter(project, words=("saves", manner))
    project.notes("up", 2, number=1)
    project.write("go", "")
    assert "reached its time limit; it goes back into the queue" in run.finish().err
    # Only a job that can do nothing with the warning is left for Slurm to end.
    assert ("DUE TO TIME LIMIT" in run.err) == (manner == "deaf")
    assert kinds(project) == ["preempted", None]


def test_a_job_that_makes_no_progress_stops_requeueing(project):
    profile(project, idle_requeues=1)
    run, job = start_counter(project, words=())
    warn(job)
    project.notes("up", 2, number=1)
    warn(job)
    assert "has made no progress in 2 runs" in run.finish(1).err
    assert project.failure()["kind"] == "timeout"


def test_a_failed_requeue_is_no_success(project):
    profile(project, sbatch=["--no-requeue"])
    project.write(
        "polite.py",
        "import probe, signal, sys\nsignal.signal(15, lambda *_: sys.exit())\nprobe.note('up')\nprobe.wait_for('go')",
    )
    run = project.start("oarlock", "launch", "polite.py")
    project.notes("up", 1)
    # Every process of the step gets it, as at a preemption with a grace time.
    ask("scancel", "--signal=TERM", *queue())
    assert "could not be requeued" in run.finish(1).err


def test_a_preemption_that_would_cancel_requeues(project):
    profile(project, partition="scavenger")
    run, _ = start_counter(project)
    preempt()
    project.notes("up", 2, number=1)
    project.write("go", "")
    run.finish()
    assert "was preempted" in project.attempts()[0]["failure"]["message"]


@pytest.mark.parametrize(("node", "restarts"), [("node2", 1), ("node1", 0)])
def test_a_failed_node_is_reported_and_uses_a_retry(project, node, restarts):
    profile(project)
    run, _ = start_counter(project, f"--max-restarts={restarts}")
    ask("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    # This fails where the node has come back by itself.
    subprocess.run(["scontrol", "update", f"nodename={node}", "state=resume"], capture_output=True)
    if restarts:
        project.notes("up", 2, number=1)
        project.write("go", "")
    run.finish(1 - restarts)
    assert kinds(project) == ["node_lost", None][: 1 + restarts]


def test_a_job_that_slurm_kills_for_its_memory_says_so(project):
    profile(project, memory="200Mi", sbatch=["--acctg-freq=task=1"])
    project.write("greedy.py", "import time\nheld = b'x' * (400 << 20)\ntime.sleep(999)")
    assert "ran out of memory" in project.launch("greedy.py", status=1).err
    assert project.failure()["kind"] == "oom"
    # Slurm has killed all its processes at once, so its scratch directory goes with the node's next job.
    project.launch("--on=local", "--no-python", "true")


@pytest.mark.parametrize("is_running", [True, False])
def test_an_outside_scancel_is_reported(project, is_running):
    profile(project, sbatch=[] if is_running else ["--hold"])
    project.flow("@ol.task(retries=2)\ndef train():\n    probe.note('up')\n    probe.wait_for('go')")
    run = project.start("oarlock", "run", "flow.py")
    [job] = until(queue, "the job")
    project.notes("up", int(is_running))
    ask("scancel", job)
    assert f"train was cancelled: Slurm job {job} was ended with scancel" in run.finish(1).err
    assert project.show()["status"] == "cancelled"
    assert "with scancel" in project.oarlock("show", "last").out


@pytest.mark.parametrize("where", [[], ["srun"]], ids=["queued", "on its node"])
def test_a_task_that_returns_early_on_sigterm_has_no_result(project, where):
    project.flow(
        """
        import signal

        @ol.task(cache=True)
        def train() -> str:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            probe.note("up", agent=os.getppid())
            signal.sigwait({signal.SIGTERM})
            return "a part"
        """
    )
    run = project.start(*where, "oarlock", "run", *["--on=slurm"] * (not where), "flow.py")
    [note] = project.notes("up", 1)
    # Slurm's signals in their order, with the agent's last and late.
    os.kill(note["agent"], signal.SIGCONT)
    os.kill(note["pid"], signal.SIGTERM)
    until(lambda: is_gone(note["pid"]), "the rank to return")
    ask("scancel", *queue())
    run.process.wait(60)
    drain()
    assert project.show()["status"] == "cancelled"
    assert not list(project.dir.glob(".oarlock/cache/*"))


def test_a_saved_script_s_job_outlives_gc(project):
    project.flow("@ol.task\ndef train():\n    probe.note('up')\n    probe.wait_for('go')\n    return 7")
    project.write("job.sh", project.oarlock("run", "--on=slurm", "--dry-run", "flow.py").out)
    [saved] = project.dir.glob(".oarlock/batches/*")
    job = project.run("sbatch", "--parsable", "job.sh").out.strip()
    project.notes("up", 1)
    os.utime(saved, (0, 0))
    project.oarlock("gc")
    assert not saved.exists()
    ask("scontrol", "requeue", job)
    project.notes("up", 2)
    project.write("go", "")
    assert (project.oarlock("wait", "last").out, len(project.runs())) == ("7\n", 1)


def test_a_job_that_slurm_has_forgotten_is_not_pending_for_ever(project):
    profile(project, sbatch=["--hold"])
    project.write("train.py", "")
    project.launch("--detach", "train.py")
    ask("scancel", *queue())
    stand_in(project, "squeue", "true")
    assert "has left the queue" in project.oarlock("wait", "last", status=1).err
    stand_in(project, "sacct", 'echo "${!#}|NODE_FAIL"')
    assert project.failure()["kind"] == "node_lost"


def test_a_detached_workflow_outlasts_its_own_job(project):
    project.flow(
        """
        @ol.task
        def hold(x: int) -> int:
            probe.note("up")
            probe.wait_for("go")
            return x

        @ol.workflow
        def main() -> int:
            probe.note("main", job=os.environ["SLURM_JOB_ID"])
            print("in main")
            return hold(1) + hold(2)
        """
    )
    project.oarlock("run", "--on=slurm", "--detach", "flow.py")
    waiting = project.start("oarlock", "wait", "last")
    project.notes("up", 1)
    warn(project.notes("main")[0]["job"])
    project.notes("main", 2)
    assert "is still running" in project.oarlock("resume", "last", status=2).err
    project.write("go", "")
    assert (waiting.finish().out, len(project.notes("up"))) == ("3\n", 2)
    assert "in main" in project.oarlock("logs", "last").out


@pytest.mark.frameworks
def test_training_is_exact_through_three_requeues(project):
    """By a warning, by a preemption, and with its nodes' processes killed unwarned."""
    project.flow(
        """
        import torch
        from oarlock.torch import Checkpointer, Loader, prepare, seed, unwrap

        @ol.task(gang=ol.Torch(nodes=2, procs_per_node=2), env={"OMP_NUM_THREADS": "1"})
        def train(stops: int) -> list:
            seed(0)
            net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
            model, optimizer = prepare(net, torch.optim.Adam(net.parameters()))
            loader = Loader(torch.utils.data.TensorDataset(torch.randn(64, 4)), 2, shuffle=True)
            checkpoints = Checkpointer(model=model, optimizer=optimizer, loader=loader, every=1000)
            restored, attempt = checkpoints.restore(), ol.context().attempt
            probe.note("restored", number=attempt, step=restored and restored.step)
            for epoch in loader.epochs(20):
                for (batch,) in loader:
                    optimizer.zero_grad()
                    model(batch).square().mean().backward()
                    optimizer.step()
                    checkpoints.step()
                    if attempt < stops:
                        probe.note("step", number=attempt, job=os.environ["SLURM_JOB_ID"])
                        __import__("time").sleep(0.1)
            return [each.tolist() for each in unwrap(model).parameters()]
        """
    )
    run = project.start("oarlock", "run", "--on=slurm", "flow.py", "--stops=3")
    warn(job := project.notes("step", 8, number=0)[0]["job"])
    project.notes("step", 8, number=1)
    preempt()
    project.notes("step", 8, number=2)
    doomed = project.processes(lambda env: env.get("SLURM_JOB_ID") == job)
    # The steward stays, stopped until Slurm wakes it: a job that is gone without a word counts as a failed node.
    [steward] = [each for each in doomed if "batch" in each.cmdline()]
    for each in doomed:
        each.suspend()
    for each in set(doomed) - {steward}:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    ask("scontrol", "requeue", job)
    weights = run.finish().out
    assert kinds(project) == ["preempted"] * 3 + [None]
    steps = [project.notes("restored", number=number)[0]["step"] for number in range(4)]
    assert steps[0] is None
    assert 0 < steps[1] < steps[2] == steps[3]
    assert weights == project.oarlock("run", "flow.py", "--stops=0").out


@pytest.mark.frameworks
def test_the_demo_s_weights_match_across_a_requeue(project):
    run = project.start("oarlock", "run", "--on=slurm", EXAMPLES / "survive.py", "--epochs=12")
    until(lambda: "going on from step" in run.out, "the restart after the kill")
    warn(project.show()["jobs"][-1]["slurm_job"])
    assert run.finish().out.endswith("True\n")
    attempts = project.show()["jobs"][-1]["attempts"]
    assert [each["failure"] and each["failure"]["kind"] for each in attempts] == ["signal", "preempted", None]
