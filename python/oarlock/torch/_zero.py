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
