"""What an epoch costs whichever loader runs it, taken from a timeline or made up."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..timeline.tables import Tables, lengths, total_until
from .clock import Work

MESSAGE_SECONDS = 2e-4  # to receive a small batch, where no worker was measured
START_SECONDS = 0.03  # to fork workers, likewise
COPY_RATE = 200e6  # bytes a second; collation that is slower still is computing, not copying
OUR_STACKING, OUR_RECEIVING = 0.5, 0.4  # as measured shares of what DataLoader spends on them
FULL = 0.75  # of the cores: beyond this, a load that seems to wait is waiting for a core
MOST_SAMPLES, MOST_SECONDS = 10**7, 10**9  # to make up, and for each to take


@dataclass(frozen=True)
class Costs:
    """One epoch. The arrays have an entry for each call to the dataset, in the sampler's order."""

    keys: list[Any]
    cpu: np.ndarray
    wait: np.ndarray
    count: np.ndarray  # samples
    sizes: np.ndarray | None = None  # calls in each batch, as measured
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
    startup: float = 0.0
    shutdown: float = 0.0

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
        return replace(self, **arrays, sizes=sizes, stages=stages)

    def scaled(self, factors: Any) -> Costs:
        return replace(self, cpu=self.cpu * factors, wait=self.wait * factors)

    def with_collation_scaled(self, factor: float) -> Costs:
        return replace(self, collate=Work(self.collate.cpu * factor, self.collate.wait * factor))

    def under(self, loader: str) -> Costs:
        """Return these costs of the other loader as this one would have them."""
        power = 1 if loader == "dlviz" else -1
        stacking = min(self.collate.cpu, self.nbytes / COPY_RATE)
        collate = self.collate._replace(cpu=self.collate.cpu + stacking * (OUR_STACKING**power - 1))
        return replace(self, collate=collate, receive=self.receive * OUR_RECEIVING**power)

    def with_stages_scaled(self, scales: Mapping[str, float]) -> Costs:
        factors = np.ones(len(self.keys))
        for name in scales.keys() & self.stages.keys():
            factors += (scales[name] - 1) * self.stages[name]
        factors = np.maximum(factors, 1e-9)
        stages = {
            name: share * scales.get(name, 1) / factors for name, share in self.stages.items()
        }
        return replace(self.scaled(factors), stages=stages)


def made_up(seconds: Any) -> Costs:
    """Samples that wait this long each, and a loader that costs nothing."""
    try:
        items = seconds.tolist() if hasattr(seconds, "tolist") else seconds
        items = () if isinstance(items, (str, bytes, Mapping, Set)) else items
        wait = np.array(list(itertools.islice(items, MOST_SAMPLES + 1)), float)
    except (TypeError, ValueError, OverflowError):
        wait = np.empty(0)
    if wait.ndim != 1 or not len(wait):
        raise TypeError(
            "Pass a Timeline, or a list with the seconds that each sample takes, such as "
            f"[0.01] * 99 + [1.0]. Got {type(seconds).__name__}."
        )
    if len(wait) > MOST_SAMPLES:
        raise ValueError(f"A simulation takes at most {MOST_SAMPLES:,} samples. Pass fewer.")
    if len(bad := np.flatnonzero(~((wait >= 0) & (wait <= MOST_SECONDS)))):
        raise ValueError(
            f"Sample {bad[0]} takes {wait[bad[0]]} seconds. It must be from 0 to {MOST_SECONDS:,}."
        )
    return Costs(list(range(len(wait))), np.zeros(len(wait)), wait, np.ones(len(wait), int))


def measured(tables: Tables, most_calls: int | None = None) -> list[Costs]:
    """Return each epoch's costs, from the batches that reached the training loop."""
    epochs = (tables.of_epoch(number) for number in range(len(tables.epochs)))
    found = [costs for epoch in epochs if (costs := _of_epoch(epoch, most_calls))]
    if not found:
        raise ValueError("This timeline has no sample that reached the training loop to replay.")
    return found


