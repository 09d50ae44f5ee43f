"""The loaders that are compared. Each is built once, and gives a shuffled epoch when iterated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from ..batching import BatchIndexed
from ..loader import internals
from ..loader.loader import UnorderedLoader
from .workloads import Workload


class Setting(NamedTuple):
    work: Workload
    workers: int
    batch_size: int
    pin: bool

    def options(self) -> dict[str, Any]:
        keep = self.workers > 0
        return {"num_workers": self.workers, "persistent_workers": keep, "pin_memory": self.pin}


class Contender(NamedTuple):
    build: Callable[[Setting], Iterable[Any]]
    needs_workers: bool = False  # to differ from another contender
    needs_batches: bool = False  # a dataset that takes a batch of indices
    package: str = ""  # for a peer


def _loader(kind: type, batched: bool = False, **options: Any) -> Contender:
    def build(setting: Setting) -> Iterable[Any]:
        work = setting.work
        return kind(
            BatchIndexed(work.dataset, **work.batch_options) if batched else work.dataset,
            setting.batch_size,
            shuffle=True,
            collate_fn=work.collate_fn,
            **setting.options(),
            **(options if setting.workers else {}),
        )

    return Contender(build, bool(options), batched)


def _sampler_trick(setting: Setting) -> Iterable[Any]:
    dataset = setting.work.dataset
    batches = BatchSampler(RandomSampler(dataset), setting.batch_size, drop_last=False)
    if setting.work.batch_options.get("sort"):
        return DataLoader(
            dataset, None, sampler=_Fresh(lambda: map(sorted, batches)), **setting.options()
        )
    return DataLoader(dataset, None, sampler=batches, **setting.options())


@dataclass
class _Fresh:
    epoch: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.epoch())


def _collate(setting: Setting) -> Callable[[Any], Any]:
    def collate(samples: Any) -> Any:
        batch = setting.work.collate_fn(samples)
        return internals.pin(batch) if setting.pin else batch

    return collate


def _torchdata(setting: Setting) -> Iterable[Any]:
    from torchdata import nodes

    dataset = setting.work.dataset
    indices = nodes.SamplerWrapper(RandomSampler(dataset))
    samples = nodes.ParallelMapper(indices, dataset.__getitem__, setting.workers, in_order=False)
    groups = nodes.Batcher(samples, setting.batch_size, drop_last=False)
    batches = nodes.Mapper(groups, _collate(setting))
    return nodes.Loader(nodes.Prefetcher(batches, 2 * setting.workers))


def _spdl(setting: Setting) -> Any:
    import spdl.dataloader

    return spdl.dataloader.DataLoader(
        RandomSampler(setting.work.dataset),
        preprocessor=setting.work.dataset.__getitem__,
        aggregator=_collate(setting),
        batch_size=setting.batch_size,
        num_threads=setting.workers,
        buffer_size=2 * setting.workers,
        output_order="completion",
    )


CONTENDERS = {
    "torch": _loader(DataLoader),
    "torch-unordered": _loader(DataLoader, in_order=False),
    "torch-deep": _loader(DataLoader, prefetch_factor=16),
    "sampler-trick": Contender(_sampler_trick, needs_batches=True),
    "batch-indexed": _loader(DataLoader, batched=True),
    "dlviz": _loader(UnorderedLoader),
    "dlviz-ordered": _loader(UnorderedLoader, in_order=True),
    "dlviz-shallow": _loader(UnorderedLoader, in_order=True, prefetch_factor=2),
    "dlviz-batch-indexed": _loader(UnorderedLoader, batched=True),
    "torchdata": Contender(_torchdata, needs_workers=True, package="torchdata"),
    "spdl": Contender(_spdl, needs_workers=True, package="spdl"),
}
USUAL = "torch", "torch-unordered", "batch-indexed", "dlviz", "dlviz-ordered", "torchdata", "spdl"
