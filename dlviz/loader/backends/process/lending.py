"""Lending regions of the arena to the user, so that a large batch arrives without a copy."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from multiprocessing import connection
from typing import Any

import numpy as np

from .arena import LENT, Region, SharedArena
from .page_lock import PageLocker

MAX_MAPS = 32  # that the user's tensors may keep alive, since each holds a file descriptor

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()
_child_ends: dict[tuple[int, int], list[Any]] = {}  # by the process and thread that is forking


class Lender:
    """Takes a region back when no tensor, array or forked child can see it any more."""

    def __init__(
        self,
        arena: SharedArena,
        max_bytes: int,
        min_batches: int = 2,
        locker: PageLocker | None = None,
    ) -> None:
        self._arena, self._locker = arena, locker
        self._max_bytes, self._min_batches = max_bytes, min_batches  # the larger one counts
        self._pid = os.getpid()
        self._lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        # For each forked child: a pipe that closes when it ends, and the buffers that it inherited
        self._inherited: dict[Any, list[np.ndarray]] = {}
        _lenders.add(self)

    def hand_out(self, regions: list[Region]) -> list[np.ndarray]:
        """Return regions for the user: lent while the user keeps few, and as copies after that."""
        for pipe in connection.wait(list(self._inherited), 0) if self._inherited else ():
            del self._inherited[pipe]
        arena, kept = self._arena, [len(buffer) for buffer in self._lent.values()]
        size = sum(region.size for region in regions)
        fair = min(max(self._max_bytes, self._min_batches * size), arena.capacity // 2)
        lend = sum(kept) <= fair and len(kept) < arena.rows // 4 and len(_maps) < MAX_MAPS
        return [self._lend(r) if lend and arena.is_mapped(r) else arena.read(r) for r in regions]

    def _lend(self, region: Region) -> np.ndarray:
        # The finalizer sits on the buffer, which every view of the tensor keeps alive.
        buffer = self._lent[region.row] = (self._locker or self._arena).view(region)
        weakref.finalize(buffer, self._take_back, region).atexit = False
        self._arena.owners[region.row] = LENT
        _maps.add(self._arena.memory)
        return buffer

    def _take_back(self, region: Region) -> None:
        if os.getpid() == self._pid:  # a forked child drops only its own copy of the tensor
            self._arena.free(region)

    def close(self) -> None:
        """Call it after closing the arena, which then reuses nothing."""
        _lenders.discard(self)
        self._inherited.clear()
        if self._locker:
            self._locker.close()


def _before_fork() -> None:
    ends = _child_ends[os.getpid(), threading.get_ident()] = []
    for lender in list(_lenders):
        if lender._pid == os.getpid() and (buffers := list(lender._lent.values())):
            ours, theirs = connection.Pipe(duplex=False)
            lender._inherited[ours] = buffers
            ends.append(theirs)


def _after_fork() -> None:
    for end in _child_ends.pop((os.getpid(), threading.get_ident())):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
