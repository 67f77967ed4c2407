"""The global random generators that data sets and transforms draw from."""

import ctypes
import math
import random
import struct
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


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _of_python() -> Generator:
    """`getstate` makes 625 ints, so the twister is read where it lies, after the object's header."""
    own = random.random.__self__  # type: ignore[attr-defined]
    twister = _memory(id(own) + object.__basicsize__, _TWISTER_BYTES)

    def release(state: tuple[bytes, float | None]) -> None:
        twister[:], own.gauss_next = state

    def hold() -> object:
        return twister.tobytes(), own.gauss_next

    return Generator(random.seed, hold, release, hold)


def _spare_gaussian() -> memoryview:
    """NumPy draws two at a time, and keeps a flag and the second in the global `RandomState`."""
    probe, size = np.random.RandomState(0), np.random.RandomState.__basicsize__
    probe.set_state((*probe.get_state()[:3], 1, math.pi))  # type: ignore[arg-type, index]
    offset = ctypes.string_at(id(probe), size).index(struct.pack("d", math.pi))
    return _memory(id(np.random.mtrand._rand) + offset - 8, 16)


def _of_numpy() -> Generator:
    """Its `get_state` and `set_state` take longer than a small batch, so another generator stands in."""
    spare, gaussian = np.random.MT19937(0), _spare_gaussian()

    def hold() -> object:
        state = get_bit_generator(), gaussian.tobytes()
        set_bit_generator(spare)
        return state

    def release(state: tuple[Any, bytes]) -> None:
        set_bit_generator(state[0])
        gaussian[:] = state[1]

    return Generator(
        np.random.seed, hold, release, _memory(spare.ctypes.state_address, _TWISTER_BYTES).tobytes
    )


ON_CPU = _of_torch(torch.default_generator), _of_python(), _of_numpy()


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
