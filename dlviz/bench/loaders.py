"""The loaders that are compared. Each is built once, and gives a shuffled epoch when iterated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from torch.utils.data._utils.pin_memory import pin_memory

from .._common import machine
from ..batching import BatchIndexed
from ..loader.loader import UnorderedLoader
from .workloads import Workload


class LoaderConfig(NamedTuple):
    """The arguments that every compared loader is built from."""

    work: Workload
    workers: int
    batch_size: int
    device: torch.device

    @property
    def pin(self) -> bool:
        return self.device.type == "cuda"

    def options(self) -> dict[str, Any]:
        keep = self.workers > 0
        return {"num_workers": self.workers, "persistent_workers": keep, "pin_memory": self.pin}


class LoaderFactory(NamedTuple):
    """Builds one of the compared loaders, and says what it needs."""

    build: Callable[[LoaderConfig], Iterable[Any]]
    needs_workers: bool = False  # to differ from another loader
    needs_batches: bool = False  # a dataset that takes a batch of indices
    package: str = ""  # for a peer
    needs_accelerator: bool = False  # to differ from another loader


def _loader(kind: type, batched: bool = False, **options: Any) -> LoaderFactory:
    def build(config: LoaderConfig) -> Iterable[Any]:
        work = config.work
        return kind(
            BatchIndexed(work.dataset, **work.batch_options) if batched else work.dataset,
            config.batch_size,
            shuffle=True,
            collate_fn=work.collate_fn,
            **config.options(),
            **(options if config.workers else {}),
        )

    return LoaderFactory(build, bool(options), batched)


def _on_device(config: LoaderConfig) -> Iterable[Any]:
    return UnorderedLoader(
        config.work.dataset,
        config.batch_size,
        shuffle=True,
        collate_fn=config.work.collate_fn,
        device=config.device,
        **config.options(),
    )


def _threaded(config: LoaderConfig) -> Iterable[Any]:
    """Load as many samples at once as the other loaders do, in at most a process for each core."""
    most = min(math.ceil(machine.usable_cores()), max(config.workers // 2, 1))
    processes = max(n for n in range(1, most + 1) if config.workers % n == 0)
    return UnorderedLoader(
        config.work.dataset,
        config.batch_size,
        shuffle=True,
        collate_fn=config.work.collate_fn,
        threads=config.workers // processes,
        **config._replace(workers=processes).options(),
    )


def _sampler_trick(config: LoaderConfig) -> Iterable[Any]:
    dataset, batches = config.work.dataset, _batch_sampler(config)
    if config.work.batch_options.get("sort"):
        return DataLoader(
            dataset, None, sampler=_Reiterable(lambda: map(sorted, batches)), **config.options()
        )
    return DataLoader(dataset, None, sampler=batches, **config.options())


@dataclass
class _Reiterable:
    """An iterable that calls `epoch` for a new iterator each time."""

    epoch: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.epoch())


def _collate(config: LoaderConfig) -> Callable[[Any], Any]:
    def collate(samples: Any) -> Any:
        batch = config.work.collate_fn(samples)
        return pin_memory(batch) if config.pin else batch

    return collate


def _fetch_batch(config: LoaderConfig) -> Callable[[list[int]], Any]:
    collate = _collate(config)
    return lambda indices: collate(config.work.fetch(indices))


def _batch_sampler(config: LoaderConfig) -> BatchSampler:
    return BatchSampler(RandomSampler(config.work.dataset), config.batch_size, drop_last=False)


def _torchdata_batches(config: LoaderConfig) -> Iterable[Any]:
    from torchdata import nodes

    indices = nodes.SamplerWrapper(_batch_sampler(config))
    return nodes.Loader(
        nodes.ParallelMapper(indices, _fetch_batch(config), config.workers, in_order=False)
    )


def _torchdata(config: LoaderConfig) -> Iterable[Any]:
    from torchdata import nodes

    if config.work.has_cheap_samples:
        return _torchdata_batches(config)
    dataset = config.work.dataset
    indices = nodes.SamplerWrapper(RandomSampler(dataset))
    samples = nodes.ParallelMapper(indices, dataset.__getitem__, config.workers, in_order=False)
    groups = nodes.Batcher(samples, config.batch_size, drop_last=False)
    batches = nodes.Mapper(groups, _collate(config))
    return nodes.Loader(nodes.Prefetcher(batches, 2 * config.workers))


def _spdl_loader(config: LoaderConfig, source: Iterable[Any], **stages: Any) -> Any:
    import spdl.dataloader

    return spdl.dataloader.DataLoader(
        source,
        num_threads=config.workers,
        buffer_size=2 * config.workers,
        output_order="completion",
        **stages,
    )


def _spdl_batches(config: LoaderConfig) -> Any:
    return _spdl_loader(config, _batch_sampler(config), preprocessor=_fetch_batch(config))


def _spdl(config: LoaderConfig) -> Any:
    if config.work.has_cheap_samples:
        return _spdl_batches(config)
    return _spdl_loader(
        config,
        RandomSampler(config.work.dataset),
        preprocessor=config.work.dataset.__getitem__,
        aggregator=_collate(config),
        batch_size=config.batch_size,
    )


LOADERS = {
    "torch": _loader(DataLoader),
    "torch-unordered": _loader(DataLoader, in_order=False),
    "torch-deep": _loader(DataLoader, prefetch_factor=16),
    "sampler-trick": LoaderFactory(_sampler_trick, needs_batches=True),
    "batch-indexed": _loader(DataLoader, batched=True),
    "dlviz": _loader(UnorderedLoader),
    "dlviz-device": LoaderFactory(_on_device, needs_accelerator=True),
    "dlviz-threads": LoaderFactory(_threaded, needs_workers=True),
    "dlviz-ordered": _loader(UnorderedLoader, in_order=True),
    "dlviz-shallow": _loader(UnorderedLoader, in_order=True, prefetch_factor=2),
    "dlviz-batch-indexed": _loader(UnorderedLoader, batched=True),
    "torchdata": LoaderFactory(_torchdata, needs_workers=True, package="torchdata"),
    "spdl": LoaderFactory(_spdl, needs_workers=True, package="spdl"),
    "torchdata-batches": LoaderFactory(_torchdata_batches, needs_workers=True, package="torchdata"),
    "spdl-batches": LoaderFactory(_spdl_batches, needs_workers=True, package="spdl"),
}
DEFAULT_LOADERS = (
    "torch",
    "torch-unordered",
    "batch-indexed",
    "dlviz",
    "dlviz-device",
    "dlviz-ordered",
    "torchdata",
    "spdl",
)
