"""Trains under a strategy, and compares the weights with those of one plain process on the same global batches."""

import json
import sys

import torch
from oarlock.torch import Loader, all_gather, device, prepare, seed, unwrap
from torch import nn
from torch.utils.data import TensorDataset

options = json.loads(sys.argv[1])
tolerance = options.pop("tolerance", 1e-5)
accumulate, clip_norm = options.get("accumulate", 1), options.get("clip_norm")
seed(0)
# The last batch is smaller, and does not divide among 2 or 3 ranks.
x, y = torch.randn(43, 6), torch.randint(3, (43,))


def build(number):
    seed(number)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    model[2].requires_grad_(False)
    groups = [
        {"params": model[0].parameters(), "lr": 0.3},
        {"params": model[4].parameters(), "weight_decay": 0.1},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


plain, optimizer, scheduler = build(1)
for number, (inputs, labels) in enumerate([*zip(x.split(12), y.split(12), strict=True)] * 3, 1):
    (nn.functional.cross_entropy(plain(inputs), labels) / accumulate).backward()
    if number % accumulate == 0:
        if clip_norm:
            assert nn.utils.clip_grad_norm_(plain.parameters(), clip_norm) > clip_norm
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

loader = Loader(TensorDataset(x, y), global_batch_size=12)
# Only rank 0 starts with the right weights.
model, optimizer, scheduler = prepare(*build(1 + loader._rank), **options)
for _ in loader.epochs(3):
    for inputs, labels in loader:
        optimizer.zero_grad()
        # Another loader's pass must not change how this batch counts.
        assert len(list(Loader(range(7), 1))) > 1
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        model(x.to(device()))

trained = unwrap(model).cpu()
assert type(trained) is nn.Sequential
torch.testing.assert_close(trained.state_dict(), plain.state_dict(), atol=tolerance, rtol=0)
torch.testing.assert_close(trained(x), plain(x), atol=10 * tolerance, rtol=0)
assert len({str([each.tolist() for each in other.parameters()]) for other in all_gather(trained)}) == 1
print(
    "moved",
    max(
        (a - b).abs().max().item()
        for a, b in zip(trained.parameters(), build(1)[0].parameters(), strict=True)
    ),
)
