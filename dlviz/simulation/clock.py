"""A discrete-event clock with a few cores. A process is a generator that yields what it does."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Generator
from typing import NamedTuple


class Work(NamedTuple):
    """What a process does next: compute, and then wait."""

    cpu: float  # seconds of computing, given free cores; and then
    wait: float = 0.0  # seconds of waiting, which need none
    threads: float = 1.0


Process = Generator["Work | deque[Process]", None, None]  # it sleeps in a deque until woken


class Clock:
    """Computing processes share the cores evenly.

    So all of them advance at one rate, and a single count, `_served`, says when each is done.
    """

    def __init__(self, cores: float) -> None:
        self.now = self._served = self._threads = 0.0
        self._cores, self._order = cores, itertools.count()
        self._waiting: list[tuple[float, int, Process]] = []
        self._computing: list[tuple[float, int, Process, Work]] = []

    def start(self, process: Process, delay: float = 0.0) -> None:
        heapq.heappush(self._waiting, (self.now + delay, next(self._order), process))

    def wake(self, sleepers: deque[Process], count: int = 1) -> None:
        for _ in range(min(count, len(sleepers))):
            self.start(sleepers.popleft())

    def run(self) -> None:
        """Go on until every process has ended or sleeps."""
        while self._waiting or self._computing:
            rate = min(1.0, self._cores / max(self._threads, 1.0))
            woken = self._waiting[0][0] if self._waiting else math.inf
            left = self._computing[0][0] - self._served if self._computing else math.inf
            computed = self.now + max(left, 0.0) / rate
            self._served += (min(woken, computed) - self.now) * rate
            self.now = min(woken, computed)
            if computed < woken:
                *_, process, work = heapq.heappop(self._computing)
                self._threads -= work.threads
                self.start(process, work.wait)
            else:
                self._resume(heapq.heappop(self._waiting)[2])

    def _resume(self, process: Process) -> None:
        action = next(process, None)
        if isinstance(action, deque):
            action.append(process)
        elif action is not None and action.cpu:
            self._threads += action.threads
            heapq.heappush(
                self._computing, (self._served + action.cpu, next(self._order), process, action)
            )
        elif action is not None:
            self.start(process, action.wait)
