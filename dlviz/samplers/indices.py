"""Reading indices and weights in the forms that people have them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

WHOLE_DATASET = "For a whole dataset, pass range(len(dataset))."


def read_indices(indices: Any) -> range | np.ndarray:
    """Return a range as it is, and anything else as an array of our own."""
    if isinstance(indices, range):
        _refuse(np.array([*indices[:1], *indices[-1:]]), lambda ends: ends < 0, "index")
        return indices
    if isinstance(indices, Sampler):
        raise TypeError("indices is a sampler. To shard one, use DistributedSamplerWrapper.")
    values = _read_numbers(indices, "indices", WHOLE_DATASET)
    if values.dtype == bool:
        return np.flatnonzero(values)
    if values.dtype.kind == "f":
        _refuse(values, lambda v: ~np.isfinite(v) | (v != np.floor(v)), "index")
        if values.max(initial=0) > 2 ** (np.finfo(values.dtype).nmant + 1):
            raise ValueError(
                f"Index {values.max()} is too large for {values.dtype} to hold exactly. "
                "Keep the indices as integers."
            )
    if values.min(initial=0) < 0 or values.max(initial=0) >= 2**63:
        _refuse(values, lambda v: (v < 0) | (v >= 2**63), "index")
    return values.astype(np.int32 if int(values.max(initial=0)) < 2**31 else np.int64)


def pick(indices: range | np.ndarray, places: np.ndarray) -> np.ndarray:
    return indices.start + places * indices.step if isinstance(indices, range) else indices[places]


def read_weights(weights: Any) -> np.ndarray:
    values = _read_numbers(weights, "weights", "Pass one weight for each sample.").astype(float)
    _refuse(values, lambda v: ~np.isfinite(v) | (v < 0), "weight")
    if not values.any():
        raise ValueError("At least one weight must be above 0, or there is nothing to draw.")
    return values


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


def _refuse(values: np.ndarray, is_bad: Any, what: str) -> None:
    if len(bad := values[is_bad(values)]):
        kind = "a whole number" if what == "index" else "a finite number"
        raise ValueError(f"Each {what} must be {kind} from 0 up, but one is {bad[0]}.")
