"""What a loader carries from one epoch to the next, and how each epoch is set going."""

from __future__ import annotations

import copy
import functools
import math
import os
import warnings
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.utils.data import default_collate

from ..samplers import nesting
from ..samplers.randomness import mix
from . import datasets, order, pinning, schedule, system
from .fetch import Fetcher, Job
from .history import History
from .pool import Pool
from .progress import Progress, Shape, State
from .run import InProcess, Observer, Run
from .seeding import Seeds
from .worker import Setup

if TYPE_CHECKING:
    from .epoch import Epoch, Skipped
    from .interface import UnorderedLoader


@dataclass
class Pass:
    progress: Progress
    order: order.Order
    seeds: Seeds
    world_size: int
    resumed: bool


class Course:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.upcoming = Progress(epoch=0)  # where the next pass starts
        self.current: Progress | None = None  # of the latest pass, until it finishes
        self.announced_epoch: int | None = None
        self.saved_on_rank: int | None = None
        self.history = History()
        self.skipped: dict[Any, Skipped] = {}
        self.warned_of_spill = False
        self.idle_pool: Pool | None = None
        self.iterators: weakref.WeakSet[Epoch] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "idle_pool": None, "iterators": None, "skipped": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, iterators=weakref.WeakSet())

    # Epochs

    def set_epoch(self, loader: UnorderedLoader[Any], epoch: int) -> None:
        self.announced_epoch, self.current = epoch, None
        if epoch != self.upcoming.epoch:
            self.upcoming = Progress(epoch)
        nesting.set_epoch(nesting.sampler_of(loader), epoch)
        datasets.set_epoch(loader.dataset, epoch)

    def begin(self, loader: UnorderedLoader[Any]) -> Pass:
        sampler, progress = nesting.sampler_of(loader), self.upcoming
        if progress.reached and progress.sampler_epoch != nesting.epoch_of(sampler):
            progress = Progress(progress.epoch + 1)  # since the load, the sampler was moved on
        self._note_sampler(sampler, progress)
        self.current, self.upcoming = progress, Progress(progress.epoch + 1)
        rank, world_size = nesting.rank_and_world(sampler)
        batches = order.Order(
            sampler,
            batched=loader.batch_sampler is not None,
            as_lists=not datasets.loads_whole_batches(loader.dataset),
            seed=mix("sampler", self.seed, progress.epoch),
            progress=progress,
            verify=self.saved_on_rank == rank,
        )
        return Pass(
            progress,
            batches,
            Seeds.of(self.seed, progress.epoch, rank),
            world_size,
            progress.reached > 0,
        )

    def finish(self, this: Pass) -> None:
        if self.current is this.progress:
            self.current = None

    @staticmethod
    def _note_sampler(sampler: Any, progress: Progress) -> None:
        generator = nesting.generator_of(sampler)
        progress.sampler_epoch = nesting.epoch_of(sampler)
        progress.generator = None if generator is None else generator.get_state()

    # Saved state

    def state(self, loader: UnorderedLoader[Any]) -> State:
        sampler, progress = nesting.sampler_of(loader), self.current
        if progress is None:
            progress = copy.copy(self.upcoming)
            if not progress.reached:
                self._note_sampler(sampler, progress)
        in_order = (loader.in_order or not loader.num_workers) and not progress.missing
        return State(
            self.seed,
            nesting.rank_and_world(sampler)[0],
            in_order,
            self.announced_epoch,
            _shape(loader),
            progress,
        )

    def restore(self, loader: UnorderedLoader[Any], state: State) -> None:
        sampler, progress = nesting.sampler_of(loader), state.progress
        rank, generator = nesting.rank_and_world(sampler)[0], nesting.generator_of(sampler)
        state.check_fits(_shape(loader), rank)
        self.seed, self.saved_on_rank = state.seed, state.rank
        self.announced_epoch = state.announced_epoch
        self.upcoming, self.current = progress, None
        if state.announced_epoch is not None:
            datasets.set_epoch(loader.dataset, state.announced_epoch)
        if progress.sampler_epoch is None:
            if state.announced_epoch is not None:
                nesting.set_epoch(sampler, state.announced_epoch)
        elif progress.sampler_epoch != nesting.epoch_of(sampler):
            nesting.set_epoch(sampler, progress.sampler_epoch)
        if generator is not None and progress.generator is not None and rank == state.rank:
            generator.set_state(progress.generator.cpu())

    # Workers

    def start(
        self, loader: UnorderedLoader[Any], this: Pass, observe: Observer | None
    ) -> Run | InProcess:
        fetcher = Fetcher(
            loader.dataset,
            loader.collate_fn,
            batched=loader.batch_sampler is not None,
            skip=loader.on_error == "skip",
            timeout=loader.sample_timeout or math.inf,
        )
        job = functools.partial(
            Job, seeds=this.seeds, traced=observe is not None, epoch=self.announced_epoch
        )
        pin = pinning.is_wanted(loader.pin_memory, loader.pin_memory_device)
        workers = loader.num_workers
        if not workers:
            return InProcess(this.order, fetcher, job, pin, observe)
        window = schedule.window_size(workers, loader.prefetch_factor)
        most_tasks = schedule.most_tasks(workers, window)
        pool, self.idle_pool = self.idle_pool, None
        settings = workers, most_tasks, loader.prefetch_bytes, fetcher.skip, fetcher.timeout
        if pool is None or pool.pid != os.getpid() or settings != self._pool_settings:
            setup = Setup(fetcher, loader.worker_init_fn, workers)
            budget = loader.prefetch_bytes or system.default_budget()
            pool = Pool(
                setup, loader.multiprocessing_context, this.seeds.offset >> 1, most_tasks, budget
            )
            self._pool_settings: tuple[Any, ...] = settings
        split = loader.split_batches
        split = loader.collate_fn is default_collate if split is None else split
        plan = schedule.Schedule(
            workers,
            window,
            pool.heap.budget,
            loader.in_order,
            self.history,
            split and fetcher.divisible,
        )
        return Run(this.order, plan, pool, job, pin, loader.timeout, observe, self._warn_of_spill)

    def keep(self, pool: Pool) -> None:
        if self.idle_pool is None and pool.is_open:
            self.idle_pool = pool
        else:
            pool.close()

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        pool, self.idle_pool = self.idle_pool, None
        if pool is not None:
            pool.close()

    def _warn_of_spill(self) -> None:
        if not self.warned_of_spill:
            self.warned_of_spill = True
            warnings.warn(
                "Shared memory is too small for these batches, so some pass through a temporary "
                "file, which is slower. Enlarge /dev/shm (docker run --shm-size=8g), or lower the "
                "batch size or prefetch_bytes.",
                RuntimeWarning,
                stacklevel=2,
            )


def _shape(loader: UnorderedLoader[Any]) -> Shape:
    try:
        length = len(loader.dataset)  # type: ignore[arg-type]
    except TypeError:
        length = None
    size = getattr(loader.batch_sampler, "batch_size", None)
    world_size = nesting.rank_and_world(nesting.sampler_of(loader))[1]
    return Shape(length, size if type(size) is int else None, loader.drop_last, world_size)
