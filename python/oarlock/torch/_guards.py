"""Stops loops that would train on without complaint, and wrongly."""

import functools
import weakref
from typing import NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from oarlock.torch import _backward, _group

_COMPARED_EVERY = 50


class Guard:
    """Looks at a prepared module after each step of any optimizer."""

    def __init__(self, module: nn.Module, model: nn.Module | None) -> None:
        """`model` is the wrapper that every forward pass must go through, if there is one."""
        self._frozen = [(name, each) for name, each in module.named_parameters() if not each.requires_grad]
        self._own = set(map(id, module.parameters()))
        self._model = None if model is None else weakref.ref(model)
        self._passes_at: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        weakref.finalize(module, register_optimizer_step_post_hook(self._check).remove)

    def _check(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for name, each in self._frozen:
            if each.requires_grad:
                raise RuntimeError(
                    f"{name} was frozen when the model was prepared, so the ranks do not share its gradient;"
                    " leave it trainable in a parameter group with lr=0, and raise that later"
                )
        if (passes := getattr(self._model and self._model(), "passes", None)) is None:
            return
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if self._passes_at.get(optimizer, 0) == passes and any(
            id(each) in self._own and each.grad is not None for each in parameters
        ):
            raise RuntimeError(
                "the model got gradients without being called, so each rank would train alone;"
                " call what prepare returned as model(...), not a method of it or the module inside"
            )
        self._passes_at[optimizer] = passes


class Usage:
    """Which parameters have had gradients. Sharding adds up unrelated ones if the ranks differ in that."""

    def __init__(self, module: nn.Module) -> None:
        self.mark = 0
        self._steps = 0
        self._trainable = [each for each in module.parameters() if each.requires_grad]
        # The indexes of those that have had one since this was last cleared.
        self.used: set[int] = set()
        for index, each in enumerate(self._trainable):
            each.register_post_accumulate_grad_hook(functools.partial(self._note, index))  # type: ignore[no-untyped-call]
        weakref.finalize(module, register_optimizer_step_post_hook(self._stepped).remove)

    def _note(self, index: int, _parameter: object) -> None:
        self.mark += hash((index, self._steps)) ** 2 % 2**61
        self.used.add(index)

    def unused(self) -> list[nn.Parameter]:
        return [each for index, each in enumerate(self._trainable) if index not in self.used]

    def _stepped(self, *_: object) -> None:
        self._steps += 1
        # The mark keeps a difference, so it need not cost a collective in each step.
        if self._steps % _COMPARED_EVERY == 1:
            self.compare()

    def compare(self) -> None:
        if len({mark for (mark,) in _group.gather_integers(self.mark % 2**63)}) > 1:
            raise RuntimeError(
                "the ranks used different parameters in a step, which this strategy turns into wrong weights;"
                ' use all on every rank, or strategy="ddp" with find_unused_parameters=True'
            )


@functools.cache
def watch_loaders() -> None:
    register_optimizer_step_post_hook(_compare_orders)


def _compare_orders(*_: object) -> None:
    """At a step, since a pass that only reads may be one rank's alone."""
    if (latest := _backward.latest_pass()) and (order := latest.unchecked):
        latest.unchecked = None
        orders = _group.gather_integers(*order)
        if other := next((rank for rank, each in enumerate(orders) if each != orders[0]), 0):
            raise RuntimeError(
                f"the ranks' loaders differ, so samples would be repeated and lost: length, seed and epoch are {orders[0]} on rank 0"
                f" and {orders[other]} on rank {other}; give all the same data set and seed, and loop over loader.epochs(n)"
            )


def refuse_weights(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "the weights are spread over the ranks; call unwrap(model) on every rank, and save that"
    )


def refuse_state(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "the optimizer's state is spread over the ranks, and one rank's part cannot be saved or loaded"
    )


def refuse_loading(*_: object, **__: object) -> NoReturn:
    raise RuntimeError("this strategy keeps its own copy of the weights; load them before prepare")
