"""Seeding the global generators of torch, `random` and NumPy, and putting them back."""

from __future__ import annotations

import hashlib
import random
from typing import Any

import numpy as np
import torch

MASK = 2**64 - 1
seed_torch = torch.default_generator.manual_seed  # torch.manual_seed is 50 times slower


def seed_globals(seed: int) -> None:
    seed_torch(seed & MASK)
    random.seed(seed & MASK)
    np.random.seed((seed ^ 0x9E37_79B9) & 0xFFFF_FFFF)  # torch's seed would give torch's stream


def mix(*parts: object) -> int:
    """Return a 63-bit seed that depends on every part, the same on every machine."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def global_states() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)


def restore_globals(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


class PrivateGlobals:
    """Inside `with`, the global generators continue a stream of their own."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._inner: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._outer = global_states()
        if self._inner is None:
            seed_globals(self._seed)
        else:
            restore_globals(self._inner)

    def __exit__(self, *_: object) -> None:
        self._inner = global_states()
        restore_globals(self._outer)
