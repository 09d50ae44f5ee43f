"""The last stage of a batch: pinning it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory  # private, but exactly DataLoader's way

from .config import LoaderConfig


class Delivery:
    """Pins finished batches ahead of the training loop, in a thread if there are workers."""

    def __init__(self, config: LoaderConfig) -> None:
        self.is_active = config.pin_memory and can_pin()
        self._thread = None
        if self.is_active and config.num_workers:
            device = torch.accelerator.current_device_index()
            self._thread = ThreadPoolExecutor(1, "dlviz-pin", _set_up_thread, (device,))

    def start(self, open_batch: Callable[[], Any]) -> Callable[[], Any]:
        """Begin on a batch. Return a function that waits for it."""

        def pin() -> Any:
            return pin_memory(open_batch())

        return self._thread.submit(pin).result if self._thread else pin

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)


def can_pin() -> bool:
    """Say whether an accelerator uses pinned memory, and warn as `DataLoader` does if none does."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if accelerator and accelerator.type != "mps":
        return True
    warnings.warn(
        "pin_memory is set, but no accelerator is found that uses pinned memory.", stacklevel=2
    )
    return False


def _set_up_thread(device: int) -> None:
    torch.set_num_threads(1)  # for this thread, as in DataLoader's: a copy would take every core
    torch.accelerator.set_device_index(device)  # or every rank would open a context on device 0
