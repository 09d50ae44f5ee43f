"""What differs between operating systems: shared files, locks and the machine's limits."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

SHM = "/dev/shm"
CGROUP = Path("/sys/fs/cgroup")
MiB, GiB = 2**20, 2**30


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
        return _inherit, (reduction.DupFd(self.file.fileno()),)

    def map(self, size: int) -> mmap.mmap:
        """Map the first `size` bytes. They take no memory until they are used."""
        with self.locked():  # or two processes could each grow it, and the second shrink it
            if os.fstat(self.file.fileno()).st_size < size:
                self.file.truncate(size)
        return mmap.mmap(self.file.fileno(), size)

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
                os.posix_fallocate(self.file.fileno(), start, end - start)
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude other processes. The system releases this lock if its holder dies."""
        try:
            _lock(self.file.fileno(), True)
            yield
        finally:
            _lock(self.file.fileno(), False)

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


@contextlib.contextmanager
def garbage_collection_put_off() -> Iterator[None]:
    """With torch loaded, a full collection takes 0.1 s and more. Keep it out of what is urgent."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


def memory_folder() -> str | None:
    """Return /dev/shm if it is usable, or None for the ordinary temporary folder."""
    return SHM if os.access(SHM, os.W_OK) and shutil.disk_usage(SHM).free >= 4 * MiB else None


def shared_bytes() -> int:
    """Return how much shared memory is free."""
    return shutil.disk_usage(memory_folder() or tempfile.gettempdir()).free


def memory_bytes() -> int:
    """Return the machine's memory, or the container's or job's limit if that is lower."""
    total = 8 * GiB  # for systems that do not say
    with contextlib.suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _cgroup("memory.max") + _cgroup("memory.limit_in_bytes", "memory")
    return min([total, *(int(limit) for limit in limits if limit.isdigit())])


def usable_cores() -> float:
    """Return the cores that this process may use, given its affinity and any CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [tuple(line.split()) for line in _cgroup("cpu.max")]
    quotas += zip(
        _cgroup("cpu.cfs_quota_us", "cpu"), _cgroup("cpu.cfs_period_us", "cpu"), strict=False
    )
    return min([cores or 1, *(int(quota) / int(per) for quota, per in quotas if quota.isdigit())])


def _cgroup(name: str, controller: str = "") -> list[str]:
    """Read a setting from this process's control group and from each one above it."""
    own, values = Path(), []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    for group in own, *own.parents:
        with contextlib.suppress(OSError):
            values.append((CGROUP / controller / group / name).read_text().strip())
    return values


def default_budget() -> int:
    """Return a `prefetch_bytes` that eight ranks can all fill.

    Together they then take at most a quarter of the memory and half of /dev/shm.
    """
    ranks = max(8, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    return min(GiB, memory_bytes() // 4 // ranks, shared_bytes() // 2 // ranks)
