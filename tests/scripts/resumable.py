"""Trains with all that makes a resume hard, and is killed where it is told to. Notes its samples, losses and weights."""

import hashlib
import json
import os
import random
import signal
import sys
import threading

import numpy as np
import oarlock as ol
import probe
import torch
from oarlock.torch import Checkpointer, Loader, prepare, seed, unwrap
from torch import nn

options = json.loads(sys.argv[1])
# For each attempt: the rank, the step, and the seconds into it. A negative time is just before `step()`.
kills = options.pop("kills", [])
epochs, workers, is_plain = options.pop("epochs", 3), options.pop("workers", 0), options.pop("plain", False)
saving = {name: options.pop(name) for name in ("every", "path", "keep") if name in options}
stop_at = options.pop("stop_at", None)
place = ol.context()


class Noisy:
    def __len__(self):
        return 67

    def __getitem__(self, index):
        return (
            index,
            torch.arange(6.0).mul(index).sin() + 0.1 * torch.rand(6) + 0.1 * np.random.rand(),
            index % 3,
        )


seed(0)
# A plain one trains alike at any size.
mixing = [] if is_plain else [nn.BatchNorm1d(601), nn.Dropout(0.3)]
net = nn.Sequential(nn.Linear(6, 601), *mixing, nn.Tanh(), nn.Linear(601, 499), nn.Tanh(), nn.Linear(499, 3))
optimizer = (
    torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    if is_plain
    else torch.optim.AdamW(net.parameters(), 0.003)
)
model, optimizer, scheduler = prepare(
    net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9), **options
)
seed(1 + place.rank)
loader = Loader(Noisy(), global_batch_size=12, shuffle=True, num_workers=workers)
history = {"steps": 0, "epochs": [], "losses": []}
checkpoints = Checkpointer(
    model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, history=history, **saving
)
restored = checkpoints.restore()
probe.note("restored", step=restored and restored.step, size=place.world_size)
victim, fatal_step, delay = kills[place.attempt] if place.attempt < len(kills) else (None, None, 0)

for epoch in loader.epochs(epochs):
    torch.rand(1)
    for ids, x, y in loader:
        history["steps"] += 1
        is_struck = (victim, fatal_step) == (place.rank, history["steps"])
        if is_struck and delay >= 0:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y) * (1 if is_plain else 1 + random.random() / 10)
        loss.backward()
        optimizer.step()
        scheduler.step()
        history["losses"].append((ids.tolist(), loss.item()))
        probe.note("step", step=history["steps"], epoch=epoch, ids=ids.tolist())
        if is_struck and delay < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        checkpoints.step()
        if history["steps"] == stop_at:
            checkpoints.wait()
            sys.exit()
    history["epochs"].append(epoch)

if victim == place.rank:
    threading.Event().wait()
weights = unwrap(model).state_dict()
if place.is_main:
    torch.save(weights, "weights.pt")
digest = hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in weights.values())).hexdigest()
probe.note("end", weights=digest, history=history)
