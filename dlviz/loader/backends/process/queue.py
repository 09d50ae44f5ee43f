"""The scheduler's `TaskTable` in shared memory, from which any worker takes its next task.

The training process queues tasks well in advance, and workers claim and finish them without its
help, so a training step that holds the GIL stalls nobody. A row's state is written last and the
lock dies with its holder, so a worker may be killed between any two lines.

Each row has a slot for one message: first its job, and then its result.
"""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from ...._common import machine
from ...._common.shared_file import SharedFile
from ...fetch import IDLE_STATUS, STOP
from ...scheduler import Limits, Task, TaskTable
from .arena import MAX_INLINE_BYTES

# These follow the fetcher's status, in each thread's cache line of 8 numbers. A worker's own are
# in its first thread's.
ASLEEP, AWAKE_SECONDS = STOP + 1, STOP + 2
SLOT_BYTES = MAX_INLINE_BYTES + 64


class SharedTaskQueue:
    """Adds a lock, messages and waking to a `TaskTable`."""

    def __init__(
        self, rows: int, workers: int, threads: int = 1, file: SharedFile | None = None
    ) -> None:
        self._rows, self._file = rows, file or SharedFile.create(machine.memory_folder())
        statuses, cells = 8 * (workers * threads + 1), TaskTable.cells_for(rows)
        memory = self._file.map_reserved(8 * (statuses + cells) + rows * SLOT_BYTES)
        numbers = np.frombuffer(memory, np.float64, statuses + cells)
        self._loop_status = numbers[:8]
        self.status = numbers[8:statuses].reshape(workers, threads, 8)
        self._table = TaskTable(numbers[statuses:])
        self._slots = memoryview(memory)[numbers.nbytes :]

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedTaskQueue, (self._rows, *self.status.shape[:2], self._file)

    def _write(self, row: int, message: Any) -> None:
        data = pickle.dumps(message)
        self._slots[row * SLOT_BYTES : row * SLOT_BYTES + len(data)] = data

    def _read(self, row: int) -> Any:
        return pickle.loads(self._slots[row * SLOT_BYTES : (row + 1) * SLOT_BYTES])

    # The workers' side

    def claim(self, worker: int) -> tuple[int, Any] | None:
        """Return the next task's row and message, or None to sleep until woken."""
        with self._file.locked():
            row = self._table.claim(worker)
            self.status[worker, 0, ASLEEP] = row is None
        return None if row is None else (row, self._read(row))

    def finish(self, row: int, message: Any, nbytes: int) -> bool:
        """Leave a task's result, and return whether the training process needs waking."""
        self._write(row, message)
        with self._file.locked():
            self._table.finish(row, nbytes)
            was_asleep, self._loop_status[ASLEEP] = self._loop_status[ASLEEP], False
        return bool(was_asleep)

    # The training process's side

    def put(self, tasks: list[Task], messages: list[Any], limits: Limits) -> list[int]:
        """Queue tasks, and return their rows."""
        with self._file.locked():
            rows = self._table.add(tasks, limits)
            for row, message in zip(rows, messages, strict=True):
                self._write(row, message)
        return rows

    def workers_to_wake(self) -> list[int]:
        with self._file.locked():
            asleep = self.status[:, 0, ASLEEP].nonzero()[0]
            asleep = asleep[: len(self._table.startable())] if len(asleep) else asleep
            self.status[asleep, 0, ASLEEP] = False
        return asleep.tolist()

    def collect(self, *, request_wakeup: bool) -> list[tuple[int, Any]]:
        """Take the finished tasks' rows and messages. If there are none, ask to be woken."""
        with self._file.locked():
            rows = self._table.collect()
            self._loop_status[ASLEEP] = request_wakeup and not rows
        return [(row, self._read(row)) for row in rows]

    def rows_of(self, worker: int) -> list[int]:
        """Return the rows that a worker is running."""
        return self._table.running_on(worker).tolist()

    def forget(self, worker: int) -> None:
        """Clear whatever a worker that is not running has left here."""
        with self._file.locked():
            self._table.remove(self._table.running_on(worker))
            self.status[worker, :, : ASLEEP + 1] = *IDLE_STATUS, False

    def cancel(self) -> list[int]:
        """Take back the tasks that no worker has started, and return their rows."""
        with self._file.locked():
            self._table.remove(rows := self._table.queued())
        return rows.tolist()

    def close(self) -> None:
        del self._loop_status, self.status, self._table, self._slots
        self._file.close()
