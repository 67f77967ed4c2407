"""Fashion-MNIST, which is by Zalando Research, under the MIT licence."""

import urllib.request
from pathlib import Path

import oarlock as ol
import torch
from oarlock.torch import Loader, all_reduce
from torch import nn

SOURCE = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def download(data: Path) -> None:
    for name in FILES:
        if not (data / name).exists():
            print(f"downloading {SOURCE}/{name}")
            data.mkdir(parents=True, exist_ok=True)
            # Under another name first, so that half a file is never taken for the whole.
            Path(urllib.request.urlretrieve(f"{SOURCE}/{name}", data / f"{name}.part")[0]).rename(data / name)


def table(data: ol.Dir, part: str) -> ol.Table:
    """The images and labels of "train" or "t10k"."""
    return ol.Table(data, [f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"])


def scaled(batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return batch[0][:, None] / 255, batch[1].long()


def network() -> nn.Module:
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


@torch.no_grad()
def accuracy(model: nn.Module, loader: Loader) -> float:
    """Over all ranks, with each image counted once."""
    right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in loader)
    return all_reduce(right) / len(loader.dataset)
