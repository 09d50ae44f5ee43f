"""The loader's only uses of torch's private API, each for want of a public one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import collate, pin_memory, worker


def set_worker_info(id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer in this process."""
    worker._worker_info = worker.WorkerInfo(
        id=id, num_workers=num_workers, seed=seed, dataset=dataset
    )


def replace_stacking(stack: Callable[[list[torch.Tensor]], torch.Tensor | None]) -> None:
    """Let `default_collate` try `stack` first. In a worker, torch's opens a file per tensor."""
    table, original = collate.default_collate_fn_map, collate.collate_tensor_fn

    def collate_tensors(batch: list[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        stacked = stack(batch)
        return original(batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

    if table.get(torch.Tensor) is original:
        table[torch.Tensor] = collate_tensors


def pin(batch: Any) -> Any:
    """Pin a batch of any structure, exactly as `DataLoader` does."""
    return pin_memory.pin_memory(batch)
