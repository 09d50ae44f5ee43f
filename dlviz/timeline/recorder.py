"""Collects events as they happen, cheaply and in bounded memory, and builds tables on demand."""

from __future__ import annotations

import math
import time
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..events import COLLATING, Copied, Delivered, Event, Load, Loaded, Pinned, WorkerStarted
from ..evidence.inspector import Evidence
from .copies import CopyClock
from .tables import COLUMNS, MAIN, Settings, Tables, blank

MAX_BYTES = 256 * 2**20  # about three million samples without stages
SPAN_BYTES = 112  # of a tuple of two floats
NEVER = math.nan


@dataclass(slots=True)
class BatchLog:
    """How one batch was loaded, and when the training loop waited for it and used it."""

    number: int
    loads: list[tuple[Load, bool]] = field(default_factory=list)  # and whether each began early
    asked: float = NEVER
    got: float = NEVER
    done: float = NEVER
    wait_cpu: float = 0.0
    step_cpu: float = 0.0
    device: tuple[float, float] = (NEVER, NEVER)  # on the device's clock
    away: tuple[float, float] = (NEVER, NEVER)  # in another loader, during the step
    pin: tuple[float, float] = (NEVER, NEVER)
    copy: tuple[float, float] = (NEVER, NEVER)  # on the clock of the stream that copies
    nbytes: int = 0  # an upper estimate of this object's bytes


class EpochLog:
    """The `Observer` of one epoch. It sorts events by batch."""

    def __init__(self, recorder: Recorder, start: float) -> None:
        self._recorder = recorder
        self.start = self.stop = self.end = start
        self.startups: deque[tuple[int, float, float]] = deque(maxlen=1024)
        self.batches: dict[int, BatchLog] = {}
        self.arrived: BatchLog | None = None  # the latest to leave the loader
        self.device_lag = -math.inf  # the host's clock less the device's
        self.copies = CopyClock()
        self.finished, self.no_grad, self.sampler_epoch = False, False, -1
        self.shared_files: list[str] = []

    def observe(self, event: Event) -> None:
        if isinstance(event, WorkerStarted):
            self.startups.append(event)
        elif isinstance(event, Loaded):
            batch = self.batch(event.batch)
            batch.loads.append((event.load, event.early))
            self._recorder.charge(self, batch, _bytes_of(event.load))
        elif isinstance(event, Pinned):
            self.batch(event.batch).pin = event.start, event.end
            self._recorder.charge(self, self.batch(event.batch), SPAN_BYTES)
        elif isinstance(event, Copied):
            self.copies.add(event, self.batch(event.batch))
            self._recorder.charge(self, self.batch(event.batch), SPAN_BYTES)
        elif isinstance(event, Delivered):
            self.arrived = self.batch(event.batch)

    def deliver(self, asked: float, got: float, cpu: float) -> BatchLog:
        """The training loop has got a batch. A subclass may make up some that no worker loaded."""
        batch = self.arrived or self.batch(next(reversed(self.batches), -1) + 1)
        batch.asked, batch.got, batch.done, batch.wait_cpu = asked, got, got, cpu
        self.arrived, self.stop, self.end = None, got, got
        return batch

    def batch(self, number: int) -> BatchLog:
        if number not in self.batches:
            self.batches[number] = batch = BatchLog(number)
            self._recorder.charge(self, batch, 0)
        return self.batches[number]


class Recorder:
    """Holds the logs of all epochs, and drops the oldest batches beyond `max_bytes`."""

    def __init__(self, max_bytes: float = MAX_BYTES) -> None:
        self.settings = Settings()
        self.max_bytes, self._bytes, self._dropped = max_bytes, 0, 0
        self._batches: deque[tuple[EpochLog, BatchLog]] = deque()
        self._unix_lag_ns = time.time_ns() - time.perf_counter_ns()

    def charge(self, epoch: EpochLog, batch: BatchLog, nbytes: int) -> None:
        """Count a batch's memory, and drop the oldest batches if there is too much."""
        if not batch.nbytes:
            self._batches.append((epoch, batch))
            # The estimated size of a BatchLog, and for the first one, of its EpochLog too
            nbytes += 780 if len(epoch.batches) > 1 else 4200 + 200 * self.settings.num_workers
        batch.nbytes += nbytes
        self._bytes += nbytes
        while self._bytes > self.max_bytes and len(self._batches) > 1:
            epoch, oldest = self._batches.popleft()
            del epoch.batches[oldest.number]
            self._bytes -= oldest.nbytes
            self._dropped += 1
            epoch.startups.clear()
            epoch.start = max(epoch.start, oldest.done)  # unchanged if that is NaN

    def tables(self) -> Tables:
        epochs = sorted(
            {epoch: None for epoch, _ in list(self._batches)}, key=lambda each: each.start
        )
        origin = epochs[0].start if epochs else 0.0
        builder = _Builder(epochs)
        tables = builder.finish(origin)
        return Tables(
            **tables,
            values=builder.values,
            settings=self.settings,
            origin_ns=0 if self.settings.simulated else self._unix_lag_ns + round(origin * 1e9),
            dropped=self._dropped,
        )


def _table(name: str, rows: list[tuple[Any, ...]]) -> np.ndarray:
    """Columns beyond the end of a row take their defaults."""
    defaults = blank(name, 1).item()
    return np.array([row + defaults[len(row) :] for row in rows], COLUMNS[name])


