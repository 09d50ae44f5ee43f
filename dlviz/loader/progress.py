"""How far an epoch has got, and its saved form."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from .._common.checks import whole_number

VERSION = 1


@dataclass
class Progress:
    """Every batch before number `reached` has been delivered, except those `missing`."""

    epoch: int
    reached: int = 0
    missing: list[int] = field(default_factory=list)
    checksum: int = 0  # of the sampler's batches before `reached`
    # To replay the sampler: its `epoch`, its generator's state and its `start`, as the epoch began
    sampler_epoch: int | None = None
    generator: torch.Tensor | None = None
    sampler_start: int = 0

    @property
    def is_midway(self) -> bool:
        return bool(self.reached or self.sampler_start)

    @property
    def loop_epoch(self) -> int:
        """The epoch as the training loop numbers it, which may have told only the sampler."""
        return self.sampler_epoch or self.epoch

    @property
    def delivered(self) -> int:
        return self.reached - len(self.missing)

    def deliver(self, number: int, checksum: int) -> None:
        if number < self.reached:
            self.missing.remove(number)
        else:
            self.missing += range(self.reached, number)
            self.reached, self.checksum = number + 1, checksum


@dataclass
class Shape:
    """What must be the same for a saved state to mean the same batches."""

    dataset_length: int | None
    batch_size: int | None
    drop_last: bool
    world_size: int


@dataclass
class State:
    seed: int
    rank: int
    in_order: bool
    announced_epoch: int | None  # the last one given to set_epoch
    shape: Shape
    progress: Progress

    def to_dict(self) -> dict[str, Any]:
        shape, progress = self.shape, self.progress
        return {
            "version": VERSION,
            "seed": self.seed,
            "rank": self.rank,
            "in_order": bool(self.in_order),
            "announced_epoch": self.announced_epoch,
            "shape": {
                "dataset_length": shape.dataset_length,
                "batch_size": shape.batch_size,
                "drop_last": shape.drop_last,
                "world_size": shape.world_size,
            },
            "progress": {
                "epoch": progress.epoch,
                "reached": progress.reached,
                "missing": list(progress.missing),
                "checksum": progress.checksum,
                "sampler_epoch": progress.sampler_epoch,
                "generator": copy.deepcopy(progress.generator),
                "sampler_start": progress.sampler_start,
            },
        }

    @classmethod
    def from_dict(cls, saved: Any) -> State:
        wrong = "This is not what UnorderedLoader.state_dict() returns"
        if not isinstance(saved, Mapping) or type(saved.get("version")) is not int:
            raise ValueError(
                f"{wrong}: it has no format version. Pass the loader's own entry of your "
                "checkpoint."
            )
        if saved["version"] > VERSION:
            raise ValueError(
                f"This state has format version {saved['version']}, and this dlviz reads up to "
                f"{VERSION}. Upgrade dlviz."
            )
        try:
            _number(saved, "version", least=1)
            return cls(
                seed=_number(saved, "seed", least=-math.inf),
                rank=_number(saved, "rank"),
                in_order=_entry(saved, "in_order", bool),
                announced_epoch=_optional(saved, "announced_epoch"),
                shape=_read_shape(_entry(saved, "shape", Mapping)),
                progress=_read_progress(_entry(saved, "progress", Mapping)),
            )
        except KeyError as error:
            raise ValueError(f"{wrong}: the entry {error} is missing.") from None
        except ValueError as error:
            raise ValueError(f"{wrong}: {error}") from None

    def check_fits(self, shape: Shape, rank: int) -> None:
        midway = self.progress.reached > 0
        for name, saved in asdict(self.shape).items():
            if saved != getattr(shape, name) and (midway or name != "world_size"):
                raise ValueError(
                    f"The state was saved with {name.replace('_', ' ')} {saved}, but this loader's "
                    f"is {getattr(shape, name)}. Build the loader as before, or start afresh with "
                    "set_epoch in place of load_state_dict."
                )
        if self.rank != rank and self.rank >= self.shape.world_size:
            raise ValueError(f"The state's rank must be below its world_size, but is {self.rank}.")
        if midway and rank != self.rank and not self.in_order:
            raise ValueError(
                f"This state was saved mid-epoch on rank {self.rank}, and rank {rank} had other "
                "batches left. Use in_order=True, whose state fits every rank, or save and load "
                "one state per rank."
            )


def _read_shape(saved: Mapping[str, Any]) -> Shape:
    return Shape(
        dataset_length=_optional(saved, "dataset_length"),
        batch_size=_optional(saved, "batch_size"),
        drop_last=_entry(saved, "drop_last", bool, int, type(None)),  # as DataLoader takes it
        world_size=_number(saved, "world_size", least=1),
    )


def _read_progress(saved: Mapping[str, Any]) -> Progress:
    reached = _number(saved, "reached")
    missing = [whole_number("each of missing", n) for n in _entry(saved, "missing", list, tuple)]
    if len(set(missing)) < len(missing) or max(missing, default=-1) >= reached:
        raise ValueError(f"missing must hold distinct numbers below reached={reached}.")
    return Progress(
        epoch=_number(saved, "epoch"),
        reached=reached,
        missing=missing,
        checksum=_number(saved, "checksum", below=2**32),
        sampler_epoch=_optional(saved, "sampler_epoch", least=-math.inf),
        generator=_entry(saved, "generator", torch.Tensor, type(None)),
        sampler_start=_number(saved, "sampler_start") if "sampler_start" in saved else 0,
    )


def _entry(saved: Mapping[str, Any], key: str, *kinds: type) -> Any:
    if not isinstance(saved[key], kinds):
        raise ValueError(f"{key} must be a {kinds[0].__name__}, but is {saved[key]!r:.80}.")
    return saved[key]


def _number(saved: Mapping[str, Any], key: str, least: float = 0, below: int = 2**64) -> int:
    if (value := whole_number(key, saved[key], least)) >= below:
        raise ValueError(f"{key} must be below {below}, but is {value}.")
    return value


def _optional(saved: Mapping[str, Any], key: str, least: float = 0) -> int | None:
    return None if saved[key] is None else _number(saved, key, least)
