"""Short hashes that tell whether two samples are the same."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

MAX_ELEMENTS = 509  # of one array, evenly spread
MAX_LEAVES = 32  # of one sample


def leaves(sample: Any) -> list[tuple[str, bool, int]]:
    """Return each part's path and hash, and whether it is a label: not an array or a float."""
    with contextlib.suppress(Exception):  # such as a dtype that cannot be indexed
        return list(itertools.islice(_leaves(sample, "sample"), MAX_LEAVES))
    return []


def combine(hashes: list[int]) -> int:
    """Return one hash, which is 0 only for no parts. It is the same in every process."""
    return hash(tuple(hashes)) | 1 if hashes else 0


def _leaves(value: Any, path: str) -> Iterator[tuple[str, bool, int]]:
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout is torch.strided and value.numel():
            # Not by `.numpy()` on the tensor itself, which would forbid resizing it.
            plain = value.detach().as_subclass(torch.Tensor)
            data = plain.take(_positions(value.numel())).view(torch.uint8).numpy().data
            yield path, value.numel() == 1 and not value.is_floating_point(), zlib.crc32(data)
    elif isinstance(value, np.ndarray):
        if value.size and not value.dtype.hasobject:
            some = value.flat[_positions(value.size).numpy()]
            yield path, value.size == 1 and value.dtype.kind != "f", zlib.crc32(some.tobytes())
    elif isinstance(value, (str, bytes, int, float, np.generic)):
        short = (
            value[:: len(value) // MAX_ELEMENTS + 1] if isinstance(value, (str, bytes)) else value
        )
        yield path, not isinstance(value, (float, np.floating)), zlib.crc32(ascii(short).encode())
    elif isinstance(value, (dict, list, tuple)):
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        for name, each in itertools.islice(items, MAX_LEAVES):
            yield from _leaves(each, f"{path}[{name!r:.40}]")


@functools.lru_cache(64)
def _positions(size: int) -> torch.Tensor:
    return torch.from_numpy(np.linspace(0, size - 1, min(size, MAX_ELEMENTS)).astype(np.int64))
