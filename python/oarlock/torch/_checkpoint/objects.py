"""How each kind of object gives its state, and takes it back."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oarlock import _annotations
from oarlock._errors import Fatal
from oarlock.torch import _backward, _group, _prepare, _stepping
from oarlock.torch._checkpoint import spans
from oarlock.torch._loader import Loader

_MOST_NAMED = 12
# By name: its dtype, its whole shape, and whether it is one rank's own.
Described = dict[str, tuple[str, list[int], bool]]


class Misfit(Fatal, ValueError):
    """Trying again would end the same way."""


class Saved:
    """An object with a `state_dict`. Each rank has its own."""

    # Its state cannot be divided anew.
    is_bound_to_size = False

    def __init__(self, value: Any) -> None:
        self.value = value

    def state(self) -> Any:
        return self.value.state_dict()

    def shares(self, tensor: torch.Tensor) -> bool:
        """Whether all ranks should have this same tensor."""
        return False

    def targets(self, name: str, node: Any, described: Described) -> dict[str, torch.Tensor]:
        """Checks that the checkpoint fits, and returns the tensors that are not simply made anew on the CPU."""
        return {}

    def load(self, state: Any) -> None:
        self.value.load_state_dict(state)


class Plain(Saved):
    def __init__(self, value: dict[Any, Any] | list[Any], models: "list[Model]") -> None:
        super().__init__(value)
        self._models = models

    def state(self) -> Any:
        return dict(self.value) if isinstance(self.value, dict) else list(self.value)

    def targets(self, name: str, node: Any, described: Described) -> dict[str, torch.Tensor]:
        if node[0] != ("dict" if isinstance(self.value, dict) else "list"):
            raise Misfit(f"{name} is a {type(self.value).__name__}, and in the checkpoint it is not")
        return {}

    def load(self, state: Any) -> None:
        taken = {
            each.data_ptr()
            for model in self._models
            for each in model.tensors()
            if not spans.is_distributed(each)
        }
        _in_place(self.value, state, taken, set())


def _in_place(old: Any, new: Any, taken: set[int], seen: set[int]) -> Any:
    """Containers and tensors keep their identity, since the program or an optimizer may hold them.

    A tensor is replaced instead where its memory is `taken`, as after `best = model.state_dict()`.
    """
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        is_own = isinstance(old, nn.Parameter) or (old.data_ptr() not in taken and old.is_contiguous())
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not is_own or not old.is_leaf:
            return new.to(old.device)
        taken.add(old.data_ptr())
        old.detach().copy_(new)
        return old
    kind = next((each for each in (dict, list) if isinstance(old, each) and isinstance(new, each)), None)
    if kind is None or id(old) in seen or (seen and type(old) is not type(new)):
        return new
    seen.add(id(old))
    if kind is list:
        old[:] = [
            _in_place(old[at] if at < len(old) else None, item, taken, seen) for at, item in enumerate(new)
        ]
    else:
        items = {key: _in_place(old.get(key), item, taken, seen) for key, item in new.items()}
        old.clear()
        old.update(items)
    return old


class TorchGenerator(Saved):
    def state(self) -> Any:
        return self.value.get_state()

    def load(self, state: Any) -> None:
        self.value.set_state(state)


class Model(Saved):
    def __init__(self, value: nn.Module) -> None:
        value = getattr(value, "_orig_mod", value)
        self.prepared = _prepare.prepared.get(value)
        self.is_replicated = bool(self.prepared) or isinstance(value, DistributedDataParallel)
        inner = self.prepared.module() if self.prepared else value.module if self.is_replicated else value
        super().__init__(getattr(inner, "_orig_mod", inner))
        self.is_replicated &= not getattr(self.value, "_ddp_params_and_buffers_to_ignore", None)
        # The class's own, since a strategy refuses the instance's.
        self._give, self._take = type(self.value).state_dict, type(self.value).load_state_dict
        is_standard = {"keep_vars", "kwargs"} & _annotations.signature(self._give).parameters.keys()
        self._options = {"keep_vars": True} if is_standard else {}

    def state(self) -> Any:
        return dict(self._give(self.value, **self._options))

    def tensors(self) -> list[torch.Tensor]:
        return [*self.value.parameters(), *self.value.buffers()]

    def shares(self, tensor: torch.Tensor) -> bool:
        # Buffers, such as batch norm's, follow each rank's own batches.
        return self.is_replicated and type(tensor) is nn.Parameter

    def targets(self, name: str, node: Any, described: Described) -> dict[str, torch.Tensor]:
        if self.prepared:
            self.prepared.strategy.before_loading()
        state, saved = self.state(), dict.fromkeys(node[1] if node[0] == "dict" else ())
        tensors = {
            f"{name}/{key}": each
            for key, each in state.items()
            if isinstance(each, torch.Tensor) and key in saved
        }
        problems = [f"it lacks {key}" for key in state if key not in saved]
        problems += [f"the model has no {key}" for key in saved if key not in state]
        for key, each in tensors.items():
            now = str(each.dtype).removeprefix("torch."), list(spans.of(each, key).shape)
            if (then := tuple(described.get(key, ("no tensor", []))[:2])) != now:
                problems.append(
                    f"{key.removeprefix(f'{name}/')} is {then[0]} {then[1]} there and {now[0]} {now[1]} here"
                )
        if problems:
            more = f"; and {len(problems) - _MOST_NAMED} more" * (len(problems) > _MOST_NAMED)
            raise Misfit(f"the checkpoint does not fit {name}: {'; '.join(problems[:_MOST_NAMED])}{more}")
        return tensors

    def load(self, state: Any) -> None:
        filled = set(map(id, self.tensors()))
        if rest := {key: each for key, each in state.items() if id(each) not in filled}:
            self._take(self.value, state) if len(rest) == len(state) else self._take(
                self.value, rest, strict=False
            )
        if self.prepared:
            self.prepared.strategy.after_loading()


class Optimizer(Saved):
    def __init__(self, value: torch.optim.Optimizer, models: list[Model]) -> None:
        self.stepping = value if isinstance(value, _stepping.Optimizer) else None
        super().__init__(self.stepping.optimizer if self.stepping else value)
        strategies = (each.strategy for each in _prepare.prepared.values())
        strategy = next((each for each in strategies if each.optimizer is self.value), None)
        self._zero = strategy and strategy.zero
        self.is_bound_to_size = bool(self._zero and self._zero.masters)
        replicated = {
            id(each) for model in models if model.is_replicated for each in model.value.parameters()
        }
        is_mixed = any(model.prepared and not model.is_replicated for model in models)
        self._is_replicated = not is_mixed and (
            strategy.replicates_state if strategy else replicated.issuperset(map(id, self._parameters()))
        )

    def _parameters(self) -> list[torch.Tensor]:
        return [each for group in self.value.param_groups for each in group["params"]]

    def has_gradients(self) -> bool:
        return any(each.grad is not None for each in self._parameters())

    def state(self) -> Any:
        state = (
            self._zero.state()
            if self._zero and self.is_bound_to_size
            else type(self.value).state_dict(self.value)
        )
        scaling = {
            "scale": _backward.scaler and _backward.scaler.state(),
            "engine": self._zero and self._zero.scaling(),
        }
        return state | {"oarlock": {"updates": self.stepping.updates if self.stepping else 0, **scaling}}

    def shares(self, tensor: torch.Tensor) -> bool:
        return self._is_replicated

    def targets(self, name: str, node: Any, described: Described) -> dict[str, torch.Tensor]:
        if self.is_bound_to_size != ("masters" in node[1]):
            raise Misfit(f"the checkpoint does not fit {name}: only one of the two has ZeRO's flat state")
        parameters, targets = [] if self.is_bound_to_size else self._parameters(), {}
        for key, (dtype, shape, _) in described.items():
            number = (
                key.removeprefix(f"{name}/state/").partition("/")[0]
                if key.startswith(f"{name}/state/")
                else ""
            )
            if number.isdigit() and int(number) < len(parameters) and not key.endswith("/step"):
                parameter = parameters[int(number)]
                if list(parameter.shape) == shape:
                    targets[key] = torch.empty_like(
                        parameter, dtype=getattr(torch, dtype), requires_grad=False
                    )
        return targets

    def load(self, state: Any) -> None:
        own = state.pop("oarlock")
        try:
            self._zero.load(state) if self._zero and self.is_bound_to_size else type(
                self.value
            ).load_state_dict(self.value, state)
        except ValueError as error:
            raise Misfit(f"the checkpoint does not fit the optimizer: {error}") from None
        if self.stepping:
            self.stepping.updates = own["updates"]
        if _backward.scaler and own["scale"]:
            _backward.scaler.load(own["scale"])
        if self._zero and own["engine"]:
            self._zero.load_scaling(own["engine"])


class Scheduler(Saved):
    def __init__(self, value: Any) -> None:
        self._stepping = value if isinstance(value, _stepping.Scheduler) else None
        super().__init__(value.scheduler if self._stepping else value)

    def state(self) -> Any:
        return {"own": super().state(), "is_due": bool(self._stepping and self._stepping.is_due)}

    def load(self, state: Any) -> None:
        super().load(state["own"])
        if self._stepping:
            self._stepping.is_due = state["is_due"]


class Position(Saved):
    def state(self) -> Any:
        return self.value.cursor.state()

    def load(self, state: Any) -> None:
        if problem := self.value.cursor.load(state):
            raise Misfit(f"the checkpoint does not fit the loader: {problem}")


def adapt(objects: dict[str, Any]) -> dict[str, Saved]:
    """In the order in which they are loaded: each may build on those before it."""
    models = {name: Model(value) for name, value in objects.items() if isinstance(value, nn.Module)}
    adapted: dict[str, Saved] = dict(models)
    for name, value in objects.items():
        if isinstance(value, torch.optim.Optimizer):
            adapted[name] = Optimizer(value, list(models.values()))
    for name, value in objects.items():
        if name in adapted:
            continue
        if isinstance(value, _stepping.Scheduler | torch.optim.lr_scheduler.LRScheduler):
            adapted[name] = Scheduler(value)
        elif isinstance(value, Loader):
            adapted[name] = Position(value)
        elif isinstance(value, torch.Generator):
            adapted[name] = TorchGenerator(value)
        elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            adapted[name] = Saved(value)
        elif isinstance(value, dict | list):
            adapted[name] = Plain(value, list(models.values()))
        else:
            hint = (
                "use oarlock.torch.Loader"
                if isinstance(value, torch.utils.data.DataLoader)
                else "put it in a dict"
            )
            raise TypeError(
                f"{name} is a {type(value).__name__}, which has no state_dict and cannot be restored in place; {hint}"
            )
    return adapted


def generators() -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    state = {
        "python": (version, np.array(words, dtype="u4"), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    return state | (
        {"cuda": torch.cuda.get_rng_state(_group.device())} if _group.device().type == "cuda" else {}
    )


def set_generators(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and _group.device().type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], _group.device())
