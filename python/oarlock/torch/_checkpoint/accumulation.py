"""Whether a loop has gradients that it has yet to use. A checkpoint would lose them."""

import weakref

from torch.optim.optimizer import register_optimizer_step_post_hook

from oarlock.torch._checkpoint.objects import Optimizer

# No loop accumulates for longer, and one that never steps must still be saved.
_MOST_STEPS = 4096


class Accumulation:
    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._wrapped = [each.stepping for each in optimizers if each.stepping]
        self._calls = self._calls_before = [each.calls for each in self._wrapped]
        # Of any optimizer, since a loop may use its several in turn.
        updates = self._updates = [0]
        self._updates_seen = self._idle_steps = 0
        hook = register_optimizer_step_post_hook(lambda *_: updates.__setitem__(0, updates[0] + 1))
        weakref.finalize(self, hook.remove)

    def note_step(self) -> None:
        self._calls_before, self._calls = self._calls, [each.calls for each in self._wrapped]
        is_idle = self._updates[0] == self._updates_seen and self._calls == self._calls_before
        self._idle_steps, self._updates_seen = (self._idle_steps + 1) * is_idle, self._updates[0]

    def is_under_way(self) -> bool:
        # One that the loop no longer calls will never end its accumulation.
        in_use = (
            each for each, calls in zip(self._wrapped, self._calls_before, strict=True) if each.calls > calls
        )
        if any(each.is_accumulating for each in in_use):
            return True
        is_by_hand = 0 < self._idle_steps < _MOST_STEPS and self._updates[0] == self._updates_seen
        return is_by_hand and any(each.has_gradients() for each in self._optimizers)
