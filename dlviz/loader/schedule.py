"""Decides what is loaded when. A pure state machine: no clock, process or queue.

Events go in (`add`, `end`, `finished`, `take`) and tasks come out (`release`). Workers start
released tasks by priority, within the `allowance`. The loader and `simulate` drive this same code.

    read from the sampler -> admitted to the window -> ready -> taken by the training loop

Invariants:

1. Every batch has exactly one *finishing* task, which collates it and loads whichever samples
   its *parts* have not. It is released after all those parts have finished.
2. Every batch is taken exactly once, and in the order added if `in_order`.
3. At most `window` batches are admitted and not yet taken, and they are the oldest ones.
4. The oldest batch may always proceed, so there is no deadlock.

Parts serve twice. A sample that was slow before starts early, as a part of its own. And batches at
the ends of an epoch are cut into parts: the first so that it comes sooner, and the last ones so
that all workers finish together.
"""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .history import History

BATCHES_PER_WORKER = 64  # the window, unless prefetch_factor is given
LAST_PER_WORKER = 2  # batches that are cut up at the end of an epoch
MOST_PARTS = 8  # of each of those
PART_SECONDS = 0.004  # a part must be worth the messages that it costs
CUT_SECONDS = 0.001  # and a sample the two copies


class Task(NamedTuple):
    priority: float  # lowest first; batch n's own turn is n
    batch: int
    places: tuple[int, ...] = ()  # a part's samples; none for the finishing task
    early: bool = False


class Allowance(NamedTuple):
    """Checked as a task starts, because only loading reveals a batch's size."""

    room: float  # bytes
    slots: float  # one batch a worker is allowed whatever its size
    oldest: float  # tasks of this batch may start even without room
    most_early: float  # with this many early tasks running, any other task goes first

    def has_room(self, nbytes: float, started: int) -> bool:
        """The arguments count the tasks whose end the schedule has not yet been told."""
        return nbytes < self.room or started < self.slots


@dataclass
class _Batch:
    keys: Sequence[Any]
    in_parts: set[int] = field(default_factory=set)
    unfinished_parts: int = 0
    nbytes: int = 0
    share: float = 0.0  # of its samples, that finished parts hold
    admitted: bool = False


def window_size(workers: int, prefetch_factor: int | None) -> int:
    return workers * (prefetch_factor or BATCHES_PER_WORKER)


def most_tasks(workers: int, window: int) -> int:
    """Return how many tasks a schedule may have released and unfinished."""
    return window + workers * LAST_PER_WORKER * MOST_PARTS


