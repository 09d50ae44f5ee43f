"""Noticing that workers read through a file that the training process opened."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from multiprocessing import synchronize
from typing import Any

from . import walk


class SharedOffsets:
    """A forked worker shares each open file's offset, so its reads move the offset here too."""

    def __init__(self, dataset: Any) -> None:
        found = walk.find(dataset, (io.IOBase, synchronize.SemLock))
        is_guarded = any(isinstance(each, synchronize.SemLock) for each in found.values())
        offsets = {} if is_guarded else {path: _offset(each) for path, each in found.items()}
        self._files = {path: (found[path], at) for path, at in offsets.items() if at is not None}

    def moved(self) -> list[str]:
        """Return the paths of the files that have moved, each only once."""
        paths = [
            path for path, (file, at) in self._files.items() if _offset(file) not in (at, None)
        ]
        for path in paths:
            del self._files[path]
        return paths


def _offset(file: Any) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # it is closed, or is not a real file
        if file.readable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return None
