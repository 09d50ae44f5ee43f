"""Page-locking the arena, so that the GPU copies straight from it, with no copy to pin it."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .arena import Region, SharedArena

PORTABLE = 1  # cudaHostRegisterPortable: locked for every device


class PageLocker:
    """Keeps a second, registered map over the part of the arena that is in use.

    A tensor must lie inside one registration. So when the arena grows, a longer map is registered
    whole, and the shorter one is unregistered once its last view has gone.
    """

    def __init__(self, arena: SharedArena, warn: Callable[[str], None]) -> None:
        self._arena, self._warn, self._has_failed = arena, warn, False
        self._locked = np.empty(0, np.uint8)

    def view(self, region: Region) -> np.ndarray:
        """Return a region: page-locked if possible, and otherwise for torch to pin."""
        end = region.start + region.size
        if end > len(self._locked) and not self._has_failed:
            self._has_failed = not self._lock(end + end // 4)  # so that it seldom has to grow
            if self._has_failed:
                self._warn(
                    "The loader's shared memory cannot be page-locked, so batches are copied to "
                    "pinned memory first, which is slower. Check `ulimit -l` and /dev/shm."
                )
        if end > len(self._locked):
            return self._arena.view(region)
        return np.frombuffer(self._locked.data, np.uint8, region.size, region.start)

    def _lock(self, size: int) -> bool:
        if (memory := self._arena.map_again(size)) is None:
            return False
        locked = np.frombuffer(memory, np.uint8)
        runtime, address = torch.cuda.cudart(), locked.ctypes.data
        if int(runtime.cudaHostRegister(address, len(locked), PORTABLE)):
            # It returns a code, which the next kernel would raise. Let that be one of ours.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device="cuda").add_(1)
            return False
        weakref.finalize(locked, _unlock, runtime, address, memory, os.getpid()).atexit = False
        self._locked = locked
        return True

    def close(self) -> None:
        self._locked = np.empty(0, np.uint8)


def _unlock(runtime: Any, address: int, still_mapped: mmap.mmap, pid: int) -> None:
    if os.getpid() == pid:
        runtime.cudaHostUnregister(address)
