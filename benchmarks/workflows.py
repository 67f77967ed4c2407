"""Workflows beside flytekit, Flyte 2 and Metaflow, each run locally by its whole command."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from flows.hand_over import now
from timing import BIN, Row, medians

FLOWS = Path(__file__).with_name("flows")
OURS = {"python": "`python FILE`", "run": "`oarlock run`"}
CACHING_PEERS = "flytekit", "flyte"
GIB = 1 << 30


@contextlib.contextmanager
def home() -> Iterator[Path]:
    """An empty directory for a command's store and caches."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def start(command: list[object], directory: Path, **variables: str) -> "subprocess.Popen[str]":
    env = {
        **os.environ,
        "HOME": str(directory),
        "USER": "bench",
        "OARLOCK_STORE": str(directory / "store"),
        **variables,
    }
    with (directory / "errors").open("w") as errors:
        return subprocess.Popen(
            list(map(str, command)), cwd=directory, env=env, stdout=subprocess.PIPE, stderr=errors, text=True
        )


def timed(subject: str, flow: str, number: int, result: int, directory: Path) -> float:
    command: list[object] = [
        BIN.parent / f"peers/{subject}/bin/python",
        FLOWS / f"with_{subject}.py",
        flow,
        number,
    ]
    if subject == "python":
        command[:2] = sys.executable, FLOWS / "with_oarlock.py"
    elif subject == "run":
        command = [BIN / "oarlock", "run", FLOWS / "with_oarlock.py", flow, "--number", number]
    elif subject == "metaflow":
        command[2:] = (
            "--no-pylint",
            "run",
            "--number",
            number,
            "--max-num-splits",
            number,
            "--max-workers",
            len(os.sched_getaffinity(0)),
        )
    began = time.monotonic()
    output, _ = start(command, directory, FLOW=flow).communicate()
    took = time.monotonic() - began
    if str(result) not in output.split():
        raise RuntimeError(
            f"{subject} did not print {result}:\n{output[-1000:]}{(directory / 'errors').read_text()[-2000:]}"
        )
    return took


def compared(name: str, times: dict[str, float], target: int) -> Iterator[Row]:
    peers = {subject: took for subject, took in times.items() if subject not in OURS}
    beside = ", ".join(
        f"{subject} {took:.2f} s" for subject, took in sorted(peers.items(), key=lambda peer: peer[1])
    )
    for subject in filter(times.__contains__, OURS):
        ratio = min(peers.values()) / times[subject]
        yield (
            f"{name}, {OURS[subject]}",
            f"{times[subject]:.3f} s",
            beside,
            f"{ratio:.1f}x as fast ({target}x)",
            ratio >= target,
        )


def chain(trials: int) -> Iterator[Row]:
    def cold(subject: str) -> list[float]:
        with home() as directory:
            return [timed(subject, "chain", 2, 36, directory)]

    def cached(subject: str) -> list[float]:
        with home() as directory:
            return [timed(subject, "chain", 2, 36, directory) for _ in range(3)][1:]

    for name, measure, peers in (
        ("cold", cold, (*CACHING_PEERS, "metaflow")),
        ("cached", cached, CACHING_PEERS),
    ):
        subjects = *OURS, *peers
        yield from compared(
            f"Three tasks, {name}",
            dict(zip(subjects, medians(trials * 2, measure, *subjects), strict=True)),
            4,
        )


# What a process for each job costs at the least, and in the standard library.
REFERENCES = {
    "1,000 bare forks": """
import os
cpus = len(os.sched_getaffinity(0))
for _ in range(cpus):
    if not os.fork():
        for _ in range(1000 // cpus):
            os.waitpid(os.fork() or os._exit(0), 0)
        os._exit(0)
for _ in range(cpus):
    os.wait()
""",
    "`Pool(maxtasksperchild=1)`": """
import multiprocessing
multiprocessing.get_context("fork").Pool(maxtasksperchild=1).map(abs, range(1000), 1)
""",
}


