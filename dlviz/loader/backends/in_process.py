"""The backend for `num_workers=0`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._common.generators import PrivateGlobals, mix
from ..fetch import Fetcher, Job
from ..scheduler import Limits, Task
from .base import Backend, TaskFinished


class InProcessBackend(Backend):
    """Loads in the training process, when the training loop waits."""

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
