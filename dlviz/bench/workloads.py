"""What is loaded, and what is done with it. Every sample is (index, payload), so it is counted."""

from __future__ import annotations

import functools
import math
import pkgutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from .._common import machine
from ..batching import BatchIndexed
from . import devices, models, photos
from .errors import WorkloadError
from .models import Step
from .remote import PhotoServer, RemotePhotos
from .synthetic import OnDisk, Ready, Waiting, hold_the_gil

STEP_SECONDS = 0.064  # a little longer than eight workers need for a batch of `tail`
MAX_PHOTOS = 200  # of a user's folder, for each core

# On CUDA
MAX_WORKERS = 16  # by default, since each holds whole batches in shared memory
PHOTOS_PER_WORKER = 1024  # about five seconds of decoding
MAX_STEPS = 64  # of ResNet-50 in an epoch, which keeps it short on a small card
RESNET_BATCH_SIZES = (30e9, 256), (14e9, 128), (7e9, 64), (0, 16)  # by the card's bytes


class WorkloadOptions(NamedTuple):
    """The user's choices that a workload is built from."""

    device: torch.device
    data_dir: str | None
    scale: float
    scratch: Path
    most_workers: int | None = None  # if the user chose the numbers to try

    def count(self, usual: float) -> int:
        return math.ceil(usual * self.scale)

    def gpu_workers(self) -> int:
        """Return the most workers to run. By default two cores stay free, to launch and to pin."""
        if self.most_workers is not None:
            return self.most_workers
        cores = math.ceil(machine.usable_cores())
        return min(max(cores - 2, 2), cores, MAX_WORKERS)


@dataclass
class Workload:
    """A dataset and a training step, with their default loader settings."""

    dataset: Any
    batch_size: int
    workers: int
    step: Step | None = None  # gets the payload, on the device
    collate_fn: Callable[[Any], Any] = default_collate
    batch_options: dict[str, Any] = field(default_factory=dict)  # for BatchIndexed
    step_seconds: float = 0  # if it is known beforehand
    is_synthetic: bool = True

    @property
    def has_cheap_samples(self) -> bool:
        """Say whether handing one sample to a thread would cost more than loading it."""
        return isinstance(self.dataset, (Ready, OnDisk, TensorDataset))

    def fetch(self, indices: list[int]) -> Any:
        """Return a batch's samples as `DataLoader` fetches them, before it collates."""
        if getitems := getattr(self.dataset, "__getitems__", None):
            return getitems(indices)
        return [self.dataset[index] for index in indices]

    def takes_batches(self) -> bool:
        try:
            next(iter(DataLoader(BatchIndexed(self.dataset, **self.batch_options), 3)))
        except Exception:
            return False
        return self.collate_fn is default_collate

    def payload(self, size: int) -> Any:
        """Return the first batch, without its indices."""
        return self.collate_fn(self.fetch(list(range(min(size, len(self.dataset))))))[1]


