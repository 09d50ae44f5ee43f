"""Loading one batch, or a part of one: the same code in a worker and with `num_workers=0`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, MutableSequence, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from .._common import datasets
from ..events import Load, Probe
from .board import LIMIT, PLACE, SINCE, STOP
from .failure import Failure
from .seeding import Seeds

WHOLE = -1  # in place of a sample's place: the batch as a whole


class Batch(NamedTuple):
    """What the sampler asked for."""

    number: int
    first: int  # how many samples came before it in the epoch
    keys: Any  # with batch_size=None, a list of the one key


class Job(NamedTuple):
    batch: Batch
    seeds: Seeds
    traced: bool
    epoch: int | None = None  # for the dataset's set_epoch
    places: tuple[int, ...] = ()  # load just these, and do not collate
    parts: Sequence[Any] = ()  # parcels of samples that are loaded already
    failed: Collection[int] = ()  # places that are known to fail
    one_by_one: bool = False  # try `__getitems__` on each key first, to find a culprit


@dataclass
class Result:
    value: Any = None
    failures: dict[int, Failure] = field(default_factory=dict)  # by place
    places: Sequence[int] = ()  # what was loaded one by one, and
    seconds: Sequence[float] = ()  # how long each took
    load: Load | None = None


@dataclass
class Fetcher:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool  # False for batch_size=None
    skip: bool
    timeout: float = math.inf
    # Where the training process sees which sample this worker is on, even after its death
    status: MutableSequence[float] = field(default_factory=lambda: [0.0] * 5)

    @property
    def divisible(self) -> bool:
        return not (self.batched and datasets.loads_whole_batches(self.dataset))

    def fetch(
        self, job: Job, ready: dict[int, Any], on_collate: Callable[[], None] = lambda: None
    ) -> Result:
        """Do a job, given the samples that its parts have made `ready`, by place."""
        result, probe = Result(), Probe() if job.traced else None
        samples = (self._each if self.divisible else self._all)(job, ready, result, probe)
        self._announce(WHOLE, math.inf)
        failed = result.failures.keys() | job.failed
        if job.places:
            result.value = samples
        elif not failed or (
            self.skip and WHOLE not in failed and len(failed) < len(job.batch.keys)
        ):
            if self.divisible:
                samples = [samples[p] for p in sorted(samples)] if self.batched else samples[0]
                job.seeds.batch(job.batch.number)
            on_collate()
            try:
                result.value = (
                    probe.collate(self.collate_fn, samples) if probe else self.collate_fn(samples)
                )
            except Exception as error:
                result.failures[WHOLE] = Failure(error, "collating")
        result.load = probe.finish(self.dataset) if probe else None
        return result

    def _announce(self, place: int, seconds: float) -> None:
        self.status[SINCE], self.status[LIMIT], self.status[PLACE] = perf_counter(), seconds, place

    def _each(
        self,
        job: Job,
        samples: dict[int, Any],
        result: Result,
        probe: Probe | None,
        get: Callable[[Any], Any] | None = None,
    ) -> Any:
        get = get or functools.partial(operator.getitem, self.dataset)
        get = functools.partial(probe.load, get) if probe else get
        keys = job.batch.keys
        places: Sequence[int] = job.places or range(len(keys))
        if samples or job.failed:
            end = min(job.failed) if job.failed and not self.skip else len(keys)
            places = [p for p in places if p < end and p not in samples and p not in job.failed]
        (_, first, keys), status, seed = job.batch, self.status, job.seeds.sample
        seconds, start = list[float](), perf_counter()
        status[LIMIT] = self.timeout
        for place in places:
            if status[STOP]:
                raise SystemExit
            status[SINCE], status[PLACE] = start, place
            seed(first + place)
            try:
                samples[place] = get(keys[place])
            except Exception as error:
                result.failures[place] = Failure(error)
                if not self.skip:
                    break
            seconds.append((now := perf_counter()) - start)
            start = now
        result.places, result.seconds = places[: len(seconds)], seconds
        return samples

    def _all(self, job: Job, ready: dict[int, Any], result: Result, probe: Probe | None) -> Any:
        get, keys = self.dataset.__getitems__, job.batch.keys
        if job.one_by_one:
            self._each(job, {}, result, None, lambda key: get([key]))
            result.places = result.seconds = ()
        if failed := result.failures.keys() | job.failed:
            keys = [key for place, key in enumerate(keys) if place not in failed]
            if not (self.skip and keys):
                return None
        self._announce(WHOLE, self.timeout * max(len(keys), 1))
        job.seeds.batch(job.batch.number)
        try:
            return probe.load_many(get, keys) if probe else get(keys)
        except Exception as error:
            if self.skip and not job.one_by_one:
                return self._all(job._replace(one_by_one=True), ready, result, probe)
            result.failures[WHOLE] = Failure(error)
            return None
