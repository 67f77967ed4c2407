"""Fine-tunes a pretrained ResNet-18 on Fashion-MNIST with `distribute`, and hands the job from task to task.

    oarlock run examples/finetune.py main --data data/fashion-mnist

Needs torchvision, huggingface_hub and safetensors. The weights are timm's, under the Apache 2.0 licence.
"""

from pathlib import Path
from typing import Any, NamedTuple

import oarlock as ol
import torch
import torchvision
from fashion_files import download
from fashion_mnist import accuracy, table
from huggingface_hub import hf_hub_download
from oarlock.torch import Loader, device, distribute, seed
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import Subset


class Parts(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    criterion: nn.Module


class Result(NamedTuple):
    accuracy: float
    log: str
    weights: ol.File


def as_photographs(batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    images = nn.functional.interpolate(batch[0][:, None] / 255, size=64, mode="bilinear")
    return ((images - 0.45) / 0.225).expand(-1, 3, -1, -1), batch[1].long()


def loader(data: ol.Dir, part: str, samples: int) -> Loader:
    rows: Any = table(data, part)
    return Loader(Subset(rows, range(min(samples, len(rows)))), 32, shuffle=True, transform=as_photographs)


def train_step(
    model: nn.Module, loader: Loader, criterion: nn.Module, optimizer: torch.optim.Optimizer, *_: object
) -> None:
    for images, labels in loader:
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()


def eval_step(model: nn.Module, loader: Loader, criterion: nn.Module, *_: object) -> float:
    return sum(float(criterion(model(images), labels)) for images, labels in loader) / len(loader)


@ol.task
def build(pretrained: str) -> Parts:
    seed(0)
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download(pretrained, "model.safetensors")))
    model.fc = nn.Linear(model.fc.in_features, 10)
    return Parts(model, torch.optim.AdamW(model.parameters(), 2e-3), nn.CrossEntropyLoss())


@ol.task
def start(parts: Parts, data: ol.Dir, samples: int, epochs: int) -> ol.Job[nn.Module]:
    return distribute(
        parts.model,
        loader(data, "train", samples),
        parts.criterion,
        parts.optimizer,
        train_step,
        eval_loader=loader(data, "t10k", samples // 4),
        eval_step=eval_step,
        epochs=epochs,
        gang=ol.Torch(procs_per_node=2),
    )


@ol.task
def follow(job: ol.Job[nn.Module]) -> str:
    return "".join(job.logs(follow=True))


@ol.task
def collect(job: ol.Job[nn.Module], log: str, data: ol.Dir, samples: int) -> Result:
    model = job.result().eval()
    job.delete()
    torch.save(model.state_dict(), path := ol.context().workdir / "resnet18.pt")
    return Result(accuracy(model.to(device()), loader(data, "t10k", samples)), log, ol.File(path))


@ol.workflow
def main(
    data: Path = Path("data/fashion-mnist"),
    samples: int = 4096,
    epochs: int = 2,
    pretrained: str = "timm/resnet18.a1_in1k",
) -> Result:
    """Fine-tunes on the first `samples` training images."""
    download(data)
    job = start(build(pretrained), ol.Dir(data), samples, epochs)
    return collect(job, follow(job), ol.Dir(data), samples)
