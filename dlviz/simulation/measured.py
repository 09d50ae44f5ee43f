"""Reads each epoch's costs from a timeline."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..timeline.tables import Tables, lengths, step_seconds
from .clock import Work
from .cores import CoreUsage, hardly_computes, queued_seconds
from .costs import Costs

MESSAGE_SECONDS = 2e-4  # to receive a small batch, where no worker was measured
START_SECONDS = 0.03  # to fork workers, likewise
FORK_SECONDS = 0.01  # for each of them
MAX_FORK_SECONDS = 0.05  # of a longer start-up, the rest is taken to run in parallel


def from_tables(tables: Tables, max_calls: int | None = None) -> list[Costs]:
    """Return each epoch's costs, from the batches that reached the training loop."""
    epochs = (tables.of_epoch(number) for number in range(len(tables.epochs)))
    found = [costs for epoch in epochs if (costs := _of_epoch(epoch, max_calls))]
    if not found:
        raise ValueError("This timeline has no sample that reached the training loop to replay.")
    return found


def _of_epoch(tables: Tables, max_calls: int | None) -> Costs | None:
    calls = np.bincount(tables.samples["batch"], minlength=len(tables.batches))
    kept = ~np.isnan(tables.batches["got"]) & (calls > 0)
    if max_calls:
        kept &= (calls * kept).cumsum() - calls < max_calls
    rows = np.flatnonzero(kept[tables.samples["batch"]])
    if not len(rows):
        return None
    samples, batches = tables.samples[rows], tables.batches[kept]
    workers = tables.settings.num_workers
    cores = CoreUsage(tables, tables.settings.cores)
    total = max(samples["count"].sum(), 1)
    cpu, wait = cores.split(samples["start"], samples["end"], samples["cpu"])
    is_threaded = tables.settings.threads > 1
    if is_threaded or (tables.settings.run_queue and not hardly_computes(tables)):
        wait = np.maximum(lengths(samples) - cpu - queued_seconds(tables)[rows], 0)
    collation = cores.split(batches["collated"], batches["ready"], batches["collate_cpu"])
    receiving = _receive_seconds(batches) if workers else MESSAGE_SECONDS
    message = min(receiving, MESSAGE_SECONDS)
    keys = tables.keys(rows)
    # The time between two calls of one batch is the loader's own overhead.
    gaps = (samples["start"][1:] - samples["end"][:-1])[np.diff(samples["batch"]) == 0]
    stages, notes = _stages(tables, rows)
    startup, shutdown = _startup(tables), float(lengths(tables.epochs, "stop").sum())
    launch = min(startup / workers, MAX_FORK_SECONDS) if workers else min(startup, FORK_SECONDS)
    away = lengths(batches, "away_start", "away_end").sum()
    is_tied = tables.settings.stream and workers and samples["worker"].min() >= 0
    return Costs(
        keys=keys,
        cpu=cpu,
        wait=wait,
        count=samples["count"],
        sizes=calls[kept],
        owners=samples["worker"] % workers if is_tied else None,
        stages=stages,
        notes=notes,
        known_slow={keys[i]: cpu[i] + wait[i] for i in np.flatnonzero(samples["early"])},
        overhead=float(np.clip(np.median(gaps), 0, 5e-5)) if len(gaps) else 0.0,
        collate=Work(*(float(each.sum() / total) for each in collation)),
        receive=(receiving - message) * len(batches) / total,
        nbytes=batches["nbytes"].sum() / total,
        message=message,
        steps=_steps(np.sort(batches, order="got"), cores),
        step_samples=total / len(batches),
        parallel=_parallel(samples) if is_threaded else 1,
        startup=startup,
        shutdown=shutdown if workers else 0.0,
        launch=launch,
        measured=float(batches["done"].max() - tables.epochs["start"][0] - away + shutdown),
    )


def _parallel(samples: np.ndarray) -> int:
    """Return the cores that the busiest worker used: over one if its loads release the GIL."""
    seconds = max(samples["end"].max() - samples["start"].min(), 1e-9)
    cores = np.bincount(np.maximum(samples["worker"], 0), samples["cpu"]).max() / seconds
    return max(math.ceil(cores - 0.05), 1)


def _receive_seconds(batches: np.ndarray) -> float:
    """Return the mean seconds that the training process spends on receiving a batch."""
    delays = batches["got"] - np.fmax(batches["asked"], batches["ready"])
    # A delay also holds the wait for a core, which the training process's CPU time does not.
    seconds = np.fmin(delays, batches["wait_cpu"])
    return float(np.clip(seconds, 0, max(np.quantile(seconds, 0.9), 0)).mean())


def _steps(batches: np.ndarray, cores: CoreUsage) -> tuple[Work, ...]:
    if len(batches) > 1 and batches["done"][-1] == batches["got"][-1]:
        batches = batches[:-1]  # the loop ended without asking again
    cpu, wait = cores.split(
        batches["got"], batches["got"] + step_seconds(batches), batches["step_cpu"], is_step=True
    )
    away = lengths(batches, "away_start", "away_end")
    wait = np.maximum(wait, lengths(batches, "device_start", "device_end") - away - cpu)
    threads = np.maximum(batches["step_cpu"] / np.maximum(cpu, 1e-4), 1)
    return tuple(map(Work, cpu.tolist(), wait.tolist(), threads.tolist()))


def _startup(tables: Tables) -> float:
    """Return the mean seconds from the epoch's start to a new worker's first load."""
    if not tables.settings.num_workers:
        return 0.0 if tables.settings.simulated else START_SECONDS
    samples = tables.samples[np.isin(tables.samples["worker"], tables.startups["worker"])]
    starts = [samples["start"][samples["worker"] == n].min() for n in np.unique(samples["worker"])]
    return float(max(np.mean(starts - tables.epochs["start"][0]), 0)) if starts else 0.0


def _stages(tables: Tables, rows: np.ndarray) -> tuple[dict[str, np.ndarray], dict[int, Any]]:
    stages = tables.stages[np.isin(tables.stages["sample"], rows)]
    positions, seconds = np.searchsorted(rows, stages["sample"]), lengths(tables.samples[rows])
    shares: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(stages["name"].tolist()):
        named = stages["name"] == name
        total = np.bincount(positions[named], lengths(stages[named]), len(rows))
        shares[tables.values[name]] = np.minimum(total / np.maximum(seconds, 1e-12), 1)
    notes: dict[int, Any] = {}
    for position, where in zip(positions.tolist(), stages["notes"].tolist(), strict=True):
        if tables.values[where]:
            notes.setdefault(position, {}).update(tables.values[where])
    return shares, notes
