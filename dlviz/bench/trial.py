"""One loader, for two epochs. These functions run in a process of their own."""

from __future__ import annotations

import random
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..timeline.record import Timeline
from ..tracing.trace import trace
from . import devices, workloads
from .loaders import LOADERS, LoaderConfig
from .plan import Plan
from .synthetic import Waiting
from .workloads import Workload, WorkloadOptions


class WorkloadInfo(NamedTuple):
    """What the sweep needs to know of a workload, which only a subprocess builds."""

    device: str
    samples: int
    batch_size: int
    limits: dict[int, float | None]  # for each number of workers to try
    takes_batches: bool


def _build(plan: Plan, scratch: Path) -> Workload:
    device = torch.device(plan.device)
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)
    return workloads.build(
        plan.workload, WorkloadOptions(device, plan.data_dir, plan.scale, scratch)
    )


def describe(plan: Plan, scratch: Path) -> WorkloadInfo:
    work = _build(plan, scratch)
    size = plan.batch_size or work.batch_size
    limits = {count: work.limit(count, size) for count in plan.workers or [work.workers]}
    device = devices.describe(torch.device(plan.device))
    return WorkloadInfo(device, len(work.dataset), size, limits, work.takes_batches())


def run(
    plan: Plan, scratch: Path, name: str, workers: int, seed: int, traced: bool = False
) -> tuple[dict[str, Any], Timeline | None]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    work, device = _build(plan, scratch), torch.device(plan.device)
    size = plan.batch_size or work.batch_size
    if work.is_synthetic:
        torch.set_num_threads(1)
    else:  # the first steps choose kernels and allocate memory, whichever loader feeds them
        batch = next(iter(DataLoader(work.dataset, size, collate_fn=work.collate_fn)))
        for _ in range(3):
            _step(work, batch[1], device)
    torch.zeros(1, pin_memory=device.type == "cuda").to(device)  # opens the device's context
    devices.synchronize(device)
    random.seed(seed)
    torch.manual_seed(seed)
    start = time.perf_counter()
    loader: Any = LOADERS[name].build(LoaderConfig(work, workers, size, device.type == "cuda"))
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
        payload = devices.move(payload, device)
    if work.step:
        work.step(payload)


def _epoch(
    loader: Iterable[Any], work: Workload, device: torch.device, start: float
) -> dict[str, float]:
    clock, seen = devices.DeviceTimer(device), []
    asked, waiting = start, 0.0
    for indices, payload in loader:
        waiting += time.perf_counter() - asked
        seen.append(indices.numpy().copy())
        with clock.step():
            _step(work, payload, device)
        asked = time.perf_counter()
    waiting += time.perf_counter() - asked
    devices.synchronize(device)
    seconds = time.perf_counter() - start
    counts = np.bincount(np.concatenate([np.empty(0, int), *seen]), minlength=len(work.dataset))
    if (counts != 1).any():
        raise RuntimeError(
            f"{(counts == 0).sum()} samples were lost, {(counts > 1).sum()} repeated"
        )
    return {"seconds": seconds, "waiting": waiting, "busy": clock.total()}
