"""Following a generator, to tell being drawn from apart from being seeded again."""

from __future__ import annotations

import pickle
import random
import zlib
from typing import Any

import numpy as np
import torch

from .._common.generators import state_of

MAX_WORDS = 2**20  # that one sample may draw, and still be followed: noise for a large image


class GeneratorWatch:
    """Remembers a generator's state, and later says whether it has gone on from there."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._start = generator, _snapshot(generator)
        self._pickled = pickle.dumps(self._start)
        self.start_hash = zlib.crc32(self._pickled)

    def was_drawn_from(self) -> bool | None:
        """Return None if it has not moved, and False if it was seeded again."""
        now = _snapshot(self._generator)
        if pickle.dumps(now) == self._pickled:
            return None
        if isinstance(self._generator, torch.Generator):
            return now[0] == self._start[0]
        first, second = _bits(now).random_raw(2)
        for count in 2048, MAX_WORDS:
            stream = _bits(self._start).random_raw(count)
            if (stream[1:][stream[:-1] == first] == second).any():
                return True
        return False


def _snapshot(generator: Any) -> Any:
    """Return a state: for torch with its seed, and for the others in NumPy's form."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed(), generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        *key, position = generator.getstate()[1]
        return {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return state_of(generator)


def _bits(state: dict[str, Any]) -> np.random.BitGenerator:
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return bits
