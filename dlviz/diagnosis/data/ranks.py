"""The timelines of one loader, as the checks read them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...timeline.record import Timeline
from ...timeline.tables import Tables


class NotChecked(Exception):
    """The timelines cannot show whether this fault is there. The message says why."""


@dataclass
class Epoch:
    """What one rank's loop received in one epoch."""

    tables: Tables
    row: Any  # of `tables.epochs`
    steps: int
    samples: np.ndarray  # rows of `tables.samples`, by batch in the sampler's order
    fingerprints: np.ndarray

    @cached_property
    def batches(self) -> list[list[Any]]:
        """The indices in each batch."""
        edges = np.flatnonzero(np.diff(self.tables.samples["batch"][self.samples])) + 1
        parts = (part for part in np.split(self.samples, edges) if len(part))
        return [self._indices(part) for part in parts]

    def _indices(self, rows: np.ndarray) -> list[Any]:
        keys, counts = self.tables.keys(rows), self.tables.samples["count"][rows]
        return [key for many in keys for key in many] if counts[0] > 1 else keys

    @cached_property
    def indices(self) -> list[Any]:
        return [index for batch in self.batches for index in batch]


class Ranks:
    """Each rank's tables and epochs."""

    def __init__(self, timelines: dict[int, Timeline]) -> None:
        self.tables = {rank: each._tables for rank, each in sorted(timelines.items())}
        self.settings = next(iter(self.tables.values())).settings
        self.world_size = max(len(self.tables), self.settings.world_size)
        self.epochs = {rank: _epochs(tables) for rank, tables in self.tables.items()}

    def need_evidence(self) -> None:
        for tables in self.tables.values():
            if tables.settings.incomplete or not tables.settings.audited:
                raise NotChecked(
                    tables.settings.incomplete
                    or "This timeline is simulated, or from a version that recorded no evidence."
                )

    def need_all_ranks(self) -> None:
        if self.world_size == 1:
            raise NotChecked("This run has only one rank.")
        if len(self.tables) < self.world_size:
            raise NotChecked(f"It needs all {self.world_size} ranks, and has {len(self.tables)}.")

    def in_step(self) -> list[list[Epoch]]:
        """Return each training epoch, as all the ranks had it."""
        if len(self.tables) > 1 and any(tables.dropped for tables in self.tables.values()):
            # Each rank has dropped its own oldest batches, so count from the end.
            count = min(map(len, self.epochs.values())) - 1
            together = zip(
                *(each[len(each) - count :] for each in self.epochs.values()), strict=True
            )
        else:
            together = zip(*self.epochs.values(), strict=False)
        return [list(each) for each in together if not each[0].row["no_grad"]]


def _epochs(tables: Tables) -> list[Epoch]:
    delivered = ~np.isnan(tables.batches["got"])
    batch_of = tables.samples["batch"]
    epoch_of, bounds = tables.batches["epoch"][batch_of], np.arange(len(tables.epochs) + 1)
    rows = np.flatnonzero(delivered[batch_of])
    prints = tables.fingerprints[delivered[batch_of][tables.fingerprints["sample"]]]
    samples = np.split(rows, np.searchsorted(epoch_of[rows], bounds[1:-1]))
    hashed = np.split(prints, np.searchsorted(epoch_of[prints["sample"]], bounds[1:-1]))
    steps = np.bincount(tables.batches["epoch"][delivered], minlength=len(tables.epochs)).tolist()
    return [
        Epoch(tables, *each) for each in zip(tables.epochs, steps, samples, hashed, strict=True)
    ]
