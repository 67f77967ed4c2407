"""The start and the recovery of other frameworks' gangs, beside starting the same two processes with no launcher."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from gang import free_port
from timing import BIN, Row, medians
from workflows import home, start

TRAINERS = Path(__file__).parents[1] / "tests/scripts/trainers"
# By name: the script, and the gang if it is a task.
SUBJECTS = {
    "TensorFlow": ("with_tensorflow", "TensorFlow(workers=2)"),
    "JAX": ("with_jax", "Jax(procs_per_node=2)"),
    "Lightning": ("with_lightning", None),
    "`Trainer`": ("with_transformers", None),
}
# Long enough for a checkpoint, and for the standbys' imports.
TRAINING = 12


def _first_step(directory: Path, attempt: int, process: "subprocess.Popen[str]") -> tuple[float, int]:
    """When both ranks had finished one, and rank 1's process."""
    while process.poll() is None:
        firsts: dict[str, tuple[float, int]] = {}
        for own_attempt, rank, pid, _, moment, _ in map(
            str.split, (directory / "progress").read_text().split("\n")[:-1]
        ):
            if int(own_attempt) == attempt:
                firsts.setdefault(rank, (float(moment), int(pid)))
        if len(firsts) == 2:
            return max(firsts.values())[0], firsts["1"][1]
        time.sleep(0.5)
    raise RuntimeError((directory / "errors").read_text()[-3000:])


def _end(processes: "list[subprocess.Popen[str]]") -> None:
    family = [
        each
        for process in processes
        for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children(True))
    ]
    for each in family:
        with contextlib.suppress(psutil.Error):
            each.kill()
    for process in processes:
        process.communicate()


def _bare(script: str, directory: Path, variables: dict[str, str]) -> float:
    """As the ranks of a launcher that costs nothing."""
    (directory / "progress").write_text("")
    ports = free_port(), free_port()
    common = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(ports[0]),
    }
    common |= {"TORCHELASTIC_RUN_ID": "bare", "GROUP_RANK": "0", "OMP_NUM_THREADS": "1", **variables}
    cluster, began, ranks = {"worker": [f"localhost:{port}" for port in ports]}, time.monotonic(), []
    for rank in range(2):
        own = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}),
        }
        ranks.append(start([sys.executable, TRAINERS / f"{script}.py"], directory, **common, **own))
    took = _first_step(directory, 0, ranks[0])[0] - began
    _end(ranks)
    return took


def frameworks(trials: int) -> Iterator[Row]:
    variables = {
        "STEPS": str(10**9),
        "PROGRESS": "progress",
        "CHECKPOINTS": "kept",
        "PYTHONPATH": str(TRAINERS),
    }
    with home() as models:
        if "MODEL" not in os.environ:
            # Fetched once, so that no start waits for the network.
            fetch = "[kind.from_pretrained('distilbert/distilgpt2').save_pretrained('.') for kind in (t.AutoTokenizer, t.AutoModelForCausalLM)]"
            subprocess.run(
                [sys.executable, "-c", f"import transformers as t; {fetch}"],
                cwd=models,
                check=True,
                capture_output=True,
            )
            variables["MODEL"] = str(models)
        for name, (script, gang) in SUBJECTS.items():
            trial: dict[str, float] = {}

            def measure(
                what: str, script: str = script, gang: str | None = gang, trial: dict[str, float] = trial
            ) -> list[float]:
                if what == "start":
                    trial.update(_trial(script, gang, variables))
                return [trial[what]]

            ours, bare, recovery, again = medians(
                min(trials, 3), measure, "start", "bare", "recovery", "again"
            )
            yield (
                f"Command to first step, {name}",
                f"{ours:.2f} s",
                f"afresh {bare:.2f} s",
                f"{bare / ours:.1f}x as fast",
                True,
            )
            ratio = again / recovery
            yield (
                f"SIGKILL to the next step, {name}",
                f"{recovery:.2f} s",
                f"afresh {again:.2f} s",
                f"{ratio:.1f}x faster (5x)",
                ratio >= 5,
            )


def _trial(script: str, gang: str | None, variables: dict[str, str]) -> dict[str, float]:
    with home() as directory:
        bare = _bare(script, directory, variables | {"CHECKPOINTS": "other"})
        (directory / "progress").write_text("")
        task = f"import oarlock as ol\n@ol.task(gang=ol.{gang}, retries=1)\ndef main():\n    from {script} import train\n    train()\n"
        (directory / "flow.py").write_text(task)
        launch = "launch", "--nproc-per-node=2", "--max-restarts=1", TRAINERS / f"{script}.py"
        began, process = (
            time.monotonic(),
            start(
                [BIN / "oarlock", *(("run", "flow.py", "main") if gang else launch)], directory, **variables
            ),
        )
        started, victim = _first_step(directory, 0, process)
        time.sleep(TRAINING)
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        recovery = _first_step(directory, 1, process)[0] - killed
        process.terminate()
        process.communicate()
        return {
            "start": started - began,
            "bare": bare,
            "recovery": recovery,
            "again": _bare(script, directory, variables),
        }
