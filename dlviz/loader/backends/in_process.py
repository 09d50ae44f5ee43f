"""The backends for `num_workers=0`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._common import machine
from ..._common.batches import nbytes
from ..._common.generators import PrivateGlobals, globals_fingerprint, mix
from ..config import LoaderConfig
from ..fetch import STOP, Fetcher, Job, Result
from ..scheduler import Limits, Task, TaskTable, max_tasks
from .base import GRACE_SECONDS, POLL_SECONDS, Backend, TaskFinished
from .threads import Claimed, SampleThreads


class InProcessBackend(Backend):
    """Loads in the training thread, when the training loop waits."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._jobs: list[tuple[Task, Job]] = []

    def submit(self, jobs: list[tuple[Task, Job]], limits: Limits) -> None:
        self._jobs += jobs

    def poll(self, *, wait: bool) -> list[TaskFinished]:
        if not wait:
            return []
        task, job = self._jobs.pop(0)
        with PrivateGlobals(mix(job.seeds, task.batch)):  # the loop's own draws stay as they were
            return [TaskFinished(task, self._fetcher.fetch(job, {}))]

    def receive(self, batch: int, value: Any) -> Callable[[], Any]:
        return lambda: value


class ThreadBackend(Backend):
    """Loads ahead in threads of the training process, as one worker would."""

    def __init__(self, config: LoaderConfig) -> None:
        self.budget = config.prefetch_bytes or machine.default_budget()
        rows = max_tasks(1, config.prefetch_factor, config.threads)
        self._table, self._changed = (
            TaskTable(np.zeros(TaskTable.cells_for(rows))),
            threading.Condition(),
        )
        self._jobs: dict[int, tuple[Task, Job]] = {}  # by row, as is the next
        self._results: dict[int, Result] = {}
        self._crash: BaseException | None = None
        self._checks_draws, self._fingerprint = config.in_order, globals_fingerprint()
        self._fetchers = Fetcher(config).for_threads()
        self._threads = SampleThreads(self._fetchers, self._claim).start(
            partial(setattr, self, "_crash")
        )

    def submit(self, jobs: list[tuple[Task, Job]], limits: Limits) -> None:
        with self._changed:
            self._jobs.update(
                zip(self._table.add([task for task, _ in jobs], limits), jobs, strict=True)
            )
            self._changed.notify_all()

    def _claim(self) -> Claimed | None:
        with self._changed:
            if (row := self._table.claim(0)) is None:
                self._changed.wait(POLL_SECONDS)
                return None
            job = self._jobs[row][1]
        samples = {position: each for part in job.parts for position, each in part.items()}
        return Claimed(row, job, samples, partial(self._finish, row))

    def _finish(self, row: int, fetch: Callable[[], Result]) -> None:
        result = fetch()
        result.nbytes = nbytes(result.value)
        with self._changed:
            self._results[row] = result
            self._table.finish(row, result.nbytes)
            self._changed.notify_all()

    def poll(self, *, wait: bool) -> list[TaskFinished]:
        with self._changed:
            if wait and not self._results:
                self._changed.wait(POLL_SECONDS)
            done = [
                TaskFinished(self._jobs.pop(r)[0], self._results.pop(r))
                for r in self._table.collect()
            ]
        if self._crash:
            raise self._crash
        if done and self._checks_draws:  # only once: after that, the training step draws too
            self._checks_draws = False
            done[0].result.drew_from_globals = globals_fingerprint() != self._fingerprint
        return done

    def receive(self, batch: int, value: Any) -> Callable[[], Any]:
        return lambda: value

    def close(self) -> None:
        """A thread cannot be killed, so one that is stuck stays until the process ends."""
        for fetcher in self._fetchers:
            fetcher.status[STOP] = True
        with self._changed:
            self._changed.notify_all()
        deadline = time.perf_counter() + GRACE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # which garbage collection may run in
                thread.join(max(0, deadline - time.perf_counter()))
