"""Runs `ddp.py` under one launcher, and watches its ranks' progress."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from timing import BIN

SCRIPT = Path(__file__).with_name("ddp.py")
PATIENCE = 120


class Step(NamedTuple):
    attempt: int
    rank: int
    pid: int
    step: int
    time: float


class Gang:
    def __init__(self, launcher: str, ranks: int, steps: int, restarts: int, directory: Path) -> None:
        self.ranks = ranks
        self._steps: list[Step] = []
        self._path = directory / "progress"
        self._path.touch()
        self._read = 0
        env = {**os.environ, "OARLOCK_STORE": str(directory / "store"), "TMPDIR": str(directory)}
        flags = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
        if launcher == "oarlock":
            command = [str(BIN / "oarlock"), "launch", *flags]
        elif launcher == "torchrun":
            command = [str(BIN / "torchrun"), *flags]
            if restarts:
                # Its best settings: it notices a death sooner, and its shared store often fails a restart.
                command += ["--monitor-interval=0.01"]
                env |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        else:
            command = [sys.executable, "-u"]
            env |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
            env |= {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
        command += [str(SCRIPT), str(self._path), str(steps)]
        with (directory / "output").open("w") as output:
            self.started = time.monotonic()
            self.process = psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)

    def reach(self, attempt: int, step: int) -> list[Step]:
        """Waits until every rank has finished this step."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and self.process.poll() is None:
            with self._path.open() as progress:
                progress.seek(self._read)
                text = progress.read()
            # A line that crosses a page may be seen before all of it is there.
            text = text[: text.rfind("\n") + 1]
            self._read += len(text)
            for *numbers, moment in map(str.split, text.splitlines()):
                self._steps.append(Step._make([*map(int, numbers), float(moment)]))
            done = [each for each in self._steps if (each.attempt, each.step) == (attempt, step)]
            if len(done) == self.ranks:
                return done
            # The ranks take the times themselves, so looking seldom costs no precision.
            time.sleep(0.25)
        output = self._path.with_name("output").read_text()[-2000:]
        raise RuntimeError(f"attempt {attempt} did not reach step {step}:\n{output}")

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@contextlib.contextmanager
def launched(launcher: str, ranks: int, steps: int, restarts: int = 0) -> Iterator[Gang]:
    with tempfile.TemporaryDirectory() as directory:
        gang = Gang(launcher, ranks, steps, restarts, Path(directory))
        try:
            yield gang
        finally:
            processes = gang.processes()
            gang.process.terminate()
            psutil.wait_procs(processes, timeout=PATIENCE)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])
