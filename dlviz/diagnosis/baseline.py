"""A timeline as `diagnose` sees it: where the time goes, and what a change would gain."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..simulation import simulation
from ..simulation.costs import COPY_RATE, UNEVEN, Costs
from ..timeline.record import Timeline
from ..timeline.tables import Tables, lengths

MAX_CALLS = 50_000  # to replay, which bounds the time that a diagnosis takes


def by_worker(tables: Tables, values: np.ndarray) -> np.ndarray:
    """Add up a value of each load for each worker."""
    workers = np.maximum(tables.samples["worker"], 0)
    return np.bincount(workers, values, tables.settings.num_workers)


def has_uneven_shards(tables: Tables) -> bool:
    if not tables.settings.stream or tables.settings.num_workers < 2:
        return False
    seconds = by_worker(tables, lengths(tables.samples))
    return bool(seconds.max() > UNEVEN * seconds.mean())


class Baseline:
    """The simulated replay of a run as it was measured, against which each fix is compared."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.tables = timeline, timeline._tables
        limit = None if has_uneven_shards(self.tables) else MAX_CALLS  # that shows only at the end
        epochs, self.settings = simulation.starting_point(timeline, max_calls=limit)
        self.before = simulation.run(epochs, self.settings)
        self.miss = self.before / max(sum(each.measured for each in epochs), 1e-9) - 1
        self.is_partial = bool(limit and len(self.tables.samples) > limit)
        if self.settings.persistent_workers:  # start-up is paid once in a whole run
            epochs = [replace(each, startup=0.0, launch=0.0) for each in epochs]
            self.before = simulation.run(epochs, self.settings)
        self.epochs = epochs
        self.workers, self.cores = max(self.settings.num_workers, 1), self.settings.cores
        self.seconds = np.concatenate([each.seconds for each in epochs])
        self.samples = max(sum(int(each.count.sum()) for each in epochs), 1)
        # Totals, in seconds
        self.collating = self._total(lambda costs: costs.collate.cpu + costs.collate.wait)
        self.loading = float(self.seconds.sum()) + self.collating
        self.computing = sum(e.cpu.sum() for e in epochs) + self._total(lambda e: e.collate.cpu)
        self.copying = min(self.collating, self._total(lambda costs: costs.nbytes) / COPY_RATE)
        self.receiving = self._total(lambda costs: costs.receive)
        starting = sum(e.startup + e.shutdown for e in epochs) if self.settings.num_workers else 0
        self.running = max(self.before - starting, 1e-9)
        self.busy = self.loading / self.settings.concurrency / self.running

    def _total(self, per_sample: Any) -> float:
        return float(sum(per_sample(costs) * costs.count.sum() for costs in self.epochs))

    def gain(self, epochs: list[Costs] | None = None, **changes: Any) -> float:
        """Return how many times faster the run would be, with other costs or settings."""
        after = simulation.run(*simulation.change(epochs or self.epochs, self.settings, **changes))
        return float(self.before / after) if after else 1.0

    def was_cut_short(self) -> bool:
        """Whether the only epoch ended before the loop had asked beyond its last batch."""
        batches = self.tables.batches
        if len(self.tables.epochs) > 1 or self.settings.simulated:
            return False
        return bool(np.isnan(batches["got"]).any() or batches["got"].max() == batches["done"].max())

    def main_stage(self, among: Any = slice(None)) -> tuple[str, float] | None:
        """Return the stage that takes most of these loads' time, and its share."""
        totals = {}
        for name in dict.fromkeys(name for costs in self.epochs for name in costs.stages):
            shares = [each.stages.get(name, np.zeros(len(each.keys))) for each in self.epochs]
            totals[name] = float((np.concatenate(shares) * self.seconds)[among].sum())
        name = max(totals, key=totals.__getitem__, default="")
        share = totals.get(name, 0) / max(self.seconds[among].sum(), 1e-12)
        return (name, share) if share >= 0.25 else None
