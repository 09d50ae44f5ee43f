"""A loader's settings, as everything below `UnorderedLoader` receives them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from .._common import datasets, nesting

# Whether a CUDA device copies straight from the arena. It is off because it has not run on a GPU.
_PAGE_LOCK = False


@dataclass(frozen=True, eq=False)
class LoaderConfig:
    """The arguments of one loader, with their defaults resolved."""

    dataset: Any
    sampler: Any  # yields batches of keys if `batched`, and otherwise single keys
    batched: bool
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    threads: int  # in each worker
    multiprocessing_context: Any
    persistent_workers: bool
    pin_memory: bool
    device: torch.device | None
    in_order: bool
    prefetch_factor: int | None
    prefetch_bytes: int | None
    timeout: float  # infinite if there is none, as is the next
    sample_timeout: float
    skip_errors: bool
    whole_batches: bool  # whether the dataset loads a batch in one call to `__getitems__`
    split_batches: bool

    @property
    def loaders(self) -> int:
        """How many workers load ahead. With threads and no workers, this process is the one."""
        return self.num_workers or int(self.threads > 1)

    @property
    def is_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    @property
    def page_lock(self) -> bool:
        return _PAGE_LOCK and self.is_cuda

    @classmethod
    def of(cls, loader: Any) -> LoaderConfig:
        batched = loader.batch_sampler is not None
        whole_batches = batched and datasets.loads_whole_batches(loader.dataset)
        split = loader.split_batches
        split = loader.collate_fn is default_collate if split is None else split
        lanes = max(loader.num_workers, 1) * loader.threads
        resolved = {
            "sampler": nesting.sampler_of(loader),
            "batched": batched,
            "device": None if loader.device is None else torch.device(loader.device),
            "timeout": loader.timeout or math.inf,
            "sample_timeout": loader.sample_timeout or math.inf,
            "skip_errors": loader.on_error == "skip",
            "whole_batches": whole_batches,
            "split_batches": bool(split) and not whole_batches and lanes > 1,
        }
        as_given = cls.__dataclass_fields__.keys() - resolved.keys()
        return cls(**resolved, **{name: getattr(loader, name) for name in as_given})
