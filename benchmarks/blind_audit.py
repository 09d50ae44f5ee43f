"""Cases written without sight of the rules of `audit`. Never tune a rule on these."""

import io
import json
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from PIL import Image
from planted_bugs import Case, Loader, Run, plant
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
    get_worker_info,
)

from dlviz import UnorderedLoader

CASES: list[Case] = []
sick = partial(plant, CASES)
healthy = partial(plant, CASES, None)
N = 240
PIXELS = np.random.default_rng(1).integers(0, 256, (N, 24, 24, 3), dtype=np.uint8)


class Photos(Dataset[Any]):
    def __init__(self, folder: Path, *transforms: Callable[[Any], Any]) -> None:
        self.paths = [folder / f"{index}.jpg" for index in range(N)]
        self.transforms = transforms
        for path, pixels in zip(self.paths, PIXELS, strict=True):
            Image.fromarray(pixels).save(path)

    def __len__(self) -> int:
        return N

    def __getitem__(self, index: int) -> Any:
        sample = {"image": torch.tensor(np.array(Image.open(self.paths[index]))), "id": index}
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Jitter(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(7)

    def forward(self, sample: Any) -> Any:
        gain = torch.rand(3, generator=self.generator)
        return {**sample, "image": sample["image"] * gain, "gain": gain}


def fresh_gains(run: Run) -> bool:
    gains = [batch["gain"][0].tobytes() for epoch in run.batches.values() for batch in epoch]
    return len(set(gains)) == len(gains)


def corpus(folder: Path, files: int) -> list[str]:
    paths = [folder / f"{number}.jsonl" for number in range(files)]
    for number, path in enumerate(paths):
        rows = ({"id": index, "text": f"review {index}"} for index in range(number, N, files))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(map(str, paths))


def read_rows(paths: list[str]) -> Iterator[Any]:
    for path in paths:
        with open(path) as lines:
            yield from map(json.loads, lines)


@dataclass
class Reviews(IterableDataset[Any]):
    """Splits its files among workers only, and shuffles them."""

    paths: list[str]

    def __iter__(self) -> Iterator[Any]:
        info: Any = get_worker_info()
        rows = list(read_rows(self.paths[info.id :: info.num_workers]))
        random.shuffle(rows)
        return iter(rows)


@sick("same_order", lambda run: not run.reshuffled(), ranks=2, epochs=3)
def blind_sick_1(folder: Path, rank: int) -> Loader:
    """The loop looks for `set_epoch` on `loader.sampler`, but it is inside the batch sampler."""
    photos = Photos(folder)
    batches = BatchSampler(DistributedSampler(photos, 2, rank), 12, drop_last=True)
    return DataLoader(photos, batch_sampler=batches, num_workers=2, persistent_workers=True)


@sick("repeated_randomness", lambda run: not fresh_gains(run))
def blind_sick_2(folder: Path, rank: int) -> Loader:
    """A nested torch generator is reseeded by worker id alone, so each epoch repeats it."""
    jitter = Jitter()
    photos = Photos(folder, torch.nn.Sequential(jitter))
    data: Any = ConcatDataset([Subset(photos, range(100)), Subset(photos, range(100, N))])

    def reseed(worker_id: int) -> None:
        jitter.generator.manual_seed(42 + worker_id)

    return DataLoader(data, 12, shuffle=True, num_workers=2, worker_init_fn=reseed)


@sick("duplicate_samples", lambda run: run.copies() == N, ranks=2)
def blind_sick_3(folder: Path, rank: int) -> Loader:
    """Each rank reads all the text, in an order of its own."""
    return DataLoader(Reviews(corpus(folder, 4)), 12, num_workers=2)


@sick("uneven_ranks", lambda run: not run.even(), ranks=2)
def blind_sick_4(folder: Path, rank: int) -> Loader:
    """A `datasets` stream is filtered after it was split among ranks."""
    import datasets
    from datasets.distributed import split_dataset_by_node

    rows = datasets.IterableDataset.from_generator(
        read_rows, gen_kwargs={"paths": corpus(folder, 4)}
    )
    kept = split_dataset_by_node(rows, rank, 2).filter(lambda row: row["id"] % 4 or row["id"] > 150)
    return DataLoader(kept, 8, num_workers=2)


def misreads(run: Run) -> bool:
    return any((x != ids).any() for epoch in run.batches.values() for x, ids in epoch)


class Archive:
    """Finds a record by its offset, reads its header, and then reads its body."""

    def __init__(self, path: Path, positional: bool) -> None:
        path.write_bytes(b"".join(b"%16d" % index * 2 for index in range(2 * N)))
        self.descriptor, self.positional = os.open(path, os.O_RDONLY), positional
        self.owner = io.FileIO(self.descriptor)  # closes it

    def read(self, index: int) -> int:
        if self.positional:
            return int(os.pread(self.descriptor, 16, 32 * index + 16))
        self.owner.seek(32 * index)
        self.owner.read(16)
        time.sleep(0.0005)  # a network disk
        return int(self.owner.read(16))


@dataclass
class Packed(Dataset[Any]):
    archives: dict[str, Archive]

    def __len__(self) -> int:
        return N

    def __getitem__(self, index: int) -> Any:
        return self.archives["train"].read(index), index


@sick("shared_file", misreads)
def blind_sick_5(folder: Path, rank: int) -> Loader:
    data = Packed({"train": Archive(folder / "train.rec", positional=False)})
    return UnorderedLoader(data, 12, shuffle=True, num_workers=2)


class Volumes(Dataset[Any]):
    """Reads into one array with h5py, and returns a new view of it."""

    def __init__(self, folder: Path) -> None:
        self.path, self.scratch = folder / "volumes.h5", np.empty_like(PIXELS[0])
        with h5py.File(self.path, "w") as file:
            file.create_dataset("volumes", data=PIXELS, compression="gzip")

    def __len__(self) -> int:
        return N

    def __getitem__(self, index: int) -> Any:
        with h5py.File(self.path) as file:
            file["volumes"].read_direct(self.scratch, np.s_[index])
        return {"id": index, "image": torch.from_numpy(self.scratch).permute(2, 0, 1)}


@sick("reused_buffer", lambda run: len(set(run.inputs())) == N // 12)
def blind_sick_6(folder: Path, rank: int) -> Loader:
    return DataLoader(Volumes(folder), 12, shuffle=True)


class Clips(Dataset[Any]):
    """Keeps decoded audio in a cache, whose key includes a random offset."""

    def __init__(self, cache_size: int | None) -> None:
        self.decode = lru_cache(cache_size)(self._decode)

    def _decode(self, index: int, offset: float) -> Any:
        return np.sin(np.arange(32_000, dtype=np.float32) * index + offset)

    def __len__(self) -> int:
        return 2400

    def __getitem__(self, index: int) -> Any:
        return self.decode(index, random.random())[::500].copy(), index


@sick("memory_growth", lambda run: run.growth() > 200)
def blind_sick_7(folder: Path, rank: int) -> Loader:
    return DataLoader(Clips(None), 16, shuffle=True, num_workers=2, persistent_workers=True)


@healthy(lambda run: run.growth() < 25)
def blind_healthy_1(folder: Path, rank: int) -> Loader:
    """A bounded cache fills, and then stays the same size."""
    return UnorderedLoader(Clips(64), 16, shuffle=True, num_workers=2, persistent_workers=True)


@healthy(lambda run: not misreads(run))
def blind_healthy_2(folder: Path, rank: int) -> Loader:
    """The file is opened before the fork, but its offset is never used."""
    data = Packed({"train": Archive(folder / "train.rec", positional=True)})
    return DataLoader(data, 12, shuffle=True, num_workers=2)


@healthy(fresh_gains, epochs=3)
def blind_healthy_3(folder: Path, rank: int) -> Loader:
    """Seeding by worker id is enough when the workers persist."""
    jitter = Jitter()

    def reseed(worker_id: int) -> None:
        jitter.generator.manual_seed(42 + worker_id)

    return DataLoader(
        Photos(folder, jitter), 12, num_workers=2, worker_init_fn=reseed, persistent_workers=True
    )


@healthy(lambda run: run.covers(N) and run.reshuffled())
def blind_healthy_4(folder: Path, rank: int) -> Loader:
    """A `datasets` stream with a shuffle buffer."""
    import datasets

    rows = datasets.IterableDataset.from_generator(
        read_rows, gen_kwargs={"paths": corpus(folder, 6)}
    )
    return DataLoader(rows.shuffle(seed=3, buffer_size=32), 12, num_workers=2)


class SharedShuffle(IterableDataset[Any]):
    """Every worker draws the same permutation on purpose, and takes its own part of it."""

    def __init__(self) -> None:
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self.rng = np.random.default_rng(epoch)

    def __iter__(self) -> Iterator[Any]:
        info: Any = get_worker_info()
        for index in self.rng.permutation(N)[info.id :: info.num_workers]:
            yield PIXELS[index], index


@healthy(lambda run: run.covers(N) and run.reshuffled())
def blind_healthy_5(folder: Path, rank: int) -> Loader:
    return DataLoader(SharedShuffle(), 12, num_workers=2)


@healthy(lambda run: run.covers(N) and len(set(run.inputs())) == N)
def blind_healthy_6(folder: Path, rank: int) -> Loader:
    """Every sample holds the same constant mask, and a generator once chose the split."""
    mask = torch.ones(24, 24)
    photos: Any = Photos(folder, lambda sample: {**sample, "mask": mask})
    photos.rng = np.random.RandomState(0)
    data = Subset(photos, photos.rng.permutation(N).tolist())
    return UnorderedLoader(data, 12, shuffle=True, num_workers=2, collate_fn=default_collate)


@healthy(lambda run: run.even() and not run.copies() and len(run.ids()) == 224, ranks=2)
def blind_healthy_7(folder: Path, rank: int) -> Loader:
    """The sampler and the loader each drop a remainder."""
    data = Subset(Photos(folder), range(N - 1))
    sampler: Any = DistributedSampler(data, 2, rank, drop_last=True)
    return DataLoader(data, 16, sampler=sampler, num_workers=2, drop_last=True)
