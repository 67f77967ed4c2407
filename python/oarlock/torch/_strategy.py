"""What a strategy does, with a single process as the plainest one."""

import copy
import dataclasses
import importlib
import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from oarlock._errors import Fatal
from oarlock.torch import _backward, _group, _guards
from oarlock.torch._zero import Zero


@dataclasses.dataclass(frozen=True)
class Settings:
    accumulate: int
    clip_norm: float | None
    # None is full precision.
    autocast: torch.dtype | None
    backend: str | None


def library(module: str, remedy: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # Trying again would end the same way.
        raise Fatal(f"this strategy needs {module}, which cannot be imported ({error}); {remedy}") from error


def same(value: object) -> object:
    """What a wrapper is unpickled through, to arrive as the object inside it. Stored pickles name this function."""
    return value


def tensors_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def share_weights(module: nn.Module) -> None:
    for _, tensor in tensors_of(module) if _group.world_size() > 1 else ():
        data = tensor.detach().contiguous()
        dist.broadcast(data, 0)
        tensor.detach().copy_(data)


class Strategy:
    """`wrap` returns what the loop calls."""

    # The module is changed beyond its weights, so `unwrap` builds a plain one.
    alters_module = False
    # The loop's optimizer must pass through `step`, even with no accumulation, clipping or scaling.
    needs_step = False
    casts_by_itself = False
    # The loop has to zero them.
    leaves_gradients = True
    # A parameter that is unfrozen later trains like the others.
    allows_unfreezing = False
    is_state_spread = False
    # All ranks' optimizers have the same state, or shards of one.
    replicates_state = True
    zero: Zero | None = None
    # Kept by those that shard, whose gradients cannot be looked at.
    usage: _guards.Usage | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.optimizer: torch.optim.Optimizer | None = None

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        return module

    def expect(self, is_last: bool) -> None:
        """Says whether the next forward and backward pass is the last before a step."""

    def settle(self, module: nn.Module) -> None:
        """Comes before the calls of `whole`."""
        if self.usage:
            self.usage.compare()

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """A parameter's or a buffer's full value. Every rank calls it."""
        return tensor.detach()

    def before_loading(self) -> None:
        """A checkpoint is about to be copied into the module's tensors, or into this rank's shards of them."""

    def after_loading(self) -> None:
        pass

    def parameters(self) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [each for group in groups for each in group["params"] if each.grad is not None]

    def pass_ends(self, is_last: bool) -> bool:
        """Returns whether the weights were updated."""
        if not is_last or self.optimizer is None:
            return False
        parameters = self.parameters()
        gradients = [each.grad for each in parameters if each.grad is not None]
        if _backward.scaler and not _backward.scaler.accepts(gradients):
            return False
        if self.settings.accumulate > 1 and gradients:
            torch._foreach_div_(gradients, self.settings.accumulate)
        if self.settings.clip_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self.settings.clip_norm)
        self.update(self.optimizer)
        return True

    def gradient_mark(self) -> object:
        """Changes whenever a backward pass adds to the gradients."""
        if self.usage:
            return self.usage.mark
        return [(id(each), each.grad._version) for each in self.parameters() if each.grad is not None]

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()


class Outline:
    """A module as it was before a strategy changed it, without its weights."""

    def __init__(self, module: nn.Module) -> None:
        stand_ins = {name: _like(tensor, torch.empty(0)) for name, tensor in tensors_of(module)}
        self._module = copy.deepcopy(
            module, {id(tensor): stand_ins[name] for name, tensor in tensors_of(module)}
        )

    def fill(self, module: nn.Module, strategy: Strategy, keep: bool) -> nn.Module | None:
        now, filled = dict(tensors_of(module)), {}
        for name, stand_in in tensors_of(self._module):
            whole = strategy.whole(now[name])
            if keep:
                filled[id(stand_in)] = _like(now[name], whole.clone())
        if not keep:
            return None
        plain = copy.deepcopy(self._module, filled)
        modes = {name: each.training for name, each in module.named_modules()}
        for name, each in plain.named_modules():
            each.training = modes.get(name, each.training)
        return plain


def _like(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
