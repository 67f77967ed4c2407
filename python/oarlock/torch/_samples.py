"""Batches of any map-style data set, through PyTorch's `DataLoader` and its workers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from oarlock._native import Epoch
from oarlock.torch._generators import ON_CPU

# A batch's samples, and a seed for each and for the whole.
Request = tuple[list[int], list[int]]


def _emptied(batch: Any) -> Any:
    def is_column(part: object) -> bool:
        return isinstance(part, list | tuple) and all(isinstance(each, str | bytes) for each in part)

    return tree_map(
        lambda part: part[:0] if is_column(part) or getattr(part, "shape", None) else part,
        batch,
        is_leaf=is_column,
    )


class _Batches(Dataset[Any]):
    """Seeds each sample by its position. Seeding is slow, so it is done for the generators that are seen in use."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self._collate = collate
        self._is_tensors = (
            type(dataset) is TensorDataset
            and collate is default_collate
            and all(type(each) is torch.Tensor and each.layout == torch.strided for each in dataset.tensors)
        )
        # The indexes of those generators, once there has been a batch.
        self._used: set[int] | None = None

    def __getattr__(self, name: str) -> Any:
        """For a `worker_init_fn` that looks at its data set."""
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name in ("dataset", "_collate", "_is_tensors", "_used")
        object.__setattr__(self, name, value) if is_own else setattr(self.dataset, name, value)

    def __getitem__(self, request: Request) -> Any:
        samples, seeds = request
        if not samples:
            # With fewer samples than ranks, some have none.
            return _emptied(self[[0], [0, 0]])
        if self._is_tensors:
            rows = torch.tensor(samples)
            return [each.index_select(0, rows.to(each.device)) for each in self.dataset.tensors]
        held = [each.hold() for each in ON_CPU]
        try:
            if self._used is None:
                self._used = set()
                return self._first_batch(samples, seeds, self._used)
            marks = [each.mark() for each in ON_CPU]
            batch = self._batch(samples, seeds, self._used)
            if new := {
                index
                for index, each in enumerate(ON_CPU)
                if index not in self._used and each.mark() != marks[index]
            }:
                self._used |= new
                batch = self._batch(samples, seeds, self._used)
            return batch
        finally:
            for each, state in zip(ON_CPU, held, strict=True):
                each.release(state)

    def _first_batch(self, samples: list[int], seeds: list[int], used: set[int]) -> Any:
        def watched(seed: int, call: Callable[[Any], Any], argument: object) -> Any:
            marks = [(each.seed(seed), each.mark())[1] for each in ON_CPU]
            result = call(argument)
            used.update(index for index, each in enumerate(ON_CPU) if each.mark() != marks[index])
            return result

        return watched(
            seeds[-1],
            self._collate,
            [watched(seed, self._one, sample) for sample, seed in zip(samples, seeds, strict=False)],
        )

    def _one(self, sample: int) -> Any:
        return self.dataset[sample]

    def _batch(self, samples: list[int], seeds: list[int], used: set[int]) -> Any:
        dataset, seeders = self.dataset, [ON_CPU[index].seed for index in used]
        if not seeders:
            together = getattr(dataset, "__getitems__", None)
            return self._collate(together(samples) if together else [dataset[sample] for sample in samples])
        items = []
        for sample, seed in zip([*samples, None], seeds, strict=True):
            for seeder in seeders:
                seeder(seed)
            if sample is not None:
                items.append(dataset[sample])
        return self._collate(items)


def _unchanged(batch: object) -> object:
    return batch


class _Requests:
    epoch: Epoch

    def __iter__(self) -> Iterator[Request]:
        return ((self.epoch.samples(step), self.epoch.seeds(step)) for step in range(self.epoch.steps))


class Samples:
    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self._requests = _Requests()
        batches = _Batches(dataset, options.pop("collate_fn", None) or default_collate)
        # With a generator of its own, so that an epoch's start draws nothing from the model's.
        options = {"generator": torch.Generator()} | options
        self._loader = DataLoader(
            batches, batch_size=None, sampler=self._requests, collate_fn=_unchanged, **options
        )

    def batches(self, epoch: Epoch) -> Iterator[Any]:
        self._requests.epoch = epoch
        if not self._loader.num_workers and not self._loader.pin_memory:
            return map(self._loader.dataset.__getitem__, self._requests)
        return iter(self._loader)