def _shared_out(queue_seconds: list[float], calls: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Divide each load's wait for a core among its calls, by how much each computed."""
    load = np.arange(len(calls)).repeat(calls)
    weights = samples["cpu"] + 1e-5  # a call that only waits still needs a core to return
    shares = weights / np.bincount(load, weights)[load]
    return np.clip(np.array(queue_seconds)[load] * shares, 0, samples["end"] - samples["start"])


def _bytes_of(load: Load) -> int:
    """Return an upper estimate of a load's memory, from the sizes of CPython's objects."""
    keys = 72 * len(load.keys) * load.samples_per_call
    if load.evidence:
        keys += 700 + 170 * len(load.evidence.fingerprints) + 200 * len(load.evidence.reused)
    if load.keys and type(load.keys[0]) is not int:
        keys += 4 * len(repr(load.keys))
    return (
        950
        + keys
        + 400 * len(load.stacks)
        + sum(450 + 8 * len(repr(notes)) for *_, notes in load.stages)
    )


class _Builder:
    """Flattens logs into the rows of tables."""

    def __init__(self, epochs: list[EpochLog]) -> None:
        self.rows: dict[str, list[Any]] = {name: [] for name in COLUMNS if name != "samples"}
        self.values: list[Any] = [{}]
        self._names: dict[Any, int] = {}  # stages' names and sites, which repeat
        self._loads: list[tuple[int, int, int, bool, int]] = []
        self._queue_seconds: list[float] = []
        self._keys: list[Any] = []
        self._times = array("d")
        for number, epoch in enumerate(epochs):
            self._add_epoch(number, epoch)

    def _add_epoch(self, number: int, epoch: EpochLog) -> None:
        epoch.copies.read()
        times = epoch.start, epoch.stop, epoch.end
        facts = epoch.finished, epoch.no_grad, epoch.sampler_epoch
        self.rows["epochs"].append((*facts, *(max(epoch.start, each) for each in times)))
        self.rows["shared_files"] += [(number, self._store_once(n)) for n in epoch.shared_files]
        self.rows["startups"] += [(number, *each) for each in list(epoch.startups)]
        for _, batch in sorted(epoch.batches.items()):
            worker, (start, end, cpu, nbytes) = MAIN, (NEVER, NEVER, 0.0, 0)
            for load, early in batch.loads:
                if load.evidence:
                    self._add_evidence(number, load.worker, load.evidence)
                self._add_load(load, early)
                if load.collation:
                    worker, (start, end, cpu, nbytes) = load.worker, load.collation
            loop = batch.asked, batch.got, batch.done, batch.wait_cpu, batch.step_cpu
            device = (each + epoch.device_lag for each in batch.device)
            moving = *batch.pin, *(each + epoch.copies.lag for each in batch.copy)
            away = batch.away if batch.away[1] <= batch.done else (NEVER, NEVER)  # never ended
            self.rows["batches"].append(
                (
                    number,
                    batch.number,
                    worker,
                    nbytes,
                    start,
                    end,
                    cpu,
                    *loop,
                    *device,
                    *moving,
                    *away,
                )
            )

    def _add_evidence(self, epoch: int, worker: int, evidence: Evidence) -> None:
        rows, first, store = self.rows, len(self._keys), self._store_once
        rows["fingerprints"] += [(first + call, *hashes) for call, *hashes in evidence.fingerprints]
        rows["reused"] += [(first + call, store(name)) for call, name in evidence.reused]
        rows["generators"] += [(epoch, worker, store(n), state) for n, state in evidence.generators]
        if evidence.memory:
            rows["memory"].append((epoch, worker, *evidence.memory))

    def _add_load(self, load: Load, early: bool) -> None:
        for call, name, start, end, notes in load.stages:
            row, where = len(self._keys) + call, self._store(notes) if notes else 0
            self.rows["stages"].append((row, self._store_once(name), where, start, end))
        batch = len(self.rows["batches"])
        for call, site, seconds in load.stacks:
            table, row = (
                ("collate", batch) if call == COLLATING else ("sample", len(self._keys) + call)
            )
            self.rows[f"{table}_stacks"].append((row, self._store_once(site), round(seconds * 1e6)))
        self._queue_seconds.append(load.queue_seconds)
        self._loads.append((batch, load.worker, load.samples_per_call, early, len(load.keys)))
        self._keys += load.keys
        self._times += load.times

    def _store_once(self, value: Any) -> int:
        if value not in self._names:
            self._names[value] = self._store(value)
        return self._names[value]

    def _store(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def finish(self, origin: float) -> dict[str, np.ndarray]:
        """Return the tables, with times counted from `origin`."""
        samples = blank("samples", len(self._keys))
        *columns, calls = np.array(self._loads, np.int64).reshape(-1, 5).T
        for name, column in zip(("batch", "worker", "count", "early"), columns, strict=True):
            samples[name] = column.repeat(calls)
        samples["start"], samples["end"], samples["cpu"] = np.reshape(self._times, (-1, 3)).T
        samples["queue_cpu"] = _shared_out(self._queue_seconds, calls, samples)
        samples["key"] = [
            key if type(key) is int and 0 <= key < 2**63 else ~self._store(key)
            for key in self._keys
        ]
        tables = {name: _table(name, rows) for name, rows in self.rows.items()}
        tables["samples"] = samples
        for table in tables.values():
            for name in table.dtype.names or ():
                if table.dtype[name].kind == "f" and not name.endswith("cpu"):
                    table[name] -= origin
        return tables
