"""One loader, for two epochs. These functions run in a process of their own."""

from __future__ import annotations

import copy
import random
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .._common.batches import to_device
from ..timeline.record import Timeline
from ..tracing.trace import trace
from . import devices, limits, workloads
from .limits import Limit
from .loaders import LOADERS, LoaderConfig
from .plan import Plan
from .synthetic import Waiting
from .workloads import Workload, WorkloadOptions


class WorkloadInfo(NamedTuple):
    """What the sweep needs to know of a workload, which only a subprocess builds."""

    device: str
    samples: int
    batch_size: int
    limits: dict[int, Limit]  # for each number of workers to try
    takes_batches: bool


def _build(plan: Plan, scratch: Path) -> Workload:
    device = torch.device(plan.device)
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)
    most = max(plan.workers, default=None)
    options = WorkloadOptions(device, plan.data_dir, plan.scale, scratch, most)
    return workloads.build(plan.workload, options)


def describe(plan: Plan, scratch: Path) -> WorkloadInfo:
    work = _build(plan, scratch)
    size = plan.batch_size or work.batch_size
    own = {work.workers // 4, work.workers // 2} if plan.sweeps_workers else set()
    counts, device = plan.workers or sorted({*own, work.workers}), torch.device(plan.device)
    found = limits.measure(work, device, size, counts)
    name = devices.describe(device)
    return WorkloadInfo(name, len(work.dataset), size, found, work.takes_batches())


def run(
    plan: Plan, scratch: Path, name: str, workers: int, seed: int, traced: bool = False
) -> tuple[dict[str, Any], Timeline | None]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    work, device = _build(plan, scratch), torch.device(plan.device)
    size = plan.batch_size or work.batch_size
    if work.is_synthetic:
        torch.set_num_threads(1)
    if work.step and not isinstance(work.dataset, Waiting):
        # The first steps choose kernels and allocate memory, whichever loader feeds them
        payload = work.payload(size)
        for _ in range(limits.WARM_UP):
            _step(work, copy.deepcopy(payload), device)
    torch.zeros(1, pin_memory=device.type == "cuda").to(device)  # opens the device's context
    devices.synchronize(device)
    random.seed(seed)
    torch.manual_seed(seed)
    start = time.perf_counter()
    loader: Any = LOADERS[name].build(LoaderConfig(work, workers, size, device))
    if traced:
        loader = trace(loader)
    found: dict[str, Any] = {"first": _epoch(loader, work, device, start)}
    if isinstance(work.dataset, Waiting):
        work.dataset.epoch.value = 1
    found["later"] = _epoch(loader, work, device, time.perf_counter())
    found["device_bytes"] = torch.cuda.max_memory_allocated() if device.type == "cuda" else None
    return found, loader.timeline.epoch(-1) if traced else None


def _step(work: Workload, payload: Any, device: torch.device) -> None:
    if device.type != "cpu":
        payload = to_device(payload, device)
    if work.step:
        work.step(payload)


def _epoch(
    loader: Iterable[Any], work: Workload, device: torch.device, start: float
) -> dict[str, float]:
    clock, seen = devices.DeviceTimer(device), []
    asked, waiting = start, 0.0
    for indices, payload in loader:
        waiting += time.perf_counter() - asked
        seen.append(indices.clone())  # reading them now would make the loop wait for a GPU
        with clock.step():
            _step(work, payload, device)
        asked = time.perf_counter()
    waiting += time.perf_counter() - asked
    devices.synchronize(device)
    seconds = time.perf_counter() - start
    counts = np.bincount(torch.cat(seen).cpu().numpy() if seen else [], minlength=len(work.dataset))
    if (counts != 1).any():
        raise RuntimeError(
            f"{(counts == 0).sum()} samples were lost, {(counts > 1).sum()} repeated"
        )
    return {"seconds": seconds, "waiting": waiting, "busy": clock.total()}
