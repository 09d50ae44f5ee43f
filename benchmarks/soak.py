"""UnorderedLoader under long abuse. It stops at the first wrong batch, or after ten minutes."""

import contextlib
import faulthandler
import io
import multiprocessing
import random
import sys
import threading
import time
import warnings
from typing import Any

import numpy as np
import psutil
import torch

from dlviz import UnorderedLoader

MB = 10**6
ME = psutil.Process()
CHANCE = random.Random()  # a thread that drew from the global one would change the reference


class Noisy:
    """Random samples of 64 kB, a few of them slow, so that they start early and travel apart."""

    def __init__(self, length: int, seconds: float) -> None:
        self.length, self.seconds = length, seconds
        self.loads = multiprocessing.RawArray("b", length)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.seconds * (1 if index % 40 else 15))
        self.loads[index] = 1
        return torch.rand(16_000) + random.random() + np.random.rand()


def make(workers: int, seconds: float = 0.001, length: int = 320, **options: Any) -> Any:
    generator = torch.Generator().manual_seed(0)
    options = {"persistent_workers": workers > 0, "generator": generator, **options}
    return UnorderedLoader(Noisy(length, seconds), 8, True, num_workers=workers, **options)


def digest(pair: tuple[list[int], torch.Tensor]) -> tuple[tuple[int, ...], int]:
    return tuple(pair[0]), hash(pair[1].numpy().tobytes())


def kills(count: int) -> None:
    loader, reference, killed = make(4), make(0, 0), set[int]()

    def kill() -> None:
        while len(killed) < count:
            time.sleep(CHANCE.uniform(0, 0.2))
            with contextlib.suppress(psutil.Error, IndexError):
                victim = CHANCE.choice(ME.children())
                if victim.name() == ME.name() and "resource_tracker" not in str(victim.cmdline()):
                    victim.kill()
                    killed.add(victim.pid)

    (killer := threading.Thread(target=kill, daemon=True)).start()
    batches = 0
    while killer.is_alive():
        found = sorted(map(digest, loader.with_indices()))
        assert found == sorted(map(digest, reference.with_indices()))
        batches += len(found)
    loader.close()
    print(f"{len(killed)} kills: none of {batches:,} batches lost, repeated or changed")


def resumes(count: int) -> None:
    reference, found, batches = make(0, 0), [], 0
    state = make(0).state_dict()
    for _ in range(count):
        loader, file = make(CHANCE.randint(1, 4)), io.BytesIO()
        torch.save(state, file)
        loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for pair in loader.with_indices():
            found.append(digest(pair))
            if CHANCE.random() < 0.1:
                break
        state = loader.state_dict()
        loader.close()
        if len(found) >= len(loader):
            assert sorted(found) == sorted(map(digest, reference.with_indices()))
            batches, found = batches + len(found), []
    print(f"{count} resumes: none of {batches:,} batches lost, repeated or changed")


def epochs(count: int, persistent: bool) -> None:
    loader, readings = make(2, 0, persistent_workers=persistent), []
    for epoch in range(1, count + 1):
        for _ in loader:
            pass
        if epoch in (count // 10, count):
            family = [ME, *ME.children()]
            memory = sum(each.memory_full_info().pss for each in family) / MB
            descriptors = sum(each.num_fds() for each in family)
            readings.append(f"epoch {epoch}: {memory:.0f} MB, {descriptors} descriptors")
    loader.close()
    print(f"persistent_workers={persistent}:", "; ".join(readings))


def slow_loop() -> None:
    budget, workers, size = 8 * MB, 4, 8 * 64_000
    loader, most = make(workers, 0, 4000, prefetch_bytes=budget), 0
    start = time.perf_counter()
    pace = sum(1 for _ in loader) and (time.perf_counter() - start) / len(loader)
    loader.dataset.loads[:] = [0] * len(loader.dataset)
    for taken, _ in zip(range(1, 101), loader, strict=False):
        time.sleep(100 * pace)
        most = max(most, sum(loader.dataset.loads) * size // 8 - taken * size)
    loader.close()
    print(
        f"a loop 100 times slower: at most {most / MB:.1f} MB ahead, with prefetch_bytes of "
        f"{budget / MB:.0f} MB and {workers * size / MB:.1f} MB for one batch a worker"
    )
    assert most <= budget + workers * size


if __name__ == "__main__":
    faulthandler.dump_traceback_later(600, exit=True, file=sys.stderr)
    warnings.filterwarnings("ignore", "Worker|This DataLoader will create")
    torch.set_num_threads(1)
    kills(200)
    resumes(100)
    epochs(200, persistent=True)
    epochs(200, persistent=False)
    slow_loop()
