import glob

import progress
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader


def train():
    accelerator = Accelerator(cpu=True)
    set_seed(0)
    model, data = torch.nn.Linear(1, 1), DataLoader(torch.rand(24, 1), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    done = len(glob.glob(f"{progress.directory()}/epoch-*"))
    if done:
        accelerator.load_state(f"{progress.directory()}/epoch-{done}")
    for epoch in range(done, progress.STEPS // len(data)):
        for step, x in enumerate(data, epoch * len(data) + 1):
            optimizer.zero_grad()
            accelerator.backward((model(x) - 3 * x).square().mean())
            optimizer.step()
            progress.stepped(step, accelerator.unwrap_model(model).weight.detach())
        accelerator.save_state(f"{progress.directory()}/epoch-{epoch + 1}")
        accelerator.wait_for_everyone()


if __name__ == "__main__":
    train()
