"""The loader's only uses of torch's private API, each for want of a public one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import collate, pin_memory, worker

from .tensors import as_bytes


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


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """Reduce a subclass as pickle does, but to a plain view, and not to its whole storage."""
    rebuild, args, *rest = reduced = tensor.__reduce_ex__(4)
    if rebuild is torch._tensor._rebuild_from_type_v2 and tensor.is_cpu:
        rebuild_plain, kind, plain_args, state = args
        if rebuild_plain in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3):
            return rebuild, (_same, kind, (rebuild_plain(*plain_args),), state), *rest
    return reduced


def reduce_storage(storage: Any) -> Any:
    """Reduce a storage to a tensor of bytes. On a GPU, it is copied through the host."""
    is_typed = isinstance(storage, torch.TypedStorage)
    untyped = storage._untyped_storage if is_typed else storage
    if untyped.device.type != "cpu":
        return storage.__reduce__()
    return _storage_of, (as_bytes(untyped), storage.dtype if is_typed else None)


def _same(value: Any) -> Any:
    return value


def _storage_of(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    storage = data.untyped_storage()
    if dtype is None:
        return storage
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def pin(batch: Any) -> Any:
    """Pin a batch of any structure, exactly as `DataLoader` does."""
    return pin_memory.pin_memory(batch)
