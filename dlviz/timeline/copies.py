"""Timing the copies of batches to the GPU, from CUDA events and without waiting for one."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from ..events import Copied


class CopyClock:
    """Reads the events of one stream. No event is reached before it is recorded, and one on an
    idle stream is reached at once, so the largest lag seen ties its clock to the host's.
    """

    def __init__(self) -> None:
        self.lag = -math.inf  # the host's clock less the stream's
        self._pending: deque[tuple[Copied, Any]] = deque()
        self._latest: Any = None
        self._now = 0.0

    def add(self, copy: Copied, batch: Any) -> None:
        """`batch` gets the times as its `copy`."""
        self._pending.append((copy, batch))
        self.read()

    def read(self) -> None:
        """Fill in the copies that have ended."""
        while self._pending and self._pending[0][0].ended.query():
            copy, batch = self._pending.popleft()
            if self._latest is not None:  # in short hops, since the result is a float32
                self._now += self._latest.elapsed_time(copy.began) / 1000
            self._latest, self.lag = copy.began, max(self.lag, copy.recorded - self._now)
            batch.copy = self._now, self._now + copy.began.elapsed_time(copy.ended) / 1000
