"""Reading back the arguments that a loader was built with, for `from_loader`."""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils import data

# A subclass that overrides one of these does more than to choose DataLoader's arguments.
ITERATION = "__iter__", "__next__", "__len__", "_get_iterator", "_index_sampler", "_auto_collation"
SAMPLING = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
WORKERS_ONLY = {"multiprocessing_context", "prefetch_factor", "persistent_workers"}


def arguments_of(loader: Any, changes: dict[str, Any], ours: type) -> dict[str, Any]:
    """Return the arguments for a like loader, without those that `changes` rule out."""
    if not isinstance(loader, data.DataLoader):
        raise TypeError(
            f"from_loader needs a DataLoader, but got {type(loader).__name__}. Pass the loader "
            "before a framework wraps it."
        )
    for kind in (kind for kind in type(loader).__mro__ if kind not in ours.__mro__):
        for name in filter(vars(kind).__contains__, ITERATION):
            raise TypeError(
                f"{kind.__name__} has its own {name}, which UnorderedLoader would not run, so the "
                "batches could differ. Keep that loader, or pass the DataLoader that it wraps."
            )
    if "dataset" in changes:
        raise TypeError("from_loader cannot change the dataset, which the sampler was made for.")
    is_ours = isinstance(loader, ours)
    names = inspect.signature(ours if is_ours else data.DataLoader).parameters.keys() - SAMPLING
    if not is_ours and loader.prefetch_factor == 2:  # torch's default gives way to ours
        names -= {"prefetch_factor"}
    if loader.collate_fn in (data.default_collate, data.default_convert):
        names -= {"collate_fn"}  # the right one follows from batch_size
    if changes.get("num_workers") == 0:
        names -= WORKERS_ONLY | {"timeout", "sample_timeout"}
    return {name: getattr(loader, name) for name in names} | _sampling(loader, changes) | changes


def _sampling(loader: data.DataLoader[Any], changes: dict[str, Any]) -> dict[str, Any]:
    batches, sampler = loader.batch_sampler, loader.sampler
    found: dict[str, Any] = {"batch_size": None}
    if "batch_sampler" in changes:
        return {}
    if type(batches) is data.BatchSampler:
        found = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
        sampler = batches.sampler
    elif batches is not None:
        return {"batch_sampler": batches}
    is_default = type(sampler) in (data.RandomSampler, data.SequentialSampler)
    if isinstance(loader.dataset, data.IterableDataset) or ("shuffle" in changes and is_default):
        return found
    if "shuffle" in changes and "sampler" not in changes:
        name = type(sampler).__name__
        raise ValueError(f"The loader's {name} decides the order. Change sampler, not shuffle.")
    return {**found, "sampler": sampler}
