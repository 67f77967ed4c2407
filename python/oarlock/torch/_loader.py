"""Gives each rank its part of each step's samples."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from oarlock._errors import Fatal
from oarlock._native import Epoch
from oarlock._rank import desk
from oarlock._table import Table
from oarlock.torch import _backward, _generators, _group
from oarlock.torch._cursor import Cursor
from oarlock.torch._rows import Rows
from oarlock.torch._samples import Samples
from oarlock.torch._streams import Stream


def _to(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to") and not isinstance(batch, torch.Tensor):
        return batch.to(device)
    return tree_map_only(torch.Tensor, lambda each: each.to(device, non_blocking=True), batch)


# A step's number, this rank's share of it, how much of the epoch is then done, whether it is the last, and the batch.
Step = tuple[int, float, int, bool, Any]


def _steps(batches: Iterator[Any], epoch: Epoch, ranks: int, done: int) -> Iterator[Step]:
    # Not `zip` or `enumerate`, which keep a batch for longer than the loop does.
    steps, last = itertools.count(), epoch.steps - 1
    for batch in batches:
        own, whole = epoch.sizes(step := next(steps))
        yield step, own * ranks / whole, (done := done + whole), step == last, batch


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
        if global_batch_size is None and desk.place()["engine"].get("is_elastic"):
            raise Fatal(
                "an elastic gang needs global_batch_size, so that a change of size does not change the training"
            )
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
        self.cursor = Cursor(self._order)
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

    def _plan(self, number: int, length: int, start: int = 0) -> Epoch:
        return Epoch(
            length,
            self.global_batch_size,
            self._ranks,
            self._rank,
            self._drop_last,
            self._shuffle,
            self._seed,
            number,
            start,
        )

    def __len__(self) -> int:
        if isinstance(self._source, Stream):
            raise TypeError("a Loader over an iterable data set has no length")
        return self._plan(0, len(self.dataset)).steps

    def _order(self) -> dict[str, object]:
        if isinstance(self._source, Stream):
            return {"seed": self._seed, "global batch size": self.global_batch_size, **self._source.order()}
        return {"length": len(self.dataset), "seed": self._seed, "shuffling": self._shuffle}

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """The epoch numbers below `n`, or without end. After a restore, it and the inner loop go on where they were."""
        return self.cursor.epochs(n)

    def __iter__(self) -> Iterator[Any]:
        number, done = self.cursor.begin_pass()
        return self.cursor.follow(self._pass(number, done or 0), done is not None)

    def _pass(self, number: int, done: int) -> Iterator[tuple[int, bool, Any]]:
        source = self._source
        if isinstance(source, Stream):
            # It has no end that is known, and needs only the seeds.
            epoch, own_pass = self._plan(number, 2**63), _backward.Pass(None)
            steps = source.steps(
                number, epoch.seeds(0)[0], hash((self._seed, number)), done, self.cursor.is_watched
            )
        else:
            epoch = self._plan(number, len(self.dataset), done)
            own_pass = _backward.Pass(
                (len(self.dataset), *((self._seed % 2**63, number) if self._shuffle else (0, 0)))
            )
            steps = _steps(source.batches(epoch), epoch, self._ranks, done)
        must_move = self._device.type != "cpu" and not isinstance(source, Rows)
        try:
            for step, share, done, is_last, batch in steps:
                batch = _to(batch, self._device) if must_move else batch
                if self._transform:
                    batch = _generators.seeded(epoch.seed(step) ^ 1, self._device, self._transform, batch)
                _backward.weigh(own_pass, share)
                yield done, is_last, batch
        finally:
            _backward.end_pass(own_pass)
