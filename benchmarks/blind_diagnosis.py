"""Planted cases written without sight of the rules of `diagnose`. Never tune a rule on these."""

import gzip
import hashlib
import io
import json
import random
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image
from planted import COMPUTES, CORES, Case, Data, connect, loader, plant, to_tensor
from scipy import ndimage, signal
from torch.utils.data import IterableDataset, get_worker_info

import dlviz


@dataclass
class Indexed:
    length: int
    load: Callable[[Any], Any]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.load(index)


def get(port: int, milliseconds: float) -> bytes:
    with connect(port) as connection:
        connection.request("GET", f"/{milliseconds}")
        response = connection.getresponse()  # planted: response
        return response.read()


@plant("slow_samples", "backoff")
def retries_with_backoff(data: Data) -> Case:
    """An object store throttles a few requests, and the client waits before it asks again."""
    throttled = set(random.Random(1).sample(range(192), 6))

    def store(backoff: float) -> Indexed:
        def load(index: int) -> torch.Tensor:
            body = get(data.port, 0)
            if index in throttled:
                time.sleep(backoff)  # planted: backoff
                body = get(data.port, 0)
            return to_tensor(Image.open(io.BytesIO(body)))

        return Indexed(192, load)

    return Case(store(0.18), loader(6, 3), 0.012, {"dataset": store(0)})


@plant("slow_samples", "resample", COMPUTES)
def long_recordings(data: Data) -> Case:
    """Each recording is resampled whole before it is cropped, and a few are very long."""
    generator = np.random.default_rng(0)
    for name, length in ("short", 12_000), ("long", 4_000_000):
        np.save(data.folder / f"{name}.npy", generator.random(length, np.float32))
    long = set(random.Random(2).sample(range(200), 6))

    def recordings(limit: int | None) -> Indexed:
        def load(index: int) -> np.ndarray:
            wave = np.load(data.folder / ("long.npy" if index in long else "short.npy"), "r")
            wave = signal.resample_poly(wave[:limit], 2, 3)  # planted: resample
            return wave[:4000].copy()

        return Indexed(200, load)

    return Case(recordings(None), loader(4, 2), 0.007, {"dataset": recordings(12_000)})


@plant("too_few_workers", "response")
def views_from_a_server(data: Data) -> Case:
    """Three requests for each sample, one after the other, under `UnorderedLoader`."""

    def load(index: int) -> torch.Tensor:
        bodies = [get(data.port, 4 + (index + view) % 5) for view in range(3)]
        return torch.stack([to_tensor(Image.open(io.BytesIO(body))) for body in bodies])

    return Case(Indexed(72, load), loader(3, 2, loader="dlviz", shuffle=True), 0.008)


@plant("costly_samples", "rotate", COMPUTES)
def rotated_volumes(data: Data) -> Case:
    """Scans in an HDF5 file, each rotated with spline interpolation."""
    with h5py.File(path := data.folder / "scans.h5", "w") as file:
        file["scans"] = np.random.default_rng(0).random((8, 48, 48, 32), np.float32)

    def scans(order: int) -> Indexed:
        def load(index: int) -> np.ndarray:
            with h5py.File(path) as file:
                scan = file["scans"][index % 8]
            scan = ndimage.rotate(scan, 5 + index, reshape=False, order=order)  # planted: rotate
            return (scan[::2, ::2, ::2] - scan.mean()) / scan.std()

        return Indexed(40 * CORES, load)

    return Case(scans(3), loader(2, CORES, shuffle=True), 0.003, {"dataset": scans(1)})


@plant("per_sample_overhead", "row", COMPUTES)
def hdf5_row_by_row(data: Data) -> Case:
    """Small rows of an HDF5 table, with a call to the library for each."""
    with h5py.File(path := data.folder / "clicks.h5", "w") as file:
        file["clicks"] = np.zeros(4096, [("user", "i8"), ("features", "f4", 12)])
    opened: list[Any] = []  # filled in the worker

    def load(index: Any) -> np.ndarray:
        if not opened:
            opened.append(h5py.File(path)["clicks"])
        return opened[0][index, "features"]  # planted: row

    rows = Indexed(4096, load)
    return Case(rows, loader(256, 1), 0.002, {"dataset": dlviz.BatchIndexed(rows)})


