"""Tracing one of torch's iterators in place. Only private API shows its tasks."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ..events import Delivered, Loaded, WorkerStarted
from ..timeline.tables import MAIN
from .fetcher import Channel, Tagged, TracedFetcher
from .loop import EpochTimer, LoaderTrace

# Modules whose iterators are known to hand what `_next_index` returns straight to a fetcher
KNOWN = "torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader"
UNKNOWN_ITERATOR = "This loader has its own way of fetching batches, which cannot be seen into."
STARTED_BEFORE = (
    "This loader's workers were started before the tracing began. Build the loader inside it."
)

_epoch_ids = itertools.count()


class StockTracer:
    """Joins the records from an iterator's workers with the batches that it delivers."""

    def __init__(self, iterator: Any, trace: LoaderTrace, is_new: bool) -> None:
        self.trace, self._channel = trace, _connect(iterator, trace, is_new)
        self._timers: dict[int, EpochTimer] = {}  # of this epoch and the one before
        self._started: set[int] = set()  # workers
        self.begin_epoch(iterator)

    def begin_epoch(self, iterator: Any) -> None:
        self._epoch, self._timer = (
            next(_epoch_ids),
            EpochTimer(self.trace, iterator._dataset, iterator._index_sampler),
        )
        self._timers = dict([*self._timers.items(), (self._epoch, self._timer)][-2:])
        self._numbers, self._latest = itertools.count(), 0
        self._workers: dict[int, int] = {}  # by batch, until it has left the iterator
        self._collated: set[int] = set()

    def tag(self, iterator: Any, keys: Any) -> Any:
        """The sampler has given a batch, which the iterator is about to hand to a worker."""
        self._timer.note_setup()
        self._note_workers(iterator)
        self._latest = iterator._send_idx if iterator._num_workers else next(self._numbers)
        return Tagged(self._epoch, self._latest, keys) if self._channel else keys

    def _note_workers(self, iterator: Any) -> None:
        """Workers that are threads do not know their own number, but the iterator does."""
        if task := getattr(iterator, "_task_info", {}).get(self._latest):
            self._workers[self._latest] = task[0]

    def time_next(self, iterator: Any, original: Callable[[Any], Any]) -> Any:
        def get_batch() -> Any:
            self._note_workers(iterator)
            try:
                batch = original(iterator)
            finally:
                self.collect()
                # A stream's task may also leave because its worker has no more to give.
                tasks = getattr(iterator, "_task_info", {})
                left = self._collated - tasks.keys()
                self._collated -= left
                self._workers = {n: id for n, id in self._workers.items() if n in tasks}
            if left:
                self._timer.log.observe(Delivered(min(left)))
            return batch

        return self._timer.time_next(get_batch)

    def collect(self) -> None:
        if self._channel is None:
            return
        for epoch, number, load, ready_at in self._channel.receive():
            if (timer := self._timers.get(epoch)) and timer.has_begun and self.trace.is_active:
                workers = self._workers if epoch == self._epoch else {}
                worker = workers.get(number, load.worker) if self._channel.has_workers else MAIN
                if worker != MAIN and worker not in self._started and ready_at > timer.log.start:
                    timer.log.observe(WorkerStarted(worker, timer.log.start, ready_at))
                self._started.add(worker)
                timer.log.observe(Loaded(number, load._replace(worker=worker)))
                if load.collation and epoch == self._epoch:
                    self._collated.add(number)


def _connect(iterator: Any, trace: LoaderTrace, is_new: bool) -> Channel | None:
    """Return the channel from an iterator's fetchers, or note why there can be none."""
    methods = (
        getattr(type(iterator), n, None) for n in ("_next_data", "_next_index", "_try_put_index")
    )
    if any(each and each.__module__ not in KNOWN for each in methods):
        trace.update(incomplete=UNKNOWN_ITERATOR)
        return None
    if not isinstance(iterator._collate_fn, Channel):
        if iterator._num_workers and not is_new:
            trace.update(incomplete=STARTED_BEFORE)
            return None
        iterator._collate_fn = Channel(iterator._collate_fn, iterator._num_workers > 0)
        if not is_new:
            iterator._dataset_fetcher = TracedFetcher(
                iterator._dataset_fetcher, iterator._collate_fn
            )
    return iterator._collate_fn
