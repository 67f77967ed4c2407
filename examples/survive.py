"""Trains twice on two nodes of two ranks. The second time a rank is killed in mid-epoch, and the weights still match.

Run it with `python examples/survive.py`. The data is the UCI set of handwritten digits by E. Alpaydin
and C. Kaynak, which comes with scikit-learn.
"""

import os
import signal

import oarlock as ol
import torch
from oarlock.torch import Checkpointer, Loader, prepare, seed, unwrap
from torch import nn

Weights = dict[str, torch.Tensor]


@ol.task(cache=True)
def digits() -> ol.File:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return ol.Table.write(
        ol.context().workdir / "digits.parquet", image=images.astype("float32") / 16, label=labels
    )


@ol.task(gang=ol.Torch(nodes=2, procs_per_node=2), retries=1, env={"CUDA_VISIBLE_DEVICES": ""})
def train(data: ol.File, epochs: int, kill_at: int | None) -> Weights:
    place = ol.context()
    seed(0)
    net = nn.Sequential(
        nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
    )
    model, optimizer = prepare(net, torch.optim.Adam(net.parameters(), lr=0.005))
    # Batch norm needs two samples on each rank, and the last five would not give that.
    loader = Loader(ol.Table(data, columns=["image", "label"]), batch_size=16, shuffle=True, drop_last=True)
    progress = {"steps": 0}
    checkpoints = Checkpointer(model=model, optimizer=optimizer, loader=loader, progress=progress, every=10)
    if restored := checkpoints.restore():
        print(f"going on from step {restored.step}")

    for epoch in loader.epochs(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            torch.autograd.backward(loss)
            optimizer.step()
            ol.log(loss=loss)
            progress["steps"] += 1
            if (place.attempt, place.rank, progress["steps"]) == (0, 3, kill_at):
                os.kill(os.getpid(), signal.SIGKILL)
            checkpoints.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    return unwrap(model).state_dict()


@ol.workflow
def main(epochs: int = 4, kill_at: int = 73) -> bool:
    """Whether the weights match."""
    data = digits()
    unbroken, broken = train(data, epochs, None), train(data, epochs, kill_at)
    return all(torch.equal(unbroken[name], broken[name]) for name in unbroken)


if __name__ == "__main__":
    if not main():
        raise SystemExit("the weights differ")
    print("the weights match the unbroken run's, bit for bit; `oarlock ui` shows what the failure cost")
