"""Seeing through torch's dataset wrappers."""

from __future__ import annotations

import operator
from typing import Any

from torch.utils.data import ConcatDataset, Subset


class Wrapper:
    """A base for a dataset that passes each key on to its `dataset`."""

    dataset: Any


WRAPPERS = Subset, Wrapper


def under_subsets(dataset: Any) -> Any:
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        dataset = dataset.dataset
    return dataset


def loads_whole_batches(dataset: Any) -> bool:
    """Say whether `__getitems__` does real work. A `Subset` has one in any case."""
    return bool(getattr(under_subsets(dataset), "__getitems__", None))


def underlying_key(dataset: Any, key: Any) -> Any:
    """Return a key as the dataset under any `Subset`s knows it, in plain Python values."""
    if getattr(key, "ndim", 0) or isinstance(key, (list, range)):
        inner = dataset.dataset if isinstance(dataset, Wrapper) else dataset
        if not isinstance(inner, WRAPPERS) and set(map(type, key)) == {int}:
            return tuple(key)
        return tuple(underlying_key(dataset, item) for item in key)
    try:
        while isinstance(dataset, WRAPPERS):
            key = dataset.indices[key] if isinstance(dataset, Subset) else key
            dataset = dataset.dataset
    except (LookupError, TypeError):
        pass  # a bad key is reported as it is
    return plain_key(key)


def plain_key(key: Any) -> Any:
    if isinstance(key, str):
        return str(key)
    if isinstance(key, (tuple, list)):
        return tuple(map(plain_key, key))
    try:
        return operator.index(key)
    except TypeError:
        return repr(key)


def describe(dataset: Any, keys: list[Any]) -> str:
    """Name samples for a message, such as "index 3" or "indices [3, 4]"."""

    def words(values: list[Any]) -> str:
        if len(values) == 1:
            return f"index {values[0]!r}"
        more = f" and {len(values) - 256} more" if len(values) > 256 else ""
        return f"indices {values[:256]!r}{more}"

    given = words([plain_key(key) for key in keys])
    underlying = words([underlying_key(dataset, key) for key in keys])
    return given if underlying == given else f"{given} ({underlying} under the Subset)"


def set_epoch(dataset: Any, epoch: int) -> None:
    if callable(getattr(dataset, "set_epoch", None)):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, WRAPPERS):
        set_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            set_epoch(part, epoch)
