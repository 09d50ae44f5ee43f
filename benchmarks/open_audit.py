"""Loaders with and without a planted bug, on which the rules of `audit` may be tuned."""

import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from planted_bugs import Case, Loader, Run, plant
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from dlviz import UnorderedLoader

CASES: list[Case] = []
sick = partial(plant, CASES)
healthy = partial(plant, CASES, None)
N = 256
IMAGES = np.random.default_rng(0).random((N, 8, 8), dtype=np.float32)
stock = partial(DataLoader, batch_size=8, num_workers=2)
unordered = partial(UnorderedLoader, batch_size=8, num_workers=2)


def table(count: int = N) -> TensorDataset:
    return TensorDataset(torch.from_numpy(IMAGES[:count]), torch.arange(count))


def worker() -> Any:
    return get_worker_info()


# Order


@sick("same_order", lambda run: not run.reshuffled(), ranks=2, set_epoch=False)
def forgotten_set_epoch(folder: Path, rank: int) -> Loader:
    return stock(table(), sampler=DistributedSampler(table(), 2, rank))


@sick("same_order", lambda run: not run.reshuffled(), set_epoch=False)
def forgotten_set_epoch_unordered(folder: Path, rank: int) -> Loader:
    return unordered(table(), sampler=DistributedSampler(table(), 1, 0), in_order=True)


@healthy(lambda run: run.covers(N) and run.reshuffled(), ranks=2)
def distributed_sampler(folder: Path, rank: int) -> Loader:
    return unordered(table(), sampler=DistributedSampler(table(), 2, rank))


@healthy(lambda run: run.covers(N) and not run.reshuffled(), ranks=2, set_epoch=False)
def fixed_validation_order(folder: Path, rank: int) -> Loader:
    return stock(table(), sampler=DistributedSampler(table(), 2, rank, shuffle=False))


# Randomness


