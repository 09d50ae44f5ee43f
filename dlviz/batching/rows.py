"""Working on the rows of a batch, however its fields are nested."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]  # the names and places that lead to a field


def fields_of(batch: Any) -> Mapping[Any, Any] | None:
    """Return a container's parts by name or place, or None if it is no container."""
    if isinstance(batch, (tuple, list)):
        return dict(enumerate(batch))
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {each.name: getattr(batch, each.name) for each in dataclasses.fields(batch)}
    return None


def rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, (tuple, list)):
        return getattr(like, "_make", type(like))(fields.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return fields
    twin = copy.copy(like)
    for name, value in fields.items():
        if isinstance(twin, MutableMapping):
            twin[name] = value
        else:
            object.__setattr__(twin, name, value)  # it may be frozen
    return twin


def with_tensors(batch: Any) -> Any:
    """Turn numeric arrays into tensors, and leave everything else as it is."""
    if isinstance(batch, (torch.Tensor, str, int, float)):
        return batch
    if isinstance(batch, np.ndarray):
        if batch.dtype.kind not in "biufc":
            return batch
        is_usable = batch.flags.writeable and min(batch.strides, default=0) >= 0
        native = batch.dtype.newbyteorder("=")
        return torch.from_numpy(batch.astype(native, copy=not is_usable))
    fields = fields_of(batch) or {}
    changed = {name: with_tensors(value) for name, value in fields.items()}
    is_same = all(changed[name] is value for name, value in fields.items())
    return batch if is_same else rebuild(batch, changed)


def has_rows(batch: Any, count: int) -> bool:
    """Say whether anything in `batch` has `count` rows."""
    if hasattr(batch, "shape"):
        return tuple(batch.shape[:1]) == (count,)
    if isinstance(batch, list) and len(batch) == count:
        return True
    return any(has_rows(value, count) for value in (fields_of(batch) or {}).values())


def arrange(
    parts: list[Any],
    counts: list[int],
    order: np.ndarray | int,
    holds_rows: Callable[[Path], bool],
    path: Path = (),
) -> Any:
    """Join batches of `counts` rows end to end, and return the rows, or the one row, at `order`.

    A list of two things in a batch of two may be its rows or its fields. `holds_rows` decides.
    """
    first, where = parts[0], "".join(f"[{name!r}]" for name in path)
    if first is None or np.isscalar(first) or getattr(first, "ndim", None) == 0:
        if any(part != first for part in parts[1:]):
            raise ValueError(
                f"The datasets disagree on batch{where}, which is not one value a row."
            )
        return first
    is_array = isinstance(first, (torch.Tensor, np.ndarray)) or hasattr(first, "iloc")
    fields = None if is_array else fields_of(first)
    if is_array or (
        isinstance(first, (tuple, list)) and _is_rows(first, counts[0], holds_rows, path)
    ):
        if list(map(len, parts)) == counts:
            return _take(parts, order)
    elif fields is not None:
        others = [fields_of(part) or {} for part in parts]
        if any(other.keys() != fields.keys() for other in others):
            raise ValueError(
                f"The datasets return different fields in batch{where}. Make them agree."
            )
        columns = {name: [other[name] for other in others] for name in fields}
        return rebuild(
            first,
            {n: arrange(c, counts, order, holds_rows, (*path, n)) for n, c in columns.items()},
        )
    raise ValueError(
        f"batch{where}, a {type(first).__name__}, does not have one row for each index, so it "
        "cannot be put in the order asked. Have __getitem__ return rows, and use transform=."
    )


def _is_rows(items: Any, count: int, holds_rows: Callable[[Path], bool], path: Path) -> bool:
    could_be_fields = [
        has_rows(item, count) or (isinstance(item, tuple) and len(item) == count) for item in items
    ]
    if hasattr(items, "_fields") or not any(could_be_fields):
        return not hasattr(items, "_fields")
    if len(items) != count or (isinstance(items, tuple) and all(could_be_fields)):
        return False
    return holds_rows(path)


def _take(parts: list[Any], order: Any) -> Any:
    first, is_alone = parts[0], len(parts) == 1
    if isinstance(first, torch.Tensor):
        return (first if is_alone else torch.cat(parts))[order]
    if isinstance(first, np.ndarray):
        return (first if is_alone else np.concatenate(parts))[order]
    if hasattr(first, "iloc"):
        return sys.modules["pandas"].concat(parts).iloc[order]
    rows = [row for part in parts for row in part]
    return rows[order] if isinstance(order, int) else type(first)(rows[place] for place in order)
