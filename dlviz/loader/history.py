"""What the loader has learnt about its samples' costs and the training loop's pace."""

from __future__ import annotations

import operator
import statistics
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from ..events import SLOW_SECONDS, slow_threshold


class History:
    """Takes memory for each slow sample, and none for the others."""

    def __init__(self) -> None:
        self.slow: dict[Hashable, float] = {}
        self._medians: deque[float] = deque(maxlen=31)  # of recent tasks
        self._steps: deque[float] = deque(maxlen=15)
        self._count = self._seconds = 0.0  # of recent samples, the older ones fading

    @property
    def is_empty(self) -> bool:
        return not self._medians

    @property
    def typical_seconds(self) -> float:
        return statistics.median_low(self._medians) if self._medians else 0.0

    @property
    def mean_seconds(self) -> float:
        return self._seconds / self._count if self._count else 0.0

    @property
    def step_seconds(self) -> float:
        return statistics.median_low(self._steps) if self._steps else 0.0

    def stepped(self, seconds: float) -> None:
        self._steps.append(seconds)

    def loaded(self, keys: Sequence[Any], seconds: Sequence[float], *, early: bool) -> None:
        if not seconds:
            return
        self._count = 0.99 * self._count + len(seconds)
        self._seconds = 0.99 * self._seconds + sum(seconds)
        if not early:  # early samples were picked for being slow, so they are not typical
            self._medians.append(statistics.median_low(seconds[:15]))
        if max(seconds) >= SLOW_SECONDS or self.slow_places(keys):
            threshold = slow_threshold(self.typical_seconds)
            for key, cost in zip(map(_hashable, keys), seconds, strict=True):
                if cost >= threshold and key is not None:
                    self.slow[key] = cost
                else:
                    self.slow.pop(key, None)

    def slow_places(self, keys: Sequence[Any]) -> dict[int, float]:
        """Return the seconds that each slow sample among `keys` took last time, by place."""
        if not self.slow or not keys or (type(keys[0]) is int and self._misses(keys)):
            return {}
        names = enumerate(map(_hashable, keys))
        return {place: self.slow[key] for place, key in names if key in self.slow}

    def _misses(self, keys: Sequence[Any]) -> bool:
        try:
            return self.slow.keys().isdisjoint(keys)
        except TypeError:
            return False


def _hashable(key: Any) -> Hashable:
    """Return a key that will equal itself next epoch (a tensor does not), or None."""
    try:
        return operator.index(key)
    except TypeError:
        return (
            key if isinstance(key, (str, bytes)) else repr(key) if isinstance(key, tuple) else None
        )
