"""Real runs, one for each of the usual causes that `diagnose` knows."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)

from .._common import machine
from ..bench.synthetic import Computing, Ready, Waiting, slow_start
from ..timeline.record import Timeline
from ..tracing.trace import trace


class Example(NamedTuple):
    """A gallery loader's cause of slowness, and the hint for a wrong guess."""

    cause: str
    hint: str  # how to recognize it in the chart


EXAMPLES = {
    "A": Example("too_few_workers", "the workers are never idle, yet they only wait on storage"),
    "B": Example("training_step", "the loop's row is solid green, and the workers are mostly idle"),
    "C": Example("slow_samples", "whenever one long bar is red, the other workers go blank"),
    "D": Example("worker_startup", "each epoch opens with a grey stretch in which nothing loads"),
    "E": Example("costly_samples", "every core has a worker, and each computes without a break"),
    "F": Example("batch_transfer", "the workers spend longer on dark blue collation than on loads"),
    "G": Example("per_sample_overhead", "each load takes microseconds, and there are very many"),
    "H": Example("uneven_shards", "three workers finish early, and one goes on alone to the end"),
    "I": Example("slow_rank", "rank 0's steps are long only because rank 1 is still loading"),
}


class Shards(IterableDataset[int]):
    """A stream in which each worker reads one shard, of the size given for it."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes

    def __iter__(self) -> Iterator[int]:
        worker = get_worker_info()
        assert worker is not None
        for number in range(self.sizes[worker.id]):
            time.sleep(0.005)
            yield sum(self.sizes[: worker.id]) + number


def examine(letter: str) -> Timeline:
    """Run one of the loaders A to H."""
    cores = math.ceil(machine.usable_cores())
    options: dict[str, Any] = {"batch_size": 4, "num_workers": 2}
    dataset: Any
    step_seconds, epochs = 0.005, 1
    if letter == "A":
        dataset = Waiting([0.015] * 96)
    elif letter == "B":
        dataset, step_seconds = Waiting([0.003] * 80), 0.1
    elif letter == "C":
        dataset = Waiting([0.25 if n % 45 == 9 else 0.003 for n in range(200)])
        options["num_workers"] = 4
    elif letter == "D":
        dataset, epochs = Waiting([0.002] * 64), 2
        options["worker_init_fn"] = slow_start(0.4)
    elif letter == "E":
        dataset, options["num_workers"] = Computing([0.012] * 64 * cores), cores
    elif letter == "F":
        dataset, step_seconds, options["batch_size"] = Ready(640, 3, 224, 224), 0, 8
    elif letter == "G":
        dataset, step_seconds = TensorDataset(torch.rand(30_000, 8), torch.rand(30_000)), 0.001
        options.update(batch_size=1000, num_workers=0)
    elif letter == "H":
        dataset, options["num_workers"] = Shards([160, 16, 16, 16]), 4
    else:
        raise ValueError(f"examine runs A to H, and not {letter!r}. For I, call examine_ranks().")
    traced = trace(DataLoader(dataset, **options))
    for _ in range(epochs):
        for _ in traced:
            time.sleep(step_seconds)
    return traced.timeline


def examine_ranks() -> dict[int, Timeline]:
    """Run I: two ranks, played by threads, that meet in each step. One has a slow disk."""
    seconds_of_rank = [0.001, 0.012]
    barrier = threading.Barrier(len(seconds_of_rank), timeout=30)

    def train(rank: int) -> Timeline:
        dataset: Any = Waiting([seconds_of_rank[rank]] * 128)
        sampler = DistributedSampler[int](dataset, barrier.parties, rank)
        traced = trace(DataLoader(dataset, batch_size=4, sampler=sampler))
        for _ in traced:
            time.sleep(0.015)
            barrier.wait()  # as DDP does, to average the gradients
        return traced.timeline

    with ThreadPoolExecutor(barrier.parties) as pool:
        return dict(enumerate(pool.map(train, range(barrier.parties))))
