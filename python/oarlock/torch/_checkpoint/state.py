"""The objects' state as a whole: into a snapshot, and out of a checkpoint."""

import time
from collections.abc import Callable
from typing import Any

import torch

from oarlock import _native
from oarlock.torch import _group
from oarlock.torch._checkpoint import objects, spans, tree
from oarlock.torch._checkpoint.objects import Misfit
from oarlock.torch._checkpoint.reading import Reader
from oarlock.torch._checkpoint.writing import Layout

_SAMPLED_ELEMENTS = 8
# No keyword argument can have these names.
_OWN = _GENERATORS, _METADATA, _LOGGED = "(generators)", "(metadata)", "(logged)"


class State:
    def __init__(self, given: dict[str, Any]) -> None:
        self.objects = objects.adapt(given)
        self._rank, self.ranks = _group.rank(), _group.world_size()
        self._models = [name for name, each in self.objects.items() if isinstance(each, objects.Model)]
        self._layout: tuple[object, Layout] | None = None
        # The nanoseconds of the last capture that later ones will not need.
        self.one_off = 0
        # The objects that were found to differ among the ranks after all.
        self._unlike: set[str] = set()

    def _flatten(
        self, metadata: object, compares: bool
    ) -> tuple[dict[str, Any], dict[str, spans.Span], set[str]]:
        nodes, held, alike = {}, dict[str, spans.Span](), dict[str, list[str]]()
        for name, each in self.objects.items():
            tensors: dict[str, torch.Tensor] = {}
            nodes[name] = tree.flatten(each.state(), name, tensors)
            held.update({key: spans.of(tensor, key) for key, tensor in tensors.items()})
            alike[name] = [
                key for key, tensor in tensors.items() if held[key].first is None and each.shares(tensor)
            ]
        for name, value in zip(_OWN, (objects.generators(), metadata, _native.log_counts()), strict=True):
            tensors = {}
            nodes[name] = tree.flatten(value, name, tensors)
            held.update({key: spans.of(tensor, key) for key, tensor in tensors.items()})
        if compares and self.ranks > 1:
            self._unlike |= _differing(
                {name: [held[key].local for key in keys] for name, keys in alike.items()}
            )
        return nodes, held, {key for name, keys in alike.items() if name not in self._unlike for key in keys}

    def capture(
        self, about: dict[str, object], metadata: object, compares: bool, memory: Callable[[int], memoryview]
    ) -> int:
        """Returns how much of the memory it has filled. With `compares`, all ranks must call it together."""
        nodes, held, shared = self._flatten(metadata, compares)
        signature = (
            shared,
            [(name, local.dtype, shape, first) for name, (local, shape, first) in held.items()],
        )
        self.one_off = 0
        if self._layout is None or self._layout[0] != signature:
            began, is_first = time.monotonic_ns(), self._layout is None
            self._layout = signature, Layout(held, shared, self._rank, self.ranks)
            self.one_off = (time.monotonic_ns() - began) * is_first
        layout = self._layout[1]
        header = layout.header(about=about, models=self._models, tree=nodes)
        layout.fill(memory(len(header) + layout.size), header, held)
        return len(header) + layout.size

    def load(self, reader: Reader) -> tuple[Any, dict[str, Any]]:
        """Returns the metadata, and the state of the random generators that were saved."""
        if lacking := [name for name in self.objects if name not in reader.tree]:
            has = ", ".join(name for name in reader.tree if name not in _OWN)
            raise Misfit(f"the checkpoint has no {', '.join(lacking)}; it has {has}")
        tensors: dict[str, torch.Tensor] = {}
        for name, each in self.objects.items():
            if each.is_bound_to_size and not reader.is_same_size:
                raise Misfit(
                    f"ZeRO's state of {name} was saved by {reader.about['world_size']} ranks, and cannot be divided among {self.ranks}"
                )
            tensors |= each.targets(name, reader.tree[name], reader.tensors)
        nodes = {name: reader.tree[name] for name in (*self.objects, *_OWN)}
        for key in (key for node in nodes.values() for key in tree.names(node) if key not in tensors):
            dtype, shape, _ = reader.tensors[key]
            tensors[key] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        reader.fill({key: spans.of(each, key) for key, each in tensors.items()})
        states = {name: tree.rebuild(node, tensors.__getitem__) for name, node in nodes.items()}
        for name, each in self.objects.items():
            each.load(states[name])
        _native.restore_log_counts(states[_LOGGED])
        return states[_METADATA], states[_GENERATORS]


def _differing(alike: dict[str, list[torch.Tensor]]) -> set[str]:
    """Dividing them among the ranks would mix several models into one. A few elements of each tensor tell."""
    marks = []
    for tensors in alike.values():
        ends: dict[torch.device, list[torch.Tensor]] = {}
        for each in (each for each in tensors if each.dtype in spans.DTYPES and each.layout == torch.strided):
            end = each.detach().flatten()[-_SAMPLED_ELEMENTS:].contiguous().view(torch.uint8)
            ends.setdefault(each.device, []).append(end)
        samples = [torch.cat(parts).cpu().numpy() for parts in ends.values()]
        marks.append(
            int(_native.hash_parts([repr([each.nbytes for each in tensors]).encode(), *samples])[:15], 16)
        )
    by_object = zip(*_group.gather_integers(0, *marks), strict=True)
    return {name for name, own in zip(["", *alike], by_object, strict=True) if len(set(own)) > 1}
