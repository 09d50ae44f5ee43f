"""A worker process: claim a task, load it, leave a report, and sleep when there is none."""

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
from torch.utils.data import default_collate

from .._common import datasets
from .._common.generators import seed_globals
from .._common.machine import MiB
from . import internals, transport
from .board import ASLEEP, STOP, Board
from .failure import Failure
from .fetch import WHOLE, Fetcher, Job, Result
from .heap import Heap
from .shipping import Shipment
from .system import SharedFile

WAKE = b""
SHOW_STACK = getattr(signal, "SIGRTMAX", None)  # the usual signals belong to the user
GRACE_SECONDS = 5  # for a worker to finish the sample in hand, as under DataLoader


class Setup(NamedTuple):
    fetcher: Fetcher
    init_fn: Callable[[int], None] | None
    workers: int


def main(
    id: int,
    seed: int,
    shipment: Shipment,
    board: Board,
    heap: Heap,
    stacks: SharedFile,
    pipe: Connection,
) -> None:
    _handle_signals(stacks)
    _end_with_parent(board.workers[id].data)
    _keep_freed_memory()
    gc.freeze()  # what was inherited is not ours to finalize, or to copy by visiting it
    gc.enable()  # the parent may have put it off to start this worker
    torch.set_num_threads(1)
    try:
        fetcher, init_fn, workers = shipment.open()
        internals.set_worker_info(id, workers, seed, fetcher.dataset)
        torch.manual_seed(seed)  # reaches every device
        seed_globals(seed)
        if init_fn is not None:
            init_fn(id)
    except Exception as error:
        pipe.send_bytes(transport.dumps(Failure(error, "starting")))
        return
    fetcher.status = board.workers[id].data
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send_bytes(transport.dumps(time.perf_counter()))
        _serve(id, fetcher, board, heap, pipe)


def _serve(id: int, fetcher: Fetcher, board: Board, heap: Heap, pipe: Connection) -> None:
    packer = transport.Packer(heap, stack_in_place=fetcher.collate_fn is default_collate)
    internals.replace_stacking(packer.stack)
    epoch = None
    while not fetcher.status[STOP]:
        if (claimed := board.claim(id)) is None:
            pipe.recv_bytes()
            continue
        row, ticket, message = claimed
        packer.begin(ticket)
        doing = "unpickling"
        try:
            job: Job = transport.loads(heap.receive(message))
            doing = "calling the dataset's set_epoch for"
            if job.epoch is not None and job.epoch != epoch:
                datasets.set_epoch(fetcher.dataset, job.epoch)
                epoch = job.epoch
            doing = "sending the batch of"
            result = _load(job, fetcher, heap, packer)
            report = heap.send(ticket, transport.dumps(result))
        except Exception as error:
            heap.free(ticket)
            result = Result(failures={WHOLE: Failure(error, doing)})
            report = heap.send(ticket, transport.dumps(result))
        nbytes = result.value.nbytes if result.value else 0
        del result
        if board.finish(row, report, nbytes):
            pipe.send_bytes(WAKE)


def _load(job: Job, fetcher: Fetcher, heap: Heap, packer: transport.Packer) -> Result:
    """Do a job, and return its result with a parcel, or None, for a value."""
    ready: dict[int, Any] = {}
    # Samples need not be picklable. If a part cannot travel, its batch loads it again.
    for part in job.parts:
        with contextlib.suppress(Exception):
            ready |= part.open([heap.copy(region) for region in part.regions])
    result = fetcher.fetch(job, ready, lambda: setattr(packer, "collating", True))
    try:
        result.value = packer.pack(result.value)
    except Exception:
        if not job.places:
            raise
        result.value = None
    return result


def _handle_signals(stacks: SharedFile) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    if SHOW_STACK:
        # faulthandler answers even from inside C code. The signal then ends the worker, because a
        # call that it has interrupted may return nonsense.
        signal.signal(SHOW_STACK, signal.SIG_DFL)
        faulthandler.register(SHOW_STACK, stacks.file, all_threads=False, chain=True)


def _end_with_parent(status: Any) -> None:
    """If the training process dies, end after the sample in hand, or else after the grace."""
    parent, first_parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    if sys.platform == "linux":
        # A stuck sample may hold the GIL, so that no Python runs. Then the kernel sends signal
        # number GRACE_SECONDS, and C's `alarm`, as its handler, takes that number as its delay.
        import fcntl

        libc = ctypes.CDLL(None)
        libc.signal(GRACE_SECONDS, libc.alarm)
        with contextlib.suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, GRACE_SECONDS)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        while parent.is_alive() and os.getppid() == first_parent_id:
            parent.join(1)
        status[STOP] = True
        if not status[ASLEEP]:
            time.sleep(GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory, only to fault it in for the next."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
            mallopt(mmap_threshold, 32 * MiB)
            mallopt(trim_threshold, 128 * MiB)
