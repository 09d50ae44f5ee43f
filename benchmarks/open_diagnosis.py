"""The planted cases that the rules of `diagnose` may be tuned on."""

import io
import os
import random
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter
from planted import COMPUTES, CORES, Case, Data, connect, loader, plant, to_tensor
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

import dlviz
from dlviz.bench.synthetic import Ready, slow_start


@dataclass
class Mapped:
    """A dataset that calls `load` on each of `items`."""

    load: Callable[[Any], Any]
    items: Sequence[Any]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.items[index])


def wait(seconds: float) -> int:
    time.sleep(seconds)  # planted: wait
    return 0


def arithmetic(count: int) -> int:
    return sum(n * n % 7 for n in range(count))  # planted: arithmetic


def thumbnail(path: Path) -> torch.Tensor:
    image = Image.open(path)
    small = image.convert("RGB").resize((32, 32))  # planted: decode
    return to_tensor(small)


def remote(port: int, milliseconds: Sequence[float]) -> Mapped:
    def download(delay: float) -> torch.Tensor:
        with connect(port) as connection:
            connection.request("GET", f"/{delay}")
            body = connection.getresponse().read()  # planted: download
        return to_tensor(Image.open(io.BytesIO(body)))

    return Mapped(download, milliseconds)


@dataclass
class Shards(IterableDataset[torch.Tensor]):
    """Tar files on slow storage, dealt out to the workers."""

    paths: list[str]

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            with tarfile.open(path) as tar:
                for member in tar:
                    time.sleep(0.003)  # planted: storage
                    file: Any = tar.extractfile(member)
                    yield to_tensor(Image.open(file))


@plant("slow_samples", "download")
def http_tail(data: Data) -> Case:
    delays = random.Random(0).sample([150] * 8 + [1] * 232, 240)
    return Case(
        remote(data.port, delays), loader(4, 4), 0.004, {"dataset": remote(data.port, [1] * 240)}
    )


@plant("slow_samples", "decode", COMPUTES)
def few_huge_jpegs(data: Data) -> Case:
    sides = [2400 if n % 41 == 7 else 96 for n in range(240)]
    resized = Mapped(thumbnail, data.jpegs([96] * 240))
    return Case(Mapped(thumbnail, data.jpegs(sides)), loader(4, 2), 0.004, {"dataset": resized})


@plant("slow_samples", "rare", COMPUTES)
def rare_transform(data: Data) -> Case:
    def augmented(size: int) -> Mapped:
        def load(path: Path) -> torch.Tensor:
            image = Image.open(path).convert("RGB")
            if random.random() < 0.05:
                image = image.filter(ImageFilter.MedianFilter(size))  # planted: rare
            return to_tensor(image.resize((32, 32)))

        return Mapped(load, data.jpegs([128] * 320))

    options = loader(4, 2, generator=torch.Generator().manual_seed(0))
    return Case(augmented(9), options, 0.003, {"dataset": augmented(3)})


@plant("slow_samples", "wait", also=["too_few_workers"])  # order no longer holds anything up
def unordered_tail(data: Data) -> Case:
    seconds = [0.004 if n % 53 else 0.6 for n in range(640)]
    options = loader(8, 4, in_order=False, persistent_workers=False)
    return Case(
        Mapped(wait, seconds), options, 0, {"dataset": Mapped(wait, [0.004] * 640)}, epochs=1
    )


@plant("too_few_workers", "download")
def http_no_workers(data: Data) -> Case:
    return Case(remote(data.port, [8] * 64), loader(4, 0), 0.005)


@plant("too_few_workers", "download")
def http_two_workers(data: Data) -> Case:
    return Case(remote(data.port, [15] * 96), loader(4, 2), 0.008)


@plant("too_few_workers", "decode", (*COMPUTES, "costly_samples"))
def jpegs_one_worker(data: Data) -> Case:
    return Case(Mapped(thumbnail, data.jpegs([512] * 128)), loader(4, 1))


@plant("costly_samples", "decode", COMPUTES)
def large_jpegs(data: Data) -> Case:
    large, half = (Mapped(thumbnail, data.jpegs([side] * 48 * CORES)) for side in (800, 566))
    return Case(large, loader(4, CORES), 0.002, {"dataset": half})


