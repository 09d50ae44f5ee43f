"""Time and memory of the samplers, beside torch's."""

import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from statistics import median

import numpy as np
from torch.utils.data import DistributedSampler

from dlviz import DistributedSubsetSampler


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()  # it sees NumPy's arrays too
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    def first() -> int:
        return next(iter(DistributedSubsetSampler(range(10**9), 8, 0)))

    print(f"first of 10**9: {seconds(first) * 1e3:.1f} ms, {peak_bytes(first) / 1e6:.1f} MB")
    for label, start in ("below 2**31", 0), ("above", 2**31):
        indices = np.arange(start, start + 10**7)
        peak = peak_bytes(lambda: deque(DistributedSubsetSampler(indices, 8, 0), 0))  # noqa: B023
        print(f"array of indices {label}: {peak / len(indices):.1f} more bytes an index")
    everything = range(10**7)
    samplers = {
        "DistributedSampler": lambda: DistributedSampler(everything, 8, 0),  # type: ignore[arg-type]
        "ours, a range": lambda: DistributedSubsetSampler(everything, 8, 0),
        "ours, an array": lambda: DistributedSubsetSampler(indices, 8, 0),
    }
    built = [make() for make in samplers.values()]
    laps = []
    for epoch in range(5):
        for sampler in built:
            sampler.set_epoch(epoch)
        laps.append([seconds(lambda: deque(each, 0)) for each in built])  # noqa: B023
    medians = list(map(median, zip(*laps, strict=True)))
    for name, each in zip(samplers, medians, strict=True):
        print(f"one of 8 ranks, 10**7 indices, {name}: {each:.3f} s, {medians[0] / each:.1f} times")


if __name__ == "__main__":
    main()
