"""Finding a device, and timing work on it."""

from __future__ import annotations

import contextlib
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._common.checks import available_device


def find(name: Any) -> torch.device:
    name = str(name).strip().lower()
    if name == "auto":
        present = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        name = present.type if present else "cpu"
    device = available_device(name)
    if device.type == "meta":
        raise ValueError(f"device {name!r} computes nothing, so it cannot be timed. Use auto.")
    return device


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


def memory_bytes(device: torch.device) -> int:
    """Return a CUDA device's memory."""
    return int(torch.cuda.get_device_properties(device).total_memory)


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
