"""Copying batches to pinned memory, off the training thread."""

from __future__ import annotations

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch


def is_wanted(pin_memory: bool, pin_memory_device: str) -> bool:
    """Say whether to pin, with a warning wherever `DataLoader` gives one."""
    if not pin_memory:
        return False
    if pin_memory_device:
        warnings.warn(
            "pin_memory_device is deprecated, and ignored: the current accelerator is used.",
            stacklevel=2,
        )
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    if accelerator is None or accelerator.type == "mps":
        warnings.warn(
            "pin_memory is set, but no accelerator is found that uses pinned memory.", stacklevel=2
        )
        return False
    return True


def start_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "dlviz-pin", _begin, (torch.accelerator.current_device_index(),))


def _begin(device: int) -> None:
    torch.set_num_threads(1)  # for this thread, as in DataLoader's: a copy would take every core
    torch.accelerator.set_device_index(device)  # or every rank would open a context on device 0
