"""What a loader's sampler and dataset say about the indices that an epoch should have."""

from __future__ import annotations

import contextlib
import operator
import os
import zlib
from typing import Any

from torch.utils import data

from .._common import nesting
from . import walk

RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


def describe(dataset: Any, sampler: Any) -> dict[str, Any]:
    """Return a timeline's settings. A sampler's own `__len__` may draw, so it is not called."""
    layers = nesting.layers(sampler)
    for name in "batch_sampler", "batch_sampler", "wrapped":  # accelerate's wrappers, and ours
        layers += nesting.layers(getattr(layers[-1], name, None))
    sharded = next((each for each in layers if isinstance(each, data.DistributedSampler)), None)
    is_resumed = any(
        getattr(each, name, 0) for each in layers for name in ("start", "skip_batches")
    )
    pool = getattr(sharded, "indices", getattr(sharded, "dataset", None))
    shuffles = any(map(_shuffles, layers))
    if isinstance(dataset, data.IterableDataset):
        has_seed = "seed" in getattr(dataset, "__dict__", ()) or walk.find(dataset, walk.GENERATORS)
        shuffles = hasattr(dataset, "set_epoch") and bool(has_seed)
    return {
        "audited": True,
        "sampler": type(sharded if sharded is not None else layers[-1]).__name__,
        "shuffles": shuffles,
        "sharded": sharded is not None,
        "replacement": any(getattr(each, "replacement", False) is True for each in layers),
        "dataset_length": _length(dataset),
        "pool_size": None if is_resumed or hasattr(sharded, "weights") else _length(pool),
        "members": _members(dataset),
    }


def _shuffles(sampler: Any) -> bool:
    has_epochs = hasattr(sampler, "set_epoch") and not hasattr(sampler, "batch_size")
    return isinstance(sampler, RANDOM) or bool(getattr(sampler, "shuffle", has_epochs) is True)


def _length(sized: Any) -> int | None:
    with contextlib.suppress(Exception):
        return operator.length_hint(sized) or None
    return None


def _members(dataset: Any) -> int:
    """Return a hash of the indices or file names that a dataset lists, or 0 if it lists none."""
    lists = [each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, list)]
    names = (each for each in lists if each and isinstance(each[0], (str, os.PathLike)))
    length = _length(dataset)
    members: Any = next((each for each in names if len(each) == length), ())
    members = dataset.indices if isinstance(dataset, data.Subset) else members
    # Each rank may have its own copy of the files, in another folder.
    first = [os.path.basename(str(each)) for each in members[:64]]
    return zlib.crc32(ascii(first).encode()) if first else 0
