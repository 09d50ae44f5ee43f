"""What the cases of `audit.py` share: the training loop, and ways to look at its batches."""

import multiprocessing
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader

import dlviz

Loader = DataLoader[Any]
Build = Callable[[Path, int], Loader]  # from an empty folder and the rank


@dataclass
class Run:
    """What the loop received. A batch is (inputs, ids), or a dict with "image" and "id"."""

    timelines: dict[int, dlviz.Timeline] = field(default_factory=dict)
    batches: dict[tuple[int, int], list[Any]] = field(default_factory=dict)  # by rank and epoch
    memory: list[float] = field(default_factory=list)  # the largest worker's private MiB

    def _column(self, key: str, position: int, epoch: int, rank: int | None) -> list[Any]:
        return [
            value
            for each in (self.timelines if rank is None else [rank])
            for batch in self.batches[each, epoch]
            for value in batch[key if isinstance(batch, dict) else position]
        ]

    def ids(self, epoch: int = 0, rank: int | None = None) -> list[int]:
        return [int(value) for value in self._column("id", 1, epoch, rank)]

    def inputs(self, epoch: int = 0) -> list[bytes]:
        return [np.asarray(value).tobytes() for value in self._column("image", 0, epoch, None)]

    def covers(self, count: int) -> bool:
        """Whether the first epoch holds each of `count` samples once."""
        return sorted(self.ids()) == list(range(count))

    def copies(self) -> int:
        return len(self.ids()) - len(set(self.ids()))

    def reshuffled(self) -> bool:
        return self.ids(0) != self.ids(1)

    def fresh(self) -> bool:
        """Whether no input comes twice in two epochs."""
        inputs = self.inputs(0) + self.inputs(1)
        return len(set(inputs)) == len(inputs)

    def even(self) -> bool:
        return len({len(batches) for batches in self.batches.values()}) == 1

    def growth(self) -> float:
        return max(self.memory) - self.memory[0]


@dataclass
class Case:
    """A loader with one planted bug, or none.

    Attributes:
        cause: What `audit` must find, or None for a healthy loader.
        truth: Confirms from the run alone that the case is as labelled.
        also: Causes that follow from the planted one, and so are not wrong.
        set_epoch: Whether the loop calls `set_epoch` where there is one.
    """

    build: Build
    cause: str | None
    truth: Callable[[Run], bool]
    also: tuple[str, ...] = ()
    ranks: int = 1
    epochs: int = 2
    set_epoch: bool = True

    def run(self, folder: Path) -> Run:
        """Run the ranks one after another, each seeded as a training script would be."""
        run = Run()
        for rank in range(self.ranks):
            place = {"RANK": str(rank), "WORLD_SIZE": str(self.ranks)}
            with patch.dict(os.environ, place if self.ranks > 1 else {}):
                torch.manual_seed(rank)
                (folder / str(rank)).mkdir()
                self._train(self.build(folder / str(rank), rank), rank, run)
        return run

    def _train(self, loader: Loader, rank: int, run: Run) -> None:
        traced = dlviz.trace(loader)
        for epoch in range(self.epochs):
            for part in (loader.sampler, loader.dataset):
                if self.set_epoch and hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            batches = run.batches[rank, epoch] = []
            for step, batch in enumerate(traced):
                batches.append(_copied(batch))
                if step % 16 == 0:
                    run.memory.append(_worker_memory())
        run.timelines[rank] = traced.timeline
        if isinstance(traced, dlviz.UnorderedLoader):
            traced.close()


def _copied(batch: Any) -> Any:
    """Copy a batch out of shared memory, where each tensor holds a file descriptor."""
    if isinstance(batch, dict):
        return {key: _copied(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [_copied(value) for value in batch]
    return batch.numpy().copy() if isinstance(batch, torch.Tensor) else batch


def _worker_memory() -> float:
    sizes = [0.0]
    for worker in multiprocessing.active_children():
        with suppress(OSError):  # it may have just ended
            text = Path(f"/proc/{worker.pid}/smaps_rollup").read_text()
            sizes += [int(kib) / 1024 for kib in re.findall(r"Private_Dirty: +(\d+)", text)]
    return max(sizes)


def plant(
    cases: list[Case], cause: str | None, truth: Callable[[Run], bool], **options: Any
) -> Callable[[Build], Build]:
    def add(build: Build) -> Build:
        cases.append(Case(build, cause, truth, **options))
        return build

    return add
