"""Reading back the arguments that a loader was built with."""

from __future__ import annotations

from typing import Any

from torch.utils import data

KEPT = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "pin_memory_device"),
    "in_order",
)
OURS = "prefetch_bytes", "sample_timeout", "on_error", "split_batches"
NEED_WORKERS = (
    *("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers"),
    "sample_timeout",
)


def arguments_of(loader: data.DataLoader[Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for a like loader, without those that `changes` rule out."""
    if "dataset" in changes:
        raise TypeError(
            "from_loader cannot change the dataset, since the sampler was made for the old one. "
            "Build a new loader."
        )
    is_ours = hasattr(loader, "split_batches")
    found = {name: getattr(loader, name) for name in KEPT + OURS * is_ours}
    if not is_ours and loader.prefetch_factor == 2:  # torch's default gives way to ours
        del found["prefetch_factor"]
    if loader.collate_fn in (data.default_collate, data.default_convert):
        del found["collate_fn"]  # the right one follows from batch_size
    if changes.get("num_workers") == 0:
        found = {name: value for name, value in found.items() if name not in NEED_WORKERS}
    return {"dataset": loader.dataset, **found, **_sampling(loader, changes), **changes}


def _sampling(loader: data.DataLoader[Any], changes: dict[str, Any]) -> dict[str, Any]:
    batches, sampler = loader.batch_sampler, loader.sampler
    if "batch_sampler" in changes:
        return {}
    if batches is None:
        found: dict[str, Any] = {"batch_size": None}
    elif type(batches) is data.BatchSampler:
        found = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
        sampler = batches.sampler
    else:
        return {"batch_sampler": batches}
    is_default = type(sampler) in (data.RandomSampler, data.SequentialSampler)
    if isinstance(loader.dataset, data.IterableDataset) or ("shuffle" in changes and is_default):
        return found
    if "shuffle" in changes and "sampler" not in changes:
        raise ValueError(
            f"shuffle cannot be changed, since the loader's {type(sampler).__name__} decides the "
            "order. Pass another sampler."
        )
    return {**found, "sampler": sampler}
