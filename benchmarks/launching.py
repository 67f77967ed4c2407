"""`oarlock launch` beside torchrun."""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from gang import Gang, launched
from timing import BIN, Row, medians

KILLS = 3
# How long a gang trains before a kill, as real ones do: its start-up is over by then.
TRAINING = 2.0


def recovery(trials: int) -> Iterator[Row]:
    for ranks in 2, 4:

        def measure(launcher: str, ranks: int = ranks) -> list[float]:
            times = []
            with launched(launcher, ranks, steps=10**9, restarts=KILLS) as gang:
                for attempt in range(KILLS):
                    victim = sorted(gang.reach(attempt, 0))[attempt % ranks]
                    time.sleep(TRAINING)
                    killed = time.monotonic()
                    os.kill(victim.pid, signal.SIGKILL)
                    times.append(max(step.time for step in gang.reach(attempt + 1, 0)) - killed)
            return times

        ours, theirs = medians(trials, measure, "oarlock", "torchrun")
        yield recovery_row(ours, theirs, f", {ranks} ranks")


def kill_in_turn(gang: Gang) -> list[float]:
    """On several nodes, the time from each kill to the next finished step."""
    times = []
    ranks = gang.reach_after(gang.started)
    for kill in range(KILLS):
        time.sleep(TRAINING)
        killed = time.monotonic()
        os.kill(ranks[kill % len(ranks)].pid, signal.SIGKILL)
        ranks = gang.reach_after(killed)
        times.append(max(step.time for step in ranks) - killed)
    return times


def recovery_row(ours: float, theirs: float, suffix: str = "") -> Row:
    name, ratio = f"SIGKILL to the next finished step{suffix}", theirs / ours
    return name, f"{ours:.3f} s", f"torchrun {theirs:.2f} s", f"{ratio:.0f}x faster (20x)", ratio >= 20


def start(trials: int) -> Iterator[Row]:
    def measure(subject: str) -> list[float]:
        launcher, ranks = subject.split()
        with launched(launcher, int(ranks), steps=1) as gang:
            return [max(step.time for step in gang.reach(0, 0)) - gang.started]

    four, theirs, two, plain = medians(trials, measure, "oarlock 4", "torchrun 4", "oarlock 2", "python 1")
    name = "Command to first finished step"
    ratio = theirs / four
    yield (
        f"{name}, 4 ranks",
        f"{four:.2f} s",
        f"torchrun {theirs:.2f} s",
        f"{ratio:.1f}x faster (2x)",
        ratio >= 2,
    )
    over = two / plain - 1
    yield (
        f"{name}, 2 ranks",
        f"{two:.2f} s",
        f"one process {plain:.2f} s",
        f"{over:+.0%} (+15%)",
        over <= 0.15,
    )


def ray_train(trials: int) -> Iterator[Row]:
    starts: dict[str, list[float]] = {"oarlock": [], "ray": []}

    def measure(launcher: str) -> list[float]:
        with launched(launcher, 2, steps=10**9, restarts=KILLS) as gang:
            starts[launcher].append(max(step.time for step in gang.reach_after(0)) - gang.started)
            return kill_in_turn(gang)

    recoveries = medians(trials, measure, *starts)
    for name, (ours, theirs) in (
        ("Command to first finished step", map(statistics.median, starts.values())),
        ("SIGKILL to the next finished step", recoveries),
    ):
        ratio = theirs / ours
        yield (
            f"{name}, 2 ranks",
            f"{ours:.3f} s",
            f"Ray Train {theirs:.2f} s",
            f"{ratio:.0f}x faster (2x)",
            ratio >= 2,
        )


def memory(trials: int) -> Iterator[Row]:
    for restarts, name in (
        (0, "PSS of 4 idle ranks and their launcher"),
        (3, "The same, with restarts allowed"),
    ):

        def measure(launcher: str, restarts: int = restarts) -> list[float]:
            with launched(launcher, 4, steps=10, restarts=restarts) as gang:
                gang.reach(0, 9)
                time.sleep(TRAINING)
                return [sum(process.memory_full_info().pss for process in gang.processes()) / 2**20]

        ours, theirs = medians(min(trials, 2), measure, "oarlock", "torchrun")
        yield (
            name,
            f"{ours:.0f} MiB",
            f"torchrun {theirs:.0f} MiB",
            f"{ours / theirs:.2f} (0.5)",
            ours <= theirs / 2,
        )


def step_time(trials: int) -> Iterator[Row]:
    """Trials differ by more than the launchers do, so this takes many, and gives the ratio's error."""
    first, last = 100, 700

    def measure(launcher: str) -> float:
        with launched(launcher, 2, steps=last + 1) as gang:
            return (gang.reach(0, last)[0].time - gang.reach(0, first)[0].time) / (last - first) * 1000

    orders = [("oarlock", "torchrun"), ("torchrun", "oarlock")] * trials * 3
    pairs = [{launcher: measure(launcher) for launcher in order} for order in orders]
    ours, theirs = (statistics.mean(pair[launcher] for pair in pairs) for launcher in orders[0])
    spread = statistics.stdev(pair["oarlock"] - pair["torchrun"] for pair in pairs)
    ratio, error = ours / theirs, 2 * spread / len(pairs) ** 0.5 / theirs
    name = "Training step that prints a line, 2 ranks"
    yield (
        name,
        f"{ours:.2f} ms",
        f"torchrun {theirs:.2f} ms",
        f"{ratio:.2f} ± {error:.2f} (1.0)",
        ratio - error <= 1,
    )


def imports(trials: int) -> Iterator[Row]:
    commands = {
        "bare": [sys.executable, "-c", "pass"],
        "`import oarlock`": [sys.executable, "-c", "import oarlock"],
        "`import oarlock` and defining a task": [sys.executable, "-c", "import oarlock; oarlock.task(print)"],
        "`oarlock --help`": [str(BIN / "oarlock"), "--help"],
    }

    def measure(name: str) -> list[float]:
        began = time.monotonic()
        subprocess.run(commands[name], check=True, stdout=subprocess.DEVNULL)
        return [(time.monotonic() - began) * 1000]

    bare, *others = medians(trials * 10, measure, *commands)
    for name, ours in zip(list(commands)[1:], others, strict=True):
        yield (
            name,
            f"{ours:.0f} ms",
            f"bare Python {bare:.0f} ms",
            f"{ours - bare:+.0f} ms (+30 ms)",
            ours <= bare + 30,
        )
