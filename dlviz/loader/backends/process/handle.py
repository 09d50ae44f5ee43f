"""One worker process, as the training process sees it."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from ...._common.shared_file import SharedFile
from ....events import WorkerStarted
from ...failure import Failure
from ...fetch import LIMIT, SINCE
from ..base import POLL_SECONDS
from . import serialization, worker
from .payload import WorkerPayload
from .queue import AWAKE_SECONDS

HINTS = {"SIGKILL": " (out of memory?)", "SIGSEGV": " (a crash in C code)"}
OUR_CODE = str(Path(__file__).parents[3]) + os.sep


class WorkerHandle:
    """Starts, wakes and ends a worker. Its pipe carries only wake-ups and one start-up report."""

    def __init__(self, context: Any) -> None:
        self._context, self._start = context or multiprocessing, time.perf_counter()
        self.pipe, self._child_pipe = self._context.Pipe()
        self._stack_file = SharedFile.create()
        self.process: Any = None
        self.is_ready = False
        self._sample_began, self._first_seen = 0.0, (0.0, 0.0)

    def start(self, setup: worker.WorkerSetup, *shared: Any) -> None:
        payload, name = WorkerPayload(setup), f"dlviz-worker-{setup.id}"
        args = payload, *shared, self._stack_file, self._child_pipe
        process = self._context.Process(target=worker.main, args=args, name=name, daemon=True)
        with self._child_pipe, contextlib.closing(payload), _ctrl_c_blocked(self._context):
            process.start()
            self.process = process

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # the pool notices a death by itself
            self.pipe.send_bytes(worker.WAKE)

    def read(self, id: int) -> WorkerStarted | None:
        try:
            message = self.pipe.recv_bytes()
        except (EOFError, OSError):
            self.process.join(POLL_SECONDS)
            return None
        if message == worker.WAKE:
            return None
        outcome = serialization.loads(message)
        if isinstance(outcome, Failure):
            raise outcome.explain(f"worker {id}")
        self.is_ready = True
        return WorkerStarted(id, self._start, outcome)

    def is_overdue(self, status: Any, now: float) -> bool:
        """Say whether its sample has taken too long, not counting any time spent suspended.

        The pool's clock stops during a long training step, and the worker's while a sample holds
        the GIL, so whichever has run longer counts.
        """
        if status[SINCE] != self._sample_began:
            self._sample_began = status[SINCE]
            self._first_seen = now, status[AWAKE_SECONDS] + worker.TICK_SECONDS
        seconds = max(now - self._first_seen[0], status[AWAKE_SECONDS] - self._first_seen[1])
        return seconds > status[LIMIT]

    def kill_and_get_stack(self) -> str:
        """Kill the worker, and return where in the user's code it was, innermost call first."""
        if worker.DUMP_STACK and self.process.is_alive():
            os.kill(self.process.pid, worker.DUMP_STACK)
            self.process.join(1)
        self.process.kill()
        with self._stack_file.reopen() as file:
            lines = file.read().decode(errors="replace").splitlines()
        frames = (line for line in lines if line.startswith("  File"))
        return "\n".join(itertools.takewhile(lambda line: OUR_CODE not in line, frames))

    def close(self) -> str:
        """Kill the worker if it still runs, and say how it ended."""
        code = 0
        if self.process:
            self.process.kill()
            self.process.join()
            code = self.process.exitcode or 0
            with contextlib.suppress(ValueError):
                self.process.close()
        self.pipe.close()
        self._stack_file.close()
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        return (
            f"was killed by {name}{HINTS.get(name, '')}" if code < 0 else f"exited with code {code}"
        )


@contextlib.contextmanager
def _ctrl_c_blocked(context: Any) -> Iterator[None]:
    """Keep Ctrl-C from a new worker, which inherits the mask, until it can ignore it."""
    if not hasattr(signal, "pthread_sigmask") or context.get_start_method() == "forkserver":
        yield  # a fork server would pass the mask on to other people's processes
        return
    if context.get_start_method() == "spawn":
        resource_tracker.ensure_running()  # starting it clears the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