class Augmented(Dataset[Any]):
    """Augments one image, so that equal draws give equal inputs."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform

    def __len__(self) -> int:
        return N

    def __getitem__(self, index: int) -> Any:
        return self.transform(IMAGES[0]), index


class Noise:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def __call__(self, image: Any) -> Any:
        return image + self.rng.normal(size=image.shape)


class Brightness:
    def __init__(self) -> None:
        self.random = random.Random(0)

    def __call__(self, image: Any) -> Any:
        return image.astype(float) * self.random.uniform(0.5, 1.5)


class Albumentations:
    def __init__(self) -> None:
        import albumentations

        self.compose = albumentations.Compose([albumentations.GaussNoise(p=1)], seed=0)

    def __call__(self, image: Any) -> Any:
        return self.compose(image=image)["image"]


def monai_noise() -> Any:
    from monai import transforms

    noise = transforms.RandGaussianNoise(prob=1)
    return transforms.Compose([noise, transforms.ToNumpy()]).set_random_state(0)


def repeats(run: Run) -> bool:
    return not run.fresh()


@sick("repeated_randomness", repeats)
def numpy_generator(folder: Path, rank: int) -> Loader:
    return stock(Augmented(Noise()), shuffle=True)


@sick("repeated_randomness", repeats)
def python_generator_unordered(folder: Path, rank: int) -> Loader:
    return unordered(Augmented(Brightness()), shuffle=True)


@sick("repeated_randomness", repeats)
def albumentations_compose(folder: Path, rank: int) -> Loader:
    return stock(Augmented(Albumentations()), shuffle=True)


@sick("repeated_randomness", repeats)
def monai_in_stock_loader(folder: Path, rank: int) -> Loader:
    return stock(Augmented(monai_noise()), shuffle=True)


@healthy(Run.fresh)
def reseeded_generator(folder: Path, rank: int) -> Loader:
    def reseed(worker_id: int) -> None:
        worker().dataset.transform.rng = np.random.default_rng(worker().seed)

    return stock(Augmented(Noise()), shuffle=True, worker_init_fn=reseed)


@healthy(Run.fresh)
def albumentations_reseeded(folder: Path, rank: int) -> Loader:
    def reseed(worker_id: int) -> None:
        worker().dataset.transform.compose.set_random_seed(worker().seed % 2**32)

    return stock(Augmented(Albumentations()), shuffle=True, worker_init_fn=reseed)


@healthy(Run.fresh)
def monai_in_its_own_loader(folder: Path, rank: int) -> Loader:
    from monai import data

    images = data.Dataset([IMAGES[0]] * N, monai_noise())
    return data.DataLoader(
        images,
        batch_size=8,
        num_workers=2,
        collate_fn=lambda batch: {"image": np.stack(batch)},
    )


@healthy(Run.fresh)
def global_generator_unordered(folder: Path, rank: int) -> Loader:
    return unordered(Augmented(lambda image: image + np.random.rand(8, 8)), shuffle=True)


# Coverage


class Stream(IterableDataset[Any]):
    def __init__(self, indices: Callable[[], range]) -> None:
        self.indices = indices

    def __iter__(self) -> Iterator[Any]:
        return ((IMAGES[index], index) for index in self.indices())


def shards(folder: Path, **options: Any) -> Any:
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for index in range(shard, N, 4):
                tar.write({"__key__": str(index), "npy": IMAGES[index], "cls": index})
    paths = sorted(map(str, folder.glob("*.tar")))
    stream = webdataset.WebDataset(paths, shardshuffle=False, **options)
    return stream.decode().to_tuple("npy", "cls")


def shard_rows(numbers: list[int]) -> Iterator[Any]:
    for number in numbers:
        yield from ({"image": IMAGES[index], "id": index} for index in range(number, N, 8))


def streamed_rows() -> Any:
    import datasets

    return datasets.IterableDataset.from_generator(shard_rows, gen_kwargs={"numbers": [*range(8)]})


@sick("duplicate_samples", lambda run: run.copies() == N)
def stream_not_split(folder: Path, rank: int) -> Loader:
    return stock(Stream(lambda: range(N)))


@sick("duplicate_samples", lambda run: run.copies() > 0, ranks=2, also=("missing_samples",))
def ranks_with_different_seeds(folder: Path, rank: int) -> Loader:
    return stock(table(), sampler=DistributedSampler(table(), 2, rank, seed=rank))


@sick("duplicate_samples", lambda run: run.copies() == N, ranks=2)
def datasets_not_split_by_node(folder: Path, rank: int) -> Loader:
    return stock(streamed_rows())


@sick("duplicate_samples", lambda run: run.copies() == N)
def webdataset_without_splitter(folder: Path, rank: int) -> Loader:
    return stock(shards(folder, workersplitter=None))


@sick("missing_samples", lambda run: len(set(run.ids())) == N // 2, ranks=2)
def sampler_sharded_twice(folder: Path, rank: int) -> Loader:
    class Resharded(DistributedSampler[int]):
        def __iter__(self) -> Iterator[int]:
            return iter(list(super().__iter__())[self.rank :: self.num_replicas])

        def __len__(self) -> int:
            return self.num_samples // self.num_replicas

    return stock(table(), sampler=Resharded(table(), 2, rank))


@sick("uneven_ranks", lambda run: not run.even(), ranks=2)
def files_of_unequal_length(folder: Path, rank: int) -> Loader:
    rows = [range(160), range(160, N)][rank]
    return stock(Stream(lambda: rows[worker().id :: worker().num_workers]))


@healthy(lambda run: run.covers(N) and run.even(), ranks=2)
def webdataset_split_by_node(folder: Path, rank: int) -> Loader:
    import webdataset

    return stock(shards(folder, nodesplitter=webdataset.split_by_node))


@healthy(lambda run: run.covers(N) and run.even(), ranks=2)
def datasets_split_by_node(folder: Path, rank: int) -> Loader:
    from datasets.distributed import split_dataset_by_node

    return stock(split_dataset_by_node(streamed_rows(), rank, 2))


@healthy(lambda run: run.copies() > 0 and run.reshuffled(), ranks=2)
def sampling_with_replacement(folder: Path, rank: int) -> Loader:
    return stock(table(), sampler=WeightedRandomSampler(range(1, N + 1), N // 2))


@healthy(lambda run: run.covers(100) and run.reshuffled())
def chosen_subset(folder: Path, rank: int) -> Loader:
    return stock(table(), sampler=SubsetRandomSampler(range(100)))


@healthy(lambda run: run.copies() == 2 and run.even(), ranks=3)
def padded_ranks(folder: Path, rank: int) -> Loader:
    data = Subset(table(), range(100))
    return stock(data, sampler=DistributedSampler(data, 3, rank))


@healthy(lambda run: run.covers(N) and len(set(run.inputs())) == 2)
def equal_samples(folder: Path, rank: int) -> Loader:
    masks = (torch.arange(N) % 10 == 0).float()[:, None].repeat(1, 64)
    return stock(TensorDataset(masks, torch.arange(N)), shuffle=True)


# Files and buffers


class Records(Dataset[Any]):
    """Seeks and reads in a file that was opened before the fork."""

    def __init__(self, folder: Path) -> None:
        np.arange(4096).repeat(8).tofile(folder / "records")
        self.file = (folder / "records").open("rb", buffering=0)

    def __len__(self) -> int:
        return 2048  # half of the file, so that a misplaced read still returns a record

    def __getitem__(self, index: int) -> Any:
        self.file.seek(64 * index)
        os.sched_yield()  # makes the race likely on a machine with few cores
        return np.frombuffer(self.file.read(64), np.int64).copy(), index


def misreads(run: Run) -> bool:
    return any((x[:, 0] != ids).any() for epoch in run.batches.values() for x, ids in epoch)


@sick("shared_file", misreads, epochs=3)
def file_opened_before_fork(folder: Path, rank: int) -> Loader:
    return stock(Records(folder), batch_size=64, shuffle=True)


class Hdf5(Dataset[Any]):
    """Opens its file before the fork, which is safe: HDF5 reads with `pread`."""

    def __init__(self, folder: Path) -> None:
        with h5py.File(folder / "images.h5", "w") as file:
            file["images"] = IMAGES
        self.images = h5py.File(folder / "images.h5")["images"]

    def __len__(self) -> int:
        return N

    def __getitem__(self, index: int) -> Any:
        return self.images[index], index


@healthy(lambda run: run.inputs() == [IMAGES[index].tobytes() for index in run.ids()])
def h5py_opened_before_fork(folder: Path, rank: int) -> Loader:
    return stock(Hdf5(folder), shuffle=True)


class Refilled(Dataset[Any]):
    def __init__(self, clone: bool) -> None:
        self.buffer, self.clone = torch.empty(8, 8), clone

    def __len__(self) -> int:
        return N

    def __getitem__(self, index: int) -> Any:
        self.buffer.copy_(torch.from_numpy(IMAGES[index]))
        return (self.buffer.clone() if self.clone else self.buffer), index


@sick("reused_buffer", lambda run: len(set(run.inputs())) == N // 8)
def refilled_tensor(folder: Path, rank: int) -> Loader:
    return stock(Refilled(clone=False), shuffle=True)


@healthy(lambda run: len(set(run.inputs())) == N)
def refilled_and_cloned(folder: Path, rank: int) -> Loader:
    return stock(Refilled(clone=True), shuffle=True)


# Memory


class Captions(Dataset[Any]):
    """Each sample reads ten captions. Reading a Python object writes its reference count."""

    def __init__(self, container: Callable[[list[bytes]], Any]) -> None:
        self.captions = container([b"%400d" % number for number in range(400_000)])

    def __len__(self) -> int:
        return len(self.captions) // 10

    def __getitem__(self, index: int) -> Any:
        return sum(map(len, self.captions[10 * index : 10 * index + 10])) + index, index


@sick("memory_growth", lambda run: run.growth() > 60, epochs=1)
def large_python_list(folder: Path, rank: int) -> Loader:
    return stock(Captions(list), batch_size=128, shuffle=True)


@healthy(lambda run: run.growth() < 20, epochs=1)
def large_numpy_array(folder: Path, rank: int) -> Loader:
    return stock(Captions(np.array), batch_size=128, shuffle=True)