@plant("batch_transfer", when_busy=COMPUTES)
def many_small_tensors(data: Data) -> Case:
    """Detection targets stay a list of dicts, so each batch crosses as many separate tensors."""

    def load(index: int) -> dict[str, torch.Tensor]:
        count = 1 + index % 7
        shapes = {"boxes": (count, 4), "labels": (count,), "area": (count,), "crowd": (count,)}
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    def concatenate(targets: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return {name: torch.cat([each[name] for each in targets]) for name in targets[0]}

    remedy = {"options": loader(16, 2, collate_fn=concatenate)}
    return Case(Indexed(256, load), loader(16, 2, collate_fn=list), 0.005, remedy)


@plant("worker_startup", when_busy=COMPUTES)
def index_built_by_workers(data: Data) -> Case:
    """Each worker reads a large manifest into SQLite when it starts, in every epoch."""
    manifest = data.folder / "manifest.csv"
    names = [f"images/{n:08}.jpg" for n in range(80_000)]
    pd.DataFrame({"name": names, "label": np.arange(len(names)) % 10}).to_csv(manifest)
    databases: list[sqlite3.Connection] = []

    def build_index(worker: int) -> None:
        databases.append(sqlite3.connect(":memory:"))
        pd.read_csv(manifest).to_sql("files", databases[0])

    def load(index: int) -> int:
        query = "SELECT label FROM files WHERE rowid = ?"
        with closing(databases[0].execute(query, (index + 1,))) as rows:
            return rows.fetchone()[0]

    options = loader(8, 2, worker_init_fn=build_index, persistent_workers=False)
    return Case(Indexed(160, load), options, 0.008)


@dataclass
class Documents(IterableDataset[torch.Tensor]):
    """Files of JSON lines, dealt out to the workers. Each line names a picture on a server."""

    paths: list[Path]
    port: int

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            with gzip.open(path, "rt") as lines:
                for line in lines:
                    body = get(self.port, json.loads(line)["picture"])
                    yield to_tensor(Image.open(io.BytesIO(body)))


@plant("uneven_shards", "response")
def fewer_files_than_workers(data: Data) -> Case:
    """Two files for six workers, so four of them get nothing."""

    def documents(count: int) -> Documents:
        paths = [data.folder / f"{number}-of-{count}.jsonl.gz" for number in range(count)]
        for path in paths:
            path.write_bytes(gzip.compress(b'{"picture": 10}\n' * (120 // count)))
        return Documents(paths, data.port)

    return Case(documents(2), loader(4, 6), 0.004, {"dataset": documents(6)})


@plant("slow_rank", "checksum")
def rank_with_cold_cache(data: Data) -> Case:
    """One of three ranks has no record of verified files, and checks an archive for each sample."""
    archive, (picture,) = bytes(4_000_000), data.jpegs([48])

    def pictures(verified: bool) -> Indexed:
        def load(index: int) -> torch.Tensor:
            if not verified:
                hashlib.sha512(archive).digest()  # planted: checksum
            return to_tensor(Image.open(picture))

        return Indexed(80, load)

    warm, cold = pictures(True), pictures(False)
    return Case([warm, warm, cold], loader(4, 1), 0.012, {"dataset": [warm] * 3}, ranks=3)


@plant("training_step")
def hidden_slow_samples(data: Data) -> Case:
    """Some requests take ten times as long as most, but prefetching hides them behind the step."""

    def load(index: int) -> torch.Tensor:
        return to_tensor(Image.open(io.BytesIO(get(data.port, 3 if index % 19 != 18 else 45))))

    return Case(Indexed(96, load), loader(4, 4), 0.035)
