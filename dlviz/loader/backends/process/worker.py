"""A worker process: claim a task, do it, leave its result, and sleep when there is none."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import worker as torch_worker  # no public way to set the worker's info

from ...._common import datasets
from ...._common.generators import globals_fingerprint, seed_globals
from ...._common.machine import MiB
from ...._common.shared_file import SharedFile
from ...failure import Failure
from ...fetch import ROW, STOP, WHOLE, Fetcher, Job, Result
from ..base import GRACE_SECONDS
from ..threads import Claimed, SampleThreads
from .arena import SharedArena
from .packer import BatchPacker
from .payload import WorkerPayload
from .queue import AWAKE_SECONDS, SharedTaskQueue
from .serialization import dumps, loads

WAKE = b""
DUMP_STACK = getattr(signal, "SIGRTMAX", None)  # the usual signals belong to the user
TICK_SECONDS = 0.25  # of the clock by which a worker shows that it was not suspended


class WorkerSetup(NamedTuple):
    """What a new worker is given."""

    id: int
    num_workers: int
    seed: int
    fetcher: Fetcher
    init_fn: Callable[[int], None] | None
    checks_draws: bool  # whether to say if samples use the global generators


def main(
    payload: WorkerPayload,
    queue: SharedTaskQueue,
    arena: SharedArena,
    stack_file: SharedFile,
    pipe: Connection,
) -> None:
    _handle_signals(stack_file)
    _keep_freed_memory()
    gc.freeze()  # what was inherited is not ours to finalize, or to copy by visiting it
    torch.set_num_threads(1)
    try:
        id, num_workers, seed, fetcher, init_fn, checks_draws = payload.open()
        _end_with_parent(queue.status[id])
        info = {"id": id, "num_workers": num_workers, "seed": seed, "dataset": fetcher.dataset}
        torch_worker._worker_info = torch_worker.WorkerInfo(**info)
        torch.manual_seed(seed)  # reaches every device
        seed_globals(seed)
        if init_fn is not None:
            init_fn(id)
    except Exception as error:
        pipe.send_bytes(dumps(Failure(error, "starting")))
        return
    tasks = WorkerTasks(id, fetcher, queue, arena, pipe, checks_draws)
    fetchers = fetcher.for_threads()
    for each, status in zip(fetchers, queue.status[id], strict=True):
        each.status = status.data
    threads = SampleThreads(fetchers, tasks.claim)
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send_bytes(dumps(time.perf_counter()))
        if len(fetchers) == 1:  # in the main thread, where a sample may use signals
            threads.serve(fetchers[0])
        else:
            for thread in threads.start(_crash):
                thread.join()


def _crash(error: BaseException) -> None:
    if not isinstance(error, (SystemExit, EOFError, ConnectionError)):
        traceback.print_exception(error)
    os._exit(1)


class WorkerTasks:
    """Takes jobs from the queue and leaves their results there, whatever goes wrong."""

    def __init__(
        self,
        id: int,
        fetcher: Fetcher,
        queue: SharedTaskQueue,
        arena: SharedArena,
        pipe: Connection,
        checks_draws: bool,
    ) -> None:
        self._id, self._queue, self._arena, self._pipe = id, queue, arena, pipe
        self._dataset, self._packer = fetcher.dataset, BatchPacker(arena)
        self._epoch: int | None = None
        self._fingerprint = globals_fingerprint() if checks_draws else None
        fetcher.collate_fn = self._packer.wrap(fetcher.collate_fn)

    def claim(self) -> Claimed | None:
        if (claimed := self._queue.claim(self._id)) is None:
            self._pipe.recv_bytes()
            return None
        (row, (task_id, message)), doing = claimed, "unpickling"
        try:
            job: Job = loads(self._arena.receive(message))
            doing = "calling the dataset's set_epoch for"
            if job.epoch is not None and job.epoch != self._epoch:
                datasets.set_epoch(self._dataset, job.epoch)
                self._epoch = job.epoch
        except Exception as error:
            self._report(row, task_id, Result(failures={WHOLE: Failure(error, doing)}))
            return None
        # Samples need not be picklable. If a part cannot be sent, its batch loads it again.
        samples: dict[int, Any] = {}
        for part in job.parts:
            with contextlib.suppress(Exception):
                samples |= loads(part.body, list(map(self._arena.read, part.regions)))
        return Claimed(row, job, samples, partial(self._finish, row, task_id, job))

    def _finish(self, row: int, task_id: int, job: Job, fetch: Callable[[], Result]) -> None:
        self._packer.begin(task_id)
        try:
            result = fetch()
            value, result.value = result.value, None
            with contextlib.suppress(*[Exception] * bool(job.positions)):
                result.value = self._packer.pack(value)
                result.nbytes = result.value.nbytes
            del value
            result.drew_from_globals = bool(
                self._fingerprint and self._fingerprint != globals_fingerprint()
            )
            self._report(row, task_id, result)
        except Exception as error:
            self._arena.free_all(task_id)
            failure = Failure(error, "sending the batch of")
            self._report(row, task_id, Result(failures={WHOLE: failure}))

    def _report(self, row: int, task_id: int, result: Result) -> None:
        if self._queue.finish(row, self._arena.send(task_id, dumps(result)), result.nbytes):
            with contextlib.suppress(ConnectionError):
                self._pipe.send_bytes(WAKE)


def _handle_signals(stack_file: SharedFile) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    if DUMP_STACK:
        # faulthandler answers even from inside C code. The signal then ends the worker, because a
        # call that it has interrupted may return nonsense.
        signal.signal(DUMP_STACK, signal.SIG_DFL)
        faulthandler.register(DUMP_STACK, stack_file.fileno(), all_threads=True, chain=True)


def _end_with_parent(status: Any) -> None:
    """If the training process dies, end after the sample in hand, or else after the grace."""
    parent, first_parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    if sys.platform == "linux":
        # A stuck sample may hold the GIL, so that no Python runs. So the kernel sends SIGTRAP when
        # the parent dies. Its handler is C's `alarm`, which takes its number, 5, as a delay.
        import fcntl

        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGTRAP, libc.alarm)
        with contextlib.suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGTRAP)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        while parent.is_alive() and os.getppid() == first_parent_id:
            parent.join(TICK_SECONDS)
            status[0, AWAKE_SECONDS] += TICK_SECONDS
        status[:, STOP], deadline = True, time.perf_counter() + GRACE_SECONDS
        while (status[:, ROW] >= 0).any() and time.perf_counter() < deadline:
            time.sleep(0.01)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory, only to fault it in for the next."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
            mallopt(mmap_threshold, 32 * MiB)  # the most that glibc allows
            mallopt(trim_threshold, 128 * MiB)
