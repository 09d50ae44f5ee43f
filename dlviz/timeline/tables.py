"""The data of a timeline: flat tables, whose times are seconds since its origin."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MAIN = -1  # instead of a worker's number: the training process
MAX_WORKERS = 4096  # in a file or a simulation


def row_type(ints: str, floats: str) -> np.dtype[Any]:
    """Return the dtype of a table with these columns, whose names are separated by spaces."""
    return np.dtype([(n, "<i8") for n in ints.split()] + [(n, "<f8") for n in floats.split()])


# `batch` and `sample` are rows of those tables. `name` and `notes` are positions in `values`, and
# so is ~key if `key` is negative. A time is NaN for what never happened.
COLUMNS = {
    # `stop` is when the training loop asked beyond the last batch
    "epochs": row_type("", "start stop end"),
    "startups": row_type("epoch worker", "start end"),
    # One call to the dataset, which returned `count` samples
    "samples": row_type("batch worker key count early", "start end cpu"),
    "stages": row_type("sample name notes", "start end"),
    # Collated until `ready`, waited for from `asked` to `got`, and trained on until `done`
    "batches": row_type(
        "epoch number worker nbytes",
        "collated ready collate_cpu asked got done wait_cpu step_cpu device_start device_end",
    ),
}


@dataclass(frozen=True)
class Settings:
    """The loader and the machine, as far as they bear on timing."""

    loader: str = "torch"  # or "dlviz"
    num_workers: int = 0
    batch_size: int | None = 1  # None if a batch sampler decides
    in_order: bool = True
    prefetch_factor: int | None = None
    prefetch_bytes: int | None = None
    persistent_workers: bool = False
    stream: bool = False  # an IterableDataset
    cores: float = 1
    rank: int = 0
    device: str = ""  # the GPU's name, if its work was timed
    simulated: bool = False


@dataclass(frozen=True, eq=False)
class Tables:
    """Everything that a `Timeline` holds. `COLUMNS` describes the arrays."""

    epochs: np.ndarray
    startups: np.ndarray
    samples: np.ndarray
    stages: np.ndarray  # in the order of their samples
    batches: np.ndarray
    values: list[Any]
    settings: Settings
    origin_ns: int  # Unix time
    dropped: int = 0  # older batches that the recorder dropped

    def keys(self, rows: Any = slice(None)) -> list[Any]:
        """Return the keys of these samples."""
        return [n if n >= 0 else self.values[~n] for n in self.samples["key"][rows].tolist()]

    def of_epoch(self, number: int) -> Tables:
        batches = self.batches["epoch"] == number
        samples = batches[self.samples["batch"]]
        cut = replace(
            self,
            epochs=self.epochs[[number]],
            startups=self.startups[self.startups["epoch"] == number],
            samples=self.samples[samples],
            stages=self.stages[samples[self.stages["sample"]]],
            batches=self.batches[batches],
            dropped=0 if number else self.dropped,
        )
        cut.startups["epoch"] = cut.batches["epoch"] = 0
        cut.samples["batch"] = (batches.cumsum() - 1)[cut.samples["batch"]]
        cut.stages["sample"] = (samples.cumsum() - 1)[cut.stages["sample"]]
        return cut


def lengths(table: np.ndarray, start: str = "start", end: str = "end") -> np.ndarray:
    """Return each row's seconds, with 0 for what never happened."""
    return np.nan_to_num(table[end] - table[start])


def total_until(times: np.ndarray, starts: np.ndarray, ends: np.ndarray, rates: Any = 1.0) -> Any:
    """Return how much has been done by each time, if each span does `rate` a second."""
    if not len(starts):
        return np.zeros(len(times))
    rates = np.broadcast_to(rates, len(starts))
    edges = np.concatenate([starts, ends])
    order = edges.argsort()
    edges, level = edges[order], np.concatenate([rates, -rates])[order].cumsum()
    return np.interp(times, edges, np.concatenate([[0], (level[:-1] * np.diff(edges)).cumsum()]))
