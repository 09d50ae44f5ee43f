"""Randomness that follows the sample, whichever process loads it."""

from __future__ import annotations

from typing import NamedTuple

from .._common.generators import mix, seed_globals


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

    def batch(self, number: int) -> None:
        seed_globals(self.offset + (2 * number + 1) * self.stride)
