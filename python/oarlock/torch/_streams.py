"""Batches of an iterable data set, whose length nobody knows ahead."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from oarlock._native import Epoch, hash_parts
from oarlock.torch import _generators, _group

# What is left over is counted up to here, since it may have no end.
_MOST_COUNTED = 100


class _Counted:
    def __init__(self, collate: Any) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> tuple[int, Any]:
        return len(samples), self._collate(samples)


class _Part(IterableDataset[Any]):
    """Of each step's samples, this rank's."""

    seed = 0

    def __init__(self, dataset: Any, size: int, drop_last: bool) -> None:
        self._dataset, self._size, self._drop_last = dataset, size, drop_last
        self._rank, self._ranks = _group.rank(), _group.world_size()

    def __iter__(self) -> Iterator[Any]:
        worker, size = get_worker_info(), self._size * self._ranks
        samples = (sample for dataset in [self._dataset] for sample in dataset)
        for number in itertools.count():
            # If it shuffles, it must do so alike on all ranks.
            seed = hash((self.seed, worker.id if worker else 0, number)) % 2**32
            step = _generators.seeded(
                seed, torch.device("cpu"), lambda: list(itertools.islice(samples, size))
            )
            if len(step) < (size if self._drop_last else 1):
                return
            split = Epoch(
                len(step),
                size,
                self._ranks,
                self._rank,
                drop_last=False,
                shuffle=False,
                seed=0,
                epoch=0,
                start=0,
            )
            yield from (step[index] for index in split.samples(0))


def _fingerprint(batch: Any) -> int:
    leaves = (
        each.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        if isinstance(each, torch.Tensor)
        else ascii(each).encode()
        for each in tree_leaves(batch)
    )
    return int(hash_parts(list(leaves))[:15], 16)


def _drawn_from(seed: int, loader: DataLoader[Any]) -> Iterator[Any]:
    """What a stream draws in this process must not depend on the model's draws, or it could not be read again."""
    cpu = torch.device("cpu")
    batches = _generators.seeded(seed, cpu, iter, loader)
    for step in itertools.count():
        if (batch := _generators.seeded(hash((seed, step)) % 2**32, cpu, next, batches, None)) is None:
            return
        yield batch


class Stream:
    def __init__(
        self, dataset: Any, size: int, drop_last: bool, shard: bool | None, options: dict[str, Any]
    ) -> None:
        self._dataset = dataset
        self._is_checked = shard is not None or _group.world_size() == 1
        options = (
            {"generator": torch.Generator()}
            | options
            | {"collate_fn": _Counted(options.get("collate_fn") or default_collate)}
        )
        # Workers that stayed would never hear of a new epoch.
        options.pop("persistent_workers", None)
        self._are_workers_checked = shard is False or options.get("num_workers", 0) < 2
        self._loader = DataLoader(
            _Part(dataset, size, drop_last) if shard else dataset, size, drop_last=drop_last, **options
        )

    def order(self) -> dict[str, object]:
        """What decides which samples a step has."""
        ranks = None if isinstance(self._loader.dataset, _Part) else _group.world_size()
        return {"number of ranks": ranks, "number of workers": self._loader.num_workers}

    def steps(
        self, number: int, own_seed: int, common_seed: int, done: int, looks_ahead: bool
    ) -> Iterator[tuple[int, float, int, bool, Any]]:
        """As `Loader` takes them. The steps that are `done` are read again, and passed over."""
        batches = itertools.islice(self._batches(number, own_seed, common_seed), done, None)
        pairs = (
            itertools.pairwise(itertools.chain(batches, [None]))
            if looks_ahead
            else ((each, each) for each in batches)
        )
        for (step, share, batch), following in pairs:  # type: ignore[misc]
            yield step, share, step + 1, following is None, batch

    def _batches(self, number: int, own_seed: int, common_seed: int) -> Iterator[tuple[int, float, Any]]:
        """Each with this rank's share of the step. The epoch ends on all ranks when any has no more."""
        if set_epoch := getattr(self._dataset, "set_epoch", None):
            set_epoch(number)
        if self._loader.generator:
            self._loader.generator.manual_seed(own_seed)
        if isinstance(self._loader.dataset, _Part):
            self._loader.dataset.seed = common_seed
        batches = _drawn_from(own_seed, self._loader)
        if not self._are_workers_checked:
            first = list(itertools.islice(batches, 2))
            if len(first) == 2 and _fingerprint(first[0]) == _fingerprint(first[1]):
                raise ValueError(
                    "the data set gives two workers the same first batch; have it divide its samples by get_worker_info(), or use one worker"
                )
            batches, self._are_workers_checked = itertools.chain(first, batches), True
        for step in itertools.count():
            size, batch = next(batches, (0, None))
            sizes, marks = zip(
                *_group.gather_integers(size, 0 if self._is_checked else _fingerprint(batch)), strict=True
            )
            if not all(sizes):
                break
            if not self._is_checked and len(set(marks)) == 1:
                raise ValueError(
                    "the data set gives every rank the same first batch; pass shard=True to have Loader divide its samples,"
                    " or shard=False if it does divide them itself"
                )
            self._is_checked = True
            yield step, size * len(sizes) / sum(sizes), batch
        if any(sizes):
            rest = [size, *(size for size, _ in itertools.islice(batches, _MOST_COUNTED))]
            counts = _group.gather_integers(sum(rest), len(rest) > _MOST_COUNTED)
            left = (
                f"{count}{' or more' * more} of rank {rank}"
                for rank, (count, more) in enumerate(counts)
                if count
            )
            if _group.rank() == 0:
                print(
                    f"oarlock: rank {sizes.index(0)} ran out, so epoch {number} left out samples: {', '.join(left)}",
                    file=sys.stderr,
                )
