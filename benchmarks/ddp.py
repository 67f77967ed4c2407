"""The DDP script that every launcher runs. Each rank appends its progress to the file it is given."""

import os
import sys
import time

import torch
import torch.distributed as dist
import torchvision
from torch.nn.parallel import DistributedDataParallel


def main(progress_file: str, steps: int) -> None:
    progress = os.open(progress_file, os.O_WRONLY | os.O_APPEND)
    rank, attempt = int(os.environ["RANK"]), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    device = torch.device("cpu")
    if os.environ.get("BENCH_DEVICE") == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each rank.
    has_own_gpu = device.type == "cuda" and torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    if not dist.is_initialized():
        dist.init_process_group("nccl" if has_own_gpu else "gloo")

    model = DistributedDataParallel(torchvision.ops.MLP(784, [256, 256, 10]).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    images, labels = torch.randn(64, 784, device=device), torch.randint(10, (64,), device=device)
    for step in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
        os.write(progress, f"{attempt} {rank} {os.getpid()} {step} {time.monotonic()}\n".encode())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    time.sleep(float(sys.argv[3]) if sys.argv[3:] else 3600)
