"""`BatchIndexed`: one call to the dataset for each batch."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from . import rows
from .carrier import Carrier

INDEX_TYPES = {"list": "a list", "numpy": "a NumPy array", "tensor": "a tensor"}


class BatchIndexed(Dataset[Any]):
    """Makes a loader call `dataset[indices]` once for each batch, and hand on what it returns.

        DataLoader(BatchIndexed(dataset), batch_sampler=mine)

    Args:
        index_type: What the dataset is given: a "list", a "numpy" array or a "tensor".
        sort: Read sorted, distinct indices, as HDF5 demands. Rows come back in the order asked.
        transform: Runs on the whole batch, in the worker, after arrays have become tensors.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        index_type: Literal["list", "numpy", "tensor"] = "list",
        sort: bool = False,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"BatchIndexed needs a dataset that can be indexed, not a {type(dataset).__name__}."
                " A stream can yield whole batches itself, with batch_size=None."
            )
        if index_type not in INDEX_TYPES:
            raise ValueError(f"index_type must be one of {[*INDEX_TYPES]}, but is {index_type!r}.")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a batch, but is {transform!r}.")
        self.dataset, self.index_type = dataset, index_type
        self.sort, self.transform = sort, transform
        self._row_lists: dict[rows.Path, bool] = {}
        self._is_checked = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Any) -> Carrier:
        return Carrier(self._batch(_plain(indices)))

    def __getitem__(self, index: Any) -> Any:
        """Return one sample, or a batch for several indices."""
        if isinstance(index, slice):
            index = range(len(self))[index]
        if isinstance(index, (list, range)) or getattr(index, "ndim", 0) > 0:
            return self._batch(_plain(index))
        keys = _plain([index])
        return rows.arrange([self._batch(keys)], [1], 0, self._asker(self._batch, keys))

    def _batch(self, keys: list[Any]) -> Any:
        if not keys:
            raise ValueError("The batch sampler yielded an empty batch. Leave those out.")
        if self.sort or _is_wrapper(self.dataset):
            batch = self._in_parts(keys)
        else:
            batch = self._read(self.dataset, keys)
        return batch if self.transform is None else rows.with_tensors(self.transform(batch))

    def _in_parts(self, keys: list[Any]) -> Any:
        parts: list[Any] = []
        counts: list[int] = []
        order = np.empty(len(keys), int)
        for dataset, wanted, places in _split(self.dataset, np.array(keys), np.arange(len(keys))):
            read, back = (
                np.unique(wanted, return_inverse=True)
                if self.sort
                else (wanted, np.arange(len(wanted)))
            )
            if not parts:
                holds_rows = self._asker(functools.partial(self._read, dataset), read.tolist())
            order[places] = sum(counts) + back
            parts.append(self._read(dataset, read.tolist()))
            counts.append(len(read))
        if counts == [len(keys)] and (order == np.arange(len(keys))).all():
            return parts[0]
        return rows.arrange(parts, counts, order, holds_rows)

    def _asker(
        self, read: Callable[[list[Any]], Any], keys: list[Any]
    ) -> Callable[[rows.Path], bool]:
        """Tell a list of rows from one of fields, once: only rows change with the batch's size."""

        def holds_rows(path: rows.Path) -> bool:
            if path not in self._row_lists:
                others = keys[:1] if len(keys) > 1 else [0, 1]
                found = read(others)
                for name in path:
                    found = (rows.fields_of(found) or {})[name]
                self._row_lists[path] = len(found) == len(others)
            return self._row_lists[path]

        return holds_rows

    def _read(self, dataset: Any, keys: list[Any]) -> Any:
        source = getattr(dataset, "iloc", dataset)  # a pandas frame's own [] picks columns
        try:
            batch = source[self._typed(keys)]
        except Exception as error:
            if advice := self._advice(source, keys):
                raise TypeError(advice) from error
            raise
        if not self._is_checked and len(keys) > 1:
            # A dataset that makes its samples up may ignore the indices, and return just one.
            has_rows = rows.has_rows(batch, len(keys))
            if not has_rows and _outline(batch) == _outline(_try(source, keys[0])):
                raise TypeError(self._must_accept(dataset))
            self._is_checked = True
        return rows.with_tensors(batch)

    def _typed(self, keys: list[Any]) -> Any:
        if self.index_type == "list":
            return keys
        return np.array(keys) if self.index_type == "numpy" else torch.from_numpy(np.array(keys))

    def _advice(self, source: Any, keys: list[Any]) -> str:
        """Find out whether a read failed for the form of its indices, and not for a bad row."""
        ordered = sorted(set(keys))
        if ordered != keys and _try(source, self._typed(ordered)) is not None:
            return (
                f"{type(source).__name__} takes only sorted, distinct indices. Pass sort=True to "
                "BatchIndexed."
            )
        few = ordered[:2]
        if all(_try(source, key) is not None for key in few):
            return self._must_accept(source) if _try(source, self._typed(few)) is None else ""
        return ""

    def _must_accept(self, dataset: Any) -> str:
        return (
            f"{type(dataset).__name__}.__getitem__ must accept {INDEX_TYPES[self.index_type]} of "
            "indices and return all their rows, as `self.x[indices], self.y[indices]` does for "
            "tensors. If it can load only one sample at a time, leave BatchIndexed out."
        )


def _plain(indices: Any) -> list[Any]:
    keys = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    if keys and type(keys[0]) is not int and hasattr(keys[0], "__index__"):
        return list(map(operator.index, keys))
    return keys


def _is_wrapper(dataset: Any) -> bool:
    return type(dataset).__getitem__ in (Subset.__getitem__, ConcatDataset.__getitem__)


def _split(dataset: Any, keys: np.ndarray, places: np.ndarray) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each dataset under the wrappers, with its own keys and their places in the batch."""
    if not _is_wrapper(dataset):
        yield dataset, keys, places
    elif isinstance(dataset, Subset):
        inner = np.array(_plain([dataset.indices[key] for key in keys.tolist()]))
        yield from _split(dataset.dataset, inner, places)
    else:
        if len(bad := keys[(keys >= len(dataset)) | (keys < -len(dataset))]):
            raise IndexError(
                f"Index {bad[0]} is outside a ConcatDataset of {len(dataset)} samples."
            )
        keys, starts = keys % len(dataset), [0, *dataset.cumulative_sizes]
        owners = np.searchsorted(starts, keys, "right") - 1
        for owner in np.unique(owners):
            mine = owners == owner
            yield from _split(dataset.datasets[owner], keys[mine] - starts[owner], places[mine])


def _try(source: Any, index: Any) -> Any:
    with contextlib.suppress(Exception):
        return source[index]
    return None


def _outline(batch: Any) -> Any:
    fields = rows.fields_of(batch)
    if fields is None:
        return type(batch), getattr(batch, "shape", None)
    return list(map(_outline, fields.values()))
