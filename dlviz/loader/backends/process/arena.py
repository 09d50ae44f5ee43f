"""Memory that a pool's processes share, handed out in regions and reused.

    offset 0             capacity
    |  mapped: /dev/shm  |  spilled: a temporary file, read and written  ...

A shared table lists the regions in use, each with the id of the task that owns it. A new region
takes the lowest gap that fits, so the same warm pages serve again and again. Writing the owner is
the last step of taking a region and the only step of freeing one, so a process may die at any
moment. Each process maps only as much as it has needed.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from ...._common import machine
from ...._common.shared_file import SharedFile

FREE, LENT = 0, -1  # owners that are not tasks
ALIGNMENT = 64  # a cache line
MAX_INLINE_BYTES = 1536  # of a message that needs no region; a job of 256 indices fits
POPULATE_WRITE = 23  # Linux's madvise code, which the mmap module does not name


class Region(NamedTuple):
    """A range of bytes, and its row in the arena's table."""

    row: int
    start: int
    size: int


class SharedArena:
    """An allocator that any of the pool's processes may call."""

    def __init__(self, rows: int, capacity: int, *files: SharedFile) -> None:
        self.rows, self.capacity, folder = (
            rows,
            max(capacity, mmap.PAGESIZE),
            machine.memory_folder(),
        )
        self._files = files or tuple(map(SharedFile.create, (folder, folder, None)))
        self._index, self._data, self._spill = self._files
        table = np.frombuffer(self._index.map_reserved(24 * rows), np.int64)
        self.owners, self._starts, self._ends = table.reshape(3, rows)
        self.memory = self._data.map(mmap.PAGESIZE)
        self._touched = 0  # this process has reserved and touched the pages below here
        self._growing = threading.Lock()  # for the map and that mark

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArena, (self.rows, self.capacity, *self._files)

    def allocate(self, owner: int, size: int) -> Region:
        """Return a new region: a mapped one if there is room."""
        region = self._first_fit(owner, size, 0)
        with self._growing:
            if self.is_mapped(region) and self._touch(region.start + size):
                return region
        self.free(region)
        return self._first_fit(owner, size, self.capacity)

    def _first_fit(self, owner: int, size: int, lowest: int) -> Region:
        span, lowest = _round_up(max(size, 1), ALIGNMENT), _round_up(lowest, ALIGNMENT)
        with self._index.locked():
            used = self.owners != FREE
            row = int(used.argmin())
            if used[row]:
                raise MemoryError("The loader has run out of shared-memory regions.")
            gaps = np.maximum(np.concatenate(([0], np.sort(self._ends[used]))), lowest)
            fits = np.flatnonzero(np.sort(self._starts[used]) - gaps[:-1] >= span)
            start = int(gaps[fits[0] if len(fits) else -1])
            self._starts[row], self._ends[row] = start, start + span
            self.owners[row] = owner
        return Region(row, start, size)

    def _touch(self, end: int) -> bool:
        """Make sure of the pages below `end`, and say whether the system had them."""
        if end > self._touched:
            end = min(_round_up(end, mmap.PAGESIZE), self.capacity)
            memory = self._map_up_to(end)
            if not self._data.reserve(self._touched, end):
                return False
            if sys.platform == "linux":  # one call in place of a fault for every page
                with contextlib.suppress(OSError):
                    memory.madvise(POPULATE_WRITE, self._touched, end - self._touched)
            self._touched = end
        return True

    def _map_up_to(self, end: int) -> mmap.mmap:
        """Return a map that reaches `end`. An older, shorter one lasts while it has views."""
        if end > len(self.memory):
            size = min(2 * end + 8 * machine.MiB, self.capacity)
            self.memory, self._touched = self._data.map(size), 0
        return self.memory

    def map_again(self, size: int) -> mmap.mmap | None:
        """Return a new map of about `size` bytes, if the system has pages for all of it."""
        size = min(_round_up(size, mmap.PAGESIZE), self.capacity)
        return self._data.map(size) if self._data.reserve(0, size) else None

    def is_mapped(self, region: Region) -> bool:
        return region.start + max(region.size, 1) <= self.capacity

    def is_crowded(self) -> bool:
        """Say whether the rows that are left must be kept for messages."""
        return int(np.count_nonzero(self.owners)) > self.rows // 2

    def view(self, region: Region) -> np.ndarray:
        with self._growing:
            memory = self._map_up_to(region.start + region.size)
        return np.frombuffer(memory, np.uint8, region.size, region.start)

    def write(self, owner: int, data: bytes | memoryview) -> Region:
        region = self.allocate(owner, len(data))
        if self.is_mapped(region):
            self.view(region).data[:] = data
        else:
            with self._spill_at(region) as file:
                file.write(data)
        return region

    def read(self, region: Region) -> np.ndarray:
        """Return a copy of a region."""
        if self.is_mapped(region):
            return self.view(region).copy()
        with self._spill_at(region) as file:
            file.readinto(data := np.empty(region.size, np.uint8))  # type: ignore[attr-defined]
        return data

    @contextlib.contextmanager
    def _spill_at(self, region: Region) -> Iterator[IO[bytes]]:
        with self._index.locked(), self._spill.reopen(region.start - self.capacity) as file:
            yield file

    def send(self, owner: int, data: bytes) -> bytes | Region:
        """Return a message that is small enough for the queue."""
        return data if len(data) <= MAX_INLINE_BYTES else self.write(owner, data)

    def receive(self, message: bytes | Region) -> Any:
        if isinstance(message, bytes):
            return message
        data = self.read(message).data
        self.free(message)
        return data

    def free(self, region: Region) -> None:
        self.owners[region.row] = FREE

    def free_all(self, owner: int) -> None:
        self.owners[self.owners == owner] = FREE

    def close(self) -> None:
        """Give all pages back to the system, except those that are lent."""
        lent, page = self.owners == LENT, mmap.PAGESIZE
        if hasattr(mmap, "MADV_REMOVE"):
            with self._data.map(os.fstat(self._data.fileno()).st_size) as memory:
                starts, ends = (
                    [0, *sorted(self._ends[lent])],
                    [*sorted(self._starts[lent]), len(memory)],
                )
                for start, end in zip(starts, ends, strict=True):
                    if (start := _round_up(start, page)) < (end := end // page * page):
                        with contextlib.suppress(OSError):
                            memory.madvise(mmap.MADV_REMOVE, start, end - start)
        self.owners = self.owners.copy()  # a lent region may still be freed
        del self.memory, self._starts, self._ends
        for file in self._files:
            file.close()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
