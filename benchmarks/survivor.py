"""One rank of the benchmark of kills. It notes when each step began and ended, and saves in between."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from ballast import Carrier

progress, state, every = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND), sys.argv[2], sys.argv[3]
file = os.path.join(os.path.dirname(sys.argv[1]), "state.pt")
carrier, x, done = Carrier(state), torch.rand(2048, 64), 0
optimizer: torch.optim.Optimizer = torch.optim.Adam(carrier.net.parameters(), 1e-5)
dist.init_process_group("gloo")
# Both restore the same weights on all ranks, so neither needs DDP to send them.
if every == "auto":
    from oarlock.torch import Checkpointer, prepare

    model, optimizer = prepare(carrier, optimizer, init_sync=False)
    checkpoints = Checkpointer(model=model, optimizer=optimizer)
    done = getattr(checkpoints.restore(), "step", 0)
else:
    model = torch.nn.parallel.DistributedDataParallel(carrier, init_sync=False)
    if os.path.exists(file):
        saved = torch.load(file, mmap=True)
        carrier.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved.pop("step")
        del saved
if not done:
    carrier.fill()

for step in itertools.count(done + 1):
    began = time.monotonic()
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()
    if dist.get_rank() == 0:
        os.write(progress, f"{os.getpid()} {step} {began} {time.monotonic()}\n".encode())
    if every == "auto":
        checkpoints.step()
    elif (step == 1 or step % int(every) == 0) and dist.get_rank() == 0:
        torch.save(
            {"model": carrier.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"{file}.new"
        )
        os.replace(f"{file}.new", file)
