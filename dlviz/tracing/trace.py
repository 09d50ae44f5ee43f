"""`trace` and `profile`: a copy of a loader that records what it and the training loop do."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from time import perf_counter, process_time
from typing import Any, ClassVar

from torch.utils.data import DataLoader, IterableDataset

from .._common import machine, nesting
from .._common.checks import number, whole_number
from ..loader.iterator import LoaderIterator
from ..loader.loader import UnorderedLoader
from ..timeline.record import Timeline
from ..timeline.recorder import BatchLog, EpochLog, Recorder
from ..timeline.tables import Settings
from . import device
from .stock import TracedDataset, TracedIterator


def trace(loader: DataLoader[Any]) -> TracedLoader:
    """Return a copy of a loader that yields the same batches, and records how they were loaded.

    Args:
        loader: Any `DataLoader` or subclass. It is not changed.

    Returns:
        A loader whose `.timeline` holds every epoch so far. It shares the dataset and sampler,
        and has workers of its own.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from dlviz import trace
        >>> loader = trace(DataLoader(range(4), batch_size=2))
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3]]
        >>> len(loader.timeline.slowest(10))
        4
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"Tracing needs a DataLoader, but got {type(loader).__name__}. "
            "Pass the loader itself, before any wrapping: DataLoader(dataset, ...)."
        )
    plain = loader._untraced() if isinstance(loader, TracedLoader) else copy.copy(loader)
    # The record lives on a class of its own, since frameworks rebuild a loader from its type.
    state = {"_recorder": Recorder(), "_logs": [], "_clocks": [], "_base": type(plain)}
    traced_class = type(type(plain).__name__, (TracedLoader, type(plain)), state)
    return _copy_as(traced_class, plain, _iterator=None)


def profile(
    loader: DataLoader[Any],
    *,
    step: Callable[[Any], object] | None = None,
    step_seconds: float = 0,
    max_batches: int | None = None,
) -> Timeline:
    """Run one epoch on a copy of a loader, and return its timeline.

    Args:
        loader: Any `DataLoader` or subclass.
        step: Your training step, which is called with each batch.
        step_seconds: How long to sleep after each batch, instead of a step.
        max_batches: Stop after this many batches.

    Returns:
        A `Timeline`, for `diagnose`, `gantt` or `simulate`.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from dlviz import profile
        >>> timeline = profile(DataLoader(range(8), batch_size=2), step=print, max_batches=2)
        tensor([0, 1])
        tensor([2, 3])
    """
    if step is not None and not callable(step):
        raise TypeError(f"step must be a function of a batch, but is {step!r}. Try step_seconds.")
    step_seconds = number("step_seconds", step_seconds)
    if max_batches is not None:
        max_batches = whole_number("max_batches", max_batches, 1)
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


def _copy_as(kind: type, loader: Any, **changes: Any) -> Any:
    clone: Any = object.__new__(kind)
    vars(clone).update(vars(loader), **changes)
    return clone


class TracedLoader(DataLoader[Any]):
    """What `trace` returns. It comes before the loader's own class, whose members all remain."""

    _recorder: ClassVar[Recorder]
    _logs: ClassVar[list[EpochLog]]  # holds the epoch that is being asked for a batch
    _clocks: ClassVar[list[device.DeviceClock]]
    _base: ClassVar[type]

    @property
    def timeline(self) -> Timeline:
        """The `Timeline` of every epoch so far."""
        while self._clocks:
            self._clocks[-1].read(wait=True)  # first, so that an interrupt loses nothing
            self._clocks.pop()
        return Timeline(self._recorder.tables())

    def __iter__(self) -> Any:
        return _TimedEpoch(self, super().__iter__)

    def _epoch(self, *, with_indices: bool) -> Iterator[Any]:
        """`UnorderedLoader` makes its iterators here."""

        def start() -> LoaderIterator:
            epoch = super(TracedLoader, self)._epoch(with_indices=with_indices)  # type: ignore[misc]
            epoch.observer = self._logs[-1]
            return epoch

        return _TimedEpoch(self, start) if with_indices else start()

    def _get_iterator(self) -> Any:
        """torch makes its iterators here: the only hook below a subclass's `__iter__`."""
        launched = perf_counter()
        shadow = _copy_as(self._base, self, **TracedDataset(self).attributes())
        return TracedIterator(shadow._get_iterator(), launched, self._logs)

    def _untraced(self) -> Any:
        return copy.copy(_copy_as(self._base, self, _iterator=None))

    def __reduce__(self) -> tuple[Any, ...]:
        return trace, (self._untraced(),)


class _TimedEpoch:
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

    def __iter__(self) -> _TimedEpoch:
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
    target = getattr(loader, "device", None) if isinstance(loader, UnorderedLoader) else None
    return Settings(
        loader="dlviz" if ours else "torch",
        num_workers=int(loader.num_workers),
        batch_size=size if type(size) is int else None,
        in_order=bool(loader.in_order),
        prefetch_factor=loader.prefetch_factor and int(loader.prefetch_factor),
        prefetch_bytes=loader.prefetch_bytes if ours else None,
        persistent_workers=bool(loader.persistent_workers),
        stream=stream,
        cores=machine.usable_cores(),
        rank=nesting.rank_and_world(sampler)[0],
        device=loader._recorder.settings.device,
        pin_memory=bool(loader.pin_memory),
        loader_device=str(target or ""),
    )
