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

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, default_collate

from .._common import datasets, frameworks, machine, nesting
from .._common.generators import mix
from . import order, pinning, schedule
from .fetch import Fetcher, Job
from .history import History
from .pool import Pool
from .progress import Progress, Shape, State
from .run import InProcess, Observer, Run
from .seeding import Seeds
from .worker import Setup

if TYPE_CHECKING:
    from .epoch import Epoch, Skipped
    from .loader import UnorderedLoader


@dataclass
class Pass:
    progress: Progress
    order: order.Order
    seeds: Seeds
    world_size: int
    resumed: bool


class Course:
    loaded: State | None = None  # the latest that was restored, as it was then
    resuming: Progress | None = None  # the pass that continues it
    is_replaced = False  # by a loader that Lightning or Fabric has built

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.upcoming = Progress(epoch=0)  # where the next pass starts
        self.current: Progress | None = None  # of the latest pass, until it finishes
        self.announced_epoch: int | None = None
        self.history = History()
        self.skipped: dict[Any, Skipped] = {}
        self.warned_of_spill = False
        self.idle_pool: Pool | None = None
        self.iterators: weakref.WeakSet[Epoch] = weakref.WeakSet()
        if original := getattr(frameworks.being_rebuilt(), "_course", None):
            original.is_replaced = True
            if original.loaded:
                original._warn_if_replaced()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "idle_pool": None, "iterators": None, "skipped": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, iterators=weakref.WeakSet())

    # Epochs

    def set_epoch(self, loader: UnorderedLoader[Any], epoch: int) -> None:
        upcoming = self.upcoming
        is_saved = upcoming.is_midway and epoch == upcoming.loop_epoch
        self._warn_if_dropped(self.current, f"set_epoch({epoch})")
        if epoch != upcoming.epoch and not is_saved:
            self._warn_if_dropped(upcoming, f"set_epoch({epoch})")
            self.upcoming = Progress(epoch)
        self.announced_epoch, self.current = epoch, None
        nesting.set_epoch(nesting.sampler_of(loader), epoch)
        datasets.set_epoch(loader.dataset, epoch)

    def begin(self, loader: UnorderedLoader[Any]) -> Pass:
        self._warn_if_dropped(self.current, "A new pass over the loader")
        if self.loaded:
            self._resume(loader, self.loaded)
        sampler, progress = nesting.sampler_of(loader), self.upcoming
        self.is_replaced = False
        self._note_sampler(sampler, progress)
        self.current, self.upcoming = progress, Progress(progress.epoch + 1)
        rank, world_size = nesting.rank_and_world(sampler)
        batches = order.Order(
            sampler,
            batched=loader.batch_sampler is not None,
            dataset=loader.dataset,
            seed=mix("sampler", self.seed, progress.epoch),
            progress=progress,
            verify=self.loaded is not None and self.loaded.rank == rank,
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
        progress.sampler_start = getattr(nesting.sharded_in(sampler), "start", 0)
        progress.generator = None if generator is None else generator.get_state()

    # Saved state

    def state(self, loader: UnorderedLoader[Any]) -> State:
        self._warn_if_replaced()
        sampler, progress = nesting.sampler_of(loader), self.current
        if progress is None:
            progress = copy.copy(self.upcoming)
            if not progress.is_midway:
                self._note_sampler(sampler, progress)
                progress.sampler_start = getattr(nesting.sharded_in(sampler), "unused_start", 0)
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
        self._warn_if_replaced()
        sampler, progress = nesting.sampler_of(loader), state.progress
        rank, generator = nesting.rank_and_world(sampler)[0], nesting.generator_of(sampler)
        announced, before = state.announced_epoch, nesting.epoch_of(sampler)
        # A dataset that gets its epoch from the loop is measured only when the pass begins.
        by_hand = announced is None and hasattr(loader.dataset, "set_epoch")
        try:
            _set_epochs(loader, announced, progress.sampler_epoch)  # lengths may follow them
            _check_fits(loader, state, lengths=not by_hand)
            if generator is not None and progress.generator is not None and rank == state.rank:
                _set_generator(generator, progress.generator)
        except ValueError:
            _set_epochs(loader, None if announced is None else self.announced_epoch or 0, before)
            raise
        self.seed, self.announced_epoch, self.loaded = state.seed, announced, state
        self.upcoming = self.resuming = copy.deepcopy(progress)
        self.current = None

    def _resume(self, loader: UnorderedLoader[Any], state: State) -> None:
        """Before each pass after a load, settle any disagreement with the sampler's epoch."""
        sampler, progress, saved = nesting.sampler_of(loader), self.upcoming, state.progress
        now, wanted = nesting.epoch_of(sampler), progress.sampler_epoch
        if frameworks.is_under_fabric():  # which counts from 0 again
            if not progress.is_midway or wanted is None:
                lead = max(saved.loop_epoch - saved.epoch, 0) if saved.is_midway else 0
                wanted = progress.epoch + lead
            nesting.set_epoch(sampler, wanted)
        elif progress.is_midway and now != wanted:
            if now is None or wanted is None or now > wanted or now == self.announced_epoch:
                self._warn_if_dropped(progress, f"Setting the sampler's epoch to {now}", 5)
                self.upcoming = Progress(progress.epoch + 1)
                return
            warnings.warn(
                f"The sampler was set back to epoch {now}, but the loaded state is from epoch "
                f"{wanted}, so this pass finishes that. Start your loop at epoch {wanted}.",
                stacklevel=4,
            )
            nesting.set_epoch(sampler, wanted)
        if progress.is_midway:
            if progress.sampler_start and (sharded := nesting.sharded_in(sampler)) is not None:
                sharded.start = progress.sampler_start
            _check_fits(loader, state)

    def _warn_if_dropped(self, progress: Progress | None, cause: str, depth: int = 4) -> None:
        """Warn if `progress` is a loaded state that has had no more use than a peek at a batch."""
        if self.loaded and progress and progress is self.resuming:
            saved = self.loaded.progress
            if saved.is_midway and progress.delivered <= saved.delivered + 1:
                epoch = saved.loop_epoch
                warnings.warn(
                    f"{cause} discards the loaded state, which had batches of epoch {epoch} left. "
                    f"To resume, load the state just before your loop, and start at epoch {epoch}.",
                    stacklevel=depth,
                )

    def _warn_if_replaced(self) -> None:
        if self.is_replaced:
            warnings.warn(
                "Lightning or Fabric runs a rebuilt copy of this loader, so the state of this one "
                "resumes nothing. Give it a distributed sampler, and it is kept: "
                "sampler=DistributedSubsetSampler(range(len(dataset))).",
                stacklevel=4,
            )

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
            budget = loader.prefetch_bytes or machine.default_budget()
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


def _set_epochs(loader: UnorderedLoader[Any], announced: int | None, own: int | None) -> None:
    """Give the dataset the announced epoch, and the sampler its `own`, or else that too."""
    sampler, epoch = nesting.sampler_of(loader), announced if own is None else own
    if announced is not None:
        datasets.set_epoch(loader.dataset, announced)
    if epoch is not None and (own is None or own != nesting.epoch_of(sampler)):
        nesting.set_epoch(sampler, epoch)


def _set_generator(generator: torch.Generator, state: torch.Tensor) -> None:
    try:
        generator.set_state(state.cpu())
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"The state's generator does not fit the sampler's: {error}") from None


def _check_fits(loader: UnorderedLoader[Any], state: State, *, lengths: bool = True) -> None:
    shape, reached = _shape(loader), state.progress.reached
    if not lengths:
        shape.dataset_length = state.shape.dataset_length
    state.check_fits(shape, nesting.rank_and_world(nesting.sampler_of(loader))[0])
    exact = SequentialSampler, RandomSampler, DistributedSampler  # another's len may be a guess
    is_countable = lengths and loader.batch_size and isinstance(loader.sampler, exact)
    if is_countable and reached > len(loader):
        raise ValueError(
            f"The state has reached={reached}, but the epoch has only {len(loader)} batches. "
            "Build the sampler as before."
        )


def _shape(loader: UnorderedLoader[Any]) -> Shape:
    try:
        length = len(loader.dataset)  # type: ignore[arg-type]
    except TypeError:
        length = None
    size = getattr(loader.batch_sampler, "batch_size", None)
    world_size = nesting.rank_and_world(nesting.sampler_of(loader))[1]
    return Shape(length, size if type(size) is int else None, loader.drop_last, world_size)
