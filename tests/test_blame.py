"""The report leads with what began a failure."""

import os
import signal

import pytest
from harness import is_gone, reserved_port, until

JOINED = """
import os, sys, time, torch, torch.distributed as dist
import probe
dist.init_process_group("gloo")
dist.barrier()
"""
WAIT = "\ndist.all_reduce(torch.ones(1))\n"


def report_of(run):
    return run.err[run.err.index("error: train.py failed") :]


def test_an_exception_is_reported_in_the_users_frames(project):
    project.write(
        "train.py",
        """
        import probe
        def step():
            raise ValueError("bad batch")
        if probe.RANK == 2:
            step()
        probe.wait_for("never")
        """,
    )
    run = project.launch("--nproc-per-node=3", "--max-restarts=1", "train.py", status=1)
    run_id, host = project.show()["run"], os.uname().nodename
    # Newer Pythons underline parts of a line.
    lines = [line for line in report_of(run).splitlines() if not line.strip().startswith(("~", "^"))]
    assert lines == [
        f"error: train.py failed: rank 2 on {host} raised ValueError (attempt 2 of 2)",
        "",
        "  Traceback (most recent call last):",
        f'    File "{project.dir}/train.py", line 5, in <module>',
        "      step()",
        f'    File "{project.dir}/train.py", line 3, in step',
        '      raise ValueError("bad batch")',
        "  ValueError: bad batch",
        "",
        "  2 other ranks were stopped as a result (ranks 0, 1).",
        f"  logs: oarlock logs {run_id} --rank 2",
    ]
    assert report_of(run) in project.run("oarlock", "show", run_id).out


@pytest.mark.parametrize(
    ("code", "kind", "summary", "detail"),
    [
        ("print('no data', file=sys.stderr); sys.exit(3)", "exit", "exited with status 3", "no data"),
        ("os.kill(os.getpid(), 9)", "signal", "was killed by SIGKILL", ""),
        (
            "import ctypes; ctypes.string_at(0)",
            "signal",
            "was killed by SIGSEGV",
            'train.py", line 3 in <module>',
        ),
        (
            "sys.excepthook = lambda *_: None; 1 / 0",
            "exception",
            "raised ZeroDivisionError",
            "division by zero",
        ),
        ("raise OSError('\\udcff' + 'x' * 10**6 + 'end')", "exception", "raised OSError", "xend"),
        ("raise ConnectionResetError('reset by peer')", "exception", "raised ConnectionResetError", "reset"),
        (
            "threading.Thread(target=time.sleep, args=[999]).start(); {}[1]",
            "exception",
            "raised KeyError",
            "{}[1]",
        ),
    ],
)
def test_each_way_to_fail_is_told_apart(project, code, kind, summary, detail):
    project.write(
        "train.py",
        f"import os, sys, threading, time, probe\nif probe.RANK == 0: probe.wait_for('never')\n{code}",
    )
    run = project.launch("--nproc-per-node=2", "--shutdown-timeout=2", "train.py", status=1)
    failure = project.failure()
    assert (failure["kind"], failure["rank"], failure["stopped"]["ranks"]) == (kind, 1, [0])
    assert failure["message"].endswith(summary)
    assert detail in report_of(run)
    assert len(report_of(run)) < 20_000


def test_a_syntax_error_is_an_exception(project):
    project.write("train.py", "def broken(:\n")
    assert "raised SyntaxError" in project.launch("train.py", status=1).err


def test_a_handled_exception_is_no_failure(project):
    project.write(
        "train.py",
        """
        import code, sys
        try:
            1 / 0
        except ZeroDivisionError:
            sys.excepthook(*sys.exc_info())
        code.InteractiveInterpreter().runsource("1 / 0")
        """,
    )
    project.launch("train.py")


def test_a_python_behind_a_shell_script_still_gives_its_traceback(project):
    project.write("train.py", "raise KeyError('lr')")
    project.write("run.sh", "#!/bin/sh\npython train.py\n").chmod(0o755)
    project.launch("--no-python", "./run.sh", status=1)
    failure = project.failure()
    assert (failure["kind"], failure["detail"].splitlines()[-1]) == ("exception", "KeyError: 'lr'")


