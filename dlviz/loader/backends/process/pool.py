"""The backend for `num_workers > 0`. It owns the workers, and their queue and arena."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import connection, util
from typing import Any

from ...._common import machine
from ....events import WorkerStarted
from ...config import LoaderConfig
from ...failure import warn_once
from ...fetch import POSITION, ROW, SINCE, STOP, THREAD, WHOLE, Fetcher, Job
from ...scheduler import Limits, Task, max_tasks
from ..base import (
    GRACE_SECONDS,
    POLL_SECONDS,
    AwakeClock,
    Backend,
    BackendEvent,
    TaskFinished,
    WorkerLost,
)
from . import serialization, worker
from .arena import Region, SharedArena
from .handle import WorkerHandle
from .lending import Lender
from .page_lock import PageLocker
from .queue import SharedTaskQueue

MAX_IDLE_DEATHS = 8  # for each worker, with no task finished in between
SPILL_WARNING = (
    "Shared memory is too small for these batches, so some pass through a temporary file, which is "
    "slower. Enlarge /dev/shm (docker run --shm-size=8g), or lower batch_size or prefetch_bytes."
)


class ProcessPool(Backend):
    """Runs tasks in worker processes. Each task gets an id, which owns its regions of the arena."""

    def __init__(self, config: LoaderConfig, seed: int, warned: set[str]) -> None:
        self._config, self._seeds = config, itertools.count(seed)
        self._warn = partial(warn_once, warned)
        self.budget = budget = config.prefetch_bytes or machine.default_budget()
        self.max_budget = config.prefetch_bytes or machine.largest_budget()
        # Each thread may still be on a task of an abandoned epoch.
        rows = max_tasks(config.num_workers, config.prefetch_factor, config.threads)
        rows += config.num_workers * config.threads
        capacity = machine.shared_bytes() * 3 // 4
        self._queue = SharedTaskQueue(rows, config.num_workers, config.threads)
        self._arena = SharedArena(6 * rows + 256, capacity)  # half for batches, the rest messages
        self._lender = Lender(self._arena, budget // 2)
        if config.pin_memory or config.is_cuda:  # every ready batch may be on loan, to be pinned
            locker = PageLocker(self._arena, self._warn) if config.page_lock else None
            most = 2 * max(budget, self.max_budget), config.num_workers + 4
            self._lender = Lender(self._arena, *most, locker)
        self._workers: dict[int, WorkerHandle] = {}
        self._task_ids = itertools.count(1)
        self._tasks: dict[int, tuple[int, Task | None]] = {}  # by row; None if it was abandoned
        self._owners: dict[int, list[int]] = defaultdict(list)  # finished tasks' ids, by batch
        self._clock, self._checked_at, self._idle_deaths = AwakeClock(), -math.inf, 0
        # With a priority, this runs at exit before multiprocessing terminates the workers.
        resources = self._workers, self._queue, self._arena, self._lender
        self._finalizer, self._pid = (
            util.Finalize(self, _close, resources, exitpriority=0),
            os.getpid(),
        )

    def submit(self, jobs: list[tuple[Task, Job]], limits: Limits) -> None:
        step = 4 * self._config.num_workers  # workers begin on these while the rest are pickled
        for first in range(0, len(jobs) or 1, step):
            tasks, messages = [], []
            for task, job in jobs[first : first + step]:
                task_id = next(self._task_ids)
                tasks.append(task)
                messages.append((task_id, self._arena.send(task_id, serialization.dumps(job))))
            rows = self._queue.put(tasks, messages, limits)
            for row, task, (task_id, _) in zip(rows, tasks, messages, strict=True):
                self._tasks[row] = task_id, task
            for id in self._queue.workers_to_wake():
                self._workers[id].wake()

    def poll(self, *, wait: bool) -> list[BackendEvent]:
        events: list[BackendEvent] = [*self._collect(request_wakeup=wait)]
        if wait and not events:
            events += self._check_workers(POLL_SECONDS)
            events += self._collect(request_wakeup=False)
        elif self.is_starting() or time.perf_counter() > self._checked_at + POLL_SECONDS:
            events += self._check_workers(0)
        return events

    def _collect(self, *, request_wakeup: bool) -> Iterator[TaskFinished]:
        for row, message in self._queue.collect(request_wakeup=request_wakeup):
            self._idle_deaths, (task_id, task) = 0, self._tasks.pop(row)
            if task is None:
                self._arena.free_all(task_id)
                continue
            result = serialization.loads(self._arena.receive(message))
            if not task.positions:  # so its parts have been used
                self._free(task.batch)
            self._owners[task.batch].append(task_id)
            regions = [message, *(result.value.regions if result.value else ())]
            spilled = any(isinstance(r, Region) and not self._arena.is_mapped(r) for r in regions)
            if spilled:
                self._warn(SPILL_WARNING)
            yield TaskFinished(task, result)

    def receive(self, batch: int, value: Any) -> Callable[[], Any]:
        buffers = self._lender.hand_out(value.regions) if value and value.regions else []
        self._free(batch)
        return lambda: value and serialization.loads(value.body, buffers)

    def _free(self, batch: int) -> None:
        for task_id in self._owners.pop(batch, ()):
            self._arena.free_all(task_id)

    def start_worker(self) -> bool:
        config = self._config
        if len(self._workers) == config.num_workers:
            return False
        id = min(set(range(config.num_workers)) - self._workers.keys())
        self._queue.forget(id)
        setup = worker.WorkerSetup(
            id,
            config.num_workers,
            next(self._seeds),
            Fetcher(config),
            config.worker_init_fn,
            config.in_order and config.threads > 1,
        )
        self._workers[id] = handle = WorkerHandle(config.multiprocessing_context)
        handle.start(setup, self._queue, self._arena)
        return True

    def is_starting(self) -> bool:
        return not all(each.is_ready for each in self._workers.values())

    def _check_workers(self, seconds: float) -> Iterator[WorkerStarted | WorkerLost]:
        """Wait for a message or a death, and look for samples that are overdue."""
        ends = [end for w in self._workers.values() for end in (w.pipe, w.process.sentinel)]
        readable = set(connection.wait(ends, seconds))
        # A child of a dead worker can keep its pipes open, so ask the system too at times.
        thorough = time.perf_counter() > self._checked_at + POLL_SECONDS
        self._checked_at = time.perf_counter() if thorough else self._checked_at
        for id, each in list(self._workers.items()):
            if each.pipe in readable and (started := each.read(id)):
                yield started
            status = self._queue.status[id]
            if each.process.sentinel in readable or (thorough and not each.process.is_alive()):
                yield from self._remove(id)
            elif (thread := each.overdue_thread(status, self._clock.now())) is not None:
                began, stacks = status[thread, SINCE], each.kill_and_get_stacks()
                is_same_sample = status[thread, SINCE] == began
                stuck = self._current_tasks(id, stacks, [thread] * bool(is_same_sample))
                self._remove(id)
                yield from stuck

    def _current_tasks(
        self, id: int, stacks: dict[int, str], threads: list[int] | None = None
    ) -> list[WorkerLost]:
        """Return each task that a worker has. The sample of one of `threads` is blamed."""
        status, found = self._queue.status[id], []
        busy = (status[:, ROW] >= 0).nonzero()[0].tolist()
        for row in self._queue.rows_of(id):
            on_it = [n for n in (busy if threads is None else threads) if status[n, ROW] == row]
            thread = min(on_it, key=lambda n: status[n, SINCE], default=None)
            position = WHOLE if thread is None else int(status[thread, POSITION])
            stack = "" if thread is None else stacks.get(int(status[thread, THREAD]), "")
            is_blamed = bool(on_it) if threads is not None else len(busy) <= 1
            found.append(WorkerLost(id, self._tasks[row][1], position, "", stack, is_blamed))
        return found

    def _remove(self, id: int) -> list[WorkerLost]:
        each = self._workers.pop(id)
        cause = each.close()
        lost = [task._replace(cause=cause) for task in self._current_tasks(id, {})]
        for row in self._queue.rows_of(id):
            self._arena.free_all(self._tasks.pop(row)[0])
        self._queue.forget(id)
        self._idle_deaths += not lost
        failed_to_start = not (lost or each.is_ready) and cause.startswith("exited")
        if failed_to_start or self._idle_deaths > MAX_IDLE_DEATHS * self._config.num_workers:
            raise RuntimeError(
                f"Worker {id} {cause} before it loaded anything. Look for its error above, and "
                "check worker_init_fn. Unless workers are forked, a script must keep its training "
                "code under `if __name__ == '__main__':`."
            )
        return lost or [WorkerLost(id, None, WHOLE, cause)]

    def interrupt(self) -> list[WorkerLost]:
        current = [lost for id in self._workers for lost in self._current_tasks(id, {})]
        stuck = [
            lost
            for id in _stop(self._workers, self._queue)
            for lost in self._current_tasks(id, self._workers[id].kill_and_get_stacks())
        ]
        return sorted(stuck or current, key=lambda lost: (lost.position == WHOLE, lost.task or ()))

    def reset(self) -> bool:
        if not self._finalizer.still_active() or self._pid != os.getpid():
            return False
        for row in self._queue.cancel():
            self._arena.free_all(self._tasks.pop(row)[0])
        self._tasks = {row: (task_id, None) for row, (task_id, _) in self._tasks.items()}
        for batch in list(self._owners):
            self._free(batch)
        return True

    def close(self) -> None:
        self._finalizer()


def _stop(workers: dict[int, WorkerHandle], queue: SharedTaskQueue) -> list[int]:
    """Let workers finish the sample in hand, and return those that did not in time.

    Killing a busy one could leave a cache file half written, or a lock held.
    """
    queue.status[:, :, STOP] = True
    running = {id: each for id, each in workers.items() if each.process}
    for each in running.values():
        each.wake()
    deadline = time.perf_counter() + GRACE_SECONDS
    for each in running.values():
        each.process.join(max(0, deadline - time.perf_counter()))
    return [id for id, each in running.items() if each.process.is_alive()]


def _close(workers: dict[int, WorkerHandle], queue: SharedTaskQueue, *others: Any) -> None:
    try:
        if not queue.status[0, 0, STOP]:
            _stop(workers, queue)
    finally:
        resources: list[Any] = [*workers.values(), queue, *others]
        for resource in resources:
            resource.close()
