"""An optimizer and a scheduler that are called after every batch, and act after every `accumulate` of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from oarlock.torch._strategy import Strategy, same


class Optimizer(torch.optim.Optimizer):
    """All else is the optimizer's that it stands for."""

    def __init__(self, strategy: Strategy) -> None:
        self.optimizer: Any = strategy.optimizer
        self.calls = self.updates = 0
        self._strategy = strategy
        self._passes = 0
        self._mark = strategy.gradient_mark()
        strategy.expect(strategy.settings.accumulate == 1)

    @property
    def is_accumulating(self) -> bool:
        return self._passes > 0

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self.is_accumulating and self._strategy.leaves_gradients:
            self.optimizer.zero_grad(set_to_none)
        elif self._strategy.gradient_mark() != self._mark:
            raise RuntimeError(
                "with accumulation or DeepSpeed, zero_grad cannot take back a backward pass that had no step;"
                " skip a batch before its backward pass, and keep another model's loss from reaching these weights"
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None:
            raise ValueError(
                "a closure cannot be used with accumulation, clipping, fp16, DeepSpeed or Horovod"
            )
        self.calls, count = self.calls + 1, self._strategy.settings.accumulate
        self._passes = (self._passes + 1) % count
        self.updates += self._strategy.pass_ends(self._passes == 0)
        self._strategy.expect(self._passes == count - 1)
        if self.is_accumulating or not self._strategy.leaves_gradients:
            self._mark = self._strategy.gradient_mark()

    def state_dict(self) -> Any:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.optimizer.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["optimizer"], name)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return same, (self.optimizer,)


class ZeroGrad:
    """A module's `zero_grad`, which waits as the optimizer's does. A copy of the module gets the usual one."""

    def __init__(self, module: torch.nn.Module, optimizer: Optimizer) -> None:
        self._module, self._optimizer = module, optimizer

    def __call__(self, set_to_none: bool = True) -> None:
        self._optimizer.zero_grad(set_to_none)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (torch.nn.Module.zero_grad, self._module)


class Scheduler:
    """It advances once for each update of the weights."""

    def __init__(self, scheduler: Any, optimizer: Optimizer) -> None:
        self.scheduler = scheduler
        self._optimizer = optimizer
        self._seen = 0

    @property
    def is_due(self) -> bool:
        return self._optimizer.updates > self._seen

    @is_due.setter
    def is_due(self, is_due: bool) -> None:
        self._seen = self._optimizer.updates - is_due

    def step(self, *args: Any, **kwargs: Any) -> None:
        # One that is called once in an epoch advances too, wherever in an accumulation that ends.
        if self.is_due:
            self.is_due = False
            self.scheduler.step(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["scheduler"], name)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return same, (self.scheduler,)