def test_the_rank_that_raised_gets_to_run_its_exit_handlers(project):
    project.write(
        "train.py",
        """
        import atexit, os, probe
        probe.note("up")
        if probe.RANK == 0:
            probe.wait_for("never")
        probe.wait_for_notes("up", 2)
        atexit.register(lambda: (probe.wait_for("go"), probe.note("flushed")))
        raise ValueError
        """,
    )
    run = project.start("oarlock", "launch", "--nproc-per-node=2", "train.py")
    peer = project.notes("up", 2)[0]["pid"]
    until(lambda: is_gone(peer), "the peer to be stopped")
    project.write("go", "")
    run.finish(1)
    assert len(project.notes("flushed")) == 1


@pytest.mark.frameworks
def test_a_slow_culprit_is_blamed_across_nodes_though_its_peers_fail_first(project):
    project.write(
        "train.py",
        JOINED
        + """
if probe.RANK == 3:
    try:
        raise ValueError("the real cause")
    finally:
        dist.destroy_process_group()
        probe.wait_for_notes("lost", 3)
        time.sleep(5)
try:
    dist.all_reduce(torch.ones(1))
finally:
    probe.note("lost")
""",
    )
    with reserved_port() as port:
        flags = ["--nnodes=2", "--nproc-per-node=2", f"--master-port={port}"]
        nodes = [
            project.start("oarlock", "launch", *flags, f"--node-rank={node}", "train.py") for node in (0, 1)
        ]
        for report in [report_of(node.finish(1)) for node in nodes]:
            assert report.startswith(
                f"error: train.py failed: rank 3 on {os.uname().nodename}/1 raised ValueError"
            )
            assert 'raise ValueError("the real cause")' in report
            assert "3 other ranks lost their connection as a result (ranks 0, 1, 2)" in report


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("code", "kind", "summary"),
    [
        ("sys.exit(0)", "exit", "finished while other ranks were waiting for it"),
        ("os.kill(os.getpid(), 9)", "signal", "was killed by SIGKILL"),
    ],
)
def test_peers_connection_errors_are_consequences(project, code, kind, summary):
    project.write("train.py", f"{JOINED}if probe.RANK == 1: dist.destroy_process_group(); {code}{WAIT}")
    project.launch("--nproc-per-node=3", "train.py", status=1)
    failure = project.failure()
    assert (failure["kind"], failure["rank"], failure["also_failed"]["count"]) == (kind, 1, 0)
    assert failure["message"].endswith(summary)


def test_a_rank_that_simply_finished_is_not_blamed(project):
    project.write(
        "train.py", "import probe\nif probe.RANK: probe.wait_for('go'); raise KeyError\nprobe.note('done')"
    )
    run = project.start("oarlock", "launch", "--nproc-per-node=2", "train.py")
    [done] = project.notes("done", 1)
    until(lambda: is_gone(done["pid"]), "rank 0 to finish")
    project.write("go", "")
    run.finish(1)
    assert (project.failure()["rank"], project.failure()["kind"]) == (1, "exception")


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("hoard = [b'x' * 2**20 for _ in range(9999)]", "oom"),
        (f"os.kill(os.getpid(), {signal.SIGKILL})", "signal"),
    ],
)
def test_the_kernels_oom_kill_is_told_from_any_other_sigkill(project, small_cgroup, code, kind):
    project.write("train.py", f"import os, probe\nif probe.RANK == 0: probe.wait_for('never')\n{code}")
    enter = f'echo $$ > {small_cgroup} && exec "$@"'
    run = project.run(
        "sh", "-c", enter, "sh", "oarlock", "launch", "--nproc-per-node=2", "train.py", status=1
    )
    assert (project.failure()["kind"], project.failure()["rank"]) == (kind, 1)
    assert ("for lack of memory (the limit is 300 MiB)" in run.err) == (kind == "oom")
