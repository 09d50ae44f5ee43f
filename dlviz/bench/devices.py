"""Finding a device, and timing work on it."""

from __future__ import annotations

import contextlib
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._common.batches import fields_of, rebuild


def find(name: Any) -> torch.device:
    present = torch.accelerator.current_accelerator(check_available=True)
    name = str(name).strip().lower()
    if name == "auto":
        return torch.device(present.type if present else "cpu")
    count = torch.accelerator.device_count() if present else 0
    choices = ["auto", "cpu", *(f"{present}:{index}" for index in range(count))]
    with contextlib.suppress(RuntimeError):
        device = torch.device(name)
        if device.type == "cpu" or f"{device.type}:{device.index or 0}" in choices:
            return device
    raise ValueError(f"device {name!r} is not on this machine. Choose from {', '.join(choices)}.")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({processor()})" if device.type == "cpu" else str(device)


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def move(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    fields = fields_of(batch)
    return rebuild(batch, {k: move(v, device) for k, v in fields.items()}) if fields else batch


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class DeviceTimer:
    """Adds up the time that a device spends on steps. CUDA is not made to wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._events: list[Any] = []

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self._device.type == "cuda":
            began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            began.record()
            yield
            ended.record()
            self._events.append((began, ended))
        else:
            start = time.perf_counter()
            yield
            synchronize(self._device)
            self._seconds += time.perf_counter() - start

    def total(self) -> float:
        """Call it after `synchronize`."""
        return self._seconds + sum(began.elapsed_time(end) for began, end in self._events) / 1000
