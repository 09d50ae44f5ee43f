"""Timing inside torch's own workers, where they fetch and collate.

The training process tags each batch of indices. The worker's fetcher takes the tag off, and sends
it back with the timings by a side channel. So batches and datasets stay as they are.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import _DatasetKind  # private: it makes every worker's fetcher

from .._common import machine
from .._common.datasets import loads_whole_batches
from .._common.shared_file import SharedFile
from ..events import Load, Probe
from ..evidence.inspector import Inspector
from .patches import Patches


class Tagged(NamedTuple):
    """What the sampler gave, and which batch of which epoch that is."""

    epoch: int
    number: int
    keys: Any


class Record(NamedTuple):
    """What a fetcher sends back."""

    epoch: int
    number: int
    load: Load
    ready_at: float  # when the worker became ready


class Channel:
    """Takes the place of `collate_fn`, which reaches every worker, and carries records back.

    They go through a file, since a full pipe would block a worker. Reading empties it.
    """

    def __init__(self, collate_fn: Callable[[Any], Any], has_workers: bool) -> None:
        self.collate_fn, self._records = collate_fn, list[Record]()
        self.has_workers = has_workers
        self._file = SharedFile.create(machine.memory_folder()) if has_workers else None

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        FETCHERS.acquire()  # in a worker that was not forked, and for the rest of its life

    def __del__(self) -> None:
        if getattr(self, "_file", None):
            self._file.close()  # type: ignore[union-attr]

    def send(self, record: Record) -> None:
        if self._file is None:
            return self._records.append(record)
        data = pickle.dumps(record)
        with contextlib.suppress(OSError), self._file.locked():  # a full disk must not end the run
            self._file.file.seek(0, os.SEEK_END)
            self._file.file.write(data)

    def receive(self) -> list[Record]:
        records, self._records = self._records, []
        if self._file is not None:
            with self._file.locked(), self._file.reopen() as file:
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    while True:
                        records.append(pickle.load(file))
                file.truncate(0)
        return records


class TracedFetcher:
    """Stands in front of one of torch's fetchers, whose attributes others read and set."""

    def __init__(self, fetcher: Any, channel: Channel) -> None:
        vars(self).update(_fetcher=fetcher, _channel=channel, _ready_at=perf_counter())
        vars(self).update(_positions=itertools.count(), _inspector=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher, name, value)

    def fetch(self, index: Any) -> Any:
        if not isinstance(index, Tagged):
            return self._fetcher.fetch(index)
        own = vars(self._fetcher)
        if self._inspector is None:  # torch makes a new fetcher for each epoch
            options = {"is_stream": "dataset_iter" in own, "in_worker": self._channel.has_workers}
            vars(self)["_inspector"] = Inspector(own["dataset"], **options, with_globals=True)
        probe = Probe(self._inspector)
        timed: dict[str, Any] = {"collate_fn": partial(probe.collate, own["collate_fn"])}
        if "dataset_iter" in own:
            timed["dataset_iter"] = _TimedStream(own["dataset_iter"], probe, self._positions)
        else:
            timed["dataset"] = _TimedDataset(own["dataset"], probe)
        originals = {name: own[name] for name in timed}
        own.update(timed)
        try:
            with probe:
                return self._fetcher.fetch(index.keys)
        finally:
            own.update(originals)
            if probe.keys or probe.collation:
                load = probe.finish(own["dataset"])
                self._channel.send(Record(index.epoch, index.number, load, self._ready_at))


class _TimedDataset:
    """Times each call to a dataset with indices."""

    def __init__(self, dataset: Any, probe: Probe) -> None:
        self._dataset, self._probe = dataset, probe

    def __getitem__(self, key: Any) -> Any:
        return self._probe.load(self._dataset.__getitem__, key)

    def __getitems__(self, keys: Any) -> Any:
        if loads_whole_batches(self._dataset):
            return self._probe.load_many(self._dataset.__getitems__, keys)
        load, get = self._probe.load, partial(operator.getitem, self._dataset)
        return [load(get, key) for key in keys]


class _TimedStream:
    """Times each item of a stream. Its key is its position in this worker's stream."""

    def __init__(self, items: Iterator[Any], probe: Probe, positions: Iterator[int]) -> None:
        self._items, self._probe, self._positions = items, probe, positions

    def __next__(self) -> Any:
        try:
            return self._probe.load(lambda _: next(self._items), next(self._positions))
        except StopIteration:
            self._probe.forget_last()
            raise


def _create_fetcher(
    original: Any, kind: Any, dataset: Any, batched: Any, collate_fn: Any, *rest: Any
) -> Any:
    if not isinstance(collate_fn, Channel):
        return original(kind, dataset, batched, collate_fn, *rest)
    return TracedFetcher(original(kind, dataset, batched, collate_fn.collate_fn, *rest), collate_fn)


FETCHERS = Patches({(_DatasetKind, "create_fetcher"): _create_fetcher})
