"""When the ranks compare notes, and when a snapshot is due. Each decides alike, from what all have measured."""

import collections
import math
import time

from oarlock.torch import _group

# The share of the time that snapshots may cost, while nothing fails.
_SHARE = 0.01
# A warning is heard within about this many nanoseconds.
_BETWEEN_MEETINGS = 250e6
_MOST_STEPS = 1000


class Cadence:
    def __init__(self, is_automatic: bool, seconds_per_failure: float | None) -> None:
        # What this rank's last snapshots took, and what the ranks last agreed that one takes, in nanoseconds.
        self.costs = collections.deque([0], maxlen=3)
        self.agreed_cost = 0
        self._is_automatic = is_automatic
        self._between_failures = int((seconds_per_failure or 0) * 1e9)
        self._stride = self._left = 1
        self._met = time.monotonic_ns()
        self._unsaved = self._meeting_cost = 0

    def is_time_to_meet(self) -> bool:
        """Counts a step."""
        self._left -= 1
        return self._left <= 0

    def saved(self, cost: int) -> None:
        self.costs.append(cost)
        self._unsaved, self._met = 0, time.monotonic_ns()

    def meet(self, *signs: int) -> tuple[bool, list[int]]:
        """Returns whether a snapshot is due, and the highest of each sign over the ranks."""
        # A first snapshot, or one that met a busy machine, must not put the next ones off.
        began, own_cost = time.monotonic_ns(), min(filter(None, self.costs), default=0)
        notes = _group.gather_integers(
            -self._meeting_cost, began - self._met, own_cost, self._between_failures, *signs
        )
        self._met = time.monotonic_ns()
        self._meeting_cost = self._met - began
        # The rank that came last has waited for nobody.
        least_meeting, elapsed, cost, between_failures, *highest = map(max, zip(*notes, strict=True))
        self.agreed_cost, cost = cost, cost - least_meeting
        interval = cost / _SHARE
        if between_failures:
            # Young's interval, at which saving and the steps that failures undo cost the least together.
            interval = min(interval, math.sqrt(2 * cost * between_failures))
        self._unsaved += elapsed
        step_time = max(elapsed / max(self._stride - self._left, 1), 1)
        is_due = self._is_automatic and self._unsaved + step_time / 2 >= interval
        ahead = (interval if is_due else interval - self._unsaved) if self._is_automatic else math.inf
        steps = round(min(ahead, _BETWEEN_MEETINGS) / step_time)
        self._stride = self._left = max(min(steps, 4 * self._stride, _MOST_STEPS), 1)
        return is_due, highest
