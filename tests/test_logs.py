"""Ranks' output, live and stored."""

import contextlib
import json
import os
import pty
import random
import re
import subprocess
import termios

import pytest
from harness import until


def logs(project, *flags):
    return project.run("oarlock", "logs", "last", *flags)


def test_fragments_become_whole_labelled_lines_the_last_one_too(project):
    project.write(
        "train.py",
        """
        import os, probe
        for line in range(20):
            for _ in range(10):
                os.write(1, f"{probe.RANK}-{line}-".encode() * 500)
            os.write(1, b"\\n")
        os.write(1, f"last words of {probe.RANK}".encode())
        probe.note("done")
        probe.wait_for_notes("done", 8)
        os.kill(os.getpid(), 9)
        """,
    )
    live = project.launch("--nproc-per-node=8", "train.py", status=1).out.splitlines()
    stored = logs(project).out.splitlines()
    assert len(live) == len(stored) == 8 * 21
    for rank in range(8):
        lines = [f"{rank}-{line}-" * 5000 for line in range(20)] + [f"last words of {rank}"]
        assert [line for line in live if line in lines] == lines
        assert [line for line in stored if line.startswith(f"[rank {rank}] ")] == [
            f"[rank {rank}] {line}" for line in lines
        ]


def test_any_bytes_come_back_exactly(project):
    data = bytes(range(256)) + random.Random(0).randbytes(3_000_000) + b"\n"
    (project.dir / "data").write_bytes(data)
    project.write("train.py", "import sys; sys.stdout.buffer.write(open('data', 'rb').read())")
    assert project.launch("train.py").raw == data
    assert logs(project, "--rank=0").raw == data
    assert len(json.loads(logs(project, "--json").out)) == data.count(b"\n")


def test_the_two_streams_stay_apart_or_in_order(project):
    project.write(
        "train.py", "import sys\nfor n in range(200): print(n, file=[sys.stdout, sys.stderr][n % 2])"
    )
    numbers = list(map(str, range(200)))
    apart = project.launch("train.py")
    assert (apart.out.split(), apart.err.split()) == (numbers[::2], numbers[1::2])
    lines = json.loads(logs(project, "--json").out)
    assert [line["text"] for line in lines if line["stream"] == "stderr"] == numbers[1::2]
    assert (
        project.launch("train.py", stderr=subprocess.STDOUT).out.split()
        == logs(project).out.split()
        == numbers
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_bars_and_unflushed_lines_show_while_the_rank_runs(project, ranks):
    project.write(
        "train.py",
        """
        import sys, probe
        print("no flush")
        for step in range(100_001):
            sys.stderr.write(f"\\rstep {step}")
        probe.wait_for("go")
        sys.stderr.write("\\n")
        """,
    )
    run = project.start("oarlock", "launch", f"--nproc-per-node={ranks}", "train.py")
    until(lambda: run.out == "no flush\n" * ranks and "step 100000" in run.err, "the live output")
    project.write("go", "")
    run.finish()
    stored = logs(project, "--rank=0").out
    assert "step 100000\n" in stored
    assert len(stored) < 2000


def test_on_a_terminal_ranks_find_one_and_are_labelled(project):
    project.write(
        "train.py",
        """
        import os, sys, probe
        print(sys.stdout.isatty(), os.get_terminal_size().columns)
        if probe.RANK == 1:
            print("\\r10%\\r20%", end="")
        probe.wait_for("go")
        """,
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 112))
    os.set_blocking(ours, False)
    run = project.start("oarlock", "launch", "--nproc-per-node=2", "train.py", stdout=theirs, stderr=theirs)
    screen = bytearray()

    def shows(*texts):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 4096))
        return all(text in screen for text in texts)

    until(
        lambda: shows(b"[rank 0] True 100\r\n", b"[rank 1] True 100\r\n", b"\r[rank 1] 20%"), lambda: screen
    )
    project.write("go", "")
    run.finish()
    os.close(ours), os.close(theirs)
    assert logs(project, "--rank=0").out == "True 100\n"


def test_a_stuck_terminal_stops_nothing_and_the_log_stays_whole(project):
    project.write("train.py", "import probe\nfor n in range(100_000): print(f'{n:999}')\nprobe.note('done')")
    run = project.start("oarlock", "launch", "train.py", stdout=subprocess.PIPE)
    project.notes("done", 1)
    until(lambda: project.show()["status"] == "succeeded", "the outcome")
    shown = len(run.process.stdout.read())
    [skipped] = re.findall(r"(\d+) bytes of output were not shown", run.finish().err)
    assert shown + int(skipped) - 100_000_000 in (0, 1)
    assert list(map(int, logs(project).out.split())) == list(range(100_000))


def test_a_reader_that_goes_away_stops_nothing(project):
    project.write("train.py", "import probe\nfor n in range(100_000): print(n)\nprobe.note('done')")
    assert project.run("sh", "-c", "oarlock launch train.py | head -1").out == "0\n"
    assert project.show()["status"] == "succeeded"
    assert project.run("sh", "-c", "oarlock logs last | head -1").err == ""


def test_ctrl_c_ends_a_launcher_whose_terminal_is_stuck(project):
    project.write("train.py", "print('x' * 10_000_000)")
    run = project.start("oarlock", "launch", "train.py", stdout=subprocess.PIPE)
    until(lambda: "succeeded" in project.run("oarlock", "ls").out, "the outcome")
    run.process.send_signal(2)
    run.finish()
    run.process.stdout.close()


def test_follow_prints_as_the_ranks_do_and_ends_with_the_run(project):
    project.write(
        "train.py",
        "import probe; probe.note('up'); print('try', probe.ATTEMPT); probe.wait_for('go'); exit(not probe.ATTEMPT)",
    )
    run = project.start("oarlock", "launch", "--nproc-per-node=2", "--max-restarts=1", "train.py")
    project.notes("up", 2)
    follower = project.start("oarlock", "logs", "last", "-f", "--rank", "1")
    until(lambda: follower.out == "try 0\n", "the first line")
    project.write("go", "")
    run.finish()
    assert follower.finish().out == "try 0\noarlock: attempt 1 begins\ntry 1\n"
    assert logs(project, "--attempt=1", "--rank=0").out == "try 1\n"
