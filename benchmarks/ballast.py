"""What the checkpoint benchmarks train: a small MLP under DDP, in a model that carries state of a given size."""

import torch
from torch import nn

# Bytes, and tensors.
STATES = {
    "10 MB in 4 tensors": (10**7, 4),
    "10 MB in 2,500 tensors": (10**7, 2500),
    "1 GiB in 4 tensors": (1 << 30, 4),
    "1 GiB in 4,000 tensors": (1 << 30, 4000),
}


class Carrier(nn.Module):
    """The ballast is frozen, so that a step stays short and a stall shows. No subject makes use of that."""

    def __init__(self, state: str) -> None:
        super().__init__()
        size, count = STATES[state]
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        # Weights that are about to be restored need no values.
        self.ballast = nn.ParameterList(
            nn.Parameter(torch.empty(size // count // 4), False) for _ in range(count)
        )

    def fill(self) -> None:
        for each in self.ballast:
            each.fill_(0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x).square().mean()  # type: ignore[no-any-return]
