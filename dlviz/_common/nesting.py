"""Looking inside samplers that wrap other samplers."""

from typing import Any

import torch
from torch.utils.data import DistributedSampler

from .ranks import find_rank


def sampler_of(loader: Any) -> Any:
    """Return what a loader iterates: its batch sampler, if it has one."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def layers(sampler: Any) -> list[Any]:
    """Return a sampler or batch sampler, and then those inside it."""
    found: list[Any] = []
    while sampler is not None and not any(sampler is each for each in found):
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def set_epoch(sampler: Any, epoch: int) -> None:
    """Call the outermost `set_epoch`, if there is one."""
    for layer in layers(sampler):
        if callable(getattr(layer, "set_epoch", None)):
            return layer.set_epoch(epoch)


def epoch_of(sampler: Any) -> int | None:
    """Return the epoch that the sampler has been given, if it keeps one."""
    epochs = (getattr(s, "epoch", None) for s in layers(sampler) if hasattr(s, "set_epoch"))
    return next((epoch for epoch in epochs if type(epoch) is int), None)


def sharded_in(sampler: Any) -> Any:
    """Return the layer that is one of our samplers, or None."""
    return next((each for each in layers(sampler) if hasattr(each, "unused_start")), None)


def generator_of(sampler: Any) -> torch.Generator | None:
    """Return the generator whose state decides the sampler's next order, if it has one."""
    for layer in layers(sampler):
        if isinstance(layer, DistributedSampler):
            break
        generator = getattr(layer, "generator", None)
        if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
            return generator
    return None


def rank_and_world(sampler: Any) -> tuple[int, int]:
    """Return the sampler's rank and world size, or else those of this process."""
    for layer in layers(sampler):
        if isinstance(layer, DistributedSampler):
            return int(layer.rank), int(layer.num_replicas)
    rank, world_size = find_rank()
    return rank or 0, world_size or 1
