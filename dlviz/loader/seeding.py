"""Randomness that follows the sample, whichever process loads it."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..samplers.randomness import MASK, mix, seed_globals, seed_torch

TINY_SECONDS, FEWEST_SAMPLES, WATCHED_SAMPLES = 5e-5, 16, 64


class Seeds(NamedTuple):
    """One epoch's seeds on one rank.

    torch and NumPy use only 32 bits of a seed, so hashed seeds would collide within a large epoch.
    Steps of an odd stride do not.
    """

    offset: int
    stride: int

    @classmethod
    def of(cls, base: int, epoch: int, rank: int) -> Seeds:
        return cls(mix("offset", base, epoch, rank), mix("stride", base, epoch, rank) | 1)

    def sample(self, place: int) -> None:
        seed_globals(self.offset + 2 * place * self.stride)

    def sample_for_torch(self, place: int) -> None:
        seed_torch((self.offset + 2 * place * self.stride) & MASK)

    def batch(self, number: int) -> None:
        seed_globals(self.offset + (2 * number + 1) * self.stride)


class Thrift:
    """Saves seeding `random` and NumPy, which costs more than a tiny sample, if nothing draws.

    Tiny samples are first watched one by one. If none draws, whole tasks run unseeded, and are
    checked afterwards. Should one have drawn after all, it runs again, and so ends the thrift.
    """

    def __init__(self) -> None:
        self.has_drawn, self._is_tiny, self._watched = False, False, 0

    def timed(self, seconds: Sequence[float]) -> None:
        self._is_tiny = len(seconds) >= FEWEST_SAMPLES and min(seconds[-8:]) < TINY_SECONDS

    @property
    def should_watch(self) -> bool:
        return self._is_tiny and not self.has_drawn and self._watched < WATCHED_SAMPLES

    @property
    def may_skip(self) -> bool:
        return self._is_tiny and not self.has_drawn and self._watched >= WATCHED_SAMPLES

    def watch(self, get: Callable[[Any], Any], key: Any) -> Any:
        self._watched += 1
        return self.checking(get, key) if self.should_watch else get(key)

    def checking(self, load: Callable[..., Any], *args: Any) -> Any:
        before = _states()
        try:
            return load(*args)
        finally:
            self.has_drawn |= _states() != before


def _states() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state(legacy=False)
    words = [np.asarray(each).tobytes() for each in numpy["state"].values()]
    return random.getstate(), words, numpy["has_gauss"]
