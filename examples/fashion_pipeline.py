"""Trains a small CNN on Fashion-MNIST with two ranks, and plots its accuracy.

    oarlock run examples/fashion_pipeline.py main --data data --hp.epochs 3
    oarlock get last results

Run it again, and both tasks come from the cache. Change `plot`, and only that runs. Needs torch,
matplotlib and tensorboard. Fashion-MNIST is by Zalando Research, under the MIT licence.
"""

import argparse
import gzip
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import oarlock as ol
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

SOURCE = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


@dataclass(frozen=True)
class Hyperparameters:
    """
    Attributes:
        epochs: Passes over the training images.
        batch_size: Images in each step, for each rank.
        lr: Adam's learning rate.
        samples: How many of the 60,000 training images to use.
        seed: For the first weights and the order of the images.
    """

    epochs: int = 2
    batch_size: int = 64
    lr: float = 2e-3
    samples: int = 60_000
    seed: int = 0


class Trained(NamedTuple):
    accuracies: list[float]
    weights: ol.File
    tensorboard: ol.Dir


class Report(NamedTuple):
    trained: Trained
    plot: ol.File


def read(data: ol.Dir, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def body(kind: str, header: int) -> torch.Tensor:
        raw = gzip.decompress((data / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(raw[header:]), dtype=torch.uint8)

    return body("images-idx3", 16).view(-1, 1, 28, 28), body("labels-idx1", 8).long()


def network() -> nn.Module:
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


@ol.task(gang=ol.Torch(procs_per_node=2), retries=2, cache=True)
def train(data: ol.Dir, hp: Hyperparameters) -> Trained:
    from torch.utils.tensorboard.writer import SummaryWriter

    dist.init_process_group("gloo")
    place = ol.context()
    torch.manual_seed(hp.seed)
    net = network()
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), hp.lr)
    (images, labels), (test_images, test_labels) = read(data, "train"), read(data, "t10k")
    # Every rank must take the same number of steps.
    samples = min(hp.samples, len(labels)) // place.world_size * place.world_size

    accuracies = []
    board = SummaryWriter(place.workdir / "tensorboard")
    for epoch in range(hp.epochs):
        for batch in torch.split(torch.randperm(samples)[place.rank :: place.world_size], hp.batch_size):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images[batch] / 255), labels[batch]))
            optimizer.step()
        with torch.no_grad():
            batches = torch.split(torch.arange(place.rank, len(test_labels), place.world_size), 250)
            right = torch.stack(
                [(net(test_images[each] / 255).argmax(1) == test_labels[each]).sum() for each in batches]
            ).sum()
        dist.all_reduce(right)
        accuracies.append(right.item() / len(test_labels))
        board.add_scalar("test accuracy", accuracies[-1], epoch + 1)
        print(f"epoch {epoch + 1}: test accuracy {accuracies[-1]:.3f}")
    board.close()

    torch.save(net.state_dict(), place.workdir / "weights.pt")
    return Trained(accuracies, ol.File(place.workdir / "weights.pt"), ol.Dir(board.log_dir))


@ol.task(cache=True)
def plot(accuracies: list[float]) -> ol.File:
    from matplotlib.figure import Figure

    epochs = range(1, len(accuracies) + 1)
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(epochs, accuracies, marker="o")
    axes.set(title="Fashion-MNIST", xlabel="epoch", ylabel="test accuracy", xticks=epochs)
    figure.savefig(path := ol.context().workdir / "accuracy.png", dpi=150)
    return ol.File(path)


def download(data: Path) -> None:
    for name in FILES:
        if not (data / name).exists():
            print(f"downloading {SOURCE}/{name}")
            data.mkdir(parents=True, exist_ok=True)
            # Under another name first, so that half a file is never taken for the whole.
            Path(urllib.request.urlretrieve(f"{SOURCE}/{name}", data / f"{name}.part")[0]).rename(data / name)


@ol.workflow
def main(data: Path = Path("data/fashion-mnist"), hp: Hyperparameters = Hyperparameters()) -> Report:
    """Trains a CNN on Fashion-MNIST, and plots its test accuracy.

    Args:
        data: The directory of the four IDX files. Those that are absent are downloaded.
    """
    download(data)
    trained = train(ol.Dir(data), hp)
    return Report(trained, plot(trained.accuracies))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default="data/fashion-mnist", metavar="DIR")
    print(main(parser.parse_args().data))
