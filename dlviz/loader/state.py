"""Which epoch comes next, how far the current one has got, and resuming."""

from __future__ import annotations

import copy
import operator
import warnings
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from .._common import datasets, frameworks, nesting
from .._common.generators import mix
from .checkpoint import Checkpoint, Progress
from .config import LoaderConfig
from .fetch import Seeds
from .source import BatchSource

EXACT_LENGTH = SequentialSampler, RandomSampler, DistributedSampler  # another's may be a guess


@dataclass
class EpochContext:
    """All that is particular to one epoch."""

    progress: Progress
    source: BatchSource
    seeds: Seeds
    announced_epoch: int | None
    world_size: int
    is_resumed: bool


class LoaderState:
    """The part of a loader that `state_dict` saves."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.upcoming = Progress(epoch=0)  # where the next epoch starts
        self.current: Progress | None = None  # of the latest epoch, until it ends
        self.announced_epoch: int | None = None  # the last one given to set_epoch
        self.loaded: Checkpoint | None = None  # the latest that was restored, as it was then
        self.resuming: Progress | None = None  # the epoch that continues it
        self.is_replaced = False  # by a loader that Lightning or Fabric has built
        if original := getattr(frameworks.being_rebuilt(), "_state", None):
            original.is_replaced = True
            if original.loaded:
                original._warn_if_replaced()

    def set_epoch(self, config: LoaderConfig, epoch: int) -> None:
        upcoming = self.upcoming
        self._warn_if_dropped(self.current, f"set_epoch({epoch})")
        if epoch != upcoming.epoch and not (upcoming.is_midway and epoch == upcoming.loop_epoch):
            self._warn_if_dropped(upcoming, f"set_epoch({epoch})")
            self.upcoming = Progress(epoch)
        self.announced_epoch, self.current = epoch, None
        nesting.set_epoch(config.sampler, epoch)
        datasets.set_epoch(config.dataset, epoch)

    def begin_epoch(self, config: LoaderConfig) -> EpochContext:
        self._warn_if_dropped(self.current, "A new pass over the loader")
        if self.loaded:
            self._align_sampler(config, self.loaded)
        progress, self.is_replaced = self.upcoming, False
        _note_sampler(progress, config.sampler, "start")
        self.current, self.upcoming = progress, Progress(progress.epoch + 1)
        rank, world_size = nesting.rank_and_world(config.sampler)
        verify = self.loaded is not None and self.loaded.rank == rank
        source = BatchSource(config, mix("sampler", self.seed, progress.epoch), progress, verify)
        seeds, is_resumed = Seeds.of(self.seed, progress.epoch, rank), progress.reached > 0
        return EpochContext(progress, source, seeds, self.announced_epoch, world_size, is_resumed)

    def end_epoch(self, epoch: EpochContext) -> None:
        if self.current is epoch.progress:
            self.current = None

    def save(self, config: LoaderConfig) -> Checkpoint:
        self._warn_if_replaced()
        progress = self.current or copy.copy(self.upcoming)
        if not (self.current or progress.is_midway):
            _note_sampler(progress, config.sampler, "unused_start")
        in_order = bool(config.in_order or not config.loaders) and not progress.missing
        rank = nesting.rank_and_world(config.sampler)[0]
        return Checkpoint(self.seed, rank, in_order, self.announced_epoch, _shape(config), progress)

    def restore(self, config: LoaderConfig, saved: Checkpoint) -> None:
        self._warn_if_replaced()
        announced, before = saved.announced_epoch, nesting.epoch_of(config.sampler)
        # A dataset that gets its epoch from the loop is measured only when the epoch begins.
        by_hand = announced is None and hasattr(config.dataset, "set_epoch")
        try:
            _set_epochs(config, announced, saved.progress.sampler_epoch)  # lengths may follow them
            _check_fits(config, saved, lengths=not by_hand)
            _restore_generator(config.sampler, saved)
        except ValueError:
            _set_epochs(config, None if announced is None else self.announced_epoch or 0, before)
            raise
        self.seed, self.announced_epoch, self.loaded = saved.seed, announced, saved
        self.upcoming = self.resuming = copy.deepcopy(saved.progress)
        self.current = None

    def _align_sampler(self, config: LoaderConfig, loaded: Checkpoint) -> None:
        """Before each epoch after a load, settle any disagreement with the sampler's epoch."""
        sampler, progress, saved = config.sampler, self.upcoming, loaded.progress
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
            if progress.sampler_start and (ours := nesting.sharded_in(sampler)) is not None:
                ours.start = progress.sampler_start
            _check_fits(config, loaded, lengths=True)

    def _warn_if_dropped(self, progress: Progress | None, cause: str, depth: int = 4) -> None:
        """Warn if `progress` is a loaded state that has had no more use than a peek at a batch."""
        if self.loaded and progress and progress is self.resuming:
            saved, epoch = self.loaded.progress, self.loaded.progress.loop_epoch
            if saved.is_midway and progress.delivered <= saved.delivered + 1:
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


def _note_sampler(progress: Progress, sampler: Any, start_attribute: str) -> None:
    generator = nesting.generator_of(sampler)
    progress.generator = None if generator is None else generator.get_state()
    progress.sampler_epoch = nesting.epoch_of(sampler)
    progress.sampler_start = getattr(nesting.sharded_in(sampler), start_attribute, 0)


def _set_epochs(config: LoaderConfig, epoch: int | None, sampler_epoch: int | None) -> None:
    """Give the dataset `epoch`, and the sampler `sampler_epoch`, or else that too."""
    if epoch is not None:
        datasets.set_epoch(config.dataset, epoch)
    if sampler_epoch is None and epoch is not None:
        nesting.set_epoch(config.sampler, epoch)
    elif sampler_epoch is not None and sampler_epoch != nesting.epoch_of(config.sampler):
        nesting.set_epoch(config.sampler, sampler_epoch)


def _restore_generator(sampler: Any, saved: Checkpoint) -> None:
    generator, state = nesting.generator_of(sampler), saved.progress.generator
    if generator and state is not None and saved.rank == nesting.rank_and_world(sampler)[0]:
        try:
            generator.set_state(state.cpu())
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"The state's generator does not fit the sampler's: {error}") from None


def _check_fits(config: LoaderConfig, saved: Checkpoint, *, lengths: bool) -> None:
    shape, sampler, reached = _shape(config), config.sampler, saved.progress.reached
    if not lengths:
        del shape["dataset_length"]
    saved.check_fits(shape, nesting.rank_and_world(sampler)[0])
    is_exact = type(sampler) is BatchSampler and isinstance(sampler.sampler, EXACT_LENGTH)
    if lengths and is_exact and reached > len(sampler):
        raise ValueError(
            f"The state has reached={reached}, but the epoch has only {len(sampler)} batches. "
            "Build the sampler as before."
        )


def _shape(config: LoaderConfig) -> dict[str, Any]:
    length = operator.length_hint(config.dataset, -1)
    size = getattr(config.sampler, "batch_size", None) if config.batched else None
    return {
        "dataset_length": None if length < 0 else length,
        "batch_size": size if type(size) is int else None,
        "drop_last": config.drop_last,
        "world_size": nesting.rank_and_world(config.sampler)[1],
    }
