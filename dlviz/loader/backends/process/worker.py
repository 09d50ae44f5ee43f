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
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import worker as torch_worker  # no public way to set the worker's info

from ...._common import datasets
from ...._common.generators import seed_globals
from ...._common.machine import MiB
from ...._common.shared_file import SharedFile
from ...failure import Failure
from ...fetch import STOP, WHOLE, Fetcher, Job, Result
from .arena import SharedArena
from .packer import BatchPacker
from .payload import WorkerPayload
from .queue import ASLEEP, AWAKE_SECONDS, SharedTaskQueue
from .serialization import dumps, loads

WAKE = b""
DUMP_STACK = getattr(signal, "SIGRTMAX", None)  # the usual signals belong to the user
GRACE_SECONDS = 5  # for a worker to finish the sample in hand, as under DataLoader
TICK_SECONDS = 0.25  # of the clock by which a worker shows that it was not suspended


class WorkerSetup(NamedTuple):
    """What a new worker is given."""

    id: int
    num_workers: int
    seed: int
    fetcher: Fetcher
    init_fn: Callable[[int], None] | None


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
        id, num_workers, seed, fetcher, init_fn = payload.open()
        fetcher.status = queue.status[id].data
        _end_with_parent(fetcher.status)
        info = {"id": id, "num_workers": num_workers, "seed": seed, "dataset": fetcher.dataset}
        torch_worker._worker_info = torch_worker.WorkerInfo(**info)
        torch.manual_seed(seed)  # reaches every device
        seed_globals(seed)
        if init_fn is not None:
            init_fn(id)
    except Exception as error:
        pipe.send_bytes(dumps(Failure(error, "starting")))
        return
    runner = JobRunner(fetcher, arena)
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send_bytes(dumps(time.perf_counter()))
        while not fetcher.status[STOP]:
            if (claimed := queue.claim(id)) is None:
                pipe.recv_bytes()
            elif queue.finish(claimed[0], *runner.run(*claimed[1])):
                pipe.send_bytes(WAKE)


class JobRunner:
    """Turns a job's message into its result's, whatever goes wrong."""

    def __init__(self, fetcher: Fetcher, arena: SharedArena) -> None:
        self._fetcher, self._arena, self._packer = fetcher, arena, BatchPacker(arena)
        self._epoch: int | None = None
        fetcher.collate_fn = self._packer.wrap(fetcher.collate_fn)

    def run(self, task_id: int, message: Any) -> tuple[Any, int]:
        """Return the result's message, and the bytes that its batch holds."""
        arena, doing = self._arena, "unpickling"
        try:
            job: Job = loads(arena.receive(message))
            doing = "calling the dataset's set_epoch for"
            if job.epoch is not None and job.epoch != self._epoch:
                datasets.set_epoch(self._fetcher.dataset, job.epoch)
                self._epoch = job.epoch
            doing = "sending the batch of"
            result = self._fetch_and_pack(task_id, job)
            return arena.send(task_id, dumps(result)), result.nbytes
        except Exception as error:
            arena.free_all(task_id)
            return arena.send(task_id, dumps(Result(failures={WHOLE: Failure(error, doing)}))), 0

    def _fetch_and_pack(self, task_id: int, job: Job) -> Result:
        # Samples need not be picklable. If a part cannot be sent, its batch loads it again.
        samples: dict[int, Any] = {}
        for part in job.parts:
            with contextlib.suppress(Exception):
                samples |= loads(part.body, list(map(self._arena.read, part.regions)))
        self._packer.begin(task_id)
        result = self._fetcher.fetch(job, samples)
        value, result.value = result.value, None
        try:
            result.value = self._packer.pack(value)
            result.nbytes = result.value.nbytes
        except Exception:
            if not job.positions:
                raise
        return result


def _handle_signals(stack_file: SharedFile) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    if DUMP_STACK:
        # faulthandler answers even from inside C code. The signal then ends the worker, because a
        # call that it has interrupted may return nonsense.
        signal.signal(DUMP_STACK, signal.SIG_DFL)
        faulthandler.register(DUMP_STACK, stack_file.fileno(), all_threads=False, chain=True)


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
            status[AWAKE_SECONDS] += TICK_SECONDS
        status[STOP] = True
        time.sleep(0 if status[ASLEEP] else GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory, only to fault it in for the next."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
            mallopt(mmap_threshold, 32 * MiB)  # the most that glibc allows
            mallopt(trim_threshold, 128 * MiB)
