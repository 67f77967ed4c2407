"""Trains a small CNN on Fashion-MNIST with two ranks, and plots its accuracy.

    oarlock run examples/fashion_pipeline.py main --data data --hp.epochs 3
    oarlock get last results

Run it again, and both tasks come from the cache. Change `plot`, and only that runs. Needs torch,
matplotlib and tensorboard.
"""

import argparse
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import oarlock as ol
import torch
from fashion_files import download
from fashion_mnist import accuracy, network, scaled, table
from oarlock.torch import Loader, prepare, seed
from torch import nn


@dataclass(frozen=True)
class Hyperparameters:
    """
    Attributes:
        epochs: Passes over the training images.
        batch_size: Images in each step, for each rank.
        lr: Adam's learning rate.
        steps: Ends each epoch after so many.
        seed: For the first weights and the order of the images.
    """

    epochs: int = 2
    batch_size: int = 64
    lr: float = 2e-3
    steps: int | None = None
    seed: int = 0


class Trained(NamedTuple):
    accuracies: list[float]
    weights: ol.File
    tensorboard: ol.Dir


class Report(NamedTuple):
    trained: Trained
    plot: ol.File


@ol.task(gang=ol.Torch(procs_per_node=2), retries=2, cache=True)
def train(data: ol.Dir, hp: Hyperparameters) -> Trained:
    from torch.utils.tensorboard.writer import SummaryWriter

    place = ol.context()
    seed(hp.seed)
    net = network()
    model, optimizer = prepare(net, torch.optim.Adam(net.parameters(), hp.lr))
    training = Loader(table(data, "train"), hp.batch_size, shuffle=True, seed=hp.seed, transform=scaled)
    testing = Loader(table(data, "t10k"), 250, transform=scaled)

    accuracies = []
    board = SummaryWriter(place.workdir / "tensorboard")
    for epoch in training.epochs(hp.epochs):
        for images, labels in itertools.islice(training, hp.steps):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
        accuracies.append(accuracy(model, testing))
        board.add_scalar("test accuracy", accuracies[-1], epoch + 1)
        print(f"epoch {epoch + 1}: test accuracy {accuracies[-1]:.3f}")
    board.close()

    torch.save(net.cpu().state_dict(), place.workdir / "weights.pt")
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
