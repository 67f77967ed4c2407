"""`Loader`: each sample once, in an order and with augmentations that the number of ranks does not change."""

import random

import numpy as np
import oarlock as ol
import pytest
import torch
from oarlock.torch import Loader, seed
from torch.utils.data import TensorDataset

pytestmark = pytest.mark.frameworks


class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        # Some generators are first drawn from in a late batch.
        return (
            index,
            torch.rand(()),
            random.random() if index > 15 else 0.0,
            np.random.rand() if index == 20 else 0.0,
        )


@pytest.fixture
def epochs(monkeypatch):
    """Each epoch's rows, step by step and rank by rank."""

    def epochs(dataset, ranks, **options):
        loaders = []
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            loaders.append(Loader(dataset, **options))
        rows = [[], [], []]
        for own in rows:
            for step in zip(*loaders, strict=True):
                own += [row for batch in step for row in zip(*(part.tolist() for part in batch), strict=True)]
        return rows

    return epochs


@pytest.mark.parametrize("shuffle", [False, True])
def test_order_and_augmentation_depend_on_seed_and_epoch_alone(epochs, shuffle):
    options = {"global_batch_size": 6, "shuffle": shuffle}
    alone = epochs(Noisy(), 1, **options)
    assert all(sorted(row[0] for row in epoch) == list(range(23)) for epoch in alone)
    assert len({tuple(row[0] for row in epoch) for epoch in alone}) == (3 if shuffle else 1)
    assert len({row[1] for epoch in alone for row in epoch}) == 3 * 23
    assert epochs(Noisy(), 4, **options) == alone
    assert epochs(Noisy(), 2, **options, num_workers=2, persistent_workers=True) == alone
    assert epochs(Noisy(), 1, **options, seed=1) != alone


def test_a_table_gives_the_batches_of_its_tensors(epochs, tmp_path):
    draw = random.Random(0)
    for _ in range(30):
        count, ranks = draw.choice([1, 2, 5, 64, 700]), draw.randint(1, 4)
        options = {"batch_size": draw.choice([1, 2, 9]), "shuffle": True, "drop_last": draw.random() < 0.3}
        x, y = torch.rand(count, 2, 3), torch.arange(count)
        ol.Table.write(tmp_path / "t.arrow", x=x, y=y)
        assert epochs(ol.Table(tmp_path / "t.arrow"), ranks, **options) == epochs(
            TensorDataset(x, y), ranks, **options
        )


def test_large_rows_and_text(tmp_path):
    x = torch.rand(40, 200_000)
    table = ol.Table(ol.Table.write(tmp_path / "t.arrow", name=[*map(str, range(40))], x=x))
    batches = list(Loader(table, 16, shuffle=True))
    assert [len(names) for names, _ in batches] == [16, 16, 8]
    assert all(torch.equal(rows, x[[*map(int, names)]]) for names, rows in batches)
    # Memory is reused, but never while a part of it is in use.
    kept = [(int(name), rows[0, :9]) for (name,), rows in Loader(table, 1) if int(name) % 7 == 0]
    assert all(torch.equal(part, x[index, :9]) for index, part in kept)


def test_the_model_s_random_numbers_are_left_alone():
    def drawn(loader):
        seed(0)
        return [(torch.rand(()).item(), random.gauss(), np.random.randn()) for _ in loader]

    assert drawn(Loader(Noisy(), 8, transform=lambda batch: torch.rand(3))) == drawn(range(3))


def test_a_peek_uses_up_no_epoch():
    loader, untouched = (Loader(range(50), 50, shuffle=True) for _ in range(2))
    next(iter(loader))
    assert [next(iter(loader)).tolist() for _ in loader.epochs(2)] == [
        next(iter(untouched)).tolist() for _ in range(2)
    ]


class Shuffling(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(12), 12))


def test_a_stream_that_shuffles_is_divided_whole(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("oarlock.torch._group.gather_integers", lambda *values: [values] * 2)
    seen = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        seen += torch.cat([*iter(Loader(Shuffling(), 2, shard=True))]).tolist()
    assert sorted(seen) == list(range(12))


def test_workers_that_repeat_a_stream_are_refused():
    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(12))

    with pytest.raises(ValueError, match="two workers the same first batch"):
        next(iter(Loader(Counting(), 2, num_workers=2)))


def test_a_trillion_samples_cost_nothing():
    loader = Loader(range(10**12), 4, shuffle=True)
    assert len(loader) == 10**12 // 4
    assert next(iter(loader)).max() > 10**10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either batch_size"),
        ({"batch_size": 0}, "at least one"),
        ({"batch_size": 1, "sampler": []}, "takes no sampler"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(range(5), **options)


@pytest.mark.parametrize("ranks", [1, 3, 4])
@pytest.mark.usually("4")
def test_a_metric_counts_each_sample_once(project, ranks):
    project.write(
        "job.py",
        """
        import probe
        from oarlock.torch import Loader, all_reduce
        probe.note("sums", sums=[all_reduce(sum(x.sum().item() for x in Loader(range(1, n + 1), 2))) for n in (10, 2)])
    """,
    )
    project.launch("--nproc-per-node", ranks, "job.py")
    assert [note["sums"] for note in project.notes("sums")] == [[55, 3]] * ranks


def test_iterable_data_sets(project):
    project.write(
        "job.py",
        """
        import probe, torch
        from oarlock.torch import Loader

        class Stream(torch.utils.data.IterableDataset):
            def __init__(self, samples):
                self.samples = samples
            def __iter__(self):
                return iter(self.samples)

        def batches(samples, **options):
            return [batch.tolist() for batch in Loader(Stream(samples), 2, **options)]

        probe.note("uneven", batches=batches([range(10), range(20, 26)][probe.RANK]))
        probe.note("divided", batches=batches(range(7), shard=True))
        batches(range(7))
    """,
    )
    err = project.launch("--nproc-per-node", 2, "job.py", status=1).err
    assert [len(note["batches"]) for note in project.notes("uneven")] == [3, 3]
    assert "rank 1 ran out, so epoch 0 left out samples: 4 of rank 0" in err
    assert [note["batches"] for note in project.notes("divided")] == [[[0, 1], [4, 5]], [[2, 3], [6]]]
    assert "gives every rank the same first batch" in err
