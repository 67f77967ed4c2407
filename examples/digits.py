"""Trains a classifier of handwritten digits with DDP, on two nodes of two ranks.

Run it with `python examples/digits.py`. The data is the UCI set of handwritten digits by E. Alpaydin
and C. Kaynak, which comes with scikit-learn.
"""

import oarlock as ol
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

HELD_OUT = 357
BATCH = 16


@ol.task(gang=ol.Torch(nodes=2, procs_per_node=2), retries=1, env={"CUDA_VISIBLE_DEVICES": ""})
def train(epochs: int) -> float:
    place = ol.context()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    digits = load_digits()
    images = torch.tensor(digits.data, dtype=torch.float32) / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels))
    held_out, training = order[:HELD_OUT], order[HELD_OUT:]

    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for epoch in range(epochs):
        # Every rank draws the same order, and takes its own share of it.
        share = training[torch.randperm(len(training))][place.rank :: place.world_size]
        for batch in torch.split(share, BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            torch.autograd.backward(loss)
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    correct = net(images[held_out]).argmax(dim=1) == labels[held_out]
    return float(correct.float().mean())


if __name__ == "__main__":
    print(f"held-out accuracy: {train(epochs=10):.3f}")
