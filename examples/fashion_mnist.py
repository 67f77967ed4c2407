"""Fashion-MNIST for PyTorch."""

import oarlock as ol
import torch
from fashion_files import columns
from oarlock.torch import Loader, all_reduce
from torch import nn


def table(data: ol.Dir, part: str) -> ol.Table:
    return ol.Table(data, columns(part))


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
