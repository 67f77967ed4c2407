"""PyTorch's `fully_shard`."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from oarlock.torch import _group, _guards
from oarlock.torch._strategy import Strategy, share_weights

# A smaller block is not worth a collective of its own.
_LEAST_PARAMETERS = 1 << 20


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The large members of its lists of layers."""
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict | nn.Sequential
        )
        if not is_layer:
            yield from _blocks(child)
        elif sum(each.numel() for each in child.parameters()) >= _LEAST_PARAMETERS:
            yield child


def _owners(module: nn.Module) -> "collections.Counter[int]":
    return collections.Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


class Fsdp(Strategy):
    """The option `blocks` names the classes that are sharded one by one. The others go to `fully_shard`."""

    alters_module = allows_unfreezing = is_state_spread = True

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        if torch.__version__ < "2.9":
            raise RuntimeError(
                f'strategy="fsdp" needs PyTorch 2.9 or newer; under {torch.__version__} it can reach wrong weights'
            )
        _group.join(self.settings.backend)
        # `fully_shard` takes each rank's own weights for a part of the whole.
        share_weights(module)
        names = {id(each): name for name, each in module.named_parameters()}
        kinds = options.pop("blocks", None)
        blocks = (
            [each for each in module.modules() if isinstance(each, kinds) and each is not module]
            if kinds
            else list(_blocks(module))
        )
        if "mesh" not in options:
            options["mesh"] = init_device_mesh(_group.device().type, (_group.world_size(),))
        everywhere = _owners(module)
        # A tied weight must stay in one group with all its users.
        blocks = [
            block
            for block in blocks
            if all(everywhere[key] == count for key, count in _owners(block).items())
        ]
        for block in *reversed(blocks), module:
            fully_shard(block, **options)
        if self.optimizer:
            self._rebind(self.optimizer, {key: module.get_parameter(name) for key, name in names.items()})
        self.usage = _guards.Usage(module)
        vars(module).update(state_dict=_guards.refuse_weights, load_state_dict=_guards.refuse_loading)
        return module

    def _rebind(self, optimizer: torch.optim.Optimizer, sharded: dict[int, Any]) -> None:
        """The parameters that it was made with are no longer the module's."""
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                new = group["params"][index] = sharded[id(old)]
                if state := optimizer.state.pop(old, None):
                    optimizer.state[new] = {
                        key: distribute_tensor(each, new.device_mesh, new.placements)
                        if getattr(each, "shape", None) == old.shape
                        else each
                        for key, each in state.items()
                    }

    def settle(self, module: nn.Module) -> None:
        super().settle(module)
        # A forward pass without a backward one leaves some gathered.
        for each in module.modules():
            if isinstance(each, FSDPModule):
                each.reshard()

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
