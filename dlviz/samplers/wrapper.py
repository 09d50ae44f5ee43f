"""Any sampler or batch sampler, across ranks."""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from .._common import nesting
from .._common.generators import PrivateGlobals, mix
from .sharded import Order, Sharded

MOST_UNSIZED = 20_000_000  # indices from a sampler without a length, before it counts as endless


class DistributedSamplerWrapper(Sharded):
    """Shares out the items of a finite sampler, or the whole batches of a batch sampler.

    Every rank runs the sampler in full, on generators that are seeded from `seed` and the epoch.
    So they agree on its order without talking. The other arguments are as for
    `DistributedSubsetSampler`.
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
        _check(sampler)
        self.wrapped = sampler
        self._drawn: tuple[int, list[Any]] | None = None  # with the key that it was drawn under

    @property
    def sampler(self) -> DistributedSamplerWrapper:
        """Lightning gives the epoch to `loader.batch_sampler.sampler`, and it must arrive here."""
        return self

    def _epoch_changed(self) -> None:
        if self._takes_epoch():
            self._drawn = None
            with self._seeded(mix("set_epoch", self._key())):
                nesting.set_epoch(self.wrapped, self.epoch)

    def _takes_epoch(self) -> bool:
        return any(hasattr(layer, "set_epoch") for layer in nesting.layers(self.wrapped))

    def _items(self) -> list[Any]:
        if self._drawn is None or self._drawn[0] != self._key():
            with self._seeded(self._key()) as generators:
                before = _fingerprint(generators)
                self._drawn = self._key(), _read_all(self.wrapped)
                self.shuffle = self._takes_epoch() or _fingerprint(generators) != before
        return self._drawn[1]

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[list[Any]]:
        """Seed the global generators and the sampler's own, for a while. Yield them all."""
        layers = nesting.layers(self.wrapped)
        attributes = (value for each in layers for value in getattr(each, "__dict__", {}).values())
        kinds = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
        own = [value for value in attributes if isinstance(value, kinds)]
        states = list(map(_state, own))
        with PrivateGlobals(seed):
            try:
                for number, generator in enumerate(own):
                    _set_state(generator, _seeded_state(generator, mix(seed, number)))
                yield [torch.default_generator, random, np.random, *own]
            finally:
                for generator, state in zip(own, states, strict=True):
                    _set_state(generator, state)

    def _size(self) -> int:
        return len(self._items())

    def _order(self) -> Order:
        items = self._items()
        return lambda positions: [_own_copy(items[at]) for at in positions.tolist()]


def _check(sampler: Any) -> None:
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
    most_items: int | None = None
    with contextlib.suppress(TypeError, NotImplementedError):
        most_items = 2 * len(sampler) + 100_000  # a batch sampler's length may be a guess
    items, indices = [], 0
    for item in sampler:
        size = 1 if type(item) is int else _batch_size(item)
        if size:  # an empty batch would leave its rank with nothing to step on
            items.append(_own_copy(item))
        indices += size or 1
        if len(items) > most_items if most_items else indices > MOST_UNSIZED:
            raise ValueError(
                f"{type(sampler).__name__} has given {indices:,} indices and seems endless. "
                "Make it stop after one epoch, and give it a true __len__."
            )
    return items


def _batch_size(item: Any) -> int:
    is_batch = (
        isinstance(item, Sized) and not isinstance(item, str) and getattr(item, "ndim", 1) > 0
    )
    return len(item) if is_batch else 1


def _own_copy(item: Any) -> Any:
    """A sampler may refill the list that it yielded, and a dataset may change it."""
    if isinstance(item, torch.Tensor):
        return item.clone() if item.ndim else item.item()
    return copy.copy(item) if isinstance(item, (list, np.ndarray)) else item


# Four kinds of generator, each with its own words for the same thing


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _seeded_state(generator: Any, seed: int) -> Any:
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator)(seed).state
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed).get_state()
    return _state(type(generator)(seed % 2**32))


def _fingerprint(generators: list[Any]) -> bytes:
    states = map(_state, generators)
    return pickle.dumps([s.tolist() if isinstance(s, torch.Tensor) else s for s in states])
