"""The work queue: one table of tasks in shared memory, from which any worker takes the next.

    EMPTY --post--> QUEUED --claim--> RUNNING --finish--> DONE --collect--> EMPTY

The training process posts tasks well in advance, and workers claim and finish them without its
help, so a training step that holds the GIL stalls nobody. A row's state is written last and the
lock dies with its holder, so a worker may be killed between any two lines.

A row holds its job, and later its report: itself if it is small, or else as a region of the heap.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._common import machine
from .heap import SMALL, Message, Region
from .schedule import Allowance, Task
from .system import SharedFile

EMPTY, QUEUED, RUNNING, DONE = range(4)
# per task
STATE, TICKET, BATCH, PRIORITY, EARLY, WORKER, NBYTES, TURN, ROW, START, SIZE = range(11)
# per worker: its sample, when that began and how long it may take, and two flags
PLACE, SINCE, LIMIT, ASLEEP, STOP = range(5)
ROOM, SLOTS, OLDEST, MOST_EARLY, WAITING, TURNS = range(6)  # for all


class Board:
    def __init__(self, rows: int, workers: int) -> None:
        self.__setstate__((rows, workers, SharedFile.create(machine.memory_folder())))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.tasks.shape[1], len(self.workers), self.file

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        rows, workers, self.file = state
        size = 8 * (8 + 8 * workers + 11 * rows)  # a cache line for each worker
        memory = self.file.map_reserved(size + rows * SMALL)
        cells = np.frombuffer(memory, np.float64, size // 8)
        self._mail = memoryview(memory)[size:]
        self.header = cells[:8]
        self.workers = cells[8 : 8 + 8 * workers].reshape(workers, 8)
        self.tasks = cells[8 + 8 * workers :].reshape(11, rows)

    def _write(self, row: int, message: Message) -> Region:
        if isinstance(message, Region):
            return message
        self._mail[row * SMALL : row * SMALL + len(message)] = message
        return Region(-1, row * SMALL, len(message))

    def _read(self, row: int) -> Message:
        where, start, size = map(int, self.tasks[ROW:, row].tolist())
        return Region(where, start, size) if where >= 0 else bytes(self._mail[start : start + size])

    def _startable(self) -> np.ndarray:
        """Return the rows that the prefetch budget lets a worker start."""
        states = self.tasks[STATE]
        rows = (states == QUEUED).nonzero()[0]
        if len(rows):
            allowance = Allowance(*self.header[:WAITING].tolist())
            nbytes = self.tasks[NBYTES][states == DONE].sum()
            if not allowance.has_room(nbytes, int(np.count_nonzero(states >= RUNNING))):
                rows = rows[self.tasks[BATCH, rows] == allowance.oldest]
        return rows

    def _most_urgent(self, rows: np.ndarray) -> int:
        priorities, early = self.tasks[PRIORITY], self.tasks[EARLY]
        row = rows[priorities[rows].argmin()]
        if early[row] and early[self.tasks[STATE] == RUNNING].sum() >= self.header[MOST_EARLY]:
            others = rows[early[rows] == 0]
            row = others[priorities[others].argmin()] if len(others) else row
        return int(row)

    # The workers' side

    def claim(self, worker: int) -> tuple[int, int, Message] | None:
        """Return the most urgent task's row, ticket and job, or None to sleep until woken."""
        with self.file.locked():
            rows = self._startable()
            self.workers[worker, ASLEEP] = not len(rows)
            if not len(rows):
                return None
            row = self._most_urgent(rows)
            self.tasks[WORKER, row] = worker
            self.tasks[STATE, row] = RUNNING
        return row, int(self.tasks[TICKET, row]), self._read(row)

    def finish(self, row: int, report: Message, nbytes: int) -> bool:
        """Leave a task's report, and return whether the training process needs waking."""
        with self.file.locked():
            self.header[TURNS] += 1
            self.tasks[NBYTES:, row] = nbytes, self.header[TURNS], *self._write(row, report)
            self.tasks[STATE, row] = DONE
            waiting, self.header[WAITING] = self.header[WAITING], False
        return bool(waiting)

    # The training process's side

    def post(self, tasks: list[tuple[int, Task, Message]], allowance: Allowance) -> list[int]:
        """Queue (ticket, task, job) triples, and return the workers that need waking."""
        with self.file.locked():
            self.header[:WAITING] = allowance
            if tasks:
                rows = (self.tasks[STATE] == EMPTY).nonzero()[0][: len(tasks)]
                cells = [
                    (QUEUED, n, t.batch, t.priority, t.early, -1, 0, 0, *self._write(row, job))
                    for row, (n, t, job) in zip(rows.tolist(), tasks, strict=True)
                ]
                self.tasks[:, rows] = np.array(cells).T
            asleep = (self.workers[:, ASLEEP]).nonzero()[0]
            if len(asleep):
                asleep = asleep[: len(self._startable())]
                self.workers[asleep, ASLEEP] = False
        return asleep.tolist()

    def collect(self, *, or_wait: bool) -> list[tuple[int, Message]]:
        """Take the finished tasks' tickets and reports. If there are none, ask to be woken."""
        with self.file.locked():
            rows = (self.tasks[STATE] == DONE).nonzero()[0]
            self.header[WAITING] = or_wait and not len(rows)
            if not len(rows):
                return []
            self.header[ROOM] -= self.tasks[NBYTES, rows].sum()
            self.header[SLOTS] -= len(rows)
            self.tasks[STATE, rows] = EMPTY
        rows = rows[self.tasks[TURN, rows].argsort()]
        return [(int(self.tasks[TICKET, row]), self._read(row)) for row in rows]

    def running(self, worker: int) -> tuple[int | None, int]:
        """Return a worker's ticket, and its place in the batch."""
        tickets = self.tasks[TICKET, self._held_by(worker)]
        return (int(tickets[0]), int(self.workers[worker, PLACE])) if len(tickets) else (None, -1)

    def _held_by(self, worker: int) -> np.ndarray:
        return (self.tasks[STATE] == RUNNING) & (self.tasks[WORKER] == worker)

    def reset(self, worker: int) -> None:
        """Forget whatever a worker that is not running has left here."""
        with self.file.locked():
            self.tasks[STATE, self._held_by(worker)] = EMPTY
            self.workers[worker, : STOP + 1] = -1, 0, math.inf, False, False

    def withdraw(self) -> list[int]:
        """Take back the tasks that no worker has started, and return their tickets."""
        with self.file.locked():
            queued = self.tasks[STATE] == QUEUED
            self.tasks[STATE, queued] = EMPTY
        return [int(ticket) for ticket in self.tasks[TICKET, queued]]

    def close(self) -> None:
        del self.header, self.workers, self.tasks, self._mail
        self.file.close()
