"""The flat copies of the weights that ZeRO's optimizer works on, made to behave as the weights themselves."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


class Zero:
    """`unused` gives the parameters that have had no gradient since the last update."""

    def __init__(self, engine: Any, unused: Callable[[], list[Any]]) -> None:
        self._zero, self._stage, self._unused = engine.optimizer, engine.zero_optimization_stage(), unused
        self.optimizer = getattr(self._zero, "optimizer", self._zero)
        self.masters: list[torch.Tensor] = getattr(
            self._zero, "fp32_partitioned_groups_flat", None
        ) or getattr(self._zero, "single_partition_of_fp32_groups", [])
        self._kept: list[tuple[torch.Tensor, slice, dict[str | None, torch.Tensor]]] = []
        # Whether the next step builds on an edit of the weights in place.
        self.follows_edits = self._zero is self.optimizer or (self._stage in (1, 2) and self._share_memory())
        self.optimizer.register_step_pre_hook(self._set_unused_aside)
        self.optimizer.register_step_post_hook(self._put_unused_back)

    def _share_memory(self) -> bool:
        zero = self._zero
        parts = [
            each[torch.distributed.get_rank(group)]
            for each, group in zip(
                getattr(zero, "parallel_partitioned_bit16_groups", ()),
                getattr(zero, "real_dp_process_group", ()),
                strict=True,
            )
        ]
        if not parts or getattr(zero, "cpu_offload", False):
            return False
        if any(part.dtype != master.dtype for part, master in zip(parts, self.masters, strict=True)):
            return False
        for part, master in zip(parts, self.masters, strict=True):
            master.data = part.data
        zero._link_all_hp_params()
        return True

    def _place(self, parameter: Any) -> Iterator[tuple[torch.Tensor, slice]]:
        """Where this rank keeps its part of the parameter, if it has one."""
        if self._stage == 3 and (found := self._zero.grad_position.get(self._zero.get_param_id(parameter))):
            group, start, count = found
            yield self.masters[group], slice(start, start + count)
        elif self.masters and (mapping := getattr(parameter, "_hp_mapping", None)):
            address = mapping.hp_fragment_address
            yield self.masters[mapping.param_group_index], slice(address.start, address.start + address.numel)

    def _flat(self, master: torch.Tensor) -> dict[str | None, torch.Tensor]:
        state = self.optimizer.state.get(master, {}).items()
        return {None: master.data} | {
            key: each for key, each in state if getattr(each, "shape", None) == master.shape
        }

    def _set_unused_aside(self, *_: object) -> None:
        """DeepSpeed gives them zeros for a gradient, so decay and momentum would move them."""
        for parameter in self._unused():
            parameter.grad = None
            for master, part in self._place(parameter):
                self._kept.append(
                    (master, part, {key: each[part].clone() for key, each in self._flat(master).items()})
                )

    def _put_unused_back(self, *_: object) -> None:
        while self._kept:
            master, part, before = self._kept.pop()
            for key, each in self._flat(master).items():
                each[part] = before.get(key, 0)

    def refresh(self) -> None:
        """From the model's weights."""
        if self.masters:
            self._zero.refresh_fp32_params()

    def state(self) -> dict[str, Any]:
        """This rank's own."""
        if getattr(self._zero, "swap_optimizer", False) or getattr(self._zero, "backup_optimizer", None):
            raise TypeError(
                "a checkpoint cannot hold ZeRO's state where that is on NVMe, or offloaded in part"
            )
        return {
            "groups": [
                {key: each for key, each in group.items() if key != "params"}
                for group in self.optimizer.param_groups
            ],
            "state": [dict(self.optimizer.state.get(master, {})) for master in self.masters],
            "sizes": [len(master) for master in self.masters],
            # Weights in fp32 are in the checkpoint already.
            "masters": None if self.follows_edits else [master.data for master in self.masters],
        }

    def load(self, state: dict[str, Any]) -> None:
        if (
            state["sizes"] != [len(each) for each in self.masters]
            or (state["masters"] is None) != self.follows_edits
        ):
            raise ValueError(
                "it was saved under another stage or config of ZeRO, or with other parameter groups"
            )
        for group, saved in zip(self.optimizer.param_groups, state["groups"], strict=True):
            group.update(saved)
        for index, master in enumerate(self.masters):
            self.optimizer.state[master] = {
                key: each.to(master.device) if getattr(each, "shape", None) == master.shape else each
                for key, each in state["state"][index].items()
            }
            if state["masters"]:
                master.data.copy_(state["masters"][index])

    def scaling(self) -> dict[str, Any]:
        """The state of the loss scalers that it has for fp16."""
        own, torchs = (
            getattr(self._zero, "loss_scaler", None),
            getattr(self._zero, "torch_autocast_gradscaler", None),
        )
        numbers = {
            key: each for key, each in getattr(own, "__dict__", {}).items() if isinstance(each, int | float)
        }
        return {"own": numbers, "torch": torchs and torchs.state_dict()}

    def load_scaling(self, state: dict[str, Any]) -> None:
        getattr(getattr(self._zero, "loss_scaler", None), "__dict__", {}).update(state["own"])
        if state["torch"] and (scaler := getattr(self._zero, "torch_autocast_gradscaler", None)):
            scaler.load_state_dict(state["torch"])