def _photo_names(request: WorkloadOptions, usual: int, most: int) -> tuple[Path, list[str]]:
    """Repeat the sample photos up to `usual`, or spread at most `most` over the user's own."""
    folder = photos.photo_folder(request.data_dir)
    names = photos.find_photos(folder)
    if request.data_dir is None:
        count = request.count(usual)
        return folder, (names * math.ceil(count / len(names)))[:count]
    count = request.count(min(len(names), most))
    return folder, [names[n * len(names) // count] for n in range(count)]


def _decode(request: WorkloadOptions) -> Workload:
    most = MAX_PHOTOS * math.ceil(machine.usable_cores())
    return Workload(photos.Photos(*_photo_names(request, 600, most), 224), 32, 2)


def _photos(request: WorkloadOptions) -> Workload:
    if request.device.type == "cuda":
        return _resnet_photos(request, devices.memory_bytes(request.device))
    cores = math.ceil(machine.usable_cores())
    dataset = photos.Photos(*_photo_names(request, 50 * cores, MAX_PHOTOS * cores), 96)
    return Workload(dataset, 8, cores, models.convnet_step(request.device), is_synthetic=False)


def _resnet_photos(request: WorkloadOptions, device_bytes: int) -> Workload:
    size = next(size for least, size in RESNET_BATCH_SIZES if device_bytes >= least)
    workers = request.gpu_workers()
    count = min(PHOTOS_PER_WORKER * max(workers, 1), MAX_STEPS * size)
    dataset = photos.Photos(*_photo_names(request, count, count), 224)
    return Workload(dataset, size, workers, models.resnet_step(request.device), is_synthetic=False)


def _feed(request: WorkloadOptions) -> Workload:
    workers = request.gpu_workers() if request.device.type == "cuda" else 2
    dataset = Ready(request.count(6 * 256 * max(workers, 1)), 3, 224, 224)
    return Workload(dataset, 256, workers, lambda images: images.flatten()[::4096].sum())


def _triples(request: WorkloadOptions) -> Workload:
    rows = models.make_triples(request.count(50_000))
    return Workload(
        TensorDataset(torch.arange(len(rows)), rows),
        batch_size=1024,
        workers=0,
        step=models.embedding_step(request.device),
        batch_options={"index_type": "tensor"},
        is_synthetic=False,
    )


def _forum(request: WorkloadOptions) -> Workload:
    return Workload(Waiting([0 if n % 10 else 0.05 for n in range(request.count(1000))]), 4, 4)


def _tail(
    request: WorkloadOptions, wait: Callable[[float], None] | None = None, drift: int = 0
) -> Workload:
    dataset = Waiting([0.002 if n % 100 else 1.0 for n in range(request.count(2400))], drift)
    if wait is None:
        return Workload(dataset, 32, 8)
    return Workload(dataset, 32, 8, lambda _: wait(STEP_SECONDS), step_seconds=STEP_SECONDS)


def _remote(request: WorkloadOptions) -> Workload:
    return Workload(RemotePhotos(PhotoServer(), request.count(2560)), 16, 32)


def _rows(request: WorkloadOptions) -> Workload:
    count = request.count(500_000)
    dataset = TensorDataset(torch.arange(count), torch.rand(count, 32))
    return Workload(dataset, 256, 0, batch_options={"index_type": "tensor"})


def _on_disk(request: WorkloadOptions, name: str, **options: Any) -> Workload:
    dataset = OnDisk(request.scratch / name, request.count(500_000))
    return Workload(dataset, 256, 0, batch_options={"index_type": "numpy", **options})


WORKLOADS: dict[str, Callable[[WorkloadOptions], Workload]] = {
    "photos": _photos,
    "triples": _triples,
    "forum": _forum,
    "tail": _tail,
    "tail-gpu": functools.partial(_tail, wait=time.sleep),
    "tail-python": functools.partial(_tail, wait=hold_the_gil),
    "flaky": functools.partial(_tail, wait=time.sleep, drift=37),
    "remote": _remote,
    "decode": _decode,
    "big": lambda request: Workload(Ready(request.count(1024), 3, 224, 224), 32, 2),
    "feed": _feed,
    "tiny": lambda request: Workload(Ready(request.count(50_000), 32), 256, 2),
    "rows": _rows,
    "memmap": functools.partial(_on_disk, name="rows.npy"),
    "hdf5": functools.partial(_on_disk, name="rows.h5", sort=True),
}


def build(name: str, request: WorkloadOptions) -> Workload:
    torch.manual_seed(0)
    return WORKLOADS[name](request) if name in WORKLOADS else _custom(name, request)


def _custom(name: str, request: WorkloadOptions) -> Workload:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise WorkloadError(
            f"workload {name!r} cannot be imported: {error}. Its module must be installed, or in "
            "the working directory."
        ) from error
    made = factory(request.device)
    if not (isinstance(made, tuple) and len(made) in (2, 3) and all(map(callable, made[1:]))):
        raise WorkloadError(
            f"workload {name!r} must return (dataset, step) or (dataset, step, collate_fn), but "
            f"returned {type(made).__name__}."
        )
    dataset, step, *collate_fn = made
    is_plain = not isinstance(dataset, (IterableDataset, DataLoader, BatchIndexed))
    if not (is_plain and hasattr(dataset, "__len__") and len(dataset)):
        raise WorkloadError(
            f"workload {name!r} must return a plain dataset with a length above 0, so that each "
            f"loader can be built on it, but returned a {type(dataset).__name__}."
        )
    if request.scale > 1:
        raise WorkloadError(
            f"workload {name!r} has a dataset of its own, so scale can be at most 1."
        )
    kind = _IndexedBatches if getattr(dataset, "__getitems__", None) else _Indexed
    numbered = kind(dataset, request.count(len(dataset)))
    collate = functools.partial(_collate_apart, *collate_fn) if collate_fn else default_collate
    cores = math.ceil(machine.usable_cores())
    return Workload(numbered, 32, cores, step, collate, is_synthetic=False)


@dataclass
class _Indexed:
    """Returns each sample of the user's dataset with its index, so that it can be counted."""

    dataset: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return torch.tensor(index) if isinstance(index, list) else index, self.dataset[index]


class _IndexedBatches(_Indexed):
    """`_Indexed`, for a dataset with `__getitems__`."""

    def __getitems__(self, indices: list[int]) -> list[tuple[int, Any]]:
        return list(zip(indices, self.dataset.__getitems__(indices), strict=True))


def _collate_apart(collate_fn: Callable[[Any], Any], samples: list[Any]) -> tuple[Any, Any]:
    indices, payloads = zip(*samples, strict=True)
    return torch.tensor(indices), collate_fn(list(payloads))
