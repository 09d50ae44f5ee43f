"""Reading one epoch's batches from the sampler."""

from __future__ import annotations

import contextlib
import copy
import zlib
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from .._common import datasets
from .._common.datasets import plain_key
from .._common.generators import PrivateGlobals
from ..batching.dataset import BatchIndexed, batch_keys
from ..samplers.subset import DistributedSubsetSampler
from ..samplers.weighted import DistributedWeightedSampler
from .fetch import Batch
from .progress import Progress

SHUFFLING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
SELF_CONTAINED = (
    *(data.SequentialSampler, data.DistributedSampler, list, range),
    *(DistributedSubsetSampler, DistributedWeightedSampler),
)


class Order:
    """Numbers the sampler's batches, and leaves out those that `progress` has as delivered.

    The sampler runs on global generators of its own. So its order depends only on the seed, and
    reading ahead changes no draw in the training process.
    """

    def __init__(
        self,
        sampler: Any,
        batched: bool,
        dataset: Any,
        seed: int,
        progress: Progress,
        verify: bool,
    ) -> None:
        self._batched, self._dataset, self._progress = batched, dataset, progress
        self._as_lists = not datasets.loads_whole_batches(dataset)
        self._takes_masks = isinstance(datasets.under_subsets(dataset), BatchIndexed)
        detached = _off_the_globals(sampler, seed)
        self._sampler = sampler if detached is None else detached
        self._globals = PrivateGlobals(seed) if detached is None else contextlib.nullcontext()
        self._source: Iterator[Batch] | None = self._batches(verify)
        self._unread: deque[Batch] = deque()
        self._unsettled: dict[int, Batch] = {}
        self._checksums: dict[int, int] = {}
        self._error: Exception | None = None

    @property
    def is_exhausted(self) -> bool:
        """Whether `read` has nothing more to give."""
        return self._source is None and not self._unread

    @property
    def is_settled(self) -> bool:
        return self.is_exhausted and not self._unsettled and self._error is None

    def read(self, count: int) -> list[Batch]:
        """Return up to `count` batches, and look one further so as to know the last one."""
        if count and self._source is not None and len(self._unread) <= count:
            with self._globals:
                try:
                    while len(self._unread) <= count:
                        self._unread.append(next(self._source))
                except StopIteration:
                    self._source = None
                except Exception as error:  # raised in its turn, after the batches before it
                    self._source, self._error = None, error
                except BaseException:
                    self._source = None
                    self._error = RuntimeError(
                        "The sampler was interrupted. Start the epoch again."
                    )
                    raise
        batches = [self._unread.popleft() for _ in range(min(count, len(self._unread)))]
        self._unsettled.update((batch.number, batch) for batch in batches)
        return batches

    def raise_any_error(self) -> None:
        if self._error is not None:
            raise self._error

    def settle(self, number: int, *, delivered: bool) -> None:
        del self._unsettled[number]
        checksum = self._checksums.pop(number)
        if delivered:
            self._progress.deliver(number, checksum)

    def rewind(self) -> None:
        """Make the batches that were read but not settled the next to be read."""
        self._unread.extendleft(reversed(self._unsettled.values()))
        self._unsettled = {}

    def _batches(self, verify: bool) -> Iterator[Batch]:
        reached, missing = self._progress.reached, set(self._progress.missing)
        expected, held = self._progress.checksum, []
        number = first = checksum = 0
        for item in self._sampler:
            keys = self._keys(item)
            checksum = _checksum(keys, checksum)
            if number >= reached or number in missing:
                self._checksums[number] = checksum
                held.append(Batch(number, first, keys))
            number, first = number + 1, first + len(keys)
            if number == reached and verify and checksum != expected:
                raise _another_order()
            if number >= reached:
                yield from held
                held.clear()
        if number < reached:
            raise _another_order()

    def _keys(self, item: Any) -> Any:
        # Always a copy, since a sampler may refill the list that it yielded.
        if not self._batched:
            return [copy.copy(item) if isinstance(item, list) else item]
        if self._takes_masks and hasattr(item, "__len__"):
            return batch_keys(item, self._dataset)
        if isinstance(item, torch.Tensor) and not self._as_lists:
            return item.clone()
        try:
            return (
                list(item)
                if self._as_lists or not hasattr(item, "__getitem__")
                else copy.copy(item)
            )
        except TypeError:
            raise TypeError(
                f"batch_sampler must yield batches of indices, but yielded {item!r}. Pass a "
                "sampler of single indices as sampler=."
            ) from None


def _off_the_globals(sampler: Any, seed: int) -> Any:
    """Return a sampler with the order that `sampler` has under this global seed, or None.

    Seeding the global generators would disturb other threads, and torch's samplers need none.
    """
    kind = type(sampler)
    if kind is data.BatchSampler:
        inner = _off_the_globals(sampler.sampler, seed)
        return None if inner is None else kind(inner, sampler.batch_size, sampler.drop_last)
    if kind not in SHUFFLING:
        return sampler if kind in SELF_CONTAINED else None
    if sampler.generator is None:
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(seed)
        if kind is data.RandomSampler:  # which draws a seed, and not its order, from the global one
            drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(
                generator=sampler.generator
            )
            sampler.generator.manual_seed(int(drawn))
    return None if sampler.generator is torch.default_generator else sampler


def _checksum(keys: Any, before: int) -> int:
    try:
        raw = array("q", keys.tolist() if hasattr(keys, "tolist") else keys).tobytes()
    except (TypeError, OverflowError):
        raw = repr([_stable(key) for key in keys]).encode()
    return zlib.crc32(raw + b"|", before)


def _stable(key: Any) -> Any:
    """Return a key in a form that another process would give too: without an address."""
    if hasattr(key, "tolist"):
        return key.tolist()
    return type(key).__name__ if type(key).__repr__ is object.__repr__ else plain_key(key)


def _another_order() -> ValueError:
    return ValueError(
        "The sampler's order is not the one that it had when the state was saved, so resuming "
        "would lose and repeat samples. Build the sampler as before, and make its order depend "
        "only on its epoch, a `generator` attribute or the global generators."
    )
