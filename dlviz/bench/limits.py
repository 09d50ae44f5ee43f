"""The shortest possible epoch, from timing each of its parts alone."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.data import BatchSampler, RandomSampler
from torch.utils.data._utils.pin_memory import pin_memory

from .._common import machine
from .._common.batches import to_device
from ..batching import BatchIndexed
from . import devices
from .remote import RemotePhotos
from .server import SLOW_EVERY
from .synthetic import Waiting
from .workloads import Workload

WARM_UP, REPEATS = 3, 10  # calls of a step or a copy
LOADING_SECONDS = 3  # enough for several hundred photos, so that some are large


class Limit(NamedTuple):
    """Seconds for each part of an epoch. The parts can overlap, so the largest is the limit."""

    steps: float
    copies: float
    loading: float


def measure(
    work: Workload, device: torch.device, batch_size: int, worker_counts: list[int]
) -> dict[int, Limit]:
    """Return the limit for each number of workers."""
    size = min(batch_size, len(work.dataset))
    step, moving = _step_and_copy_seconds(work, device, size)
    batches = len(work.dataset) / size
    wall, cpu = _loading_seconds(work, size)
    least = cpu / machine.usable_cores()
    return {
        workers: Limit(step * batches, moving * batches, max(wall / max(workers, 1), least))
        for workers in worker_counts
    }


def _step_and_copy_seconds(work: Workload, device: torch.device, size: int) -> tuple[float, float]:
    if isinstance(work.dataset, Waiting):  # its payload is a zero, and its step a fixed wait
        return work.step_seconds, 0.0
    payload = work.payload(size)
    if device.type == "cuda":
        payload = pin_memory(payload)
    moving = 0.0 if device.type == "cpu" else _seconds(lambda: to_device(payload, device), device)
    step, batch = work.step, to_device(payload, device)
    if step is None:
        return 0.0, moving
    # A step may pop the labels from its batch, so each gets a container of its own
    fresh = (lambda: batch) if torch.is_tensor(batch) else (lambda: copy.copy(batch))
    return _seconds(lambda: step(fresh()), device), moving


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    """Return the mean time of a call, with the work that it queues on the device."""
    for count in WARM_UP, REPEATS:
        devices.synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            action()
        devices.synchronize(device)
    return (time.perf_counter() - start) / REPEATS


def _loading_seconds(work: Workload, size: int) -> tuple[float, float]:
    """Return one worker's wall and CPU time for an epoch's samples, without collating them."""
    if isinstance(work.dataset, Waiting):
        return work.dataset.total_seconds(), 0.0
    torch.set_num_threads(1)  # as in a worker
    fetch = work.fetch
    if work.takes_batches():
        fetch = BatchIndexed(work.dataset, **work.batch_options).__getitems__
    batches = list(BatchSampler(RandomSampler(work.dataset), size, drop_last=False))
    if isinstance(work.dataset, RemotePhotos):  # these have the right share of slow requests
        batches = [list(range(min(SLOW_EVERY, len(work.dataset))))]
    loaded, wall, cpu = 0, time.perf_counter(), time.process_time()
    for indices in batches:
        fetch(indices)
        loaded += len(indices)
        if time.perf_counter() - wall > LOADING_SECONDS:
            break
    scale = len(work.dataset) / loaded
    return (time.perf_counter() - wall) * scale, (time.process_time() - cpu) * scale
