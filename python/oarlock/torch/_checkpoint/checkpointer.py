"""Decides when the state is whole, and takes the snapshots that are due."""

import atexit
import collections
import dataclasses
import itertools
import os
import sys
import time
from typing import Any, Literal

from oarlock import _native
from oarlock._rank import desk
from oarlock.torch import _backward, _group
from oarlock.torch._checkpoint.accumulation import Accumulation
from oarlock.torch._checkpoint.cadence import Cadence
from oarlock.torch._checkpoint.keepers import Agent, Alone, Json, Keeper, Word
from oarlock.torch._checkpoint.objects import Misfit, Optimizer, Position, generators, set_generators
from oarlock.torch._checkpoint.state import State
from oarlock.torch._checkpoint.survey import Survey
from oarlock.torch._cursor import Ending

_numbers, _without_path = itertools.count(), itertools.count()
# The last few Checkpointers that took turns at `step`.
_steppers: collections.deque[int] = collections.deque(maxlen=4)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`step` counts the calls of `Checkpointer.step`. `metadata` is what `save` was given, or an empty dict."""

    index: int
    step: int
    metadata: Any


@dataclasses.dataclass
class _Due:
    urgency: Literal["sometime", "soon", "certainly"]
    metadata: Any = None
    is_awaited: bool = False


def _check_count(name: str, value: object, alternative: str = "") -> None:
    if type(value) is not int or not 1 <= value < 2**31:
        raise ValueError(f"{name} must be {alternative}a whole number from 1, not {value!r}")


class Checkpointer:
    """Keeps training state through failures. Every rank makes the same calls.

    Snapshots go to memory that outlives the rank, and from there to the store in the background.

    Args:
        every: The steps between snapshots. "auto" takes them as often as costs about 1% of the time.
        keep: How many checkpoints stay in the store.
        path: A directory or `s3://` URL that the checkpoints belong to, across runs. By default they belong to the job.
        objects: Each has a `state_dict`, or is a `Loader`, a dict or a list.
    """

    def __init__(
        self,
        *,
        every: int | Literal["auto"] = "auto",
        keep: int = 3,
        path: str | os.PathLike[str] | None = None,
        **objects: Any,
    ) -> None:
        if every != "auto":
            _check_count("every", every, '"auto" or ')
        _check_count("keep", keep)
        self._every, self._keep, self._state = 0 if every == "auto" else every, keep, State(objects)
        adapted, engine = self._state.objects.values(), desk.place()["engine"]
        if engine.get("is_elastic") and any(each.is_bound_to_size for each in adapted):
            raise Misfit(
                'ZeRO\'s state cannot be divided anew, so an elastic gang needs stage=0 or strategy="fsdp"'
            )
        self._accumulation = Accumulation([each for each in adapted if isinstance(each, Optimizer)])
        self._cursors = [each.value.cursor for each in adapted if isinstance(each, Position)]
        series = str(next(_without_path)) if path is None else os.fspath(path)
        series = series if path is None or "://" in series else os.path.abspath(os.path.expanduser(series))
        self._keeper: Keeper = Agent(series) if engine else Alone(series)
        self._words = self._keeper.words
        self._cadence = Cadence(every == "auto", self._keeper.seconds_per_failure)
        self._step = self._saved = self._snapshots = 0
        # The highest index in use, once that is known.
        self._index: int | None = None
        self._failures = self._words[Word.FAILURES]
        self._is_restored = self._has_begun = self._winds_up = self._has_warned = False
        # Whether there were checkpoints before its own first one.
        self._has_forerunners = False
        self._due: _Due | None = None
        self._number = next(_numbers)
        self._pid = os.getpid()
        for cursor in self._cursors:
            cursor.listen(self._epoch_ends)

    def restore(self) -> Checkpoint | None:
        """Loads the newest complete checkpoint into the objects. None if there is none yet."""
        if any(cursor.is_in_loop for cursor in self._cursors):
            raise RuntimeError("a loader cannot be restored inside its own loop over epochs")
        self._settle()
        found, checkpoint = self._survey().open(), None
        if found:
            reader, is_from_memory = found
            metadata, drawn = self._state.load(reader)
            checkpoint = Checkpoint(reader.about["index"], reader.about["step"], metadata)
            if not reader.is_same_size:
                _group.seed(hash((checkpoint.index, _group.rank(), _group.world_size())) % 2**63)
                drawn = generators()
            set_generators(drawn)
            # What runs before the next batch has run once before, and must not draw again.
            for cursor in self._cursors[:1]:
                cursor.on_resuming = lambda: set_generators(drawn)
            _native.move_log_clock(checkpoint.step - self._step)
            self._step = checkpoint.step
            if not self._words[Word.BEGAN]:
                self._words[Word.RESTORED_FROM] = 1 if is_from_memory else 2
        self._is_restored = True
        _steppers.clear()
        self._begin(reader.about["cost"] if found else 0)
        return checkpoint

    def _survey(self) -> Survey:
        survey = Survey(self._keeper, self._saved)
        self._has_forerunners |= self._index is None and not survey.is_empty
        self._index = max(self._index or 0, survey.highest)
        return survey

    def _begin(self, cost: int = 0) -> None:
        self._has_begun = True
        self._cadence.saved(cost)
        if not self._words[Word.BEGAN]:
            self._words[Word.FIRST_STEP] = self._words[Word.LAST_STEP] = self._step
            self._words[Word.BEGAN] = self._words[Word.ENDED] = time.time_ns()

    def _check_restored(self) -> None:
        if self._has_forerunners and not self._is_restored:
            raise Misfit(
                "there are checkpoints to go on from; call restore() before the first step() or save()"
            )

    def _check_use(self) -> None:
        if not self._has_begun:
            self._survey()
            self._check_restored()
            self._begin()
        if any(cursor.strays for cursor in self._cursors):
            raise Misfit("a checkpointed Loader must be iterated inside `for epoch in loader.epochs(n)`")
        if not _steppers or _steppers[-1] != self._number:
            _steppers.append(self._number)
            if len(_steppers) == 4 and len(set(_steppers)) == 2:
                raise Misfit(
                    "two Checkpointers step in one loop, and would come back at different steps;"
                    " give all objects to one, and call only save() on the other"
                )

    def step(self) -> None:
        """Call it after each step. It saves when that is due, and is where a preemption or a change of size takes effect."""
        self._check_use()
        self._accumulation.note_step()
        self._step += 1
        _native.move_log_clock(1)
        self._words[Word.LAST_STEP], self._words[Word.ENDED] = self._step, time.time_ns()
        if self._every and self._step % self._every == 0:
            self._due = self._due or _Due("soon")
        if self._cadence.is_time_to_meet() and self._meet():
            self._due = self._due or _Due("sometime")
        if self._due:
            if _backward.passes() > len(self._cursors) and not self._has_warned and not _group.rank():
                self._has_warned = True
                print(
                    "oarlock: a Loader in this loop is not checkpointed, so it starts over after a failure",
                    file=sys.stderr,
                )
            self._save_if_whole()

    def _meet(self) -> bool:
        is_due, (winds_up, failures) = self._cadence.meet(
            self._words[Word.WIND_UP], self._words[Word.FAILURES]
        )
        if failures > self._failures:
            self._wait()
        # One that only keeps the best model, say, leaves that to the one that steps.
        self._winds_up |= bool(winds_up) and (not _steppers or _steppers[-1] == self._number)
        return is_due or self._winds_up

    def save(self, metadata: Any = None) -> None:
        """Saves now, and returns once the state is captured.

        Inside an accumulation it waits for that to end, and from an epoch's last batch on for the next epoch.
        """
        if self._index is None:
            self._survey()
        if self._cursors:
            self._check_restored()
        self._meet()
        due = self._due = self._due or _Due("certainly")
        # Saves that wait for the same moment become one.
        are_dicts = isinstance(due.metadata, dict) and isinstance(metadata, dict)
        due.urgency = "certainly"
        due.metadata = (
            due.metadata | metadata if are_dicts else due.metadata if metadata is None else metadata
        )
        self._save_if_whole()
        if self._due:
            atexit.register(self._exit)

    def wait(self) -> None:
        """Waits until the last save is durable, and raises OSError if one has failed.

        For a save that waits for the epoch's end, the waiting is done there too.
        """
        if self._due and any(cursor.is_past_last_batch for cursor in self._cursors):
            self._due.is_awaited = True
        else:
            self._settle()
        self._wait()

    def _wait(self) -> None:
        if self._saved:
            found = self._keeper.wait(self._saved)
            known, self._failures = self._failures, found["failures"]
            if not found["is_durable"] or self._failures > known:
                raise OSError(found["error"] or "the checkpoint could not be written")

    def _save_if_whole(self) -> None:
        is_in_epoch = not any(cursor.is_past_last_batch for cursor in self._cursors)
        if self._due and is_in_epoch and not self._accumulation.is_under_way():
            self._save(self._due)

    def _settle(self) -> None:
        """No further step is in sight, so a save that the program asked for waits no longer."""
        if self._due and self._due.urgency == "certainly":
            self._save(self._due)

    def _epoch_ends(self, how: Ending) -> None:
        if how == "left":
            # The loop is being closed, and could not pass an exit on.
            self._winds_up = False
        else:
            self._save_if_whole()
        if how != "next":
            self._settle()

    def _exit(self) -> None:
        """Its peers may have left the process group by now."""
        if os.getpid() == self._pid and self._due and not hasattr(sys, "last_value"):
            self._capture(self._due, compares=False)

    def _save(self, due: _Due) -> None:
        atexit.unregister(self._exit)
        self._snapshots += 1
        self._capture(due, compares=self._snapshots.bit_count() == 1)
        if due.is_awaited:
            self._wait()
        if self._winds_up:
            self._keeper.park()

    def _capture(self, due: _Due, compares: bool) -> None:
        began, one_off = time.monotonic_ns(), 0

        def memory(size: int) -> memoryview:
            nonlocal one_off
            asked = time.monotonic_ns()
            slot, is_new = self._keeper.memory(size)
            one_off = (time.monotonic_ns() - asked) * is_new
            return slot

        self._due, index = None, (self._index or 0) + 1
        about: Json = {
            "index": index,
            "step": self._step,
            "world_size": self._state.ranks,
            "cost": self._cadence.agreed_cost,
        }
        length = self._state.capture(about, {} if due.metadata is None else due.metadata, compares, memory)
        self._index = index
        self._keeper.captured(about | {"keep": self._keep, "urgency": due.urgency}, length)
        self._saved, took = index, time.monotonic_ns() - began
        self._cadence.saved(took - one_off - self._state.one_off)
        self._words[Word.SAVING] += took
        self._words[Word.SNAPSHOTS] += 1
