"""Working on the rows of a batch, however its fields are nested.

One batch cannot tell rows from fields or constants: three things in a batch of three may be any of
them. Two batch sizes can, since only the number of rows follows the size.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch

from .._common.batches import fields_of, rebuild

Path = tuple[Any, ...]  # the names and places that lead to a field
Outline = dict[Path, tuple[type, tuple[int, ...]]]
Sized = tuple[int, Outline]  # a number of indices, and what a dataset returns for that many


def with_tensors(batch: Any) -> Any:
    """Turn numeric arrays into tensors, and leave everything else as it is."""
    if isinstance(batch, (torch.Tensor, str, int, float)):
        return batch
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biufc":
        is_usable = batch.flags.writeable and min(batch.strides, default=0) >= 0
        native = batch.dtype.newbyteorder("=")
        return torch.from_numpy(batch.astype(native, copy=not is_usable))
    fields = fields_of(batch) or {}
    changed = {name: with_tensors(value) for name, value in fields.items()}
    is_same = all(changed[name] is value for name, value in fields.items())
    return batch if is_same else rebuild(batch, changed)


def outline(batch: Any, path: Path = ()) -> Outline:
    """Return the type and shape of everything in `batch`."""
    found = {path: (type(batch), _shape(batch))}
    for name, value in (fields_of(batch) or {}).items():
        found |= outline(value, (*path, name))
    return found


def arrange(
    parts: list[Any], sizes: list[int], others: list[Sized], order: Any, path: Path = ()
) -> Any:
    """Join batches of `sizes` rows end to end, and return the rows, or the one row, at `order`."""
    first, fields = parts[0], [fields_of(part) or {} for part in parts]
    compared = [(other[path][1][:1], size) for size, other in others if path in other]
    lengths = [(_shape(part)[:1], size) for part, size in zip(parts, sizes, strict=True)] + compared
    problem = "does not have one row for each index, so it cannot be put in the order asked"
    if all(p is None or np.isscalar(p) or getattr(p, "ndim", None) == 0 for p in parts):
        if any(part != first for part in parts[1:]):
            problem = "differs between the datasets"
        elif first is None or isinstance(order, int) or not any(n for n, _ in compared):
            return first  # and not a single row that was squeezed
    elif _shape(first) and not compared:
        problem = "could not be read at a second batch size, so it cannot be put in the order asked"
    elif all(length == (size,) for length, size in lengths):
        return _take(parts, order)
    elif any(each.keys() != fields[0].keys() for each in fields):
        problem = "has different fields in different datasets"
    elif fields_of(first) is not None and len({length for length, _ in lengths}) == 1:
        each = {name: [part[name] for part in fields] for name in fields[0]}
        joined = {n: arrange(c, sizes, others, order, (*path, n)) for n, c in each.items()}
        return rebuild(first, joined)
    raise ValueError(
        f"batch{''.join(f'[{name!r}]' for name in path)}, a {type(first).__name__}, {problem}. "
        "Have __getitem__ return rows along the first dimension, and add the rest in transform=."
    )


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, (tuple, list)) and not hasattr(value, "_fields"):
        return (len(value),)
    return tuple(getattr(value, "shape", ())) if hasattr(value, "ndim") else ()


def _take(parts: list[Any], order: Any) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return (torch.cat(parts) if parts[1:] else first)[order]
    if hasattr(first, "iloc"):
        if first.ndim == 2 and any(set(part) != set(first) for part in parts):
            raise ValueError("The datasets' frames have different columns. Make them agree.")
        return sys.modules["pandas"].concat(parts).iloc[order]
    if hasattr(first, "tocsr"):
        return sys.modules["scipy.sparse"].vstack(parts, "csr")[order]
    if hasattr(first, "ndim"):
        return (np.concatenate(parts) if parts[1:] else first)[order]
    rows = [row for part in parts for row in part]
    return rows[order] if isinstance(order, int) else type(first)(rows[place] for place in order)
