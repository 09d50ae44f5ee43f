"""Times torch's own iterator, by wrapping the dataset, `collate_fn` and `worker_init_fn`.

Each batch comes back with its timings, which are removed before the user sees it.
"""

from __future__ import annotations

import functools
import itertools
import operator
import pickle
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, get_worker_info

from .._common.datasets import loads_whole_batches
from ..events import Delivered, Loaded, Probe, WorkerStarted
from ..timeline.recorder import EpochLog


class TimedBatch(NamedTuple):
    """What a worker sends. torch pins the tensors in a named tuple, and leaves bytes alone."""

    batch: Any
    timings: bytes


class TracedDataset:
    """Wraps a dataset, `collate_fn` and `worker_init_fn`, and times each call to them."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._probe = loader.dataset, Probe()
        self._collate_fn, self._init_fn = loader.collate_fn, loader.worker_init_fn
        self._started: float | None = None

    def attributes(self) -> dict[str, Any]:
        """Return what to replace in a copy of the loader."""
        is_pipe = isinstance(self._dataset, (IterDataPipe, MapDataPipe))  # torch looks inside those
        dataset = self._dataset if is_pipe else self
        return {"dataset": dataset, "collate_fn": self._collate, "worker_init_fn": self._init}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return self._probe.load(self._dataset.__getitem__, key)

    def __getitems__(self, keys: Any) -> Any:
        if loads_whole_batches(self._dataset):
            return self._probe.load_many(self._dataset.__getitems__, keys)  # type: ignore[attr-defined]
        load, get = self._probe.load, functools.partial(operator.getitem, self._dataset)
        return [load(get, key) for key in keys]

    def __iter__(self) -> Iterator[Any]:
        return _TracedStream(self, iter(self._dataset))

    def _init(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init_fn is not None:
            self._init_fn(worker)
        self._started = perf_counter()

    def _collate(self, samples: Any) -> TimedBatch:
        probe, self._probe = self._probe, Probe()
        batch = probe.collate(self._collate_fn, samples)
        started, self._started = self._started, None
        return TimedBatch(batch, pickle.dumps((probe.finish(self._dataset), started)))


class _TracedStream:
    """Times a stream's items, keyed by position. A generator would end at the first error."""

    def __init__(self, dataset: TracedDataset, items: Iterator[Any]) -> None:
        self._dataset, self._items, self._positions = dataset, items, itertools.count()

    def __iter__(self) -> _TracedStream:
        return self

    def __next__(self) -> Any:
        probe = self._dataset._probe
        try:
            return probe.load(lambda _: next(self._items), next(self._positions))
        except StopIteration:
            probe.forget_last()
            raise


class TracedIterator:
    """Wraps torch's iterator, records each batch's timings, and yields the batch alone."""

    def __init__(self, iterator: Any, launched: float, logs: list[EpochLog]) -> None:
        # The last of `logs` is the epoch that the training loop is asking for.
        self._inner, self._launched, self._logs = iterator, launched, logs
        self._numbers = itertools.count()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        """torch calls this for each new epoch of persistent workers."""
        self._numbers = itertools.count()
        self._inner._reset(*args, **kwargs)

    def __iter__(self) -> TracedIterator:
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __next__(self) -> Any:
        batch, timings = next(self._inner)
        load, started = pickle.loads(timings)
        log, number = self._logs[-1], next(self._numbers)
        if started is not None and started > log.start:
            log.observe(WorkerStarted(load.worker, max(self._launched, log.start), started))
        log.observe(Loaded(number, load, False))
        log.observe(Delivered(number))
        return batch