def fan(trials: int) -> Iterator[Row]:
    def measure(subject: str, count: int = 1000) -> list[float]:
        with home() as directory:
            if subject not in REFERENCES:
                return [timed(subject, "fan", count, count * (count + 1) // 2, directory)]
            began = time.monotonic()
            start([sys.executable, "-c", REFERENCES[subject]], directory).communicate()
            return [time.monotonic() - began]

    subjects = "python", *CACHING_PEERS
    *times, forks, pool = medians(trials, measure, *subjects, *REFERENCES)
    # It takes minutes, so once will do.
    named = dict(zip(subjects, times, strict=True)) | {"metaflow": measure("metaflow")[0]}
    name, ours = "`.map` over 1,000 trivial tasks", times[0]
    yield from compared(name, named, 5)
    beside = ", ".join(f"{what} {took:.2f} s" for what, took in zip(REFERENCES, (forks, pool), strict=True))
    yield name, f"{ours:.2f} s", beside, "(10 s)", ours < 10
    [many] = medians(min(trials, 2), lambda subject: measure(subject, 10_000), "python")
    yield (
        "`.map` over 10,000",
        f"{many:.1f} s",
        f"1,000 {ours:.2f} s",
        f"{many / ours:.1f}x (10x)",
        many <= 10 * ours,
    )


def hand_over(trials: int) -> Iterator[Row]:
    def measure(subject: str) -> list[float]:
        os.sync()
        with home() as directory:
            if subject == "copy":
                (directory / "from").write_bytes(os.urandom(1 << 20) * (GIB >> 20))
                began = now()
                shutil.copyfile(directory / "from", directory / "to")
                return [time.monotonic() - began]
            flow = start([sys.executable, FLOWS / "hand_over.py", *subject.split()], directory)
            return [float(flow.communicate()[0])]

    peaks = [0]
    with home() as directory:
        flow = start([sys.executable, FLOWS / "hand_over.py", "file", "call"], directory, WATCHED="1")
        while flow.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = (caller := psutil.Process(flow.pid)), *caller.children(recursive=True)
                peaks.append(sum(each.memory_full_info().pss for each in family))
            time.sleep(0.05)

    subjects = [f"{kind} {by}" for kind in ("file", "tensor") for by in ("call", "submit")]
    copy, *times = medians(trials, measure, "copy", *subjects)
    for (kind, by), took in zip(map(str.split, subjects), times, strict=True):
        name = f"A 1 GiB {kind} to the next task, {'through the workflow' if by == 'call' else 'as a `Job`'}"
        yield name, f"{took:.2f} s", f"one copy {copy:.2f} s", f"{took / copy:.1f}x (2x)", took <= 2 * copy
    yield (
        "Peak PSS of all processes, for the file",
        f"{max(peaks) / 1e6:.0f} MB",
        "",
        "(200 MB)",
        max(peaks) < 200e6,
    )


def copy_run(store: Path, count: int) -> None:
    """Until the store has so many."""
    [run] = (store / "runs").iterdir()
    for number in range(1, count):
        shutil.copytree(run, run.with_name(f"{run.name[:-12]}{number:012x}"), copy_function=os.link)


def listing(trials: int) -> Iterator[Row]:
    with home() as directory:
        timed("python", "chain", 2, 36, directory)
        copy_run(directory / "store", 10_000)

        def measure(flags: str) -> list[float]:
            began = time.monotonic()
            output, _ = start([BIN / "oarlock", *flags.split()], directory).communicate()
            assert output.count("succeeded") == (20 if flags == "ls" else 10_000)
            return [time.monotonic() - began]

        commands = "ls", "ls --all", "ls --json"
        for command, took in zip(commands, medians(trials, measure, *commands), strict=True):
            yield f"`{command}` with 10,000 runs", f"{took:.3f} s", "", "(0.3 s)", took < 0.3
