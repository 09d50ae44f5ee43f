"""`diagnose` and `simulate` against real runs. Name diagnoses or predictions to run one."""

import math
import random
import re
import sys
import time
import warnings
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, TensorDataset

import dlviz
from dlviz._common.machine import usable_cores
from dlviz.bench import photos
from dlviz.bench.synthetic import Computing, Ready, Waiting, compute, slow_start

CORES = math.ceil(usable_cores())


class Case(NamedTuple):
    cause: str
    dataset: Any
    options: dict[str, Any]
    step_seconds: float = 0
    cheaper: Any = None  # the dataset after the user's own work, where that is the advice


def tail(count: int, every: int, slow: float, typical: float) -> list[float]:
    return random.Random(0).sample([typical if n % every else slow for n in range(count)], count)


def loader(size: int, workers: int, **more: Any) -> dict[str, Any]:
    return {"batch_size": size, "num_workers": workers, "persistent_workers": workers > 0, **more}


def jpegs(side: int, small_only: bool) -> photos.Photos:
    names = photos.find_photos(folder := photos.photo_folder())
    return photos.Photos(folder, [n for n in names if int(n[:3]) % 50 != 7 or not small_only], side)


def cases() -> list[Case]:
    rows = TensorDataset(torch.rand(100_000, 32), torch.rand(100_000))
    fresh = {"persistent_workers": False}
    ours = {"kind": dlviz.UnorderedLoader}
    return [
        Case("slow_samples", Waiting(tail(1000, 10, 0.05, 0)), loader(4, 4)),
        Case("slow_samples", Waiting(tail(1600, 100, 0.5, 0.002)), loader(16, 8), 0.01),
        Case("slow_samples", Waiting(tail(600, 30, 0.15, 0.001)), loader(2, 3), 0.002),
        Case("slow_samples", Waiting(tail(800, 50, 0.3, 0.003), 7), loader(8, 6), 0.005),
        Case("too_few_workers", Waiting([0.01] * 200), loader(4, 0), 0.005),
        Case("too_few_workers", Waiting([0.02] * 256), loader(8, 2), 0.02),
        Case("too_few_workers", Waiting(tail(400, 2, 0.015, 0.01)), loader(4, 3, **ours), 0.004),
        Case("too_few_workers", Computing([0.005] * 300), loader(8, 1)),
        Case(
            "costly_samples",
            Computing([0.01] * 160 * CORES),
            loader(8, CORES),
            0.005,
            Computing([0.005] * 160 * CORES),
        ),
        Case(
            "costly_samples",
            Computing([0.004] * 320 * CORES),
            loader(8, 2 * CORES, **ours),
            0,
            Computing([0.002] * 320 * CORES),
        ),
        Case("costly_samples", jpegs(768, True), loader(2, CORES), 0, jpegs(384, True)),
        Case("per_sample_overhead", rows, loader(256, 0)),
        Case("per_sample_overhead", rows, loader(1024, 2), 0.001),
        Case("batch_transfer", Ready(1000, 3, 224, 224), loader(32, 2)),
        Case("batch_transfer", Ready(200, 3, 512, 512), loader(4, 1), 0.002),
        Case(
            "worker_startup",
            Waiting([0.002] * 200),
            loader(4, 2, worker_init_fn=slow_start(0.6), **fresh),
            0.004,
        ),
        Case(
            "worker_startup",
            Waiting([0.001] * 128),
            loader(8, 2, multiprocessing_context="spawn", **fresh),
        ),
        Case("training_step", Waiting([0.002] * 200), loader(8, 2), 0.05),
        Case("training_step", Waiting(tail(400, 40, 0.04, 0.001)), loader(8, 4, **ours), 0.03),
        Case("training_step", jpegs(96, True), loader(8, 1), -0.06),
    ]


def run(dataset: Any, options: dict[str, Any], step_seconds: float) -> dlviz.Timeline:
    """Trace two epochs. A negative step computes, and does not wait."""
    options = dict(options)
    traced = dlviz.trace(options.pop("kind", DataLoader)(dataset, **options))
    for _ in range(2):
        for _ in traced:
            if step_seconds:
                time.sleep(step_seconds) if step_seconds > 0 else compute(-step_seconds)
    return traced.timeline


def follow(case: Case, fix: str) -> tuple[Any, dict[str, Any]] | None:
    """Do what the words of a fix say."""
    if "BatchIndexed" in fix:
        return dlviz.BatchIndexed(case.dataset), case.options
    if "UnorderedLoader" in fix:
        return case.dataset, case.options | {"kind": dlviz.UnorderedLoader}
    if said := re.search(r"[Pp]ass (\w+)=(\w+)", fix):
        value = int(said[2]) if said[2].isdigit() else said[2] == "True"
        return case.dataset, case.options | {said[1]: value}
    return (case.cheaper, case.options) if case.cheaper and "cheaper" in fix else None


def diagnoses() -> None:
    named = helped = advised = 0
    for case in (everything := cases()):
        before = run(case.dataset, case.options, case.step_seconds)
        first = dlviz.diagnose(before).findings[0]
        named += first.cause == case.cause
        line = f"{case.cause:20} named {first.cause:20}"
        if first.cause != "training_step":
            advised += 1
            if changed := follow(case, first.fix):
                after = run(*changed, case.step_seconds)
                gain = before.epoch(-1).duration / after.epoch(-1).duration
                helped += gain > 1.05
                line += f" predicted {first.gain:4.1f}, gained {gain:4.1f}: {first.fix[:60]}"
        print(line, flush=True)
    print(f"named {named} of {len(everything)}; the advice helped in {helped} of {advised}")


def misses(dataset: Any, options: dict[str, Any], changes: list[dict[str, Any]]) -> list[float]:
    """Predict each change from one run, and return by how much a real run's later epoch differs."""
    measured, found = run(dataset, options, 0.003), []
    for change in changes:
        real = options | change
        if real.pop("loader", None):
            real["kind"] = dlviz.UnorderedLoader
        truth = run(dataset, real, 0.003 * real["batch_size"] / options["batch_size"])
        predicted = dlviz.simulate(measured, **change)
        found.append(predicted.epoch(-1).duration / truth.epoch(-1).duration - 1)
    return found


def predictions() -> None:
    changes: list[dict[str, Any]] = [
        {},
        {"num_workers": 1},
        {"num_workers": 6},
        {"batch_size": 16},
        {"prefetch_factor": 8},
        {"in_order": False},
        {"loader": "dlviz", "in_order": False},
        {"loader": "dlviz", "in_order": True},
    ]
    kinds: dict[str, list[Any]] = {
        "wait": [Waiting(tail(600, 10, 0.04, 0)), Waiting(tail(480, 60, 0.25, 0.002))],
        "compute": [Computing(tail(480, 60, 0.1, 0.003)), jpegs(224, False)],
    }
    for kind, datasets in kinds.items():
        errors = []
        for dataset in datasets:
            options = loader(4, 3 if kind == "wait" else 2)
            laps = [misses(dataset, options, changes) for _ in range(3)]
            for change, each in zip(changes, zip(*laps, strict=True), strict=True):
                errors.append(median(each))
                print(f"{kind:8}{type(dataset).__name__:10}{errors[-1]:+6.1%} {change}", flush=True)
        sizes = list(map(abs, errors))
        print(f"samples {kind}: median error {median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    for part in diagnoses, predictions:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
