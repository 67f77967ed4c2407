"""Gives each rank its part of each step's samples."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from oarlock._native import Epoch
from oarlock._table import Table
from oarlock.torch import _backward, _generators, _group
from oarlock.torch._rows import Rows
from oarlock.torch._samples import Samples
from oarlock.torch._streams import Stream


def _to(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to") and not isinstance(batch, torch.Tensor):
        return batch.to(device)
    return tree_map_only(torch.Tensor, lambda each: each.to(device, non_blocking=True), batch)


def _with_shares(batches: Iterator[Any], epoch: Epoch, ranks: int) -> Iterator[tuple[int, float, Any]]:
    # Not `zip` or `enumerate`, which keep a batch for longer than the loop does.
    steps = itertools.count()
    for batch in batches:
        own, whole = epoch.sizes(step := next(steps))
        yield step, own * ranks / whole, batch


class Loader:
    """Every sample is seen exactly once in an epoch, nothing is padded, and all ranks take the same number of steps.

    An epoch's order depends on the seed and the epoch, never on the number of ranks. Each pass is a new
    epoch, and batches arrive on the rank's device. Further options are `DataLoader`'s.

    Args:
        batch_size: For each rank.
        global_batch_size: For all ranks together, in its place.
        transform: Gets each whole batch, on the device.
        shard: For an iterable data set: whether Loader divides its samples among the ranks.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[[Any], Any] | None = None,
        *,
        global_batch_size: int | None = None,
        shard: bool | None = None,
        **options: Any,
    ) -> None:
        # For `distribute`, which makes it again in each rank.
        self._arguments = {
            name: value for name, value in locals().items() if name not in ("self", "options")
        } | options
        self._rank, self._ranks, self._device = _group.rank(), _group.world_size(), _group.device()
        if (batch_size is None) == (global_batch_size is None):
            raise TypeError("Loader takes either batch_size, for each rank, or global_batch_size")
        size = global_batch_size if batch_size is None else batch_size * self._ranks
        if not isinstance(size, int) or size < self._ranks:
            raise ValueError(
                f"a step needs a whole number of samples, at least one for each of {self._ranks} ranks; got {size!r}"
            )
        for name in options.keys() & {"sampler", "batch_sampler"} | (
            {"in_order"} if options.get("in_order") is False else set()
        ):
            raise TypeError(
                f"Loader decides the order itself, and takes no {name}; torch.utils.data.Subset can choose samples"
            )
        self.dataset, self.batch_size, self.global_batch_size = dataset, size // self._ranks, size
        # The number of the next pass.
        self.epoch = 0
        self._shuffle, self._seed, self._drop_last, self._transform = (
            bool(shuffle),
            seed % 2**64,
            bool(drop_last),
            transform,
        )
        options = {"pin_memory": self._device.type == "cuda"} | options
        self._source: Rows | Samples | Stream
        if isinstance(dataset, IterableDataset):
            if shuffle or size % self._ranks:
                raise ValueError(
                    "an iterable data set shuffles itself, and needs the same batch size on each rank"
                )
            self._source = Stream(dataset, self.batch_size, self._drop_last, shard, options)
        elif not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"Loader takes a data set with a length and items, or an IterableDataset, not a {type(dataset).__name__}"
            )
        elif type(dataset) is Table and not options.get("collate_fn"):
            self._source = Rows(dataset, self._device)
        else:
            self._source = Samples(dataset, options)

    def _plan(self, number: int, length: int) -> Epoch:
        return Epoch(
            length,
            self.global_batch_size,
            self._ranks,
            self._rank,
            self._drop_last,
            self._shuffle,
            self._seed,
            number,
        )

    def __len__(self) -> int:
        if isinstance(self._source, Stream):
            raise TypeError("a Loader over an iterable data set has no length")
        return self._plan(0, len(self.dataset)).steps

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """The epoch numbers below `n`, or without end."""
        for number in itertools.count() if n is None else range(n):
            self.epoch = number
            yield number
            self.epoch = number + 1

    def __iter__(self) -> Iterator[Any]:
        number, self.epoch = self.epoch, self.epoch + 1
        return self._pass(number)

    def _pass(self, number: int) -> Iterator[Any]:
        source = self._source
        # A stream has no end that is known, and needs only the seeds.
        epoch = self._plan(number, 2**63 if isinstance(source, Stream) else len(self.dataset))
        if isinstance(source, Stream):
            batches = source.batches(number, epoch.seeds(0)[0], hash((self._seed, number)))
            own_pass = _backward.Pass(None)
        else:
            own_pass = _backward.Pass(
                (len(self.dataset), *((self._seed % 2**63, number) if self._shuffle else (0, 0)))
            )
            batches = _with_shares(source.batches(epoch), epoch, self._ranks)
        must_move = self._device.type != "cpu" and not isinstance(source, Rows)
        try:
            for step, share, batch in batches:
                batch = _to(batch, self._device) if must_move else batch
                if self._transform:
                    batch = _generators.seeded(epoch.seed(step) ^ 1, self._device, self._transform, batch)
                _backward.weigh(own_pass, share)
                yield batch
        finally:
            _backward.end_pass(own_pass)
