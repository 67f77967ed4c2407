"""Runs `ddp.py` under one launcher, and watches its ranks' progress."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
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
    """`command` has its ranks write to the file `progress` in `directory`."""

    def __init__(self, command: list[str], env: dict[str, str], ranks: int, directory: Path) -> None:
        self.ranks, self.directory = ranks, directory
        self._steps: list[Step] = []
        self._path = directory / "progress"
        self._path.touch()
        self._read = 0
        env = {**os.environ, "OARLOCK_STORE": str(directory / "store"), "TMPDIR": str(directory), **env}
        with (directory / "output").open("w") as output:
            self.started = time.monotonic()
            self.process = subprocess.Popen(
                command, env=env, cwd=directory, stdout=output, stderr=subprocess.STDOUT
            )

    def reach(self, attempt: int, step: int) -> list[Step]:
        """Waits until every rank has finished this step."""
        return self._wait(lambda each: (each.attempt, each.step) == (attempt, step))

    def reach_after(self, moment: float) -> list[Step]:
        """The first step of the next attempt. Under torchrun, nodes count attempts differently."""
        return self._wait(lambda each: each.step == 0 and each.time > moment)

    def _wait(self, is_wanted: Callable[[Step], bool]) -> list[Step]:
        deadline = time.monotonic() + PATIENCE
        is_running = True
        while time.monotonic() < deadline and is_running:
            is_running = self.process.poll() is None
            with self._path.open() as progress:
                progress.seek(self._read)
                text = progress.read()
            # A line that crosses a page may be seen before all of it is there.
            text = text[: text.rfind("\n") + 1]
            self._read += len(text)
            for *numbers, moment in map(str.split, text.splitlines()):
                self._steps.append(Step._make([*map(int, numbers), float(moment)]))
            done = list(filter(is_wanted, self._steps))
            if len(done) == self.ranks:
                return done
            # The ranks take the times themselves, so looking seldom costs no precision.
            time.sleep(0.25)
        output = self._path.with_name("output").read_text()[-2000:]
        raise RuntimeError(f"the ranks did not reach their step:\n{output}")

    def processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]


def _command(launcher: str, ranks: int, restarts: int) -> tuple[list[str], dict[str, str]]:
    flags = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    if launcher == "oarlock":
        return [str(BIN / "oarlock"), "launch", *flags], {}
    if launcher == "ray":
        # It gets a network of its own, since it would look for a cloud's services.
        apart = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        ray = [BIN.parent / "peers/ray/bin/python", SCRIPT.with_name("with_ray.py"), ranks, restarts]
        return [*apart, *map(str, ray)], {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.05",
            "GLOO_SOCKET_IFNAME": "lo",
        }
    if launcher == "torchrun" and restarts:
        # Its best settings: it notices a death sooner, and its shared store often fails a restart.
        return [str(BIN / "torchrun"), *flags, "--monitor-interval=0.01"], {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"
        }
    if launcher == "torchrun":
        return [str(BIN / "torchrun"), *flags], {}
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    return [sys.executable, "-u"], env | {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}


@contextlib.contextmanager
def launched(launcher: str, ranks: int, steps: int, restarts: int = 0) -> Iterator[Gang]:
    with tempfile.TemporaryDirectory() as directory:
        command, env = _command(launcher, ranks, restarts)
        gang = Gang([*command, str(SCRIPT), f"{directory}/progress", str(steps)], env, ranks, Path(directory))
        try:
            yield gang
        finally:
            processes = gang.processes()
            gang.process.terminate()
            psutil.wait_procs(processes, timeout=PATIENCE)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])
