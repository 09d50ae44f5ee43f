"""A file that processes share and lock. What differs between operating systems is here."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing import reduction
from typing import IO, Any

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

from .machine import GiB

# File locks belong to a process. If two of its threads each held or awaited one, the system could
# see a deadlock where there is none. So there is one lock for all files, in each process.
_thread_locks = defaultdict[int, Any](threading.RLock)


class SharedFile:
    """A file with no name, which workers inherit under every start method.

    The system frees it when the last process lets go, so even SIGKILL leaves nothing behind.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    @classmethod
    def create(cls, folder: str | None = None) -> SharedFile:
        return cls(tempfile.TemporaryFile(buffering=0, dir=folder))

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            return _inherit, (self.file.name,)
        return _inherit, (reduction.DupFd(self.fileno()),)

    def fileno(self) -> int:
        return self.file.fileno()

    def reopen(self, offset: int = 0) -> IO[bytes]:
        """Return a buffered file at `offset`. Closing it leaves this one open."""
        os.lseek(self.fileno(), offset, os.SEEK_SET)
        return open(self.fileno(), "r+b", closefd=False)

    def map(self, size: int) -> mmap.mmap:
        """Map the first `size` bytes. They take no memory until they are used."""
        with self.locked():  # or two processes could each grow it, and the second shrink it
            if os.fstat(self.fileno()).st_size < size:
                self.file.truncate(size)
        return mmap.mmap(self.fileno(), size)

    def map_reserved(self, size: int) -> mmap.mmap:
        if not self.reserve(0, size):
            raise MemoryError(
                f"Shared memory is too full for the loader's {size:,} bytes of bookkeeping. "
                "Enlarge /dev/shm (docker run --shm-size=8g), or lower num_workers."
            )
        return self.map(size)

    def reserve(self, start: int, end: int) -> bool:
        """Claim the pages now: touching a page that the system lacks is a bus error."""
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.fileno(), start, end - start)
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude other processes and threads. The system releases this lock if its holder dies."""
        with _thread_locks[os.getpid()]:
            try:
                _lock(self.fileno(), True)
                yield
            finally:
                _lock(self.fileno(), False)

    def close(self) -> None:
        self.file.close()


def _inherit(handle: Any) -> SharedFile:
    if sys.platform == "win32":
        descriptor = os.open(handle, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY)
    else:
        descriptor = handle.detach()
    return SharedFile(open(descriptor, "r+b", buffering=0))


def _lock(descriptor: int, take: bool) -> None:
    if sys.platform == "win32":
        os.lseek(descriptor, GiB, os.SEEK_SET)  # Windows locks bar reads, so lock an unused byte
        while True:
            try:
                return msvcrt.locking(descriptor, msvcrt.LK_NBLCK if take else msvcrt.LK_UNLCK, 1)
            except PermissionError:
                if not take:
                    return
                time.sleep(0)
    else:
        fcntl.lockf(descriptor, fcntl.LOCK_EX if take else fcntl.LOCK_UN)
