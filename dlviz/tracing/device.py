"""Timing each training step on the GPU, with CUDA events and without ever waiting for one."""

from __future__ import annotations

from collections import deque
from time import perf_counter
from typing import Any

import torch

from ..timeline.recorder import BatchLog, EpochLog


def in_use() -> int | None:
    """Return the GPU that holds this process's tensors, without opening a context on any."""
    if not torch.cuda.is_initialized():
        return None
    choices = torch.cuda.current_device(), *range(torch.cuda.device_count())
    return next((each for each in choices if torch.cuda.memory_reserved(each)), None)


class DeviceClock:
    """Marks the current stream as each step begins and ends.

    Events give only the time between them. But none is reached before it is recorded, and one on
    an idle stream is reached at once, so the largest lag seen ties the two clocks together.
    """

    def __init__(self, log: EpochLog, device: int) -> None:
        self.device = device
        self.name = torch.cuda.get_device_name(self.device)
        self._log = log
        self._marks: deque[tuple[Any, float, BatchLog, bool]] = deque()
        self._latest: Any = None
        self._now = self._began = 0.0

    def mark(self, batch: BatchLog, *, is_end: bool) -> None:
        event, recorded = torch.cuda.Event(enable_timing=True), perf_counter()
        event.record(torch.cuda.current_stream(self.device))
        self._marks.append((event, recorded, batch, is_end))

    def read(self, *, wait: bool = False) -> None:
        """Fill in the steps that the GPU has finished."""
        while self._marks and (wait or self._marks[0][0].query()):
            event, recorded, batch, is_end = self._marks.popleft()
            event.synchronize()  # returns at once unless `wait`
            if self._latest is not None:  # in short hops, since the result is a float32
                self._now += self._latest.elapsed_time(event) / 1000
            self._latest = event
            self._log.device_lag = max(self._log.device_lag, recorded - self._now)
            if is_end:
                batch.device = self._began, self._now
            else:
                self._began = self._now

    @property
    def is_read(self) -> bool:
        return not self._marks
