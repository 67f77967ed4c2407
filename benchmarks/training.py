"""`Loader` beside PyTorch's loaders, and `prepare` beside strategies wired by hand."""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from timing import BIN, Row, medians
from workflows import home

SHAPES = {"28x28": (60_000, 28, 28), "3x224x224": (4_000, 3, 224, 224)}


def _mnist(directory: Path, images: Any, labels: Any) -> Any:
    import torchvision

    (raw := directory / "MNIST/raw").mkdir(parents=True)
    for part in "train", "t10k":
        for kind, array in ("images-idx3", images), ("labels-idx1", labels.byte()):
            header = bytes([0, 0, 8, array.ndim]) + b"".join(size.to_bytes(4) for size in array.shape)
            (raw / f"{part}-{kind}-ubyte").write_bytes(header + array.numpy().tobytes())
    return torchvision.datasets.MNIST(directory, transform=torchvision.transforms.ToTensor())


class _Pairs:
    def __init__(self, images: Any, labels: Any) -> None:
        self._images, self._labels = images, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Any:
        return self._images[index], self._labels[index]


class _Copies:
    """The limit: unshuffled batches, copied on all cores into three buffers: the last batch, the next and the one ahead."""

    def __init__(self, images: Any, labels: Any) -> None:
        self._parts, self._labels = images.split(64)[:-1], labels[:64]
        self._buffers = [images[:64].clone() for _ in range(3)]

    def __iter__(self) -> Iterator[Any]:
        return ((self._buffers[at % 3].copy_(part), self._labels) for at, part in enumerate(self._parts))


def _rates(trials: int, loaders: dict[str, Any]) -> dict[str, float]:
    import torch

    device = os.environ["BENCH_DEVICE"]

    def measure(name: str) -> list[float]:
        began, count = time.monotonic(), 0
        for images, labels in loaders[name]:
            count += len(images.to(device, non_blocking=True))
            labels.to(device, non_blocking=True)
        torch.zeros(1, device=device).item()
        return [count / (time.monotonic() - began)]

    return dict(zip(loaders, medians(trials, measure, *loaders), strict=True))


def _beside(name: str, rates: dict[str, float], ours: str, peer: str, target: int) -> Row:
    best = max(rate for each, rate in rates.items() if each.startswith(peer))
    ratio = rates[ours] / best
    return (
        name,
        f"{rates[ours] / 1e3:,.0f}k/s",
        f"{peer} {best / 1e3:,.0f}k/s",
        f"{ratio:.2f}x ({target}x)",
        ratio >= target,
    )


def loading(trials: int) -> Iterator[Row]:
    import oarlock as ol
    import torch
    from oarlock.torch import Loader
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    def peers(name: str, dataset: Any) -> dict[str, Any]:
        options: dict[str, Any] = {
            "sampler": DistributedSampler(dataset, 1, 0),
            "pin_memory": os.environ["BENCH_DEVICE"] == "cuda",
        }
        counts = 0, min(len(os.sched_getaffinity(0)), 8)
        return {
            f"{name} {n or 'in process'}": DataLoader(
                dataset, 64, num_workers=n, persistent_workers=n > 0, **options
            )
            for n in counts
        }

    for size, shape in SHAPES.items():
        with home() as directory:
            images, labels = torch.randint(255, shape, dtype=torch.uint8), torch.randint(10, shape[:1])
            table = ol.Table(ol.Table.write(directory / "t.arrow", image=images, label=labels))
            tensors = TensorDataset(images, labels)
            loaders: dict[str, Any] = {
                "table": Loader(table, 64, shuffle=True),
                "tensors": Loader(tensors, 64, shuffle=True),
            }
            own = _Pairs(images, labels)
            loaders |= {"own": Loader(own, 64, shuffle=True)} | peers("`DataLoader`", tensors)
            loaders["its `DataLoader`"] = peers("", own)[" in process"]
            if size == "28x28":
                loaders |= peers("torchvision", _mnist(directory, images, labels))
                scaled = Loader(
                    table, 64, shuffle=True, transform=lambda batch: (batch[0][:, None] / 255, batch[1])
                )
                loaders["scaled"] = scaled
            loaders["plain copies"] = _Copies(images, labels)
            rates = _rates(trials * 2, loaders)
            yield _beside(f"`Loader(Table)`, {size}", rates, "table", "`DataLoader`", 3)
            if size != "28x28":
                yield _beside("The same, beside the limit", rates, "table", "plain copies", 1)
            else:
                yield _beside("The same, scaled to floats by `transform`", rates, "scaled", "torchvision", 30)
            # With no workers, as `Loader` has here.
            yield _beside(f"`Loader(TensorDataset)`, {size}", rates, "tensors", "`DataLoader` in process", 1)
            yield _beside(f"`Loader` over a class of one's own, {size}", rates, "own", "its `DataLoader`", 1)


