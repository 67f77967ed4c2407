"""Where a `Loader` stands in its epochs, as a checkpoint has it."""

import dis
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

from oarlock._rank import desk, watcher

Ending = Literal["next", "last", "left"]
Listener = Callable[[Ending], None]


def _is_closed_by_break() -> bool:
    """An exception closes a loop's generator just as `break` and `return` do, but at another instruction."""
    frame: FrameType | None = sys._getframe(1)
    # A wrapper such as tqdm is closed in turn.
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


class Cursor:
    """`order` gives what decides an epoch's samples, by name."""

    def __init__(self, order: Callable[[], dict[str, object]]) -> None:
        # The number of the next pass.
        self.next_pass = 0
        self.is_in_loop = False
        # The epoch's last batch has been given out, and the code after it has yet to end.
        self.is_past_last_batch = False
        # Passes that are under way outside `epochs`.
        self.strays = 0
        # Called once, where a restored loop stands just as it did when it was saved.
        self.on_resuming: Callable[[], None] | None = None
        self._order = order
        self._listeners: list[weakref.WeakMethod[Listener]] = []
        # Which call of `epochs`, which epoch of it, and the samples or steps done in that. None is before it begins.
        self._loop, self._epoch = -1, 0
        self._done: int | None = None
        self._restored: tuple[int, int, int | None] | None = None
        self._loops = itertools.count()
        # The job that has left the loop early. Its restarts skip the loop, and another run goes on with it.
        self._job, self._left_by = desk.place().get("job_id"), None
        self._has_pass = self._is_cut_short = False

    @property
    def is_watched(self) -> bool:
        return bool(self._listeners)

    def listen(self, listener: Listener) -> None:
        self._listeners.append(weakref.WeakMethod(listener))

    def _tell(self, how: Ending) -> None:
        for listener in filter(None, [each() for each in self._listeners]):
            listener(how)

    def state(self) -> dict[str, Any]:
        place = self._restored or (self._loop, self._epoch, self._done)
        return {"place": place, "left_by": self._left_by, "next_pass": self.next_pass, "order": self._order()}

    def load(self, state: dict[str, Any]) -> str | None:
        """Returns why it cannot."""
        loop, epoch, done = state["place"]
        for name, now in self._order().items() if done else ():
            if (then := state["order"].get(name)) != now:
                return f"it was saved in mid-epoch, when the {name} was {then} and not {now}"
        self._restored, self.next_pass = (loop, epoch, done), state["next_pass"]
        self._left_by = state["left_by"] if state["left_by"] == self._job else None
        return None

    def _resume(self) -> None:
        act, self.on_resuming = self.on_resuming, None
        if act:
            act()

    def epochs(self, n: int | None) -> Iterator[int]:
        loop, first, done = next(self._loops), 0, None
        if self._restored and loop < self._restored[0]:
            return
        if self._restored and loop == self._restored[0] and self._left_by:
            (self._loop, self._epoch, self._done), self._restored = self._restored, None
            return self._resume()
        if self._restored and (loop == self._restored[0] or self._loop >= 0):
            _, first, done = self._restored
        self._left_by = None
        if done is None:
            self._resume()
        self._restored, self._loop, self._epoch, self._done = None, loop, first, done
        try:
            for number in itertools.count(first) if n is None else range(first, n):
                self.next_pass, self._done, self._has_pass, self.is_in_loop = (
                    number,
                    self._done or 0,
                    False,
                    True,
                )
                yield number
                self._end_epoch()
                self._tell("last" if number + 1 == n else "next")
        except GeneratorExit:
            # Leaving both loops, as at a limit of steps, leaves the rest of the epoch to do.
            if self.is_past_last_batch and not self._is_cut_short:
                self._end_epoch()
            self.is_past_last_batch = False
            if _is_closed_by_break():
                self._left_by = self._job
                self._tell("left")
            raise
        finally:
            self.is_in_loop = False

    def _end_epoch(self) -> None:
        self._epoch, self._done, self.is_past_last_batch, self.is_in_loop = (
            self._epoch + 1,
            None,
            False,
            False,
        )
        self.next_pass = self._epoch

    def begin_pass(self) -> tuple[int, int | None]:
        """Its number, and how much of it is done. None for a pass other than an epoch's first, which is not followed."""
        number, self.next_pass = self.next_pass, self.next_pass + 1
        is_followed, self._has_pass = self.is_in_loop and not self._has_pass, True
        return number, self._done if is_followed else None

    def follow(self, batches: Iterator[tuple[int, bool, Any]], is_followed: bool) -> Iterator[Any]:
        """Each batch comes with how much is done after it, and whether it is the last."""
        is_stray, loop = not self.is_in_loop, (self._loop, self._epoch)
        self.strays += is_stray
        try:
            for done, is_last, batch in batches:
                if is_followed and loop == (self._loop, self._epoch):
                    self._resume()
                    self._done, self.is_past_last_batch, self._is_cut_short = done, is_last, False
                watcher.batches += 1
                yield batch
                del batch
        finally:
            self.strays -= is_stray
            if is_followed and self.is_in_loop and loop == (self._loop, self._epoch):
                self._is_cut_short, self.is_past_last_batch = not self.is_past_last_batch, True
