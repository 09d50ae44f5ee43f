"""Any sampler or batch sampler, across ranks."""

import contextlib
import copy
import operator
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from .._common import nesting
from .._common.generators import (
    PrivateGlobals,
    fingerprint,
    generators_in,
    mix,
    set_state,
    state_of,
)
from .sharded import Order, ShardedSampler

MAX_UNSIZED = 20_000_000  # indices from a sampler without a length, before it counts as endless


class DistributedSamplerWrapper(ShardedSampler):
    """Splits the items of any finite sampler, or the batches of a batch sampler, among ranks.

    Every rank runs the sampler in full, on generators that are seeded from `seed` and the epoch,
    so ranks agree on the order without communicating. Call `set_epoch` before each epoch.

    Args:
        sampler: A sampler, batch sampler or list over the whole data. It must not be distributed.
        num_replicas: The number of ranks. By default the process group's, or else `WORLD_SIZE`.
        rank: This process's rank. By default the process group's, or else `RANK`.
        seed: With the epoch, it decides the order. It must be the same on every rank.
        drop_last: Drop the remainder. By default it is padded with repeats, to equal lengths.
        pad: False leaves the remainder uneven, so that evaluation counts nothing twice.

    Returns:
        A sampler or batch sampler that yields this rank's items.

    Example:
        >>> from dlviz import DistributedSamplerWrapper
        >>> list(DistributedSamplerWrapper([[0], [1, 2], [3, 4, 5]], num_replicas=2, rank=0))
        [[0], [3, 4, 5]]
    """

    def __init__(
        self,
        sampler: Iterable[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
    ) -> None:
        super().__init__(num_replicas, rank, seed, drop_last, pad)
        _check_wrappable(sampler)
        self.wrapped = sampler
        self._drawn: tuple[int, list[Any]] | None = None  # the seed, and the items it gave

    @property
    def sampler(self) -> "DistributedSamplerWrapper":
        """Lightning gives the epoch to `loader.batch_sampler.sampler`, and it must arrive here."""
        return self

    def _epoch_changed(self) -> None:
        if self._takes_epoch():
            self._drawn = None
            with self._seeded(mix("set_epoch", self._epoch_seed())):
                nesting.set_epoch(self.wrapped, self.epoch)

    def _takes_epoch(self) -> bool:
        return any(hasattr(layer, "set_epoch") for layer in nesting.layers(self.wrapped))

    def _items(self) -> list[Any]:
        if self._drawn is None or self._drawn[0] != self._epoch_seed():
            with self._seeded(self._epoch_seed()) as generators:
                before = fingerprint(generators)
                self._drawn = self._epoch_seed(), _read_all(self.wrapped)
                self.shuffle = self._takes_epoch() or fingerprint(generators) != before
        return self._drawn[1]

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[list[Any]]:
        """Seed the global generators and the sampler's own, and restore them after. Yield them."""
        own = generators_in(nesting.layers(self.wrapped))
        with PrivateGlobals(seed), contextlib.ExitStack() as restore:
            for number, generator in enumerate(own):
                restore.callback(set_state, generator, state_of(generator))
                set_state(generator, _seeded_state(generator, mix(seed, number)))
            yield [torch.default_generator, random, np.random, *own]

    def _size(self) -> int:
        return len(self._items())

    def _order(self) -> Order:
        items = self._items()
        return lambda positions: [_copy_item(items[at]) for at in positions.tolist()]


def _check_wrappable(sampler: Any) -> None:
    if isinstance(sampler, (torch.utils.data.Dataset, torch.utils.data.DataLoader)):
        raise TypeError(
            f"Expected a sampler, but got a {type(sampler).__name__}. To shard a whole dataset, "
            "use DistributedSubsetSampler(range(len(dataset)))."
        )
    if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
        raise TypeError(
            f"Expected a sampler that can be iterated again in each epoch, but got {sampler!r}. "
            "Pass a list, or an object whose __iter__ starts afresh."
        )
    for layer in nesting.layers(sampler):
        if isinstance(layer, DistributedSampler):
            raise ValueError(
                f"{type(layer).__name__} is distributed already, so wrapping it would shard the "
                "data twice. Use it as it is, or wrap a sampler over the whole data."
            )


def _read_all(sampler: Any) -> list[Any]:
    """Run a sampler to its end, or raise if it seems to have none."""
    max_items: int | None = None
    with contextlib.suppress(TypeError, NotImplementedError):
        max_items = 2 * len(sampler) + 100_000  # a batch sampler's length may be a guess
    items, indices = [], 0
    for item in sampler:
        size = 1 if isinstance(item, (int, str)) else operator.length_hint(item, 1)
        if size:  # an empty batch would leave its rank with nothing to step on
            items.append(_copy_item(item))
        indices += size or 1
        if len(items) > max_items if max_items else indices > MAX_UNSIZED:
            raise ValueError(
                f"{type(sampler).__name__} has given {indices:,} indices and seems endless. "
                "Make it stop after one epoch, and give it a true __len__."
            )
    return items


def _copy_item(item: Any) -> Any:
    """A sampler may refill the list that it yielded, and a dataset may change it."""
    if isinstance(item, torch.Tensor):
        return item.clone() if item.ndim else item.item()
    return copy.copy(item) if isinstance(item, (list, np.ndarray)) else item


# The generators of torch, `random` and NumPy name their state methods differently.


def _seeded_state(generator: Any, seed: int) -> Any:
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator)(seed).state
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed).get_state()
    return state_of(type(generator)(seed % 2**32))
