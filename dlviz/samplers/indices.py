"""Converting indices and weights from lists, tensors, masks and columns to checked arrays."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

INDEX_RULE = "Each index must be a whole number from 0 up"


def read_indices(indices: Any) -> range | np.ndarray:
    """Check indices. Return a range as it is, and anything else as a new integer array."""
    if isinstance(indices, range):
        _refuse([end for end in (*indices[:1], *indices[-1:]) if end < 0], INDEX_RULE)
        return indices
    if isinstance(indices, Sampler):
        raise TypeError("indices is a sampler. To shard one, use DistributedSamplerWrapper.")
    values = _read_numbers(indices, "indices", "For a whole dataset, pass range(len(dataset)).")
    if values.dtype == bool:
        return np.flatnonzero(values)
    if values.dtype.kind == "f":
        _refuse(values[~np.isfinite(values) | (values != np.floor(values))], INDEX_RULE)
        if values.max(initial=0) > 2 ** (np.finfo(values.dtype).nmant + 1):
            raise ValueError(
                f"Index {values.max()} is too large for {values.dtype} to hold exactly. "
                "Keep the indices as integers."
            )
    smallest, largest = int(values.min(initial=0)), int(values.max(initial=0))
    _refuse([end for end in (smallest, largest) if not 0 <= end < 2**63], INDEX_RULE)
    return values.astype(np.int32 if largest < 2**31 else np.int64)


def read_weights(weights: Any) -> np.ndarray:
    """Check weights, and return them as a new float array."""
    values = _read_numbers(weights, "weights", "Pass one weight for each sample.").astype(float)
    _refuse(values[~np.isfinite(values) | (values < 0)], "Each weight must be finite and from 0 up")
    if not values.any():
        raise ValueError("At least one weight must be above 0, or there is nothing to draw.")
    return values


def take(indices: range | np.ndarray, at: np.ndarray) -> list[int]:
    """Return the indices at the given positions."""
    taken = indices.start + at * indices.step if isinstance(indices, range) else indices[at]
    return taken.tolist()


def _read_numbers(given: Any, name: str, hint: str) -> np.ndarray:
    wrong = f"{name} must be a flat list or array of numbers, but is"
    if isinstance(given, (Dataset, Mapping, str, bytes)) or not isinstance(given, Iterable):
        raise TypeError(f"{wrong} of type {type(given).__name__}. {hint}")
    if isinstance(given, tuple) and len(given) == 1 and getattr(given[0], "ndim", 0) > 0:
        given = given[0]  # from np.where or torch.where
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu()
        given = (given.float() if given.dtype == torch.bfloat16 else given).numpy()
    elif not hasattr(given, "__array__"):
        given = sorted(given) if isinstance(given, Set) else list(given)
    try:
        values = np.asarray(given)
        values = np.array(values.tolist()) if values.dtype == object else values
    except (TypeError, ValueError):
        raise TypeError(f"{wrong} ragged. {hint}") from None
    if values.ndim == 2 and values.shape[1] == 1:  # from torch.nonzero
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise TypeError(f"{wrong} {values.dtype} of shape {values.shape}. {hint}")
    return values


def _refuse(bad: Any, rule: str) -> None:
    if len(bad):
        raise ValueError(f"{rule}, but one is {bad[0]}.")
