"""Decides what is loaded when. It is pure: no clock, process or lock.

The loader and `simulate` both drive this code. `Scheduler` turns batches into tasks, and
`TaskTable` holds those and says which one starts next.

    added from the sampler -> admitted to the window -> ready -> taken by the training loop

Invariants:

1. Every batch has exactly one *final* task, which collates it and loads whichever samples its
   *parts* have not. It is released after all those parts have finished.
2. Every batch is taken exactly once, and in the order added if `in_order`.
3. At most `window` batches are admitted and not yet taken, and they are the oldest ones.
4. The oldest batch may always proceed, so there is no deadlock.

Parts have two uses. A sample that was slow before starts early, as a part of its own. And batches
at the ends of an epoch are split: the first ones so that they come sooner, and the last so that all
workers finish together.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .stats import LoadStats

BATCHES_PER_WORKER = 64  # the default window: enough to work on behind a sample 500 times slower
LAST_PER_WORKER = 2  # the most batches that are split at the end of an epoch
END_PARTS = 8  # of each of those
MIN_PART_SECONDS = 0.004  # a part must be worth the messages that it costs
MIN_SPLIT_SECONDS = 0.001  # splitting faster samples costs more, in copies, than it saves
SPLIT_SECONDS_PER_BYTE = 4e-9  # likewise: ten times what two copies at 5 GB/s take
EARLY_SPACING = 0.4  # of the mean gap between slow samples; tuned in the simulator


class Task(NamedTuple):
    """A whole batch or a part of one, for one worker."""

    priority: float  # lowest first; an ordinary task's is its batch's number
    batch: int
    positions: tuple[int, ...] = ()  # a part's samples; none for the final task
    early: bool = False


class Limits(NamedTuple):
    """Checked as a task starts, because only loading reveals a batch's size."""

    free_bytes: float
    free_slots: float  # each worker may hold one batch, whatever its size
    oldest_batch: float  # its tasks may start in any case
    max_early: float  # with this many early tasks running, any other task goes first
    # With threads, more tasks run than there are workers. The extra ones count at this size.
    workers: float = math.inf
    batch_bytes: float = 0


def window_size(workers: int, prefetch_factor: int | None, threads: int = 1) -> int:
    return workers * (prefetch_factor or max(BATCHES_PER_WORKER, 4 * threads)) or 1


def max_tasks(workers: int, prefetch_factor: int | None, threads: int = 1) -> int:
    """Return how many tasks a scheduler may have released and unfinished."""
    return window_size(workers, prefetch_factor, threads) + workers * LAST_PER_WORKER * END_PARTS


class TaskTable:
    """Released tasks, a row each, in an array of zeros that may be shared memory.

    EMPTY --add--> QUEUED --claim--> RUNNING --finish--> DONE --collect--> EMPTY
    """

    EMPTY, QUEUED, RUNNING, DONE = range(4)

    @staticmethod
    def cells_for(rows: int) -> int:
        return len(Limits._fields) + 7 * rows

    def __init__(self, cells: np.ndarray) -> None:
        self._limits, columns = (
            cells[: len(Limits._fields)],
            cells[len(Limits._fields) :].reshape(7, -1),
        )
        self._state, self._priority, self._batch, self._early = self._columns = columns[:4]
        self._worker, self._nbytes, self._finish_order = columns[4:]

    def add(self, tasks: Sequence[Task], limits: Limits) -> list[int]:
        """Queue tasks under new limits, and return their rows."""
        self._limits[:] = limits
        if not tasks:
            return []
        rows = (self._state == self.EMPTY).nonzero()[0][: len(tasks)]
        self._columns[:, rows] = np.transpose(
            [(self.QUEUED, t.priority, t.batch, t.early) for t in tasks]
        )
        return rows.tolist()

    def queued(self) -> np.ndarray:
        return (self._state == self.QUEUED).nonzero()[0]

    def startable(self) -> np.ndarray:
        """Return the queued rows that the prefetch budget lets a worker start."""
        rows, limits = self.queued(), Limits(*self._limits.tolist())
        held = self._nbytes[self._state == self.DONE].sum()
        if limits.batch_bytes:
            running = np.count_nonzero((self._state == self.RUNNING) & (self._early == 0))
            held += max(running + 1 - limits.workers, 0) * limits.batch_bytes
        has_bytes = held < limits.free_bytes
        if has_bytes or np.count_nonzero(self._state >= self.RUNNING) < limits.free_slots:
            return rows
        return rows[self._batch[rows] == limits.oldest_batch]

    def claim(self, worker: int) -> int | None:
        """Start the next task, and return its row. This is the only rule for which that is."""
        if not len(rows := self.startable()):
            return None
        row = rows[self._priority[rows].argmin()]
        if self._early[row] and len(ordinary := rows[self._early[rows] == 0]):
            running_early = self._early[self._state == self.RUNNING].sum()
            if running_early >= Limits(*self._limits).max_early:
                row = ordinary[self._priority[ordinary].argmin()]
        self._worker[row], self._state[row] = worker, self.RUNNING
        return int(row)

    def finish(self, row: int, nbytes: int) -> None:
        self._nbytes[row], self._finish_order[row] = nbytes, self._finish_order.max() + 1
        self._state[row] = self.DONE

    def collect(self) -> list[int]:
        """Empty the finished rows, and return them. They count against the limits until `add`."""
        if len(rows := (self._state == self.DONE).nonzero()[0]):
            self._limits[:2] -= self._nbytes[rows].sum(), len(rows)
            self.remove(rows)
        return sorted(rows.tolist(), key=self._finish_order.__getitem__)

    def running_on(self, worker: int) -> np.ndarray:
        return ((self._state == self.RUNNING) & (self._worker == worker)).nonzero()[0]

    def remove(self, rows: np.ndarray) -> None:
        self._state[rows] = self.EMPTY


