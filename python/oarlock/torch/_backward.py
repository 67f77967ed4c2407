"""Stands between `loss.backward()` and autograd, once a strategy or an uneven batch needs that.

It is the only place where a plain loop's loss can be scaled whole, terms that bypass the model included.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from oarlock.torch._precision import Scaler


@dataclasses.dataclass(eq=False)
class Pass:
    """One of a `Loader`'s."""

    # What decides its order, until the ranks have compared that.
    unchecked: tuple[int, ...] | None


# Set by `prepare`, once ranks average their gradients.
is_averaging = False
# For each pass that is under way: this rank's part of the step's samples, times the number of ranks.
_shares: dict[Pass, float] = {}
scaler: Scaler | None = None
# Runs the backward pass in autograd's place, and returns False for losses that are not its model's.
engine: Callable[..., bool] | None = None
afterwards: list[Callable[[], None]] = []
_is_inside = False


def latest_pass() -> Pass | None:
    return next(reversed(_shares), None)


def passes() -> int:
    """Those that are under way."""
    return len(_shares)


def end_pass(own: Pass) -> None:
    _shares.pop(own, None)


def weigh(own: Pass, share: float) -> None:
    """With it, the average of the ranks' mean losses is the mean over the step's samples. The latest batch counts."""
    _shares.pop(own, None)
    _shares[own] = share
    if share != 1 and is_averaging:
        intercept()


@functools.cache
def intercept() -> None:
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        global _is_inside
        # Activation checkpointing and engines call it again from within.
        if _is_inside:
            return original(tensors, *args, **kwargs)

        def run(losses: list[torch.Tensor]) -> None:
            if not (engine and engine(losses, *args, **kwargs)):
                original(losses, *args, **kwargs)
            for act in afterwards:
                act()

        _is_inside = True
        try:
            losses = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
            share = next(reversed(_shares.values()), 1)
            losses = [loss * share for loss in losses] if share != 1 and is_averaging else losses
            return scaler.backward(losses, run) if scaler else run(losses)
        finally:
            _is_inside = False

    torch.autograd.backward = backward
