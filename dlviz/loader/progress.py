"""How far an epoch has got, and its saved form."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch

VERSION = 1


@dataclass
class Progress:
    """Every batch before number `reached` has been delivered, except those `missing`."""

    epoch: int
    reached: int = 0
    missing: list[int] = field(default_factory=list)
    checksum: int = 0  # of the sampler's batches before `reached`
    # To replay the sampler: its `epoch` and its generator's state, as the epoch began
    sampler_epoch: int | None = None
    generator: torch.Tensor | None = None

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
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, saved: Any) -> State:
        wrong = "This is not what UnorderedLoader.state_dict() returns"
        if not isinstance(saved, dict) or not isinstance(saved.get("version"), int):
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
            values: dict[str, Any] = {each.name: saved[each.name] for each in fields(cls)}
            progress = Progress(
                **{each.name: saved["progress"][each.name] for each in fields(Progress)}
            )
            progress.missing = list(progress.missing)
            values.update(shape=Shape(**saved["shape"]), progress=progress)
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{wrong}: an entry is missing or wrong ({error}).") from None

    def check_fits(self, shape: Shape, rank: int) -> None:
        midway = self.progress.reached > 0
        for name, saved in asdict(self.shape).items():
            if saved != getattr(shape, name) and (midway or name != "world_size"):
                raise ValueError(
                    f"The state was saved with {name.replace('_', ' ')} {saved}, but this loader's "
                    f"is {getattr(shape, name)}. Build the loader as before, or start afresh with "
                    "set_epoch in place of load_state_dict."
                )
        if midway and rank != self.rank and not self.in_order:
            raise ValueError(
                f"This state was saved mid-epoch on rank {self.rank}, and rank {rank} had other "
                "batches left. Use in_order=True, whose state fits every rank, or save and load "
                "one state per rank."
            )
