"""`UnorderedLoader` on the simulator's clock."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from ..loader.scheduler import Scheduler, Task, TaskTable
from ..loader.stats import LoadStats
from .clock import Process
from .replay import Replay


class UnorderedReplay(Replay):
    """Drives the loader's own `Scheduler` and `TaskTable`, as its dispatcher and workers do."""

    stats: LoadStats

    def run(self) -> None:
        settings, costs = self.settings, self.costs
        self.stats.slow.update(costs.known_slow)
        self._scheduler = Scheduler(
            max(settings.num_workers, 1),
            settings.prefetch_factor,
            settings.prefetch_bytes or math.inf,
            self.stats,
            in_order=settings.in_order,
            split=bool(costs.count.max() == 1 and settings.concurrency > 1),
            threads=settings.threads,
        )
        rows = min(self._scheduler.max_tasks, len(costs.keys) + 1)
        self._table = TaskTable(np.zeros(TaskTable.cells_for(rows)))
        self._tasks: dict[int, Task] = {}  # by row, as is the next
        self._results: dict[int, tuple[int, Sequence[int], list[float]]] = {}
        self._in_parts: dict[int, set[int]] = {}  # positions, by batch
        self._idle: deque[Process] = deque()
        self._added = 0
        self._step_began: float | None = None
        self._submit_more()
        super().run()

    def _submit_more(self) -> None:
        scheduler = self._scheduler
        for calls in self.batches[self._added : self._added + scheduler.wanted()]:
            scheduler.add(self._added, [self.costs.keys[call] for call in calls])
            self._added += 1
        if self._added == len(self.batches):
            scheduler.end()
        tasks = scheduler.release()
        self._tasks.update(zip(self._table.add(tasks, scheduler.limits), tasks, strict=True))
        self.wake_workers()

    def wake_workers(self) -> None:
        self.clock.wake(self._idle, len(self._table.startable()) if self._idle else 0)

    def work(self, worker: int) -> Process:
        while True:
            while (row := self._table.claim(worker)) is None:
                yield self._idle
            task, positions = self._tasks[row], self.positions(row)
            calls = [self.batches[task.batch][position] for position in positions]
            yield from self.load(worker, task.batch, calls, not task.positions, task.early)
            self.finish(row, positions)

    def positions(self, row: int) -> Sequence[int]:
        """Return the samples that a task has to load, as it starts."""
        task = self._tasks[row]
        batch, in_parts = self.batches[task.batch], self._in_parts.setdefault(task.batch, set())
        in_parts.update(task.positions)
        return task.positions or [n for n in range(len(batch)) if n not in in_parts]

    def finish(self, row: int, positions: Sequence[int]) -> None:
        task = self._tasks[row]
        calls = [self.batches[task.batch][position] for position in positions]
        nbytes = round(self.costs.nbytes * (len(task.positions) or self.size(task.batch)))
        self._results[row] = nbytes, positions, [self._cpu[c] + self._wait[c] for c in calls]
        self._table.finish(row, nbytes)
        self.clock.wake(self.loop)

    def take(self) -> int | None:
        if self._step_began is not None:
            self.stats.add_step(self.clock.now - self._step_began)
        for row in self._table.collect():
            self._scheduler.finish(self._tasks[row], *self._results.pop(row))
        number = self._scheduler.take()
        self._step_began = None if number is None else self.clock.now + self.receiving(number)
        self._submit_more()
        return number