@plant("costly_samples", "compose", COMPUTES, needs="albumentations")
def slow_in_compose(data: Data) -> Case:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import goes online
    import albumentations as A

    def augmented(iterations: int) -> Mapped:
        blur = A.GlassBlur(iterations=iterations, p=1)
        compose = A.Compose([A.HorizontalFlip(), blur, A.CenterCrop(32, 32), A.Normalize()])

        def load(path: Path) -> np.ndarray:
            image = np.array(Image.open(path))
            return compose(image=image)["image"]  # planted: compose

        return Mapped(load, data.jpegs([160] * 64 * CORES))

    return Case(augmented(4), loader(4, CORES), 0.002, {"dataset": augmented(2)})


def coarsen_cpu_clocks(worker: int) -> None:
    """Make this worker's CPU clocks tick every 10 ms, under whatever name dlviz imported them."""
    modules = [time, *(module for name, module in sys.modules.items() if name.startswith("dlviz"))]
    for clock in time.thread_time, time.process_time:
        for module in modules:
            for name in [name for name, value in vars(module).items() if value is clock]:
                setattr(module, name, lambda clock=clock: clock() // 0.01 * 0.01)


@plant("costly_samples", "arithmetic", COMPUTES)
def coarse_cpu_clock(data: Data) -> Case:
    full, half = (Mapped(arithmetic, [count] * 160 * CORES) for count in (50_000, 25_000))
    return Case(full, loader(8, CORES, worker_init_fn=coarsen_cpu_clocks), 0, {"dataset": half})


@plant("cpu_contention", "arithmetic")
def shared_cores(data: Data) -> Case:
    return Case(Mapped(arithmetic, [50_000] * 48 * CORES), loader(4, CORES), busy=2 * CORES)


@plant("per_sample_overhead", when_busy=COMPUTES)
def tensor_rows(data: Data) -> Case:
    rows = TensorDataset(torch.rand(40_000, 32), torch.rand(40_000))
    return Case(rows, loader(256, 0), 0, {"dataset": dlviz.BatchIndexed(rows)})


@dataclass
class Table:
    frame: pd.DataFrame

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.frame.iloc[index].to_numpy(copy=True)  # planted: iloc


@plant("per_sample_overhead", "iloc", COMPUTES)
def pandas_rows(data: Data) -> Case:
    table = Table(pd.DataFrame(np.random.default_rng(0).random((16_000, 16))))
    return Case(table, loader(256, 0), 0, {"dataset": dlviz.BatchIndexed(table)})


@plant("batch_transfer", when_busy=COMPUTES)
def float_images(data: Data) -> Case:
    return Case(Ready(512, 3, 224, 224), loader(32, 2))


@dataclass
class Clip:
    frames: torch.Tensor


@plant("batch_transfer", when_busy=COMPUTES)
def objects_with_tensors(data: Data) -> Case:
    frames = torch.rand(4, 3, 256, 256)
    clips = Mapped(lambda _: Clip(frames.clone()), range(128))
    return Case(clips, loader(4, 2, collate_fn=list))


@plant("worker_startup")
def slow_worker_init(data: Data) -> Case:
    options = loader(4, 2, worker_init_fn=slow_start(0.5), persistent_workers=False)
    return Case(Mapped(thumbnail, data.jpegs([64] * 128)), options, 0.005)


@plant("training_step")
def hdf5_slow_step(data: Data) -> Case:
    with h5py.File(path := data.folder / "signals.h5", "w") as file:
        file["signals"] = np.random.default_rng(0).random((160, 1024), np.float32)

    def load(index: int) -> np.ndarray:
        with h5py.File(path) as file:
            return file["signals"][index]

    return Case(Mapped(load, range(160)), loader(8, 2), 0.03)


@plant("training_step", when_busy=COMPUTES)
def computing_step(data: Data) -> Case:
    return Case(Mapped(thumbnail, data.jpegs([96] * 128)), loader(8, 1), -0.03)


@plant("uneven_shards", "storage")
def one_large_shard(data: Data) -> Case:
    uneven, even = Shards(data.shards([240, 16, 16, 16])), Shards(data.shards([72] * 4))
    return Case(uneven, loader(8, 4), 0.002, {"dataset": even})


@plant("slow_rank", "download")
def rank_with_slow_server(data: Data) -> Case:
    near, far = remote(data.port, [1] * 80), remote(data.port, [16] * 80)
    return Case([near, far], loader(4, 2), 0.01, {"dataset": [near, near]}, ranks=2)
