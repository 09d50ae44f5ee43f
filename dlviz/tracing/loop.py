"""Timing the training loop: when it asks a loader for each batch, and when it gets it."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

import torch

from .._common import nesting
from ..evidence.files import SharedOffsets
from ..timeline.record import Timeline
from ..timeline.recorder import BatchLog, EpochLog, Recorder
from . import device

_stepping: weakref.WeakSet[EpochTimer] = weakref.WeakSet()  # timers whose loop is in a step


class LoaderTrace:
    """All that has been recorded of one loader."""

    def __init__(self, label: str = "") -> None:
        self.recorder, self.is_active = Recorder(), True
        self.clocks: list[device.DeviceClock] = []  # that have events left to read
        self.update(label=label)

    def update(self, **settings: Any) -> None:
        self.recorder.settings = dataclasses.replace(self.recorder.settings, **settings)

    def timeline(self) -> Timeline:
        for clock in list(self.clocks):
            clock.read(wait=True)
        return Timeline(self.recorder.tables())


class EpochTimer:
    """Times one epoch. It is made as the loader's iterator is."""

    def __init__(self, trace: LoaderTrace, dataset: Any = None, sampler: Any = None) -> None:
        self.trace, self.log = trace, EpochLog(trace.recorder, perf_counter())
        self.has_begun = False  # whether the loop has asked for a batch
        self._setup_seconds = self._step_cpu = self._away_cpu = 0.0
        self._batch: BatchLog | None = None  # that the loop is training on
        self._clock: device.DeviceClock | None = None
        self._thread, self._sampler = threading.get_ident(), sampler
        self._files = SharedOffsets(dataset if trace.recorder.settings.num_workers > 1 else None)

    def note_setup(self) -> None:
        """The iterator is still being made. That time counts as the first batch's wait."""
        if not self.has_begun:
            self._setup_seconds = perf_counter() - self.log.start

    def time_next(self, get_batch: Callable[[], Any]) -> Any:
        self.end_step()
        log, asked, cpu = self.log, perf_counter(), process_time()
        if not self.has_begun:  # a framework may make the iterator long before it uses it
            self.has_begun = True
            asked = log.start = log.stop = log.end = asked - self._setup_seconds
            epoch, log.no_grad = nesting.epoch_of(self._sampler), not torch.is_grad_enabled()
            log.sampler_epoch = -1 if epoch is None else epoch
        try:
            value = get_batch()
        except BaseException as error:
            log.finished |= isinstance(error, StopIteration)
            if asked <= log.end + 0.1:  # and not an exhausted iterator, asked again much later
                log.end = perf_counter()
            raise
        finally:
            log.shared_files += self._files.moved()
            self._interrupt_others(asked, cpu)
        self._step_cpu, self._thread = process_time(), threading.get_ident()
        self._batch = log.deliver(asked, perf_counter(), self._step_cpu - cpu)
        _stepping.add(self)
        if self._clock is None and (gpu := device.in_use()) is not None:
            self._clock = device.DeviceClock(log, gpu)
            self.trace.update(device=self._clock.name)
        self._mark(self._batch, is_end=False)
        return value

    def _interrupt_others(self, asked: float, cpu: float) -> None:
        """Take this wait out of other loaders' steps, with all since the first such wait."""
        for other in list(_stepping) if _stepping else ():
            if (batch := other._batch) and other._thread == threading.get_ident():
                is_first = not batch.away[0] > 0
                if is_first:
                    other._away_cpu = cpu
                batch.away = max(asked, batch.got) if is_first else batch.away[0], perf_counter()
                other._step_cpu += (now := process_time()) - other._away_cpu
                other._away_cpu = now

    def end_step(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            _stepping.discard(self)
            batch.step_cpu = max(process_time() - self._step_cpu, 0)
            self._mark(batch, is_end=True)
            batch.done = self.log.stop = self.log.end = perf_counter()

    def _mark(self, batch: BatchLog, *, is_end: bool) -> None:
        if self._clock is not None:
            clocks = self.trace.clocks
            for clock in clocks:
                clock.read()
            clocks[:] = [c for c in clocks if c is not self._clock and not c.is_read] + [
                self._clock
            ]
            self._clock.mark(batch, is_end=is_end)


class TimedIterator:
    """Wraps an iterator that reports its loads to the timer's log by itself."""

    def __init__(self, batches: Any, timer: EpochTimer) -> None:
        self._batches, self._timer = batches, timer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __iter__(self) -> TimedIterator:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        if not self._timer.trace.is_active:
            return next(self._batches)
        return self._timer.time_next(self._batches.__next__)


def end_steps(trace: LoaderTrace) -> None:
    """End a step after which the loop will not ask again."""
    for timer in list(_stepping):
        if timer.trace is trace:
            timer.end_step()
