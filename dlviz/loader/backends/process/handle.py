"""One worker process, as the training process sees it."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import Any

import numpy as np

from ...._common.frames import OUR_FOLDER
from ...._common.shared_file import SharedFile
from ....events import WorkerStarted
from ...failure import Failure
from ...fetch import LIMIT, SINCE
from ..base import POLL_SECONDS
from . import serialization, worker
from .payload import WorkerPayload
from .queue import AWAKE_SECONDS

HINTS = {"SIGKILL": " (out of memory?)", "SIGSEGV": " (a crash in C code)"}


class WorkerHandle:
    """Starts, wakes and ends a worker. Its pipe carries only wake-ups and one start-up report."""

    def __init__(self, context: Any) -> None:
        self._context, self._start = context or multiprocessing, time.perf_counter()
        self.pipe, self._child_pipe = self._context.Pipe()
        self._stack_file = SharedFile.create()
        self._payload = WorkerPayload(None)
        self.process: Any = None
        self.is_ready = False
        self._first_seen: dict[int, tuple[float, float, float]] = {}  # by thread

    def start(self, setup: worker.WorkerSetup, *shared: Any) -> None:
        # The payload's file stays open until the worker is ready: Windows would delete it.
        self._payload, name = WorkerPayload(setup), f"dlviz-worker-{setup.id}"
        args = self._payload, *shared, self._stack_file, self._child_pipe
        process = self._context.Process(target=worker.main, args=args, name=name, daemon=True)
        with self._child_pipe, _ctrl_c_blocked(self._context):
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
        self._payload.close()
        return WorkerStarted(id, self._start, outcome)

    def overdue_thread(self, status: np.ndarray, now: float) -> int | None:
        """Return a thread whose sample has taken too long, not counting time spent suspended.

        The pool's clock stops during a long training step, and the worker's while a sample holds
        the GIL, so whichever has run longer counts.
        """
        awake = status[0, AWAKE_SECONDS]
        for thread in np.isfinite(status[:, LIMIT]).nonzero()[0].tolist():
            since, limit = status[thread, SINCE], status[thread, LIMIT]
            if self._first_seen.get(thread, (None,))[0] != since:
                self._first_seen[thread] = since, now, awake + worker.TICK_SECONDS
            _, by_pool, by_worker = self._first_seen[thread]
            if max(now - by_pool, awake - by_worker) > limit:
                return thread
        return None

    def kill_and_get_stacks(self) -> dict[int, str]:
        """Kill the worker. Return each thread's calls in the user's code, innermost first."""
        if worker.DUMP_STACK and self.process.is_alive():
            os.kill(self.process.pid, worker.DUMP_STACK)
            self.process.join(1)
        self.process.kill()
        with self._stack_file.reopen() as file:
            text = file.read().decode(errors="replace")
        return {
            int(thread, 16): "\n".join(
                itertools.takewhile(lambda line: OUR_FOLDER not in line, frames.splitlines())
            )
            for thread, frames in re.findall(r"hread (0x\w+).*\n((?:  File.*\n)*)", text)
        }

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
        self._payload.close()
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
