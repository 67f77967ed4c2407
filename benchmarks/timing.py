"""What all benchmarks share."""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path

BIN = Path(sys.executable).parent
# What was measured, Oarlock's figure, the other one, their ratio with its target, and whether that was met.
Row = tuple[str, str, str, str, bool]


def medians(trials: int, measure: Callable[[str], list[float]], *subjects: str) -> list[float]:
    """The subjects take turns, so that a slow spell of the machine meets them all."""
    samples: dict[str, list[float]] = {subject: [] for subject in subjects}
    for _ in range(trials):
        for subject in subjects:
            samples[subject] += measure(subject)
    return [statistics.median(samples[subject]) for subject in subjects]
