"""The global random generators that data sets and transforms draw from."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


class Generator(NamedTuple):
    seed: Callable[[int], object]
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # Equal for equal states, and quick to compare.
    mark: Callable[[Any], object]


def _of_torch(generator: torch.Generator) -> Generator:
    return Generator(
        generator.manual_seed, generator.get_state, generator.set_state, lambda state: state.numpy().tobytes()
    )


ON_CPU = (
    _of_torch(torch.default_generator),
    Generator(
        random.seed, random.getstate, random.setstate, lambda state: (state[1][1], state[1][-1], state[2])
    ),
    Generator(
        np.random.seed, np.random.get_state, np.random.set_state, lambda state: (state[1][1], *state[2:])
    ),
)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Afterwards they go on as if nothing had been drawn."""
    on_gpu = [_of_torch(torch.cuda.default_generators[device.index])] if device.type == "cuda" else []
    states = [(each, each.get()) for each in (*ON_CPU, *on_gpu)]
    for each, _ in states:
        each.seed(seed)
    try:
        yield
    finally:
        for each, state in states:
            each.set(state)
