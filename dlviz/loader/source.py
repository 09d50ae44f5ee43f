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
from .._common.generators import PrivateGlobals
from .._common.keys import plain_key
from ..batching.dataset import BatchIndexed, batch_keys
from ..samplers.subset import DistributedSubsetSampler
from ..samplers.weighted import DistributedWeightedSampler
from .checkpoint import Progress
from .config import LoaderConfig
from .fetch import Batch

SHUFFLING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
SELF_SEEDED = data.DistributedSampler, DistributedSubsetSampler, DistributedWeightedSampler
ANOTHER_ORDER = (
    "The sampler's order is not the one that it had when the state was saved, so resuming would "
    "lose and repeat samples. Build the sampler as before, and make its order depend only on its "
    "epoch, a `generator` attribute or the global generators."
)


class BatchSource:
    """Numbers the sampler's batches, and leaves out those that `progress` has as delivered.

    A batch is first *read*, and later *done*: delivered, or failed. The sampler's order depends
    only on `seed`, and reading ahead changes no draw in the training process.
    """

    def __init__(self, config: LoaderConfig, seed: int, progress: Progress, verify: bool) -> None:
        self._config, self._progress = config, progress
        self._takes_masks = isinstance(datasets.under_subsets(config.dataset), BatchIndexed)
        seeded = _with_own_generator(config.sampler, seed)
        self._globals = PrivateGlobals(seed) if seeded is None else contextlib.nullcontext()
        sampler = config.sampler if seeded is None else seeded
        self._batches: Iterator[Batch] | None = self._undelivered(sampler, verify)
        self._lookahead: deque[Batch] = deque()
        self._in_flight: dict[int, Batch] = {}
        self._checksums: dict[int, int] = {}
        self.error: Exception | None = None  # the sampler's, to raise after the batches before it

    @property
    def is_exhausted(self) -> bool:
        """Whether `read` has nothing more to give."""
        return self._batches is None and not self._lookahead

    @property
    def is_done(self) -> bool:
        return self.is_exhausted and not self._in_flight and self.error is None

    def read(self, count: int) -> list[Batch]:
        """Return up to `count` batches, and look one further so as to know the last one."""
        if count and self._batches is not None and len(self._lookahead) <= count:
            with self._globals:
                try:
                    while len(self._lookahead) <= count:
                        self._lookahead.append(next(self._batches))
                except StopIteration:
                    self._batches = None
                except Exception as error:
                    self._batches, self.error = None, error
                except BaseException:
                    self._batches = None
                    self.error = RuntimeError("The sampler was interrupted. Start the epoch again.")
                    raise
        batches = [self._lookahead.popleft() for _ in range(min(count, len(self._lookahead)))]
        self._in_flight.update((batch.number, batch) for batch in batches)
        return batches

    def mark_done(self, number: int, *, delivered: bool) -> None:
        del self._in_flight[number]
        checksum = self._checksums.pop(number)
        if delivered:
            self._progress.deliver(number, checksum)

    def rewind(self) -> None:
        """Make the batches that were read but not done the next to be read."""
        self._lookahead.extendleft(reversed(self._in_flight.values()))
        self._in_flight = {}

    def _undelivered(self, sampler: Any, verify: bool) -> Iterator[Batch]:
        reached, missing = self._progress.reached, set(self._progress.missing)
        expected, unverified = self._progress.checksum, []
        number = first = checksum = 0
        for item in sampler:
            keys = self._keys(item)
            checksum = _checksum(keys, checksum)
            if number >= reached or number in missing:
                self._checksums[number] = checksum
                unverified.append(Batch(number, first, keys))
            number, first = number + 1, first + len(keys)
            if number == reached and verify and checksum != expected:
                raise ValueError(ANOTHER_ORDER)
            if number >= reached:
                yield from unverified
                unverified.clear()
        if number < reached:
            raise ValueError(ANOTHER_ORDER)

    def _keys(self, item: Any) -> Any:
        """Return a copy of a batch's keys, since a sampler may refill the list that it yielded."""
        if not self._config.batched:
            return [copy.copy(item) if isinstance(item, list) else item]
        try:
            if self._takes_masks:
                return batch_keys(item, self._config.dataset)
            if self._config.whole_batches and hasattr(item, "__getitem__"):  # it keeps its type
                return item.clone() if isinstance(item, torch.Tensor) else copy.copy(item)
            return list(item)
        except TypeError as error:
            raise TypeError(
                f"batch_sampler must yield batches of indices, but yielded {item!r}. Pass a "
                "sampler of single indices as sampler=."
            ) from error


def _with_own_generator(sampler: Any, seed: int) -> Any:
    """Return a sampler with the order that `sampler` has under this global seed, or None.

    Seeding the global generators would disturb other threads, and torch's samplers need none.
    """
    kind = type(sampler)
    if kind is data.BatchSampler:
        inner = _with_own_generator(sampler.sampler, seed)
        return None if inner is None else kind(inner, sampler.batch_size, sampler.drop_last)
    if kind not in SHUFFLING:
        return sampler if kind in (*SELF_SEEDED, data.SequentialSampler, list, range) else None
    if sampler.generator is None:
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(seed)
        if kind is data.RandomSampler:  # which draws a seed, and not its order, from the global one
            sampler.generator.manual_seed(draw_seed(sampler.generator))
    return None if sampler.generator is torch.default_generator else sampler


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a seed as torch's loader and samplers do."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _checksum(keys: Any, before: int) -> int:
    """Saved states hold this, so it must stay as it is."""
    try:
        raw = array("q", keys.tolist() if hasattr(keys, "tolist") else keys).tobytes()
    except (TypeError, OverflowError):
        raw = repr([_without_address(key) for key in keys]).encode()
    return zlib.crc32(raw + b"|", before)


def _without_address(key: Any) -> Any:
    if hasattr(key, "tolist"):
        return key.tolist()
    return type(key).__name__ if type(key).__repr__ is object.__repr__ else plain_key(key)