@dataclass
class _Batch:
    """A batch that has been added and not yet taken."""

    keys: Sequence[Any]
    in_parts: set[int] = field(default_factory=set)  # positions
    unfinished_parts: int = 0
    nbytes: int = 0
    share: float = 0.0  # the fraction of its samples in finished parts
    admitted: bool = False


class Scheduler:
    """Events go in (`add`, `end`, `finish`, `take`), and tasks come out (`release`)."""

    def __init__(
        self,
        workers: int,
        prefetch_factor: int | None,
        budget: float,
        stats: LoadStats,
        *,
        in_order: bool,
        split: bool,
        max_budget: float = 0,
        threads: int = 1,
    ) -> None:
        self.window = window_size(workers, prefetch_factor, threads)
        self.max_tasks = max_tasks(workers, prefetch_factor, threads)
        self.split = split  # whether a batch's samples may be loaded apart
        self._workers, self._budget, self._stats, self._in_order = workers, budget, stats, in_order
        self._max_budget, self._threads = max_budget, threads
        self._batches: OrderedDict[int, _Batch] = OrderedDict()  # all that are not yet taken
        self._new: list[int] = []  # not yet searched for slow samples
        self._unadmitted: deque[int] = deque()
        self._ready: OrderedDict[int, None] = OrderedDict()
        self._due: list[Task] = []  # waiting for a row of the table
        self._early: deque[Task] = deque()  # by priority, and not yet due
        self._ordinary_workers = self._unfinished_tasks = self._held_bytes = self._added = 0
        self._slow_seconds = self._early_priority = self._held_shares = 0.0
        self._ended = False
        # Until one batch's size is known, each worker gets just one.
        self._current_window = self.window if stats.mean_seconds else max(workers, 1)

    def wanted(self) -> int:
        """Return how many more batches to `add`. Looking past the window costs only indices."""
        if self._ended:
            return 0
        count = self._current_window - len(self._batches)
        if self.split and self._stats.slow:
            count += self._workers * BATCHES_PER_WORKER
        elif self._is_worth_splitting():
            count += self._workers * LAST_PER_WORKER
        return count if count > self._current_window // 16 else 0  # each read has a fixed cost

    def add(self, number: int, keys: Sequence[Any]) -> None:
        """The sampler gave a batch. Numbers rise, with gaps after a resume."""
        self._batches[number] = _Batch(keys)
        self._new.append(number)
        self._unadmitted.append(number)
        self._added += 1

    def end(self) -> None:
        """The sampler has no more."""
        self._ended = True

    def finish(
        self, task: Task, nbytes: int, positions: Sequence[int], seconds: Sequence[float]
    ) -> None:
        """A task is done. It holds `nbytes`, and its samples at `positions` took `seconds`."""
        batch = self._batches[task.batch]
        whole = len(positions) == len(batch.keys)
        keys = batch.keys if whole else [batch.keys[position] for position in positions]
        self._stats.add_loads(keys, seconds, early=task.early)
        self._unfinished_tasks, self._current_window = self._unfinished_tasks - 1, self.window
        if task.positions:
            self._hold(
                batch, batch.nbytes + nbytes, batch.share + len(task.positions) / len(batch.keys)
            )
            batch.unfinished_parts -= 1
            self._queue_final_task(task.batch)
        else:
            self._hold(batch, nbytes, 0)
            self._stats.batch_bytes = nbytes
            self._stats.sample_bytes = nbytes / max(len(batch.keys), 1)
            self._ready[task.batch] = None
            # Workers finish at about the same time, so there must be room for a batch from each.
            self._budget = max(self._budget, min((self._workers + 1) * nbytes, self._max_budget))

    def _hold(self, batch: _Batch, nbytes: int, share: float) -> None:
        self._held_bytes += nbytes - batch.nbytes
        self._held_shares += share - batch.share
        batch.nbytes, batch.share = nbytes, share

    def peek(self) -> int | None:
        """Return the batch that `take` would."""
        number = next(iter(self._batches if self._in_order else self._ready), None)
        return number if number in self._ready else None

    def take(self) -> int | None:
        """Return a batch for the training loop, or None if it has to wait."""
        if (number := self.peek()) is None:
            return None
        del self._ready[number]
        self._hold(self._batches.pop(number), 0, 0)
        return number

    @property
    def is_done(self) -> bool:
        return self._ended and not self._batches

    @property
    def limits(self) -> Limits:
        slots = self._workers - len(self._ready) - math.ceil(self._held_shares - 1e-6)
        oldest = next(iter(self._batches), -1)
        max_early = self._workers * self._threads - self._ordinary_workers
        size = self._stats.batch_bytes if self._threads > 1 else 0
        return Limits(
            self._budget - self._held_bytes, slots, oldest, max_early, self._workers, size
        )

    def release(self) -> list[Task]:
        """Return the tasks that may now be queued."""
        self._plan_early_starts()
        while (
            self._unadmitted and len(self._batches) - len(self._unadmitted) < self._current_window
        ):
            self._admit(self._unadmitted.popleft())
        window_end = self._unadmitted[0] if self._unadmitted else math.inf
        while self._early and self._early[0].priority < window_end:
            self._due.append(self._early.popleft())
        # The oldest batch goes first, and the table's last row is kept for it.
        oldest, room = next(iter(self._batches), -1), self.max_tasks - self._unfinished_tasks
        self._due.sort(key=lambda task: (task.batch != oldest, task.priority))
        tasks = [t for n, t in enumerate(self._due[:room]) if n < room - 1 or t.batch == oldest]
        del self._due[: len(tasks)]
        self._unfinished_tasks += len(tasks)
        return tasks

    def _admit(self, number: int) -> None:
        batch = self._batches[number]
        batch.admitted = True
        if (parts := self._parts_for(len(batch.keys))) > 1 and self._is_worth_splitting():
            rest = [n for n in range(len(batch.keys)) if n not in batch.in_parts]
            worth = int(len(rest) * self._stats.mean_seconds / MIN_PART_SECONDS)
            count = min(len(rest), parts, worth)
            for part in np.array_split(rest, count) if count > 1 else ():
                self._due.append(self._part(Task(number, number, tuple(part.tolist()))))
        self._queue_final_task(number)

    def _parts_for(self, size: int) -> int:
        """Return how many parts the batch that is being admitted should have."""
        stats, workers, after = self._stats, self._workers, len(self._unadmitted)
        # All workers share the first batch, half of them the second, and so on. So batches come
        # steadily from the start, and a worker is always about to be free to collate one.
        at_start = math.ceil(workers / (self._added - after))
        # The last whole batches finish together, and the steps on them need work to overlap with.
        # If the step is the bottleneck, there is a backlog and nothing to gain.
        step_share = stats.step_seconds * workers / max(size * stats.mean_seconds, 1e-9)
        is_last = self._ended and step_share < 1.25 and after < workers * min(1 + step_share, 2)
        return max(at_start, END_PARTS * is_last)

    def _is_worth_splitting(self) -> bool:
        least = max(MIN_SPLIT_SECONDS, self._stats.sample_bytes * SPLIT_SECONDS_PER_BYTE)
        return self.split and self._threads == 1 and self._stats.mean_seconds >= least

    def _part(self, task: Task) -> Task:
        batch = self._batches[task.batch]
        batch.in_parts.update(task.positions)
        batch.unfinished_parts += 1
        return task

    def _queue_final_task(self, number: int) -> None:
        batch = self._batches[number]
        if batch.admitted and not batch.unfinished_parts:
            self._due.append(Task(number, number))

    def _plan_early_starts(self) -> None:
        """Give each known slow sample a priority that lets it finish before its batch is due."""
        numbers, self._new, stats, workers = (
            self._new,
            [],
            self._stats,
            self._workers * self._threads,
        )
        slow = [
            (number, position, seconds)
            for number in (numbers if self.split else ())
            for position, seconds in stats.slow_positions(self._batches[number].keys).items()
        ]
        self._slow_seconds += sum(seconds for *_, seconds in slow)
        for number, position, seconds in slow:
            # The mean batch's seconds in ordinary and in slow samples, and the time between batches
            ordinary = len(self._batches[number].keys) * stats.typical_seconds
            slow_per_batch = self._slow_seconds / self._added
            loading = (ordinary + slow_per_batch) / workers
            pace = max(loading, stats.step_seconds)
            # Start twice the load's length ahead, but apart from the last early start.
            lead, gap = 2 * seconds / pace + self._workers, EARLY_SPACING * seconds / slow_per_batch
            priority = min(max(number - lead, self._early_priority + gap), number - 0.5)
            self._early_priority = max(self._early_priority, priority)
            self._early.append(self._part(Task(self._early_priority, number, (position,), True)))
            # If the training step is the bottleneck, reserve workers for ordinary tasks.
            enough = min(max(round(ordinary / pace), 1), workers - 1)
            self._ordinary_workers = enough if stats.step_seconds > loading / 2 else 0
