"""`trace` and `profile`: a copy of a loader that records what it and the training loop do."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
import numbers
import time
from collections.abc import Callable, Iterator
from time import perf_counter, process_time
from typing import Any, ClassVar

from torch.utils.data import DataLoader, IterableDataset

from .._common import machine, nesting
from ..loader.epoch import Epoch
from ..loader.loader import UnorderedLoader
from ..timeline.record import Timeline
from ..timeline.recorder import BatchLog, EpochLog, Recorder
from ..timeline.tables import Settings
from . import device
from .stock import Opener, StandIn


def trace(loader: DataLoader[Any]) -> Any:
    """Return a copy of `loader` that yields the same batches, and records them in `.timeline`.

    The copy shares the dataset and sampler, and has workers of its own.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"Tracing needs a DataLoader, but got {type(loader).__name__}. "
            "Pass the loader itself, before any wrapping: DataLoader(dataset, ...)."
        )
    plain = loader._untraced() if isinstance(loader, _Traced) else copy.copy(loader)
    # The record lives on a class of its own, since frameworks rebuild a loader from its type.
    state = {"_recorder": Recorder(), "_logs": [], "_clocks": [], "_base": type(plain)}
    return _as(type(type(plain).__name__, (_Traced, type(plain)), state), plain, _iterator=None)


def profile(
    loader: DataLoader[Any],
    *,
    step: Callable[[Any], object] | None = None,
    step_seconds: float = 0,
    max_batches: int | None = None,
) -> Timeline:
    """Run one epoch on a copy of `loader`, and return its timeline.

    Args:
        step: Your training step, which is called with each batch.
        step_seconds: How long to sleep after each batch, in place of a step.
        max_batches: Stop after this many.
    """
    if step is not None and not callable(step):
        raise TypeError(f"step must be a function of a batch, but is {step!r}. Try step_seconds.")
    if not (isinstance(step_seconds, numbers.Real) and 0 <= float(step_seconds) < math.inf):
        raise ValueError(f"step_seconds must be 0 or more seconds, but is {step_seconds!r}.")
    if max_batches is not None and not (
        isinstance(max_batches, numbers.Integral) and max_batches > 0
    ):
        raise ValueError(f"max_batches must be 1 or more, or None, but is {max_batches!r}.")
    traced = trace(loader)
    with contextlib.closing(iter(traced)) as batches:
        try:
            for batch in itertools.islice(batches, max_batches):
                if step is not None:
                    step(batch)
                if step_seconds:
                    time.sleep(step_seconds)
            batches.end_step()
        finally:  # a traceback would keep persistent workers alive
            traced._iterator = None
            if isinstance(traced, UnorderedLoader):
                traced.close()
    return traced.timeline


def _as(kind: type, loader: Any, **changes: Any) -> Any:
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(loader), **changes)
    return twin


class _Traced:
    """Goes in front of the loader's own class."""

    _recorder: ClassVar[Recorder]
    _logs: ClassVar[list[EpochLog]]  # holds the epoch that is being asked for a batch
    _clocks: ClassVar[list[device.DeviceClock]]
    _base: ClassVar[type]

    @property
    def timeline(self) -> Timeline:
        """Every epoch so far."""
        while self._clocks:
            self._clocks[-1].read(wait=True)
            self._clocks.pop()
        return Timeline(self._recorder.tables())

    def __iter__(self) -> Iterator[Any]:
        return _Watched(self, super().__iter__)  # type: ignore[misc]

    def _epoch(self, *, with_indices: bool) -> Iterator[Any]:
        """`UnorderedLoader` makes its iterators here."""

        def start() -> Epoch:
            epoch = super(_Traced, self)._epoch(with_indices=with_indices)  # type: ignore[misc]
            epoch.observe = self._logs[-1].observe
            return epoch

        return _Watched(self, start) if with_indices else start()

    def _get_iterator(self) -> Opener:
        """And torch here. It is private, but the only place beneath a subclass's `__iter__`."""
        launched = perf_counter()
        shadow = _as(self._base, self, **StandIn(self).attributes())  # type: ignore[arg-type]
        return Opener(shadow._get_iterator(), launched, self._logs)

    def _untraced(self) -> Any:
        return copy.copy(_as(self._base, self, _iterator=None))

    def __reduce__(self) -> tuple[Any, ...]:
        return trace, (self._untraced(),)


class _Watched:
    """Notes when the training loop asks for each batch, and when it gets it."""

    def __init__(self, loader: Any, start: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._log = loader, EpochLog(loader._recorder, perf_counter())
        self._stepping: BatchLog | None = None
        self._clock: device.DeviceClock | None = None
        self._cpu = 0.0
        loader._recorder.settings = _settings(loader)
        loader._logs[:] = [self._log]
        self._batches = start()
        self._waited = perf_counter() - self._log.start  # goes on the first batch's wait

    def __iter__(self) -> _Watched:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __next__(self) -> Any:
        self.end_step()
        log, asked, cpu = self._log, perf_counter() - self._waited, process_time()
        self._loader._logs[0], self._waited = log, 0.0
        try:
            value = next(self._batches)
        except BaseException:
            if asked <= log.end + 0.1:  # and not an exhausted iterator, asked again much later
                log.end = perf_counter()
            raise
        self._cpu = process_time()
        self._stepping = log.deliver(asked, perf_counter(), self._cpu - cpu)
        if self._clock is None and (gpu := device.in_use()) is not None:
            self._clock, recorder = device.DeviceClock(log, gpu), self._loader._recorder
            recorder.settings = dataclasses.replace(recorder.settings, device=self._clock.name)
        self._mark(self._stepping, is_end=False)
        return value

    def end_step(self) -> None:
        batch, self._stepping = self._stepping, None
        if batch is not None:
            batch.step_cpu = process_time() - self._cpu
            self._mark(batch, is_end=True)
            batch.done = self._log.stop = self._log.end = perf_counter()

    def _mark(self, batch: BatchLog, *, is_end: bool) -> None:
        if self._clock is None:
            return
        clocks = self._loader._clocks
        for clock in clocks:
            clock.read()
        clocks[:] = [c for c in clocks if c is not self._clock and not c.is_read] + [self._clock]
        self._clock.mark(batch, is_end=is_end)

    def close(self) -> None:
        self._batches = iter(())


def _settings(loader: Any) -> Settings:
    stream = isinstance(loader.dataset, IterableDataset)
    ours = isinstance(loader, UnorderedLoader) and not stream
    sampler = nesting.sampler_of(loader)
    size = 1 if loader.batch_sampler is None else getattr(sampler, "batch_size", None)
    return Settings(
        loader="dlviz" if ours else "torch",
        num_workers=int(loader.num_workers),
        batch_size=size if type(size) is int else None,
        in_order=bool(loader.in_order),
        prefetch_factor=loader.prefetch_factor and int(loader.prefetch_factor),
        prefetch_bytes=loader.prefetch_bytes or machine.default_budget() if ours else None,
        persistent_workers=bool(loader.persistent_workers),
        stream=stream,
        cores=machine.usable_cores(),
        rank=nesting.rank_and_world(sampler)[0],
        device=loader._recorder.settings.device,
    )
