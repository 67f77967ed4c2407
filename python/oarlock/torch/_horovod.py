"""Horovod, which finds its ranks through the agent."""

import os
from typing import Any

import torch
from torch import nn

from oarlock._errors import Fatal
from oarlock._rank import desk
from oarlock.torch import _backward, _group
from oarlock.torch._strategy import Strategy, library, share_weights


def adasum(changes: torch.Tensor) -> torch.Tensor:
    """Of one row for each rank: it adds those that are orthogonal, and averages those that are parallel."""
    if len(changes) == 1:
        return changes[0]
    a, b = adasum(changes[: len(changes) // 2]), adasum(changes[len(changes) // 2 :])
    common, tiny = a @ b, torch.finfo(a.dtype).tiny
    return (1 - common / (2 * a @ a).clamp(tiny)) * a + (1 - common / (2 * b @ b).clamp(tiny)) * b


class Horovod(Strategy):
    """Its options are `compression="fp16"`, `op="adasum"`, and those of `DistributedOptimizer`."""

    needs_step = True
    _is_adasum = False

    def wrap(self, module: nn.Module, options: dict[str, Any]) -> nn.Module:
        given = desk.place()["engine"].get("horovod", {})
        os.environ.update({} if "HOROVOD_RANK" in os.environ else given)
        if _group.world_size() > 2 and (
            _group.device().type == "cpu" or torch.are_deterministic_algorithms_enabled()
        ):
            # It fuses whatever gradients are ready, so the order of summation would differ from run to run.
            os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
        self._hvd = hvd = library("horovod.torch", "build it with `python -m oarlock.build_horovod`")
        hvd.init()
        if hvd.size() != _group.world_size():
            raise Fatal(
                f"Horovod found {hvd.size()} of {_group.world_size()} ranks; start them with `oarlock launch` or as a task"
            )
        compression, op = options.pop("compression", None), options.pop("op", "average")
        self._compression = {
            None: hvd.Compression.none,
            "none": hvd.Compression.none,
            "fp16": hvd.Compression.fp16,
        }.get(compression, compression)
        if isinstance(self._compression, str) or op not in ("average", "adasum", hvd.Average, hvd.Adasum):
            raise ValueError(
                f'compression is "fp16" or None and op "average" or "adasum", not {compression!r} and {op!r}'
            )
        _group.join(self.settings.backend)
        share_weights(module)
        self._is_adasum = op in ("adasum", hvd.Adasum)
        self.replicates_state = not self._is_adasum
        if self._is_adasum and (options or self.settings.autocast is torch.float16):
            raise ValueError(f'op="adasum" cannot be used with {", ".join(options) or "fp16 precision"}')
        if self.optimizer and not self._is_adasum:
            self._name = str(len(_backward.afterwards))
            self._reduced = [each for each in module.parameters() if each.requires_grad]
            # Only its hooks are used. The loop's own optimizer steps, and so keeps its state and its scheduler.
            self._reducer = hvd.DistributedOptimizer(
                self.optimizer,
                named_parameters=[(f"{self._name}.{name}", each) for name, each in module.named_parameters()],
                compression=self._compression,
                backward_passes_per_step=self.settings.accumulate,
                **options,
            )
            _backward.afterwards.append(self._finish_reducing)
            _backward.intercept()
        return module

    def _finish_reducing(self) -> None:
        """So that the loop sees the same gradients after `backward` as under the other strategies."""
        if self._is_last and self._reducer._handles:
            used = torch.tensor([each.grad is not None for each in self._reduced], dtype=torch.float32)
            users = self._hvd.allreduce_async_(used, name=self._name, op=self._hvd.Sum)
            self._reducer.synchronize()
            for each, count in zip(self._reduced, self._hvd.synchronize(users).tolist(), strict=True):
                # Horovod has filled in zeros, by which decay and momentum would move it.
                if not count:
                    each.grad = None

    def expect(self, is_last: bool) -> None:
        self._is_last = is_last

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Horovod has Adasum only where it was built with MPI, so the ranks' changes are combined here."""
        if not self._is_adasum:
            return super().update(optimizer)
        parameters = [
            each for group in optimizer.param_groups for each in group["params"] if each.requires_grad
        ]
        before = [each.detach().clone() for each in parameters]
        optimizer.step()
        for parameter, start in zip(parameters, before, strict=True):
            change, _ = self._compression.compress((parameter.detach() - start).reshape(1, -1))
            parameter.detach().copy_(start + adasum(self._hvd.allgather(change).double()).view_as(start))
        return None