class Schedule:
    def __init__(
        self,
        workers: int,
        window: int,
        budget: float,
        in_order: bool,
        history: History,
        divisible: bool,
    ) -> None:
        self.workers, self.window, self.budget, self.in_order = workers, window, budget, in_order
        self.history = history
        self.divisible = divisible  # whether a batch's samples can be loaded apart
        self._batches: OrderedDict[int, _Batch] = OrderedDict()  # all that are not yet taken
        self._unplanned: list[int] = []
        self._unadmitted: deque[int] = deque()
        self._ready: OrderedDict[int, None] = OrderedDict()
        self._due: list[Task] = []  # a heap
        self._early: deque[Task] = deque()  # by priority, beyond the window
        self._kept_back = self._released = self._held_bytes = self._added = 0
        self._slow_seconds = self._early_turn = self._shares = 0.0
        self._ended = self._has_opener = False
        self._sized = not history.is_empty

    # Events

    def wanted(self) -> int:
        """Return how many more batches to `add`. Looking past the window costs only indices."""
        if self._ended:
            return 0
        ahead = 1
        if self.divisible and self.history.slow:
            ahead += self.workers * BATCHES_PER_WORKER
        elif self._worth_cutting():
            ahead += self.workers * LAST_PER_WORKER
        count = self._open_window() + ahead - len(self._batches)
        return count if count > self._open_window() // 16 else 0  # each read has a fixed cost

    def add(self, number: int, keys: Sequence[Any]) -> None:
        """The sampler gave a batch. Numbers rise, with gaps after a resume."""
        self._batches[number] = _Batch(keys)
        self._unplanned.append(number)
        self._unadmitted.append(number)
        self._added += 1

    def end(self) -> None:
        """The sampler has no more."""
        self._ended = True

    def finished(
        self, task: Task, nbytes: int, places: Sequence[int], seconds: Sequence[float]
    ) -> None:
        """A task is done. It holds `nbytes`, and its samples at `places` took `seconds`."""
        batch = self._batches[task.batch]
        whole = len(places) == len(batch.keys)
        keys = batch.keys if whole else [batch.keys[place] for place in places]
        self.history.loaded(keys, seconds, early=task.early)
        self._released -= 1
        self._sized = True
        if task.places:
            batch.nbytes += nbytes
            self._held_bytes += nbytes
            batch.share += (share := len(task.places) / len(batch.keys))
            self._shares += share
            batch.unfinished_parts -= 1
            self._finish_if_possible(task.batch)
        else:
            self._held_bytes += nbytes - batch.nbytes  # its parts are let go
            self._shares -= batch.share
            batch.nbytes = nbytes
            self._ready[task.batch] = None

    def take(self) -> int | None:
        """Return a batch for the training loop, or None if it has to wait."""
        number = next(iter(self._batches if self.in_order else self._ready), None)
        if number is None or number not in self._ready:
            return None
        del self._ready[number]
        self._held_bytes -= self._batches.pop(number).nbytes
        return number

    # Decisions

    @property
    def is_done(self) -> bool:
        return self._ended and not self._batches

    @property
    def allowance(self) -> Allowance:
        oldest = next(iter(self._batches), -1)
        slots = self.workers - len(self._ready) - math.ceil(self._shares - 1e-6)
        return Allowance(
            self.budget - self._held_bytes, slots, oldest, self.workers - self._kept_back
        )

    def release(self) -> list[Task]:
        """Return the tasks that may now be queued."""
        self._plan_early_starts()
        while self._unadmitted and len(self._batches) - len(self._unadmitted) < self._open_window():
            self._admit(self._unadmitted.popleft())
        frontier = self._unadmitted[0] if self._unadmitted else math.inf
        while self._early and self._early[0].priority < frontier:
            heapq.heappush(self._due, self._early.popleft())
        count = min(len(self._due), most_tasks(self.workers, self.window) - self._released)
        self._released += count
        return [heapq.heappop(self._due) for _ in range(count)]

    def _open_window(self) -> int:
        return self.window if self._sized else self.workers

    def _admit(self, number: int) -> None:
        batch = self._batches[number]
        batch.admitted = True
        is_last = self._ended and len(self._unadmitted) < self.workers * LAST_PER_WORKER
        is_first = not (self._has_opener or batch.in_parts)
        self._has_opener |= is_first
        if (is_first or is_last) and self._worth_cutting():
            rest = [place for place in range(len(batch.keys)) if place not in batch.in_parts]
            worth = int(len(rest) * self.history.mean_seconds / PART_SECONDS)
            count = min(len(rest), MOST_PARTS, worth)
            for i in range(count if count > 1 else 0):
                places = rest[i * len(rest) // count : (i + 1) * len(rest) // count]
                heapq.heappush(self._due, self._part(Task(number, number, tuple(places))))
        self._finish_if_possible(number)

    def _worth_cutting(self) -> bool:
        return self.divisible and self.workers > 1 and self.history.mean_seconds >= CUT_SECONDS

    def _part(self, task: Task) -> Task:
        batch = self._batches[task.batch]
        batch.in_parts.update(task.places)
        batch.unfinished_parts += 1
        return task

    def _finish_if_possible(self, number: int) -> None:
        batch = self._batches[number]
        if batch.admitted and not batch.unfinished_parts:
            heapq.heappush(self._due, Task(number, number))

    def _plan_early_starts(self) -> None:
        """Give each known slow sample a turn that lets it arrive when its batch is due."""
        numbers, self._unplanned = self._unplanned, []
        if not (numbers and self.divisible and self.history.slow and self.workers > 1):
            return
        slow = [
            (number, place, seconds)
            for number in numbers
            for place, seconds in self.history.slow_places(self._batches[number].keys).items()
        ]
        self._slow_seconds += sum(seconds for *_, seconds in slow)
        for number, place, seconds in slow:
            lead, gap, self._kept_back = self._pace(len(self._batches[number].keys), seconds)
            turn = min(max(number - lead, self._early_turn + gap), number - 0.5)
            self._early_turn = max(self._early_turn, turn)
            self._early.append(self._part(Task(self._early_turn, number, (place,), early=True)))

    def _pace(self, batch_size: int, seconds: float) -> tuple[float, float, int]:
        """Return a slow sample's lead and gap, in batches, and how many workers to keep back.

        The lead is its head start, which covers its load even if batches go by well above their
        mean pace. The gap to the early start before keeps ordinary batches coming in between. And
        if the step is slow enough for hunger to cost time, some workers put ordinary work first.
        """
        ordinary, step = batch_size * self.history.typical_seconds, self.history.step_seconds
        slow = self._slow_seconds / self._added  # seconds of slow samples in the mean batch
        supply = (ordinary + slow) / self.workers  # seconds a batch, if the loop took no time
        pace = max(supply, step)
        lead = seconds / max(pace / 3, step / 1.25, ordinary / self.workers / 1.25) + self.workers
        spread = min(max(min(supply, step) / pace, 0.25), 0.8)
        feeders = min(max(round(ordinary / pace), 1), self.workers - 1) if step > supply / 2 else 0
        return lead, spread * seconds / slow, feeders