def _of_epoch(tables: Tables, most_calls: int | None) -> Costs | None:
    calls = np.bincount(tables.samples["batch"], minlength=len(tables.batches))
    kept = ~np.isnan(tables.batches["got"]) & (calls > 0)
    if most_calls:
        kept &= (calls * kept).cumsum() - calls < most_calls
    rows = np.flatnonzero(kept[tables.samples["batch"]])
    if not len(rows):
        return None
    samples, batches, workers = (
        tables.samples[rows],
        tables.batches[kept],
        tables.settings.num_workers,
    )
    cores, total = _Cores(tables.settings.cores, samples, batches), max(samples["count"].sum(), 1)
    cpu, wait = cores.split(samples["start"], samples["end"], samples["cpu"])
    collation = cores.split(batches["collated"], batches["ready"], batches["collate_cpu"])
    handover = _handover(batches) if workers else MESSAGE_SECONDS
    message = min(handover, MESSAGE_SECONDS)
    keys = (
        [tables.key(row) for row in rows] if (samples["key"] < 0).any() else samples["key"].tolist()
    )
    gaps = (samples["start"][1:] - samples["end"][:-1])[np.diff(samples["batch"]) == 0]
    return Costs(
        keys,
        cpu,
        wait,
        samples["count"],
        calls[kept],
        *_stages(tables, rows),
        known_slow={keys[i]: cpu[i] + wait[i] for i in np.flatnonzero(samples["early"])},
        overhead=float(np.clip(np.median(gaps), 0, 5e-5)) if len(gaps) else 0.0,
        collate=Work(*(float(each.sum() / total) for each in collation)),
        receive=(handover - message) * len(batches) / total,
        nbytes=batches["nbytes"].sum() / total,
        message=message,
        steps=_steps(np.sort(batches, order="got"), cores),
        step_samples=total / len(batches),
        startup=_startup(tables),
        shutdown=float(lengths(tables.epochs, "stop").sum()) if workers else 0.0,
    )


class _Cores:
    """Tells waiting for a disk or network from waiting for a core."""

    def __init__(self, cores: float, samples: np.ndarray, batches: np.ndarray) -> None:
        spans = [
            (samples["start"], samples["end"], samples["cpu"]),
            (batches["collated"], batches["ready"], batches["collate_cpu"]),
            (batches["got"], batches["done"], batches["step_cpu"]),
            (batches["asked"], batches["got"], batches["wait_cpu"] * (batches["worker"] >= 0)),
        ]
        starts, ends, cpu = (np.concatenate(each) for each in zip(*spans, strict=True))
        real = ends > starts
        self._spans = starts[real], ends[real], cpu[real] / (ends - starts)[real]
        self._cores = cores

    def split(
        self, starts: np.ndarray, ends: np.ndarray, cpu: np.ndarray, is_step: bool = False
    ) -> tuple[Any, Any]:
        """Return the seconds that each span would compute and wait, given a core of its own."""
        seconds, starts = np.nan_to_num(ends - starts), np.nan_to_num(starts)
        cpu, margin = np.minimum(cpu, seconds), 0.02
        before, after = total_until(
            np.array([starts - margin, starts + seconds + margin]).ravel(), *self._spans
        ).reshape(2, -1)
        crowded = (after - before) / (seconds + 2 * margin) >= FULL * self._cores
        # A step that hardly computes is waiting for its device, however full the cores are.
        queued = crowded & (seconds < (6 * cpu if is_step else 16 * cpu + margin)) & (cpu > 0)
        return cpu, np.where(queued, 0.0, seconds - cpu)


def _handover(batches: np.ndarray) -> float:
    """Return the mean seconds that the training process spends on receiving a batch."""
    delays = batches["got"] - np.fmax(batches["asked"], batches["ready"])
    # A delay also holds the wait for a core, which the training process's CPU time does not.
    seconds = np.fmin(delays, batches["wait_cpu"])
    return float(np.clip(seconds, 0, max(np.quantile(seconds, 0.9), 0)).mean())


def _steps(batches: np.ndarray, cores: _Cores) -> tuple[Work, ...]:
    if len(batches) > 1 and batches["done"][-1] == batches["got"][-1]:
        batches = batches[:-1]  # the loop ended without asking again
    cpu, wait = cores.split(batches["got"], batches["done"], batches["step_cpu"], is_step=True)
    wait = np.maximum(wait, lengths(batches, "device_start", "device_end") - cpu)
    threads = np.maximum(batches["step_cpu"] / np.maximum(cpu, 1e-4), 1)
    return tuple(map(Work, cpu.tolist(), wait.tolist(), threads.tolist()))


def _startup(tables: Tables) -> float:
    if not tables.settings.num_workers:
        return 0.0 if tables.settings.simulated else START_SECONDS
    starts = [
        tables.samples["start"][tables.samples["worker"] == worker].min(initial=np.inf)
        for worker in np.unique(tables.startups["worker"])
    ]
    starts = [each - tables.epochs["start"][0] for each in starts if each < np.inf]
    return float(max(np.mean(starts), 0)) if starts else 0.0


def _stages(tables: Tables, rows: np.ndarray) -> tuple[dict[str, np.ndarray], dict[int, Any]]:
    stages = tables.stages[np.isin(tables.stages["sample"], rows)]
    places, seconds = np.searchsorted(rows, stages["sample"]), lengths(tables.samples[rows])
    shares: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(stages["name"].tolist()):
        mine = stages["name"] == name
        total = np.bincount(places[mine], lengths(stages[mine]), len(rows))
        shares[tables.values[name]] = np.minimum(total / np.maximum(seconds, 1e-12), 1)
    notes: dict[int, Any] = {}
    for place, where in zip(places.tolist(), stages["notes"].tolist(), strict=True):
        if tables.values[where]:
            notes.setdefault(place, {}).update(tables.values[where])
    return shares, notes
