"""Drives a `Schedule` with a `Pool`, and deals with the tasks that a worker takes to its grave."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from .. import events
from .._common import datasets, machine
from .._common.generators import PrivateGlobals, mix
from . import internals, pinning
from .failure import Failure, add_note
from .fetch import WHOLE, Batch, Fetcher, Job
from .order import Order
from .pool import Finished, Lost, Pool, Started
from .schedule import Schedule, Task
from .transport import Parcel

MOST_DEATHS = 3  # on one sample, before it counts as failed

# Is told ("start", worker, start, end), ("load", number, load, early) and ("deliver", number).
Observer = Callable[..., None]


@dataclass
class Loaded:
    """A batch on its way to the training loop."""

    batch: Batch
    value: Any = None
    failures: dict[int, Failure] = field(default_factory=dict)
    parts: list[Parcel] = field(default_factory=list)
    tickets: list[int] = field(default_factory=list)  # that hold memory for it
    is_split: bool = False
    deaths: Counter[int] = field(default_factory=Counter)  # by place


class InProcess:
    """Stands in for a `Run` when `num_workers=0`."""

    def __init__(
        self,
        order: Order,
        fetcher: Fetcher,
        job: Callable[[Batch], Job],
        pin: bool,
        observe: Observer | None,
    ) -> None:
        self._order, self._fetcher, self._job = order, fetcher, job
        self._pin, self._observe = pin, observe

    def next(self) -> Loaded | None:
        for batch in self._order.read(1):
            job = self._job(batch)
            with PrivateGlobals(mix(job.seeds, batch.number)):
                result = self._fetcher.fetch(job, {})
            if self._observe and result.load:
                self._observe(events.Loaded(batch.number, result.load, False))
            value = internals.pin(result.value) if self._pin else result.value
            return Loaded(batch, value, result.failures)
        return None

    def close(self) -> None:
        pass


class Run:
    def __init__(
        self,
        order: Order,
        schedule: Schedule,
        pool: Pool,
        job: Callable[[Batch], Job],
        pin: bool,
        timeout: float,
        observe: Observer | None,
        on_spill: Callable[[], None],
    ) -> None:
        self._order, self._schedule, self.pool, self._job = order, schedule, pool, job
        self._timeout, self._observe, self._on_spill = timeout, observe, on_spill
        self._pinner = pinning.start_thread() if pin else None
        self._batches: dict[int, Loaded] = {}
        self._tasks: dict[int, Task] = {}  # by ticket
        self._left: float | None = None  # when the training loop got its last batch

    def next(self) -> Loaded | None:
        """Wait for the next batch. Return None if there are no more."""
        asked = time.perf_counter()
        if self._left is None:
            self._begin()
        else:
            self._schedule.history.stepped(asked - self._left)
        if self._schedule.is_done:
            return None
        asked = self.pool.clock.now()
        self._poll(wait=False)
        while (number := self._schedule.take()) is None:
            self._top_up()
            self._wait(asked)
        self._top_up()
        while self._schedule.is_done and self.pool.is_starting:  # it may have an error to report
            self._wait(asked)
        loaded = self._open(self._batches.pop(number))
        self._left = time.perf_counter()
        return loaded

    def close(self) -> None:
        """Leave the pool fit for another run."""
        if self._pinner:
            self._pinner.shutdown(cancel_futures=True)
        if self.pool.is_open:
            self.pool.withdraw()
            for loaded in self._batches.values():
                self._free(loaded)
        self._batches.clear()

    @machine.garbage_collection_put_off()
    def _begin(self) -> None:
        self._top_up()
        while not self._schedule.is_done and self.pool.start_one():
            self._poll(wait=False, refill=False)  # forking is slow, so feed the first meanwhile
            self._top_up()

    @machine.garbage_collection_put_off()
    def _top_up(self) -> None:
        for batch in self._order.read(self._schedule.wanted()):
            self._batches[batch.number] = Loaded(batch)
            self._schedule.add(batch.number, batch.keys)
        if self._order.is_exhausted:
            self._schedule.end()
        tasks, lot = self._schedule.release(), 4 * self._schedule.workers
        for first in range(0, len(tasks) or 1, lot):  # workers start while the rest is pickled
            self._post(tasks[first : first + lot])

    def _post(self, tasks: list[Task]) -> None:
        jobs = []
        for task in tasks:
            loaded = self._batches[task.batch]
            loaded.is_split |= bool(task.places)
            job = self._job(loaded.batch)._replace(
                places=task.places,
                parts=() if task.places else loaded.parts,
                failed=tuple(loaded.failures),
                one_by_one=loaded.deaths[WHOLE] >= MOST_DEATHS,
            )
            jobs.append((task, job))
        self._tasks.update(zip(self.pool.post(jobs, self._schedule.allowance), tasks, strict=True))

    def _wait(self, asked: float) -> None:
        if self._timeout and self.pool.clock.now() - asked > self._timeout:
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout} seconds. {self._whereabouts()}"
            )
        try:
            self._poll(wait=True)
        except KeyboardInterrupt as interrupt:
            if whereabouts := self._whereabouts():
                add_note(interrupt, whereabouts)
            raise

    def _whereabouts(self) -> str:
        """End the workers, and say which sample was the oldest in hand, and where it is stuck."""
        running = sorted(self.pool.running().items())
        stacks = self.pool.stop_workers()
        for ticket, (worker, place) in sorted(running, key=lambda each: each[1][0] not in stacks):
            if ticket in self._tasks:
                what = self._name(self._batches[self._tasks[ticket].batch], place)
                return f"Worker {worker} was loading {what}{_at(stacks.get(worker, ''))}"
        return ""

    def _name(self, loaded: Loaded, place: int) -> str:
        keys = loaded.batch.keys
        return datasets.describe(
            self.pool.setup.fetcher.dataset, list(keys) if place == WHOLE else [keys[place]]
        )

    def _poll(self, *, wait: bool, refill: bool = True) -> None:
        while refill and self.pool.start_one():  # in place of one that died
            pass
        for event in self.pool.poll(wait=wait):
            if isinstance(event, Finished):
                self._finished(event)
            elif isinstance(event, Lost):
                self._lost(event)
            elif isinstance(event, Started) and self._observe:
                self._observe(events.WorkerStarted(*event))

    def _finished(self, event: Finished) -> None:
        ticket, result, spilled = event
        if (task := self._tasks.pop(ticket, None)) is None:  # of an abandoned epoch
            self.pool.heap.free(ticket)
            return
        loaded, parcel = self._batches[task.batch], result.value
        loaded.failures |= result.failures
        if not task.places:
            self._free(loaded)
            loaded.value = parcel
        elif parcel:
            loaded.parts.append(parcel)
        else:
            self._schedule.divisible = False
        loaded.tickets.append(ticket)
        self._schedule.finished(task, parcel.nbytes if parcel else 0, result.places, result.seconds)
        if self._pinner and loaded.value:
            buffers = self.pool.heap.hand_out(parcel.regions)
            loaded.value = self._pinner.submit(lambda: internals.pin(parcel.open(buffers)))
            self._free(loaded)
        if self._observe and result.load:
            self._observe(events.Loaded(task.batch, result.load, task.early))
        if spilled:
            self._on_spill()

    def _lost(self, event: Lost) -> None:
        task = self._tasks.pop(event.ticket or 0, None)
        if task is None:
            if not event.stuck:
                warnings.warn(
                    f"Worker {event.worker} {event.how}, and is replaced.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return
        loaded, place, fetcher = self._batches[task.batch], event.place, self.pool.setup.fetcher
        what = self._name(loaded, place)
        loaded.deaths[place] += MOST_DEATHS if event.stuck else 1
        # A whole `__getitems__` call gets a second round, in which its keys are tried one by one.
        rounds = 2 if place == WHOLE and not fetcher.divisible else 1
        if loaded.deaths[place] >= rounds * MOST_DEATHS:
            error: Exception = (
                TimeoutError(
                    f"Loading {what} took longer than sample_timeout={fetcher.timeout:g} allows, "
                    f"and was stuck{_at(event.how)}"
                )
                if event.stuck
                else RuntimeError(
                    f"Loading {what} killed its worker {MOST_DEATHS} times. The last one "
                    f"{event.how}."
                )
            )
            loaded.failures[place] = Failure(error)
        elif not event.stuck:
            warnings.warn(
                f"Worker {event.worker} {event.how} while on {what}. It is replaced, and the batch "
                "is loaded again.",
                RuntimeWarning,
                stacklevel=2,
            )
        if WHOLE in loaded.failures:
            self._schedule.finished(task, 0, (), ())
        else:
            self._post([task])

    def _open(self, loaded: Loaded) -> Loaded:
        try:
            if isinstance(loaded.value, Future):
                loaded.value = loaded.value.result()
            elif loaded.value:
                loaded.value = loaded.value.open(self.pool.heap.hand_out(loaded.value.regions))
        except Exception as error:
            loaded.failures[WHOLE] = Failure(error, "receiving the batch of")
        self._free(loaded)
        return loaded

    def _free(self, loaded: Loaded) -> None:
        loaded.parts = []
        while loaded.tickets:
            self.pool.heap.free(loaded.tickets.pop())


def _at(stack: str) -> str:
    return f" here (innermost call first):\n{stack}" if stack else "."
