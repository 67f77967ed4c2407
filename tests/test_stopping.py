"""Restarts, signals, and leaving nothing behind."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import is_gone, until

# Each rank has a child that ignores SIGTERM, a daemon in a session of its own, and shared memory.
FAMILY = """
    import os, subprocess, sys
    from multiprocessing import shared_memory
    import probe
    if probe.ATTEMPT:
        earlier = map(int, open("pids").read().split())
        probe.note("restarted", alive=[pid for pid in earlier if os.path.exists(f"/proc/{pid}")])
        sys.exit()
    memory = shared_memory.SharedMemory(create=True, size=4096)
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 999"]).pid
    daemon = int(subprocess.check_output("setsid sleep 999 >/dev/null 2>&1 & echo $!", shell=True))
    open("pids", "a").write(f"{os.getpid()} {child} {daemon} ")
    probe.note("up", child=child, daemon=daemon, memory="/dev/shm/" + memory.name)
    probe.wait_for("never")
"""
HANDLER = """
    import signal, sys, probe
    def handle(number, _):
        probe.note("signalled", signal=number)
        probe.wait_for("saved")
        print("final save done")
        sys.exit()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, handle)
    probe.note("up")
    probe.wait_for("never")
"""


def start(project, script, *flags, **options):
    project.write("train.py", script)
    run = project.start("oarlock", "launch", "--nproc-per-node=2", *flags, "train.py", **options)
    return run, project.notes("up", 2)


def test_the_whole_gang_restarts_until_the_retries_are_spent(project):
    project.write(
        "train.py",
        """
        import probe
        probe.note("up")
        probe.wait_for_notes("up", 2 * (probe.ATTEMPT + 1))
        if probe.ATTEMPT < 2:
            exit(7) if probe.RANK == probe.ATTEMPT else probe.wait_for("never")
        """,
    )
    run = project.launch("--nproc-per-node=2", "--max-restarts=2", "train.py")
    assert [attempt["failure"] and attempt["failure"]["rank"] for attempt in project.attempts()] == [
        0,
        1,
        None,
    ]
    assert "exited with status 7; restarting (retry 2 of 2)" in run.err
    project.forget_notes()
    project.launch("--nproc-per-node=2", "--max-restarts=1", "train.py", status=1)
    assert len(project.notes("up")) == 4


@pytest.mark.parametrize("flags", [[], ["--no-fork"]])
def test_a_retry_starts_only_when_every_descendant_is_gone(project, flags):
    run, notes = start(project, FAMILY, "--max-restarts=1", *flags)
    os.kill(notes[1]["pid"], signal.SIGKILL)
    run.finish()
    assert [note["alive"] for note in project.notes("restarted")] == [[], []]
    assert not any(Path(note["memory"]).exists() for note in notes)


@pytest.mark.parametrize(
    ("victim", "status", "outcome"), [("launcher", -9, "cancelled"), ("agent", 1, "failed")]
)
def test_nothing_outlives_a_sigkill(project, victim, status, outcome):
    run, notes = start(project, FAMILY)
    os.kill(run.pid if victim == "launcher" else run.agents()[0].pid, signal.SIGKILL)
    run.finish(status)
    project.assert_nothing_left()
    assert not any(Path(note["memory"]).exists() for note in notes)
    assert project.show()["status"] == outcome
    assert victim == "launcher" or "was lost: its agent was killed by SIGKILL" in run.err


def test_ranks_and_their_children_die_when_launcher_and_agent_are_killed_together(project):
    script = (
        "import subprocess, probe\nchild = subprocess.Popen(['sh', '-c', 'trap \"\" TERM; exec sleep 999'])\n"
    )
    run, _ = start(project, script + "probe.note('up'); probe.wait_for('never')")
    supervisors = [run.pid, run.agents()[0].pid]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in supervisors:
            os.kill(pid, number)
    run.finish(-9)
    until(lambda: not project.processes(), "every process to end")
    assert (project.show()["status"], project.failure()["kind"]) == ("failed", "node_lost")
    shutil.rmtree(next(project.tmp.glob("oarlock-*")))


@pytest.mark.frameworks
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_loader_workers_leave_no_socket_or_segment(project, strategy):
    script = f"""
        import multiprocessing, torch, probe
        if __name__ == "__main__":
            torch.multiprocessing.set_sharing_strategy("{strategy}")
            batches = iter(torch.utils.data.DataLoader(torch.zeros(999, 99), num_workers=1))
            batch = next(batches)
            probe.note("up", workers=[worker.pid for worker in multiprocessing.active_children()])
            probe.wait_for("never")
    """
    run, notes = start(project, script)
    workers = [pid for note in notes for pid in note["workers"]]

    def segments():
        return [path for pid in workers for path in Path("/dev/shm").glob(f"torch_{pid}_*")]

    assert segments() or strategy == "file_descriptor"
    os.kill(notes[0]["pid"], signal.SIGKILL)
    run.finish(1)
    assert all(map(is_gone, workers))
    assert segments() == []
    assert [path for path in project.tmp.rglob("*") if path.is_socket()] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_ranks_and_they_may_finish_saving(project, number):
    run, _ = start(project, HANDLER, "--max-restarts=3", "--signals-to-handle=SIGINT,SIGTERM,SIGUSR1")
    run.process.send_signal(number)
    assert [note["signal"] for note in project.notes("signalled", 2)] == [number] * 2
    if number == signal.SIGTERM:
        run.process.send_signal(number)
    project.write("saved", "")
    assert run.finish(128 + number).out == "final save done\n" * 2
    assert (project.show()["status"], len(project.attempts())) == ("cancelled", 1)


def test_a_second_ctrl_c_skips_the_wait(project):
    run, _ = start(project, HANDLER, "--shutdown-timeout=9999")
    run.process.send_signal(signal.SIGINT)
    project.notes("signalled", 2)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


@pytest.mark.parametrize(
    ("flags", "env"), [(["--shutdown-timeout=0.5"], {}), ([], {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"})]
)
def test_ranks_are_killed_after_the_grace_period(project, flags, env):
    run, _ = start(project, HANDLER, *flags, env=env)
    run.process.terminate()
    assert f"have {'0.5s' if flags else '1s'} to stop" in run.finish(143).err


def test_a_stopped_rank_is_stopped_too(project):
    run, notes = start(
        project, "import probe; probe.note('up'); probe.wait_for('never')", "--shutdown-timeout=9999"
    )
    os.kill(notes[0]["pid"], signal.SIGSTOP)
    run.process.terminate()
    run.finish(143)


def test_nohup_keeps_the_job_running(project):
    project.write("train.py", "import probe; probe.note('up'); probe.wait_for('go')")
    run = project.start("nohup", "oarlock", "launch", "train.py")
    project.notes("up", 1)
    run.process.send_signal(signal.SIGHUP)
    project.write("go", "")
    run.finish()


def test_a_process_from_before_the_launcher_is_left_alone(project):
    project.write("train.py", "")
    run = project.run("sh", "-c", "sleep 999 & echo $!; exec oarlock launch train.py")
    assert not is_gone(int(run.out))
    os.kill(int(run.out), signal.SIGKILL)


def test_eight_jobs_start_at_once(project):
    project.write(
        "train.py", "import os, probe; probe.note('up', port=os.environ['MASTER_PORT']); probe.wait_for('go')"
    )
    runs = [project.start("oarlock", "launch", "--nproc-per-node=2", "train.py") for _ in range(8)]
    assert len({note["port"] for note in project.notes("up", 16)}) == 8
    project.write("go", "")
    assert [run.finish().err for run in runs] == [""] * 8
    assert project.run("oarlock", "ls").out.count("succeeded") == 8
