"""PyTorch's DistributedDataParallel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oarlock.torch import _group
from oarlock.torch._strategy import Strategy, same


class _Unprefixed(DistributedDataParallel):
    """Saves, loads and travels as the module inside it, and has that module's attributes."""

    # Those with gradients. DDP shares no gradient that bypasses them.
    passes = 0

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        if _group.world_size() > 2:
            # It would regroup its buckets after the first step, and so add in another order than after a restore.
            self.reducer._push_all_rebuilt_params()
            self.reducer._rebuild_buckets()

    def _build_parameters_for_reducer(self) -> tuple[list[Any], list[bool]]:
        """For those buckets, in the order in which a backward pass usually reaches them."""
        parameters, are_sparse = super()._build_parameters_for_reducer()  # type: ignore[misc]
        step = -1 if _group.world_size() > 2 and not self.find_unused_parameters else 1
        return parameters[::step], are_sparse[::step]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._count()
        return super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count(self) -> None:
        self.passes += torch.is_grad_enabled()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return same, (self.module,)


class Ddp(Strategy):
    _model: DistributedDataParallel | None = None

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        if _group.world_size() == 1:
            return module
        _group.join(self.settings.backend)
        self._model = _Unprefixed(module, **options)
        return self._model

    def expect(self, is_last: bool) -> None:
        if self._model is not None:
            self._model.require_backward_grad_sync = is_last
