"""What the dispatcher needs from whatever runs its tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ...events import WorkerStarted
from ..fetch import Job, Result
from ..scheduler import Limits, Task

POLL_SECONDS = 0.1  # the longest that `poll` waits, and so how soon a dead worker is noticed
GRACE_SECONDS = 5  # for a worker to finish the sample in hand, as under DataLoader


class TaskFinished(NamedTuple):
    """A task is done. Its `result.value` is opaque until it is given to `receive`."""

    task: Task
    result: Result


class WorkerLost(NamedTuple):
    """A worker died, or was killed because its sample took too long."""

    worker: int
    task: Task | None
    position: int  # in the batch, of the sample that it was on
    cause: str = ""  # of its death; empty if it was killed for being stuck
    stack: str = ""  # where it was stuck
    is_blamed: bool = True  # False if other threads were loading too, and may have been the cause

    @property
    def timed_out(self) -> bool:
        return not self.cause


BackendEvent = WorkerStarted | TaskFinished | WorkerLost


class Backend(Protocol):
    """Runs one epoch's tasks at a time. The defaults suit a backend that has no workers."""

    budget: float = float("inf")  # bytes of finished batches that it can hold
    max_budget: float = 0  # up to which that may be raised for large batches

    def submit(self, jobs: list[tuple[Task, Job]], limits: Limits) -> None:
        """Queue tasks, to be started by the rule in `scheduler.TaskTable`."""

    def poll(self, *, wait: bool) -> Sequence[BackendEvent]:
        """Return what has happened. With `wait`, give it up to POLL_SECONDS to happen."""

    def receive(self, batch: int, value: Any) -> Callable[[], Any]:
        """Take a finished batch. Return a function that gives the user's object, in any thread."""

    def start_worker(self) -> bool:
        """Start a worker if one is missing, and say whether one was."""
        return False

    def is_starting(self) -> bool:
        """Say whether a worker has yet to report that it is ready."""
        return False

    def interrupt(self) -> list[WorkerLost]:
        """End the workers, and return what each was loading, the stuck ones first."""
        return []

    def reset(self) -> bool:
        """Drop all tasks and batches, and say whether it can run another epoch."""
        return False

    def close(self) -> None:
        """End the workers and free their memory."""
        return


class AwakeClock:
    """Counts time only while it is being read, so that a suspended job does not time out."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.perf_counter()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.perf_counter()
        self._seconds += min(self._read_at - before, 2 * POLL_SECONDS)
        return self._seconds
