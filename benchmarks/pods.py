"""Oarlock on Kubernetes, beside a bare Job and torchrun in the same pods. `make bench-kubernetes` starts a cluster."""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gang import SCRIPT, Gang
from launching import KILLS, kill_in_turn, recovery_row
from timing import BIN, Row, medians

IMAGE = "localhost:5000/base"
MARK = "open({!r}, 'a').write(f'0 0 0 0 {{__import__(\"time\").monotonic()}}\\n')"
FILES = 300


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _specs(directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The image has only BusyBox, and gets this machine's Python. Ranks' process ids are those of this process's."""
    (directory / "progress").touch()
    paths = sorted({"/usr", sys.base_prefix, sys.prefix, str(SCRIPT.parent), str(directory / "progress")})
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    variables |= {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    volumes = [{"name": f"v{at}", "hostPath": {"path": path}} for at, path in enumerate(paths)]
    return {"hostPID": True, "volumes": volumes}, {
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [{"name": f"v{at}", "mountPath": path} for at, path in enumerate(paths)],
        "resources": {"requests": {"cpu": "10m"}},
    }


def _write_profile(directory: Path) -> None:
    pod, container = _specs(directory)
    container["env"].pop()
    profile = {
        "backend": "kubernetes",
        "image": IMAGE,
        "python": sys.executable,
        "registry": "localhost:5000/bench",
    }
    (directory / "oarlock.toml").write_text(
        f"profiles.cloud = {_toml(profile | {'pod': pod, 'container': container})}"
    )
    (directory / ".gitignore").write_text("progress\noutput\noarlock-*\ncache/")


def _write_job(directory: Path, pods: int, command: list[str]) -> None:
    pod, container = _specs(directory)
    pod |= {"restartPolicy": "Never", "subdomain": "bare", "terminationGracePeriodSeconds": 1}
    pod["containers"] = [container | {"name": "main", "image": IMAGE, "command": command}]
    job = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": {"spec": pod}}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": "bare"}}
    objects = [("batch/v1", "Job", job), ("v1", "Service", service)][:pods]
    lines = (
        json.dumps({"apiVersion": version, "kind": kind, "metadata": {"name": "bare"}, "spec": spec})
        for version, kind, spec in objects
    )
    (directory / "job.json").write_text("\n".join(lines))


@contextlib.contextmanager
def _submitted(directory: Path, words: list[str] | None, ranks: int) -> Iterator[Gang]:
    """Without `words` for Oarlock, the directory's `job.json`."""
    bare = ["sh", "-c", "kubectl create --validate=false -f job.json && exec sleep 1d"]
    env = {
        "OARLOCK_ON": "cloud",
        "OARLOCK_STORE": "s3://test/bench",
        "XDG_CACHE_HOME": str(directory / "cache"),
    }
    # The kubelet looks at its containers once a second, and no subject is to keep step with that.
    time.sleep(random.random())
    gang = Gang([str(BIN / "oarlock"), *words] if words else bare, env, ranks, directory)
    try:
        yield gang
    finally:
        gang.process.terminate()
        gang.process.wait()
        for kind in "jobs", "services", "pods":
            subprocess.run(
                ["kubectl", "delete", kind, "--field-selector=metadata.name!=kubernetes"], capture_output=True
            )


def _start(subject: str) -> list[float]:
    kind, pods = subject.split()
    with tempfile.TemporaryDirectory() as name:
        directory, mark = Path(name), MARK.format(f"{name}/progress")
        _write_profile(directory)
        _write_job(directory, int(pods), [sys.executable, "-c", mark])
        for number in range(FILES):
            (directory / f"module{number}.py").write_text(f"WORDS = {os.urandom(2000).hex()!r}")
        gang = f"gang=ol.Torch({pods}, 1)" if pods != "1" else ""
        (directory / "flow.py").write_text(f"import oarlock as ol\n@ol.task({gang})\ndef main(): {mark}")
        with _submitted(directory, ["run", "flow.py"] if kind == "oarlock" else None, int(pods)) as running:
            return [max(step.time for step in running.reach(0, 0)) - running.started]


def _recover(subject: str) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        flags = ["--nnodes=2", "--nproc-per-node=2", f"--max-restarts={4 * KILLS}"]
        script = [str(SCRIPT), f"{name}/progress", str(10**9)]
        meeting = ["--monitor-interval=0.01", "--rdzv-backend=c10d", "--rdzv-endpoint=bare-0.bare:29400"]
        _write_profile(directory)
        _write_job(directory, 2, [str(BIN / "torchrun"), *flags, *meeting, *script])
        with _submitted(directory, ["launch", *flags, *script] if subject == "oarlock" else None, 4) as gang:
            return kill_in_turn(gang)


def _resolve(trials: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        _write_profile(Path(name))
        image = f"ol.Image(['--no-index', '--find-links {BIN.parent}/wheels'], base={IMAGE!r})"
        Path(name, "flow.py").write_text(f"import oarlock as ol\n@ol.task(image={image})\ndef main(): ...")
        env = os.environ | {
            "OARLOCK_ON": "cloud",
            "OARLOCK_STORE": "s3://test/bench",
            "XDG_CACHE_HOME": f"{name}/cache",
        }

        def measure(words: str) -> list[float]:
            began = time.monotonic()
            subprocess.run(
                [BIN / "oarlock", *words.split()], cwd=name, env=env, check=True, capture_output=True
            )
            return [time.monotonic() - began]

        measure("compile flow.py --to pytorchjob")
        return medians(trials, measure, "run --dry-run flow.py")[0]


def kubernetes(trials: int) -> Iterator[Row]:
    for pods, size in (1, "one pod"), (2, "two pods"):
        ours, bare = medians(trials, _start, f"oarlock {pods}", f"bare {pods}")
        more = ours - bare
        yield (
            f"An edit to the code running, {size}",
            f"{ours:.2f} s",
            f"a bare Job {bare:.2f} s",
            f"{more:+.2f} s (+2 s)",
            more <= 2,
        )
    ours, theirs = medians(max(trials // 2, 1), _recover, "oarlock", "torchrun")
    yield recovery_row(ours, theirs)
    seconds = _resolve(trials)
    yield "All of `run --dry-run` with an unchanged `Image`", f"{seconds:.2f} s", "", "(1 s)", seconds < 1
