"""Seeing through torch's dataset wrappers."""

from __future__ import annotations

from typing import Any

from torch.utils.data import ConcatDataset, Subset

from .keys import is_batch_of_keys, plain_key


class Wrapper:
    """A base for a dataset that passes each key on to its `dataset`."""

    dataset: Any


def under_subsets(dataset: Any) -> Any:
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        dataset = dataset.dataset
    return dataset


def loads_whole_batches(dataset: Any) -> bool:
    """Say whether `__getitems__` does real work. A `Subset` has one in any case."""
    return bool(getattr(under_subsets(dataset), "__getitems__", None))


def underlying_key(dataset: Any, key: Any) -> Any:
    """Return a key as the dataset under any `Subset`s knows it, in plain Python values."""
    while isinstance(dataset, Wrapper):
        dataset = dataset.dataset
    if not isinstance(dataset, Subset):
        return plain_key(key)
    if is_batch_of_keys(key):
        return tuple(underlying_key(dataset, item) for item in key)
    try:
        return underlying_key(dataset.dataset, dataset.indices[key])
    except (LookupError, TypeError):
        return plain_key(key)  # a bad key is reported as it is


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
    elif isinstance(dataset, (Subset, Wrapper)):
        set_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            set_epoch(part, epoch)
