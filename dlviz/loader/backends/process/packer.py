"""Putting a worker's batch into the arena.

Large tensors and arrays each get a region, and small ones go inside the pickle. So no tensor costs
a file descriptor, and keeping a batch's labels does not keep its images.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import (
    collate,
)  # its table of functions is a documented extension point

from . import serialization
from .arena import Region, SharedArena
from .tensors import is_dense

LARGE_BYTES = 128 * 1024  # below this, pickling a buffer is cheaper than allocating a region


class SerializedBatch(NamedTuple):
    """A pickle, and the regions that hold its large buffers."""

    body: bytes
    regions: list[Region]

    @property
    def nbytes(self) -> int:
        return len(self.body) + sum(region.size for region in self.regions)


class BatchPacker(threading.local):
    """Serializes one task at a time in each thread. `default_collate` stacks into the arena."""

    def __init__(self, arena: SharedArena) -> None:
        self._arena, self._is_collating = arena, False
        self.begin(0)
        # In a worker, torch's own function opens a shared-memory file for each tensor.
        if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = self._stack

    def begin(self, task_id: int) -> None:
        self._task_id, self._is_collating = task_id, False
        self._stacked: dict[int, Region] = {}  # by address

    def wrap(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Only `default_collate` may stack into the arena: another could keep what it stacks."""

        def collate_in_place(samples: Any) -> Any:
            self._is_collating = True
            return collate_fn(samples)

        return collate_in_place if collate_fn is collate.default_collate else collate_fn

    def _stack(self, tensors: list[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
        first, arena = tensors[0], self._arena
        if not is_dense(first) or first.requires_grad:
            return collate.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
        shape, nbytes = (len(tensors), *first.shape), len(tensors) * first.nbytes
        if self._is_collating and nbytes >= LARGE_BYTES and not arena.is_crowded():
            region = arena.allocate(self._task_id, nbytes)
            if arena.is_mapped(region):
                out = torch.frombuffer(arena.view(region), dtype=first.dtype).view(shape)
                self._stacked[out.data_ptr()] = region
                return torch.stack(tensors, out=out)
            arena.free(region)
        return torch.stack(tensors, out=first.new_empty(shape))

    def pack(self, value: Any) -> SerializedBatch:
        regions, self._is_collating = [], False

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) < LARGE_BYTES:
                return True
            region = self._stacked.pop(np.frombuffer(data, np.uint8).ctypes.data, None)
            if region is None or region.size != len(data):
                if self._arena.is_crowded():
                    return True
                region = self._arena.write(self._task_id, data)
            regions.append(region)
            return False

        return SerializedBatch(serialization.dumps(value, stays_in_pickle), regions)
