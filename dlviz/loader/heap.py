"""Memory that a pool's processes share, handed out in regions and reused.

    offset 0            capacity
    |  mapped: /dev/shm  |  spill: a temporary file, read and written  ...

A shared table lists the regions in use, each with the ticket of the task that owns it. A new
region takes the lowest gap that fits, so the same warm pages serve again and again. Writing the
owner is the last step of taking a region and the only step of freeing one, so a process may die
at any moment.
"""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import sys
import threading
import weakref
from multiprocessing import connection
from typing import Any, NamedTuple

import numpy as np

from .._common import machine
from .system import SharedFile

FREE, LENT = 0, -1  # owners that are not tickets
ALIGNMENT = 64
SMALL = 1536  # bytes of a message that needs no region
MOST_RETIRED = 16
FIRST_MAP = 8 * machine.MiB
POPULATE_WRITE = 23  # Linux's madvise code, which the mmap module does not name

# Old maps, which live on in tensors that the user keeps. Each holds a descriptor.
_retired: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Region(NamedTuple):
    row: int
    start: int
    size: int


Message = bytes | Region


class Heap:
    def __init__(self, rows: int, budget: int) -> None:
        folder = machine.memory_folder()
        capacity = min(2 * budget + 4 * machine.GiB, machine.shared_bytes() * 3 // 4)
        files = SharedFile.create(folder), SharedFile.create(folder), SharedFile.create()
        self.__setstate__((rows, budget, max(capacity, mmap.PAGESIZE), *files))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.rows, self.budget, self.capacity, self.index, self.data, self.spill

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.rows, self.budget, self.capacity, self.index, self.data, self.spill = state
        self.table = np.frombuffer(self.index.map_reserved(24 * self.rows), np.int64).reshape(3, -1)
        self.memory: mmap.mmap = self.data.map(mmap.PAGESIZE)
        self.warm = 0  # this process has reserved and touched the pages below here
        self.pid = os.getpid()
        self._lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        # For each forked child: a pipe that closes when it ends, and the buffers that it inherited
        self._inherited: dict[Any, list[np.ndarray]] = {}
        _open_heaps.add(self)

    def take(self, ticket: int, size: int) -> Region:
        """Return a new region: a mapped one if there is room."""
        region = self._place(ticket, size, 0)
        if self.is_mapped(region) and self._warm_up(region.start + size):
            return region
        self.free_region(region)
        return self._place(ticket, size, self.capacity)

    def _place(self, ticket: int, size: int, lowest: int) -> Region:
        owners, starts, ends = self.table
        span = -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
        lowest = -(-lowest // ALIGNMENT) * ALIGNMENT
        with self.index.locked():
            used = owners != FREE
            row = int(used.argmin())
            if used[row]:
                raise MemoryError("The loader has run out of shared-memory regions.")
            gaps = np.maximum(np.concatenate(([0], np.sort(ends[used]))), lowest)
            fits = np.flatnonzero(np.sort(starts[used]) - gaps[:-1] >= span)
            start = int(gaps[fits[0] if len(fits) else -1])
            starts[row], ends[row] = start, start + span
            owners[row] = ticket
        return Region(row, start, size)

    def _warm_up(self, end: int) -> bool:
        if end > self.warm:
            end = min(-(-end // mmap.PAGESIZE) * mmap.PAGESIZE, self.capacity)
            memory = self._mapped(end)
            if not self.data.reserve(self.warm, end):
                return False
            if sys.platform == "linux":  # one call in place of a fault for every page
                with contextlib.suppress(OSError):
                    memory.madvise(POPULATE_WRITE, self.warm, end - self.warm)
            self.warm = end
        return True

    def _mapped(self, end: int) -> mmap.mmap:
        """Return a map that reaches `end`. An older, shorter one lasts while it has views."""
        if end > len(self.memory):
            _retired.add(self.memory)
            self.memory, self.warm = self.data.map(min(2 * end + FIRST_MAP, self.capacity)), 0
        return self.memory

    def is_mapped(self, region: Region) -> bool:
        return region.start + region.size <= self.capacity and region.start < self.capacity

    def is_crowded(self) -> bool:
        """Say whether the rows that are left must be kept for messages."""
        return np.count_nonzero(self.table[0]) > self.rows // 2

    def view(self, region: Region) -> np.ndarray:
        memory = self._mapped(region.start + region.size)
        return np.frombuffer(memory, np.uint8, region.size, region.start)

    def put(self, ticket: int, data: bytes | memoryview) -> Region:
        region = self.take(ticket, len(data))
        if self.is_mapped(region):
            self.view(region).data[:] = data
        else:
            with self._spill_at(region) as file:
                file.write(data)
        return region

    def send(self, ticket: int, data: bytes) -> Message:
        return data if len(data) <= SMALL else self.put(ticket, data)

    def receive(self, message: Message) -> Any:
        if isinstance(message, bytes):
            return message
        data = self.copy(message).data
        self.free_region(message)
        return data

    def copy(self, region: Region) -> np.ndarray:
        if self.is_mapped(region):
            return self.view(region).copy()
        data = np.empty(region.size, np.uint8)
        with self._spill_at(region) as file:
            file.readinto(data)
        return data

    @contextlib.contextmanager
    def _spill_at(self, region: Region) -> Any:
        descriptor = self.spill.file.fileno()
        with self.index.locked(), open(descriptor, "r+b", closefd=False) as file:
            file.seek(region.start - self.capacity, io.SEEK_SET)
            yield file

    def hand_out(self, regions: list[Region]) -> list[np.ndarray]:
        """Give regions to the user: lent while the user keeps few, and as copies after that."""
        if not regions:
            return []
        for pipe in connection.wait(list(self._inherited), 0) if self._inherited else ():
            self._inherited.pop(pipe)
        owners, starts, ends = self.table
        lent = owners == LENT
        fair = min(max(self.budget // 2, 2 * sum(r.size for r in regions)), self.capacity // 2)
        lend = (
            (ends[lent] - starts[lent]).sum() <= fair
            and lent.sum() < self.rows // 4
            and len(_retired) < MOST_RETIRED
        )
        return [self._lend(r) if lend and self.is_mapped(r) else self.copy(r) for r in regions]

    def _lend(self, region: Region) -> np.ndarray:
        # The finalizer sits on the buffer that owns the storage: views outlive their tensor.
        buffer = self._lent[region.row] = self.view(region)
        weakref.finalize(buffer, self._take_back, region).atexit = False
        self.table[0, region.row] = LENT
        return buffer

    def _take_back(self, region: Region) -> None:
        if os.getpid() == self.pid:  # a forked child holds copies of the user's tensors
            self.free_region(region)

    def free_region(self, region: Region) -> None:
        self.table[0, region.row] = FREE

    def free(self, ticket: int) -> None:
        owners = self.table[0]
        owners[owners == ticket] = FREE

    def close(self) -> None:
        """Give everything back to the system, except what the user still keeps."""
        _open_heaps.discard(self)
        self.table = self.table.copy()
        self._give_back_pages()
        self._inherited.clear()
        _retired.add(self.memory)
        with contextlib.suppress(BufferError):
            self.memory.close()
            _retired.discard(self.memory)
        for file in self.index, self.data, self.spill:
            file.close()

    def _give_back_pages(self) -> None:
        if not hasattr(mmap, "MADV_REMOVE"):
            return
        memory = self.data.map(os.fstat(self.data.file.fileno()).st_size)
        owners, starts, ends = self.table
        lent, page = owners == LENT, mmap.PAGESIZE
        for start, end in zip(
            [0, *sorted(ends[lent])], [*sorted(starts[lent]), len(memory)], strict=True
        ):
            start, end = -(-start // page) * page, end // page * page
            if start < end:
                with contextlib.suppress(OSError):
                    memory.madvise(mmap.MADV_REMOVE, start, end - start)


_open_heaps: weakref.WeakSet[Heap] = weakref.WeakSet()
_child_ends: dict[tuple[int, int], list[Any]] = {}  # by the process and thread that is forking


def _before_fork() -> None:
    """A child sees the same memory, so keep what is lent from being reused until it ends."""
    ends = _child_ends[os.getpid(), threading.get_ident()] = []
    for heap in list(_open_heaps):
        if heap.pid == os.getpid() and (buffers := list(heap._lent.values())):
            ours, theirs = connection.Pipe(duplex=False)
            heap._inherited[ours] = buffers
            ends.append(theirs)


def _after_fork() -> None:
    for end in _child_ends.pop((os.getpid(), threading.get_ident())):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
