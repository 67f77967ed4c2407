"""DeepSpeed's engine, behind a plain `loss.backward()` and `optimizer.step()`."""

import json
import os
import sys
from typing import Any

import torch
from torch import nn

from oarlock.torch import _backward, _group, _guards
from oarlock.torch._precision import leaves
from oarlock.torch._strategy import Strategy, library, share_weights
from oarlock.torch._zero import Zero

_ONLY_IN_PREPARE = {
    "gradient_accumulation_steps": "accumulate",
    "optimizer": "optimizer",
    "scheduler": "scheduler",
}


class DeepSpeed(Strategy):
    """The option `stage` is ZeRO's, and `config` a dict or a JSON file. The others go to `deepspeed.initialize`."""

    alters_module = needs_step = casts_by_itself = True
    leaves_gradients = _was_called = False

    def _config(self, given: Any, stage: int | None) -> dict[str, Any]:
        if isinstance(given, str | os.PathLike):
            with open(given, encoding="utf-8-sig") as file:
                given = json.load(file)
        # Hugging Face's configs leave values to the trainer so.
        config: dict[str, Any] = json.loads(
            json.dumps(given or {}), object_hook=lambda each: {k: v for k, v in each.items() if v != "auto"}
        )
        ours = {"gradient_accumulation_steps": self.settings.accumulate}
        for key, option in _ONLY_IN_PREPARE.items():
            if key in config and config[key] != ours.get(key):
                raise ValueError(f"DeepSpeed's config sets {key}; give prepare its `{option}` instead")
        zero = config.setdefault("zero_optimization", {})
        zero["stage"] = zero.get("stage", 2 if given is None else 0) if stage is None else stage
        # It clips at 1.0 unless it is told not to.
        config |= ours | {
            "gradient_clipping": self.settings.clip_norm or config.get("gradient_clipping", 0.0)
        }
        if self.settings.autocast:
            config["torch_autocast"] = {
                "enabled": True,
                "dtype": str(self.settings.autocast).removeprefix("torch."),
            }
        # The loader decides the batches, and the engine only reports their size.
        config.pop("train_batch_size", None)
        defaults = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        return defaults | config

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        config = self._config(options.pop("config", None), options.pop("stage", None))
        stage = config["zero_optimization"]["stage"]
        if _backward.engine:
            raise ValueError("DeepSpeed can train one model in a process; put the others inside it")
        if self.optimizer and any(self.optimizer.state.values()) and stage:
            raise ValueError(
                "ZeRO cannot take over the state of an optimizer that has already stepped; pass a new one"
            )
        # It compiles on first use, with the `ninja` beside this Python.
        os.environ["PATH"] = f"{os.environ.get('PATH', '')}:{os.path.dirname(sys.executable)}"
        os.environ.setdefault("DS_ACCELERATOR", _group.device().type)
        os.environ.setdefault("LOCAL_RANK", "0")
        self._library = library("deepspeed", "install it with `pip install deepspeed ninja`")
        _group.join(self.settings.backend)
        share_weights(module)
        self._engine, *_ = self._library.initialize(
            model=module, optimizer=self.optimizer, config=config, **options
        )
        self.usage = self._usage = _guards.Usage(module)
        if self.optimizer:
            _backward.engine = self._backward
            _backward.intercept()
            module.register_forward_pre_hook(self._note_call)
            self.zero = Zero(self._engine, self.usage.unused)
            self.replicates_state = not self.zero.masters
            self._watched = [] if self.zero.follows_edits else list(module.parameters())
            self._edits = self._count_edits()
        self.is_state_spread = stage > 0
        weights = _guards.refuse_weights if stage == 3 else module.state_dict
        for each in module, self._engine:
            vars(each).update(state_dict=weights, load_state_dict=_guards.refuse_loading)
        return self._engine  # type: ignore[no-any-return]

    def _backward(
        self,
        losses: list[torch.Tensor],
        gradients: Any = None,
        retain_graph: bool | None = None,
        *_: object,
        **__: object,
    ) -> bool:
        # Walking the graph is slow, and the usual loop spares us it.
        was_called, self._was_called = self._was_called, False
        if not was_called and set(self._engine.module.parameters()).isdisjoint(leaves(losses)):
            return False
        if gradients is not None or len(losses) != 1:
            raise ValueError("under DeepSpeed, `backward` takes one scalar loss")
        self._engine.backward(losses[0], retain_graph=bool(retain_graph))
        return True

    def _note_call(self, *_: object) -> None:
        self._was_called |= torch.is_grad_enabled()

    def _count_edits(self) -> int:
        return sum(each._version for each in self._watched)

    def pass_ends(self, is_last: bool) -> bool:
        if self._count_edits() != self._edits:
            raise RuntimeError(
                "a weight was edited in place, which DeepSpeed would undo;"
                " that needs ZeRO 0 to 2, with fp32 weights and no offloading"
            )
        # The engine needs its own `zero_grad` meanwhile.
        for_the_loop = vars(self._engine).pop("zero_grad")
        self._engine.step()
        vars(self._engine)["zero_grad"] = for_the_loop
        self._edits = self._count_edits()
        if is_last:
            self._usage.used.clear()
        return bool(self._engine.was_step_applied())

    def before_loading(self) -> None:
        # ZeRO 3 keeps small parameters gathered.
        self._engine.empty_partition_cache()

    def after_loading(self) -> None:
        if self.zero:
            self.zero.refresh()
            self._edits = self._count_edits()

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._library.zero.GatheredParameters([tensor] if hasattr(tensor, "ds_id") else []):
            return tensor.detach().clone()
