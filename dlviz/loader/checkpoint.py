"""How far an epoch has got, and the stored form of a loader's state."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._common.checks import check_fields, whole_number

VERSION = 1

# The stored keys of each part, with their types and range. Each is read into the attribute of
# that name, so an attribute that is renamed needs a mapping here.
NONE = type(None)
COUNT, OPTIONAL_COUNT = ((int,), 0, 2**64), ((int, NONE), 0, 2**64)
TOP_KEYS = {
    "seed": ((int,), -(2**63), 2**64),
    "rank": COUNT,
    "in_order": ((bool,),),
    "announced_epoch": OPTIONAL_COUNT,
}
SHAPE_KEYS = {
    "dataset_length": OPTIONAL_COUNT,
    "batch_size": OPTIONAL_COUNT,
    "drop_last": ((bool, int, NONE),),  # as DataLoader takes it
    "world_size": ((int,), 1, 2**64),
}
PROGRESS_KEYS = {
    "epoch": COUNT,
    "reached": COUNT,
    "missing": ((list, tuple),),
    "checksum": ((int,), 0, 2**32 - 1),
    "sampler_epoch": ((int, NONE), -math.inf, 2**64),
    "generator": ((torch.Tensor, NONE),),
    "sampler_start": COUNT,  # 0 if it is absent
}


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
class Checkpoint:
    """What `state_dict` returns and `load_state_dict` takes."""

    seed: int
    rank: int
    in_order: bool
    announced_epoch: int | None  # the last one given to set_epoch
    shape: dict[str, Any]  # what must be the same for this to mean the same batches
    progress: Progress

    def to_dict(self) -> dict[str, Any]:
        progress = {key: copy.deepcopy(getattr(self.progress, key)) for key in PROGRESS_KEYS}
        top = {key: getattr(self, key) for key in TOP_KEYS}
        return {"version": VERSION, **top, "shape": self.shape, "progress": progress}

    @classmethod
    def from_dict(cls, saved: Any) -> Checkpoint:
        wrong = "This is not what UnorderedLoader.state_dict() returns"
        if not isinstance(saved, Mapping) or type(version := saved.get("version")) is not int:
            raise ValueError(
                f"{wrong}: it has no format version. Pass your checkpoint's entry for the loader."
            )
        if version > VERSION:
            raise ValueError(
                f"This state has format version {version}, and this dlviz reads up to {VERSION}. "
                "Upgrade dlviz."
            )
        try:
            whole_number("version", version, 1)
            top = _read(saved, TOP_KEYS)
            shape = _read(_part(saved, "shape"), SHAPE_KEYS)
            progress = Progress(
                **_read({"sampler_start": 0, **_part(saved, "progress")}, PROGRESS_KEYS)
            )
            last = progress.reached - 1
            progress.missing = [whole_number("missing", n, 0, last) for n in progress.missing]
            if len(set(progress.missing)) < len(progress.missing):
                raise ValueError("missing holds a number twice.")
        except ValueError as error:
            raise ValueError(f"{wrong}: {error}") from None
        return cls(**top, shape=shape, progress=progress)

    def check_fits(self, shape: dict[str, Any], rank: int) -> None:
        midway = self.progress.reached > 0
        for name, now in shape.items():
            if self.shape[name] != now and (midway or name != "world_size"):
                raise ValueError(
                    f"The state was saved with {name.replace('_', ' ')} {self.shape[name]}, but "
                    f"this loader's is {now}. Build the loader as before, or start afresh with "
                    "set_epoch in place of load_state_dict."
                )
        if self.rank != rank and self.rank >= self.shape["world_size"]:
            raise ValueError(f"The state's rank must be below its world_size, but is {self.rank}.")
        if midway and rank != self.rank and not self.in_order:
            raise ValueError(
                f"This state was saved mid-epoch on rank {self.rank}, and rank {rank} had other "
                "batches left. Use in_order=True, whose state fits every rank, or save and load "
                "one state per rank."
            )


def _part(saved: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(saved.get(key), Mapping):
        raise ValueError(f"{key} is missing, or is not a dict.")
    return saved[key]


def _read(saved: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: saved[key] for key in keys if key in saved}
    # Some checkpoint formats give numbers back as NumPy or torch scalars.
    found |= {key: each.item() for key, each in found.items() if getattr(each, "ndim", None) == 0}
    check_fields(found, dict(keys))
    return found
