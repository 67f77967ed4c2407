"""Stands between `loss.backward()` and autograd, once a strategy or an uneven batch needs that.

It is the only place where a plain loop's loss can be scaled whole, terms that bypass the model included.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Set by `prepare`, once ranks average their gradients.
is_averaging = False
# Set by a `Loader`: this rank's part of the step's samples, times the number of ranks.
_share = 1.0
scaler: "torch.amp.GradScaler | None" = None
# Runs the backward pass in autograd's place.
engine: Callable[..., object] | None = None
afterwards: list[Callable[[], None]] = []
_is_inside = False


def weigh(share: float) -> None:
    """With it, the average of the ranks' mean losses is the mean over the step's samples."""
    global _share
    _share = share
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
        _is_inside = True
        try:
            losses = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
            losses = [loss * _share for loss in losses] if _share != 1 and is_averaging else losses
            if engine:
                engine(losses, *args, **kwargs)
            else:
                original(scaler.scale(losses) if scaler else losses, *args, **kwargs)
            for act in afterwards:
                act()
        finally:
            _is_inside = False
        return None

    torch.autograd.backward = backward
