"""Working on the rows of a batch, however its fields are nested.

One batch cannot tell rows from fields or constants: three things in a batch of three may be any of
them. Two batch sizes can, since only the number of rows follows the size.
"""

import sys
from typing import Any

import numpy as np
import torch

from .._common.batches import fields_of, rebuild

Path = tuple[Any, ...]  # the keys and positions that lead to a field
Outline = dict[Path, tuple[type, tuple[int, ...]]]
Sized = tuple[int, Outline]  # a number of indices, and what a dataset returns for that many
Part = tuple[Any, int, Sized]  # a batch, its number of indices, and the outline at another size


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


def arrange(parts: list[Part], order: Any, path: Path = ()) -> Any:
    """Concatenate batches, and return the rows at `order`, or one row if that is an int."""
    values = [value for value, _, _ in parts]
    first, fields = values[0], [fields_of(value) or {} for value in values]
    compared = [(other[path][1][:1], size) for _, _, (size, other) in parts if path in other]
    lengths = [(_shape(value)[:1], size) for value, size, _ in parts] + compared
    problem = "does not have one row for each index, so it cannot be put in the order asked"
    if all(v is None or np.isscalar(v) or getattr(v, "ndim", None) == 0 for v in values):
        if any(value != first for value in values[1:]):
            problem = "differs between the datasets"
        elif first is None or isinstance(order, int) or not any(n for n, _ in compared):
            return first  # and not a single row that was squeezed
    elif _shape(first) and not compared:
        problem = "could not be read at a second batch size, so it cannot be put in the order asked"
    elif all(length == (size,) for length, size in lengths):
        return _take(values, order)
    elif any(each.keys() != fields[0].keys() for each in fields):
        problem = "has different fields in different datasets"
    elif fields_of(first) is not None and len({length for length, _ in lengths}) == 1:
        pairs = list(zip(fields, parts, strict=True))
        inner = {name: [(own[name], *part[1:]) for own, part in pairs] for name in fields[0]}
        joined = {name: arrange(each, order, (*path, name)) for name, each in inner.items()}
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
