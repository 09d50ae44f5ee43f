"""What an epoch costs whichever loader runs it, taken from a timeline or made up."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .clock import Work

COPY_RATE = 200e6  # bytes a second; collation that is slower still is computing, not copying
STACKING_RATIO, RECEIVING_RATIO = 0.5, 0.4  # UnorderedLoader's cost over torch's, as measured
FULL_LOAD = 0.75  # of the cores: beyond this, a load that seems to wait is waiting for a core
UNEVEN = 1.25  # the largest worker's part of a stream over the mean, if it matters
MAX_SAMPLES, MAX_SECONDS = 10**7, 10**9  # limits on made-up costs


@dataclass(frozen=True)
class Costs:
    """One epoch. The arrays have an entry for each call to the dataset, in the sampler's order."""

    keys: list[Any]
    cpu: np.ndarray
    wait: np.ndarray
    count: np.ndarray  # samples
    sizes: np.ndarray | None = None  # calls in each batch, as measured
    owners: np.ndarray | None = None  # in a stream, the worker that each call is tied to
    stages: dict[str, np.ndarray] = field(default_factory=dict)  # each one's share of the call
    notes: dict[int, dict[str, Any]] = field(default_factory=dict)
    known_slow: dict[Any, float] = field(default_factory=dict)  # from before this epoch
    # For each sample
    overhead: float = 0.0
    collate: Work = Work(0.0)  # noqa: RUF009
    receive: float = 0.0
    nbytes: float = 0.0
    # For each batch
    message: float = 0.0
    steps: tuple[Work, ...] = (Work(0.0),)
    step_samples: float = 0.0  # that those steps were for; 0 if the batch size does not matter
    # For the epoch
    parallel: int = 1  # threads of one worker that can compute at once, despite the GIL
    startup: float = 0.0
    shutdown: float = 0.0
    launch: float = 0.0  # what one more worker adds to the start-up
    measured: float = 0.0  # the seconds that these calls' batches really took

    @property
    def seconds(self) -> np.ndarray:
        return self.cpu + self.wait

    def first(self, calls: int) -> Costs:
        """Return the start of the epoch."""
        if calls >= len(self.keys):
            return self
        arrays = {name: getattr(self, name)[:calls] for name in ("keys", "cpu", "wait", "count")}
        sizes = self.sizes
        if sizes is not None:
            sizes = np.diff(np.unique(np.minimum([0, *sizes.cumsum()], calls)))
        stages = {name: shares[:calls] for name, shares in self.stages.items()}
        owners = None if self.owners is None else self.owners[:calls]
        return replace(self, **arrays, sizes=sizes, owners=owners, stages=stages)

    def scaled(self, factors: Any) -> Costs:
        return replace(self, cpu=self.cpu * factors, wait=self.wait * factors)

    def with_collation_scaled(self, factor: float) -> Costs:
        return replace(self, collate=Work(self.collate.cpu * factor, self.collate.wait * factor))

    def for_workers(self, before: int, after: int) -> Costs:
        """Charge each worker's start and end, and share a stream out again."""
        owners = self.owners
        if owners is not None and after < before:
            owners = owners % max(after, 1)
        elif owners is not None:  # more workers get nothing, unless the stream splits evenly
            counts = np.bincount(owners, minlength=before)
            owners = owners if counts.max() > UNEVEN * counts.mean() else None
        startup = max(self.startup + self.launch * (after - before), 0)
        shutdown = self.shutdown * (1 + after / before) / 2 if before else self.shutdown
        return replace(self, owners=owners, startup=startup, shutdown=shutdown)

    def for_loader(self, loader: str) -> Costs:
        """Convert costs that were measured under the other loader."""
        power = 1 if loader == "dlviz" else -1
        stacking = min(self.collate.cpu, self.nbytes / COPY_RATE)
        collate = Work(self.collate.cpu + stacking * (STACKING_RATIO**power - 1), self.collate.wait)
        return replace(self, collate=collate, receive=self.receive * RECEIVING_RATIO**power)

    def with_stages_scaled(self, scales: Mapping[str, float]) -> Costs:
        factors = np.ones(len(self.keys))
        for name in scales.keys() & self.stages.keys():
            factors += (scales[name] - 1) * self.stages[name]
        factors = np.maximum(factors, 1e-9)
        stages = {name: each * scales.get(name, 1) / factors for name, each in self.stages.items()}
        return replace(self.scaled(factors), stages=stages)


def from_seconds(seconds: Any) -> Costs:
    """Samples that wait this long each, and a loader that costs nothing."""
    try:
        items = seconds.tolist() if hasattr(seconds, "tolist") else seconds
        items = () if isinstance(items, (str, bytes, Mapping, Set)) else items
        wait = np.array(list(itertools.islice(items, MAX_SAMPLES + 1)), float)
    except (TypeError, ValueError, OverflowError):
        wait = np.empty(0)
    if wait.ndim != 1 or not len(wait):
        raise TypeError(
            "Pass a Timeline, or a list with the seconds that each sample takes, such as "
            f"[0.01] * 99 + [1.0]. Got {type(seconds).__name__}."
        )
    if len(wait) > MAX_SAMPLES:
        raise ValueError(f"A simulation takes at most {MAX_SAMPLES:,} samples. Pass fewer.")
    if len(bad := np.flatnonzero(~((wait >= 0) & (wait <= MAX_SECONDS)))):
        raise ValueError(
            f"Sample {bad[0]} takes {wait[bad[0]]} seconds. It must be from 0 to {MAX_SECONDS:,}."
        )
    return Costs(list(range(len(wait))), np.zeros(len(wait)), wait, np.ones(len(wait), int))