def epoch(trials: int) -> Iterator[Row]:
    """On a CPU the model takes nearly all the time, so this is for a GPU."""
    if os.environ["BENCH_DEVICE"] != "cuda":
        return
    import oarlock as ol
    import torch
    from oarlock.torch import Loader
    from torch import nn
    from torch.utils.data import DataLoader

    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()) for a, b in ((1, 16), (16, 32))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def measure(name: str) -> list[float]:
        began = time.monotonic()
        for x, y in loaders[name]:
            optimizer.zero_grad()
            outputs = model(x.cuda(non_blocking=True))
            torch.autograd.backward(nn.functional.cross_entropy(outputs, y.cuda(non_blocking=True)))
            optimizer.step()
        torch.cuda.synchronize()
        return [time.monotonic() - began]

    with home() as directory:
        images, labels = torch.randint(255, SHAPES["28x28"], dtype=torch.uint8), torch.randint(10, (60_000,))
        table = ol.Table(ol.Table.write(directory / "t.arrow", image=images, label=labels))
        mnist = _mnist(directory, images, labels)
        ours = Loader(table, 128, shuffle=True, transform=lambda batch: (batch[0][:, None] / 255, batch[1]))
        loaders: dict[str, Any] = {"ours": ours, "held": list(ours)}
        for n in 0, 8:
            loaders[str(n)] = DataLoader(
                mnist, 128, True, num_workers=n, persistent_workers=n > 0, pin_memory=True
            )
        took, held, alone, helped = medians(trials, measure, *loaders)
    beside = f"torchvision {helped:.2f} s with 8 workers, {alone:.2f} s with none; no loader {held:.2f} s"
    yield (
        "A CNN's epoch of 60,000 images",
        f"{took:.2f} s",
        beside,
        f"{min(alone, helped) / took:.1f}x (5x)",
        min(alone, helped) >= 5 * took,
    )


_HOLD = """
import os, sys, time, oarlock as ol
table = ol.Table(sys.argv[1])
sum(int(row.max()) for (row,) in table)
print(os.getpid(), flush=True)
time.sleep(600)
"""


def table_memory(_trials: int) -> Iterator[Row]:
    import numpy as np
    import oarlock as ol

    with home() as directory:
        file = ol.Table.write(directory / "t.parquet", x=np.ones((4096, 1 << 16), "u1"))
        (directory / "hold.py").write_text(_HOLD)
        command = [BIN / "oarlock", "launch", "--nproc-per-node=4", "hold.py", os.fspath(file)]
        env = os.environ | {"TMPDIR": str(directory)}
        with subprocess.Popen(
            list(map(str, command)), cwd=directory, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as gang:
            assert gang.stdout
            ranks = [psutil.Process(int(gang.stdout.readline())) for _ in range(4)]
            held = (
                sum(
                    each.pss for rank in ranks for each in rank.memory_maps() if "oarlock_tables" in each.path
                )
                / 2**20
            )
            gang.terminate()
    yield (
        "PSS of a Parquet table in 4 ranks",
        f"{held:.0f} MiB",
        "its rows 256 MiB",
        f"{held / 256:.2f} (1)",
        held < 260,
    )


def prepared(trials: int) -> Iterator[Row]:
    for strategy in "ddp", "fsdp", "deepspeed", "horovod":
        with home() as directory:
            command = [
                BIN / "oarlock",
                "launch",
                "--horovod",
                "--nproc-per-node=2",
                Path(__file__).with_name("steps.py"),
                strategy,
                trials,
            ]
            run = subprocess.run(
                list(map(str, command)), cwd=directory, capture_output=True, text=True, check=True
            )
        ours, theirs, ratio, error = map(float, run.stdout.split("figures")[1].split()[:4])
        yield (
            f"A step under `prepare`, {strategy}",
            f"{ours * 1e3:.2f} ms",
            f"by hand {theirs * 1e3:.2f} ms",
            f"{ratio:.2f} ± {error:.2f} (1.02)",
            ratio <= 1.02,
        )
