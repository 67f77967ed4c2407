"""The global random generators that data sets and transforms draw from."""

import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

T = TypeVar("T")
# 624 words and a position.
_TWISTER_BYTES = 2500


class Generator(NamedTuple):
    seed: Callable[[int], object]
    # Sets the program's state aside, and returns what `release` puts it back from.
    hold: Callable[[], Any]
    release: Callable[[Any], object]
    # Changes with each draw while it is held.
    mark: Callable[[], object]


def _of_torch(generator: torch.Generator) -> Generator:
    return Generator(
        generator.manual_seed,
        generator.get_state,
        generator.set_state,
        lambda: generator.get_state().numpy().tobytes(),
    )


def _of_numpy() -> Generator:
    """Its `get_state` and `set_state` take longer than a small batch, so another generator stands in."""
    spare = np.random.MT19937(0)

    def hold() -> object:
        own = get_bit_generator()
        set_bit_generator(spare)
        return own

    mark = functools.partial(ctypes.string_at, spare.ctypes.state_address, _TWISTER_BYTES)
    return Generator(np.random.seed, hold, set_bit_generator, mark)


ON_CPU = (
    _of_torch(torch.default_generator),
    Generator(random.seed, random.getstate, random.setstate, random.getstate),
    _of_numpy(),
)


def seeded(seed: int, device: torch.device, call: Callable[..., T], *args: object) -> T:
    """Afterwards they go on as if nothing had been drawn."""
    on_gpu = [_of_torch(torch.cuda.default_generators[device.index])] if device.type == "cuda" else []
    held = [(each, each.hold()) for each in (*ON_CPU, *on_gpu)]
    for each, _ in held:
        each.seed(seed)
    try:
        return call(*args)
    finally:
        for each, state in held:
            each.release(state)
