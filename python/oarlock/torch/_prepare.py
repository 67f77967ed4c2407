"""`prepare` and `unwrap`."""

import importlib
import weakref
from typing import Any, Literal, NamedTuple, TypeVar, overload

import torch
from torch import nn

from oarlock.torch import _backward, _group, _guards, _stepping
from oarlock.torch._precision import Cast, Scaler
from oarlock.torch._strategy import Outline, Settings, Strategy

Optimizer = torch.optim.Optimizer
S = TypeVar("S")

_STRATEGIES = {"ddp": "Ddp", "fsdp": "Fsdp", "deepspeed": "DeepSpeed", "horovod": "Horovod"}
_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class _Prepared(NamedTuple):
    module: "weakref.ref[nn.Module]"
    strategy: Strategy
    outline: Outline | None


prepared: "weakref.WeakKeyDictionary[nn.Module, _Prepared]" = weakref.WeakKeyDictionary()


def _settings(options: dict[str, Any]) -> Settings:
    accumulate, clip_norm = options.pop("accumulate", 1), options.pop("clip_norm", None)
    precision = options.pop("precision", None) or "fp32"
    if not isinstance(accumulate, int) or accumulate < 1:
        raise ValueError(f"accumulate must be a whole number from 1, not {accumulate!r}")
    if clip_norm is not None and not clip_norm > 0:
        raise ValueError(f"clip_norm must be above 0, or None, not {clip_norm!r}")
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    return Settings(accumulate, clip_norm, _PRECISIONS[precision], options.pop("backend", None))


def _move(module: nn.Module, optimizer: Optimizer | None) -> None:
    own = set(map(id, module.parameters()))
    if optimizer and not all(id(each) in own for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            "the optimizer has parameters that are not the model's, and the ranks would not keep those alike"
        )
    module.to(_group.device())
    if optimizer and optimizer.state:
        # Loading moves each parameter's state to where that is.
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups = groups


@overload
def prepare(model: nn.Module, *, strategy: str = "ddp", **options: Any) -> nn.Module: ...
@overload
def prepare(
    model: nn.Module, optimizer: Optimizer, *, strategy: str = "ddp", **options: Any
) -> tuple[nn.Module, Optimizer]: ...
@overload
def prepare(
    model: nn.Module, optimizer: Optimizer, scheduler: S, *, strategy: str = "ddp", **options: Any
) -> tuple[nn.Module, Optimizer, S]: ...
def prepare(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    *,
    strategy: str = "ddp",
    **options: Any,
) -> Any:
    """Joins the other ranks, moves to the device, gives every rank rank 0's weights, and wraps.

    Returns as many objects as it was given. Options other than these go to the strategy.

    Args:
        strategy: "ddp", "fsdp", "deepspeed" or "horovod".
        accumulate: Updates the weights on every so many calls of `optimizer.step()`, by the mean gradient.
        clip_norm: The largest norm that the whole gradient may have.
        precision: "fp32", or "bf16" or "fp16" for mixed precision.
        backend: "nccl" or "gloo". NCCL by default, where each rank has a GPU.
    """
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}")
    if model in prepared:
        raise ValueError("this model has been prepared already")
    if scheduler is not None and (
        optimizer is None or getattr(scheduler, "optimizer", optimizer) is not optimizer
    ):
        raise ValueError("a scheduler must come with the optimizer that it was made for")
    settings = _settings(options)
    chosen: Strategy = getattr(importlib.import_module(f"oarlock.torch._{strategy}"), _STRATEGIES[strategy])(
        settings
    )
    chosen.optimizer = optimizer
    _move(model, optimizer)
    outline = Outline(model) if chosen.alters_module or settings.autocast or settings.accumulate > 1 else None
    if settings.autocast and not chosen.casts_by_itself:
        model.forward = Cast(model.forward, settings.autocast)
        if settings.autocast is torch.float16 and optimizer:
            _backward.scaler = _backward.scaler or Scaler()
            _backward.intercept()
    wrapped = chosen.wrap(model, options)
    if _backward.scaler:
        _backward.scaler.parameters += model.parameters()
    prepared[wrapped] = prepared[model] = _Prepared(weakref.ref(model), chosen, outline)
    _backward.is_averaging = _group.world_size() > 1
    if _backward.is_averaging:
        _guards.watch_loaders()
    if not chosen.allows_unfreezing and (_backward.is_averaging or chosen.alters_module):
        _guards.Guard(model, wrapped if strategy == "ddp" else None)
    if optimizer is None:
        return wrapped
    if chosen.needs_step or settings.accumulate > 1 or settings.clip_norm or _backward.scaler:
        optimizer = stepping = _stepping.Optimizer(chosen)
        scheduler = scheduler and _stepping.Scheduler(scheduler, stepping)
        for each in {model, wrapped} if settings.accumulate > 1 or not chosen.leaves_gradients else ():
            # Some loops zero the gradients this way.
            vars(each)["zero_grad"] = _stepping.ZeroGrad(each, stepping)
    if chosen.is_state_spread:
        vars(optimizer).update(state_dict=_guards.refuse_state, load_state_dict=_guards.refuse_state)
    return (wrapped, optimizer) if scheduler is None else (wrapped, optimizer, scheduler)


@overload
def unwrap(model: nn.Module, main_only: Literal[False] = False) -> nn.Module: ...
@overload
def unwrap(model: nn.Module, main_only: bool) -> nn.Module | None: ...
def unwrap(model: nn.Module, main_only: bool = False) -> nn.Module | None:
    """The plain module with its full weights. Every rank calls it, and with `main_only` all but rank 0 get None."""
    keep = not main_only or _group.rank() == 0
    model = getattr(model, "_orig_mod", model)
    if (found := prepared.get(model)) and (module := found.module()) is not None:
        if found.outline:
            found.strategy.settle(module)
            return found.outline.fill(module, found.strategy, keep)
        model = module
    return model if keep else None
