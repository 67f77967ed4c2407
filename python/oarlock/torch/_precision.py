"""Mixed precision that the loop does not see: outputs are fp32, and gradients are never left scaled."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from oarlock.torch import _group

# The steps without an overflow after which the scale doubles, as in `GradScaler`.
_GROWTH_INTERVAL = 2000


class Cast:
    """A module's `forward`. Unlike a closure, it follows the module into a copy."""

    def __init__(self, forward: Callable[..., Any], dtype: torch.dtype) -> None:
        self.__wrapped__, self._dtype = forward, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(_group.device().type, self._dtype):
            outputs = self.__wrapped__(*args, **kwargs)
        return tree_map_only(
            torch.Tensor, lambda each: each.float() if each.dtype == self._dtype else each, outputs
        )


def leaves(losses: list[torch.Tensor]) -> list[torch.Tensor]:
    seen: set[Any] = {loss.grad_fn for loss in losses} - {None}
    pending = list(seen)
    while pending:
        new = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= new
        pending += new
    return [node.variable for node in seen if hasattr(node, "variable")]


class Scaler:
    """Keeps fp16 gradients from underflowing during a backward pass. A power of two comes off again exactly."""

    def __init__(self) -> None:
        # Under FSDP or activation checkpointing, these are not the graph's leaves.
        self.parameters: list[torch.Tensor] = []
        self._scale = 2.0**16
        self._good_steps = 0

    def state(self) -> tuple[float, int]:
        return self._scale, self._good_steps

    def load(self, state: tuple[float, int]) -> None:
        self._scale, self._good_steps = state

    def backward(self, losses: list[torch.Tensor], run: Callable[[list[torch.Tensor]], None]) -> None:
        reached = {*leaves(losses), *self.parameters}

        def multiply(factor: float) -> None:
            for each in reached:
                if each.grad is not None:
                    each.grad.mul_(factor)

        multiply(self._scale)
        run([loss * self._scale for loss in losses])
        multiply(1 / self._scale)

    def accepts(self, gradients: list[torch.Tensor]) -> bool:
        """Whether no rank has had an overflow."""
        parts = [getattr(each, "_local_tensor", each).sum() for each in gradients]
        is_finite = _group.all_reduce(int(not parts or torch.stack(parts).isfinite().all()), "min") == 1
        self._good_steps = self._good_steps + 1 if is_finite else 0
        if self._good_steps % _GROWTH_INTERVAL == 0:
            self._scale *= 2 if is_finite else 0.5
        return is_finite
