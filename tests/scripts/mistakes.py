"""Notes which of several doubtful loops a strategy refuses."""

import sys

import probe
import torch
from oarlock.torch import Loader, device, prepare
from torch import nn

refused = []
net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
weights, x = net.state_dict(), torch.ones(2, device=device())
model, optimizer = prepare(net, torch.optim.SGD(net.parameters(), 0.1), strategy=sys.argv[1], accumulate=2)


def steps(call, count=2):
    for _ in range(count):
        model.zero_grad()
        call(x).sum().backward()
        optimizer.step()


def attempt(name, message, act):
    try:
        act()
    except RuntimeError as error:
        if message not in str(error):
            raise
        refused.append(name)


def own_seeds():
    for _ in Loader(range(4), 1, shuffle=True, seed=probe.RANK):
        steps(model)


def no_step():
    steps(model, 1)
    model(x).sum().backward()
    optimizer.zero_grad()


steps(model, 4)
attempt("save", "unwrap", model.state_dict)
attempt("save state", "spread over the ranks", optimizer.state_dict)
attempt("load", "before prepare", lambda: model.load_state_dict(weights))
# An error in a step leaves the strategy in no state to go on.
cases = {
    "bypass": ("train alone", lambda: steps(net)),
    "unfreeze": ("was frozen", lambda: (net.requires_grad_(True), steps(model))),
    "no step": ("had no step", no_step),
    "own seeds": ("loaders differ", own_seeds),
}
attempt(sys.argv[2], *cases[sys.argv[2]])
probe.note("refused", cases=refused)
