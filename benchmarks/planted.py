"""What a planted case of `accuracy.py` is, the back ends that it reads, and how it is run."""

import contextlib
import http.client
import inspect
import io
import math
import multiprocessing
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import dlviz
from dlviz._common.machine import usable_cores
from dlviz.bench.synthetic import compute

CORES = math.ceil(usable_cores())
FORK = multiprocessing.get_context("fork")


@dataclass
class Case:
    dataset: Any  # with several ranks, a list that has a dataset for each; the last is the slow one
    options: dict[str, Any]
    step_seconds: float = 0  # a negative step computes, and does not wait
    remedy: dict[str, Any] = field(default_factory=dict)  # these fields after the user's own fix
    ranks: int = 1
    busy: int = 0  # how many other processes compute meanwhile
    epochs: int = 2  # the last is timed


@dataclass
class Data:
    """Makes files in a temporary folder, and knows the port of the loopback server."""

    folder: Path
    port: int

    def jpegs(self, sides: Sequence[int]) -> list[Path]:
        for side in set(sides):
            if not (path := self.folder / f"{side}.jpg").exists():
                path.write_bytes(jpeg(side))
        return [self.folder / f"{side}.jpg" for side in sides]

    def shards(self, sizes: Sequence[int], side: int = 64) -> list[str]:
        folder, picture = tempfile.mkdtemp(dir=self.folder), jpeg(side)
        paths = [f"{folder}/{number}.tar" for number in range(len(sizes))]
        for path, size in zip(paths, sizes, strict=True):
            with tarfile.open(path, "w") as tar:
                for index in range(size):
                    member = tarfile.TarInfo(f"{index:05}.jpg")
                    member.size = len(picture)
                    tar.addfile(member, io.BytesIO(picture))
        return paths


@dataclass
class Planted:
    build: Callable[[Data], Case]
    cause: str
    marker: str = ""  # the slow line ends in a comment of "planted: " and this
    when_busy: Sequence[str] = ()  # causes that are also right beside busy processes
    also: Sequence[str] = ()  # causes that are also right on any machine
    needs: str = ""  # a package that the project does not depend on

    @property
    def name(self) -> str:
        return self.build.__name__

    @property
    def group(self) -> str:
        return self.build.__module__.removesuffix("_diagnosis")

    def line(self) -> tuple[str, int] | None:
        if not self.marker:
            return None
        path = Path(inspect.getfile(self.build))
        lines = enumerate(path.read_text().splitlines(), 1)
        (number,) = (n for n, text in lines if text.endswith(f"# planted: {self.marker}"))
        return path.name, number


PLANTED: list[Planted] = []
COMPUTES = ("cpu_contention",)  # also right, beside busy processes, where the planted work computes


def plant(*args: Any, **kwargs: Any) -> Callable[[Callable[[Data], Case]], None]:
    """Register the decorated function as a case. The arguments are those of `Planted`."""
    return lambda build: PLANTED.append(Planted(build, *args, **kwargs))


def loader(size: int | None, workers: int, **more: Any) -> dict[str, Any]:
    return {"batch_size": size, "num_workers": workers, "persistent_workers": workers > 0, **more}


def jpeg(side: int) -> bytes:
    coarse = np.random.default_rng(0).integers(0, 256, (side // 4, side // 4, 3), np.uint8)
    Image.fromarray(coarse).resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image))


class _Handler(BaseHTTPRequestHandler):
    """Answers /N with a small JPEG, after N milliseconds."""

    body = jpeg(32)

    def do_GET(self) -> None:
        time.sleep(float(self.path[1:]) / 1000)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.body)

    def log_message(self, *args: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # the default of 5 drops connections from many workers


def connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


@contextlib.contextmanager
def _running(
    target: Callable[..., object], calls: Sequence[tuple[Any, ...]]
) -> Iterator[list[Any]]:
    processes = []
    try:
        for args in calls:
            process = FORK.Process(target=target, args=args)
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def serving() -> Iterator[int]:
    with _Server(("127.0.0.1", 0), _Handler) as server, _running(server.serve_forever, [()]):
        yield server.server_port


def _spin(parent: int) -> None:
    while os.getppid() == parent:
        sum(range(100_000))


def _train(case: Case, dataset: Any, synchronise: Callable[[], object]) -> dlviz.Timeline:
    options = dict(case.options)
    kind: Any = dlviz.UnorderedLoader if options.pop("loader", None) == "dlviz" else DataLoader
    if not options["num_workers"]:
        options |= {"persistent_workers": False, "prefetch_factor": None}
    traced = dlviz.trace(kind(dataset, **options))
    for _ in range(case.epochs):
        for _ in traced:
            if step := case.step_seconds:
                time.sleep(step) if step > 0 else compute(-step)
            synchronise()
    return traced.timeline


def _train_rank(case: Case, rank: int, barrier: Any, folder: str) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(case.ranks))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(case.ranks))
    _train(case, case.dataset[rank], barrier.wait).save(f"{folder}/{rank}.json")


def run(case: Case) -> dict[int, dlviz.Timeline]:
    """Train on a case, and return the timeline of each rank."""
    with _running(_spin, [(os.getpid(),)] * case.busy):
        if case.ranks == 1:
            return {0: _train(case, case.dataset, lambda: None)}
        barrier, ranks = FORK.Barrier(case.ranks, timeout=30), range(case.ranks)
        with tempfile.TemporaryDirectory() as folder:
            with _running(_train_rank, [(case, n, barrier, folder) for n in ranks]) as processes:
                for process in processes:
                    process.join()
            return {n: dlviz.Timeline.load(f"{folder}/{n}.json") for n in ranks}
