"""Runs the installed `oarlock`, `torchrun` and `python` as a user would."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
# Only a bound on a hang: three trainings at once on two cores take 100 s.
PATIENCE = 300
# Inherited values of these would hide faults or change the results.
CLEARED = ("PYTHONUNBUFFERED", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "OARLOCK_", "PET_", "PYTEST_")

# Scripts import this to tell the test what they see, and to wait for it.
PROBE = """
import json, os, time

RANK = int(os.environ.get("RANK", 0))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))

def note(event, **fields):
    with open(os.environ["NOTES"], "a") as file:
        file.write(json.dumps(dict(event=event, rank=RANK, attempt=ATTEMPT, pid=os.getpid(), **fields)) + "\\n")

def ran(name):
    note("ran", name=name)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def wait_for_notes(event, count):
    while sum(json.loads(line)["event"] == event for line in open(os.environ["NOTES"]) if line[-1] == "\\n") < count:
        time.sleep(0.01)
"""
FLOW = "import dataclasses, os, sys, typing, oarlock as ol, probe\n"


def until(condition, what, patience=PATIENCE, pause=0.02):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(pause)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def reserved_port():
    """A port that a server can listen on, and that the kernel hands to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Running:
    def __init__(self, process, stdout, stderr):
        self.process, self.pid = process, process.pid
        self._files = stdout, stderr

    @property
    def raw(self):
        return self._files[0].read_bytes()

    @property
    def out(self):
        return self.raw.decode(errors="replace")

    @property
    def err(self):
        return self._files[1].read_bytes().decode(errors="replace")

    def finish(self, status=0):
        got = self.process.wait(PATIENCE)
        assert got == status, f"status {got}, not {status}\n{self.out[-3000:]}\n{self.err[-6000:]}"
        return self

    def agents(self):
        """In the order in which they started."""
        found = [each for each in psutil.Process(self.pid).children(True) if each.name() == "oarlock-agent"]
        return sorted(found, key=lambda agent: (agent.create_time(), agent.pid))


class Project:
    def __init__(self, base):
        self.base, self.dir = base, base / "project"
        self.dir.mkdir()
        # Short, since socket paths are.
        self.tmp = Path(tempfile.mkdtemp(prefix="ol"))
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(CLEARED)}
        self.env |= {
            "NOTES": str(base / "notes"),
            "TMPDIR": str(self.tmp),
            "XDG_CACHE_HOME": str(base / "cache"),
            "TORCH_EXTENSIONS_DIR": str(BIN.parent / "extensions"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }
        self._started = 0
        (base / "notes").touch()
        self.write("pyproject.toml", "")
        self.write("probe.py", PROBE)

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def library(self, name, text):
        """Installs a module where Oarlock takes it for a third-party library."""
        self.write(f"../site-packages/{name}.py", text)
        self.env["PYTHONPATH"] = str(self.base / "site-packages")

    def start(self, *command, env=None, **options):
        self._started += 1
        files = [self.base / f"{stream}{self._started}" for stream in ("out", "err")]
        with files[0].open("wb") as stdout, files[1].open("wb") as stderr:
            defaults = {"cwd": self.dir, "stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            command = [part if isinstance(part, bytes) else str(part) for part in command]
            process = subprocess.Popen(command, env=self.env | (env or {}), **(defaults | options))
        return Running(process, *files)

    def run(self, *command, status=0, **options):
        return self.start(*command, **options).finish(status)

    def launch(self, *args, **options):
        return self.run("oarlock", "launch", *args, **options)

    def show(self, run="last"):
        return json.loads(self.run("oarlock", "show", run, "--json").out)

    def flow(self, body, name="flow.py"):
        return self.write(name, FLOW + textwrap.dedent(body))

    def oarlock(self, *args, **options):
        return self.run("oarlock", *args, **options)

    def result(self, *args, status=0, **options):
        """What `oarlock run --json flow.py` prints."""
        return json.loads(self.oarlock("run", "--json", "flow.py", *args, status=status, **options).out)

    def ran(self):
        """The tasks that have run since this was last asked."""
        names = sorted(note["name"] for note in self.notes("ran"))
        self.forget_notes()
        return names

    def runs(self):
        return json.loads(self.run("oarlock", "ls", "--json").out)

    def attempts(self):
        return self.show()["jobs"][0]["attempts"]

    def failure(self):
        return self.show()["jobs"][0]["failure"]

    def notes(self, event, count=None, **match):
        """The ranks' notes of one kind, by attempt and rank. Waits until there are `count`."""

        def read():
            lines = (self.base / "notes").read_text().split("\n")[:-1]
            notes = [
                note for note in map(json.loads, lines) if note.items() >= (match | {"event": event}).items()
            ]
            return sorted(notes, key=lambda note: (note["attempt"], note["rank"]))

        if count:
            until(lambda: len(read()) >= count, f"{count} notes of {event}")
        return read()

    def say(self, event):
        """For `probe.wait_for_notes`, where a file would not be seen."""
        with open(self.env["NOTES"], "a") as notes:
            notes.write(json.dumps({"event": event, "rank": 0, "attempt": 0}) + "\n")

    def forget_notes(self):
        (self.base / "notes").write_text("")

    def processes(self, suits=lambda _: True):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if (env := process.environ()).get("NOTES") == self.env["NOTES"] and suits(env):
                    found.append(process)
        return found

    def peak_memories(self):
        yield 0
        for process in self.processes():
            with contextlib.suppress(OSError, TypeError):
                yield (
                    int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
                    << 10
                )

    def assert_nothing_left(self):
        until(lambda: not self.processes(), lambda: f"{self.processes()} to end", patience=15)
        until(lambda: not [*self.tmp.glob("oarlock-*"), *self.tmp.glob("pymp-*")], "scratch files to go", 15)

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.tmp)
