"""Read-only directories, full disks and PID 1."""

import signal

import psutil
import pytest
from harness import until

pytestmark = pytest.mark.usefixtures("root")


def in_own_mounts(project, script, **options):
    return project.start("unshare", "--mount", "sh", "-ec", script, **options)


def test_launch_works_where_nothing_but_shared_memory_is_writable(project):
    project.write(
        "train.py",
        "import os; print(os.environ['RANK']); exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')",
    )
    freeze = "; ".join(f"mount --bind -o ro {path} {path}" for path in (project.dir, project.tmp))
    run = in_own_mounts(
        project, f"{freeze}; cd {project.dir}; oarlock launch --max-restarts=1 train.py"
    ).finish()
    assert run.out == "0\n0\n"
    assert "this run is not recorded" in run.err
    assert not (project.dir / ".oarlock").exists()


def test_a_full_disk_loses_logs_but_neither_the_training_nor_its_outcome(project):
    project.write(
        "train.py",
        """
        import os, probe
        print("before")
        with open("disk/filler", "wb", buffering=0) as filler:
            filler.write(bytes(4 << 20))
        for _ in range(2000):
            print("x" * 1000)
        probe.wait_for("go")
        os.remove("disk/filler")
        print("after")
        """,
    )
    commands = "oarlock launch train.py > /dev/null; oarlock show last; oarlock logs last"
    script = f"mkdir disk; mount -t tmpfs -o size=1m none disk; {commands}"
    run = in_own_mounts(project, script, env={"OARLOCK_STORE": "disk/store"})
    until(lambda: "No space left" in run.err, "the disk to fill")
    project.write("go", "")
    out = run.finish().out
    assert "status   succeeded" in out
    assert "bytes of output could not be stored" in out
    assert out.endswith("after\n")


def test_a_disk_that_is_full_from_the_start_stops_nothing(project):
    project.write("train.py", "print('trained')")
    script = "mkdir disk; mount -t tmpfs -o size=4k none disk; echo > disk/filler; oarlock launch train.py"
    assert in_own_mounts(project, script, env={"OARLOCK_STORE": "disk/store"}).finish().out == "trained\n"


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(project):
    project.write(
        "train.py",
        """
        import os, signal, subprocess, sys, time, probe
        orphan = int(subprocess.check_output("true & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.01)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(probe.note("stopped")))
        probe.note("up", init=open("/proc/1/comm").read())
        probe.wait_for("never")
        """,
    )
    run = project.start(
        "unshare", "--pid", "--fork", "--mount-proc", "oarlock", "launch", "--nproc=2", "train.py"
    )
    assert project.notes("up", 2)[0]["init"] == "oarlock\n"
    psutil.Process(run.pid).children()[0].send_signal(signal.SIGTERM)
    run.finish(143)
    assert len(project.notes("stopped")) == 2
