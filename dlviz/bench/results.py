"""Benchmark results: their file, and their summary."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import platform
import re
import sys
import time
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._common import machine
from .._common.checks import check_fields
from .._common.text import plural, printable
from . import devices

if TYPE_CHECKING:
    from .plan import Plan
    from .trial import WorkloadInfo

FORMAT, VERSION = "dlviz benchmark", 1
PACKAGES = "dlviz-torch", "numpy", "pillow", "torchdata", "spdl"
MAX_BYTES = 2**24  # in a file, which is about 50,000 runs

# What each part of a file must hold, in the form that `check_fields` takes
TEXT, PART, NONE = ([str],), ([dict],), type(None)
COUNT, POSITIVE = ([int], 0, 1e18), ([int], 1, 1e18)
SECONDS, BYTES = ([float, int], 0, 1e9), ([int, float, NONE], 0, 1e18)
FILE: dict[str, Any] = {"date": TEXT, "runs": ([list],), "complete": ([bool],)} | dict.fromkeys(
    ["machine", "versions", "parameters", "limits"], PART
)
MACHINE = {"device": TEXT, "cores": ([float, int], 0.001, 2**16)} | dict.fromkeys(
    ["memory_bytes", "shared_memory_bytes"], ([int, float, NONE], 0, math.inf)
)
PARAMETERS = {"workload": TEXT, "samples": COUNT, "batch_size": POSITIVE, "repeats": POSITIVE}
RUN = {"loader": TEXT, "workers": COUNT, "round": COUNT}
TIMED = {"first": PART, "later": PART, "peak_bytes": BYTES, "device_bytes": BYTES}
LIMIT = dict.fromkeys(["steps", "copies", "loading"], SECONDS)  # optional, in a run
EPOCH = {"seconds": ([float, int], 1e-9, 1e9), "waiting": SECONDS, "busy": SECONDS}


class Row(NamedTuple):
    """One line of the summary: medians over the timed runs. Only `first` is of epoch 0."""

    loader: str
    workers: int
    first: float
    later: float
    fastest: float
    slowest: float
    samples_per_second: float
    waiting: float  # a share of the epoch
    device_busy: float  # likewise
    peak_bytes: int | None
    device_bytes: int | None


@dataclass(repr=False)
class Results:
    """A benchmark's runs, with the machine, versions and parameters that gave them."""

    date: str
    machine: dict[str, Any]
    versions: dict[str, str]
    parameters: dict[str, Any]
    limits: dict[str, float | None]  # the shortest possible epoch, by number of workers
    runs: list[dict[str, Any]] = field(default_factory=list)  # round 0 is the warm-up
    complete: bool = False

    def __post_init__(self) -> None:
        self.file_name = ""  # that it was loaded from, which is not stored

    @classmethod
    def begin(cls, plan: Plan, info: WorkloadInfo) -> Results:
        hardware = {
            "device": info.device,
            "processor": devices.processor(),
            "cores": machine.usable_cores(),
            "memory_bytes": machine.memory_bytes(),
            "shared_memory_bytes": machine.shared_bytes(),
            "system": f"{platform.system()} {platform.machine()}",
        }
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        for name in PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        parameters = dataclasses.asdict(plan) | {
            "workers": list(info.limits),
            "batch_size": info.batch_size,
            "samples": info.samples,
        }
        del parameters["loaders_are_named"], parameters["output"], parameters["sweeps_workers"]
        limits: dict[str, float | None] = {
            str(workers): max(parts) for workers, parts in info.limits.items()
        }
        return cls(time.strftime("%Y-%m-%d"), hardware, versions, parameters, limits)

    def save(self, output: str | None, *, is_first: bool = False) -> None:
        """Write the file whole or not at all. An earlier file of that name is moved aside."""
        if output is None:
            return
        path = Path(output)
        text = json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)})
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_first and path.exists():
                names = (Path(f"{path}.{number}") for number in itertools.count(1))
                aside = path.rename(next(name for name in names if not name.exists()))
                print(f"The earlier {path.name} is now {aside.name}.", file=sys.stderr)
            partial = path.with_name(f".{path.name}.{os.getpid()}.part")
            partial.write_text(text + "\n")
            partial.replace(path)
        except OSError as error:
            raise RuntimeError(f"output cannot be written: {error}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Results:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(
                f"{path} is too large for benchmark results: over {MAX_BYTES:,} bytes."
            )
        try:
            whole = json.loads(data)
            kind, version = whole.pop("format"), whole.pop("version", None)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            kind = None
        if kind != FORMAT:
            raise ValueError(f"{path} is damaged, or holds no dlviz benchmark results.")
        if type(version) is int and version > VERSION:
            raise ValueError(f"{path} has format version {version}. Upgrade dlviz to read it.")
        try:
            check_fields({"version": version}, {"version": ([int], 1, VERSION)})
            _check(whole)
            results = cls(**whole)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}. Copy it again, or rerun.") from None
        results.file_name = Path(path).name
        return results

    @staticmethod
    def find(folder: str | os.PathLike[str]) -> list[Path]:
        """List a folder's JSON files, with those that `save` moved aside, such as run.json.1."""
        paths = Path(folder).expanduser().iterdir()
        return sorted(p for p in paths if re.fullmatch(r"[^.].*\.json(\.\d+)?", p.name, re.I))

    @property
    def title(self) -> str:
        cores = self.machine["cores"]
        return printable(
            f"{self.parameters['workload']} on {self.machine['device']}, "
            f"{cores:g} core{'s' * (cores != 1)}"
        )

    def rows(self) -> list[Row]:
        """Return a row for each loader and number of workers that has timed runs, and no error."""
        cells: dict[tuple[int, str], list[dict[str, Any]]] = {}
        for run in self.runs:
            cells.setdefault((run["workers"], run["loader"]), []).append(run)
        rows = []
        for (workers, loader), (warm_up, *timed) in cells.items():
            if timed and not any("error" in run for run in (warm_up, *timed)):
                epochs = [run["later"] for run in timed]
                seconds = [epoch["seconds"] for epoch in epochs]
                rows.append(
                    Row(
                        loader,
                        workers,
                        median(run["first"]["seconds"] for run in timed),
                        median(seconds),
                        min(seconds),
                        max(seconds),
                        self.parameters["samples"] / median(seconds),
                        median(epoch["waiting"] / epoch["seconds"] for epoch in epochs),
                        median(epoch["busy"] / epoch["seconds"] for epoch in epochs),
                        warm_up["peak_bytes"],
                        warm_up["device_bytes"],
                    )
                )
        return rows

    def __repr__(self) -> str:
        given, rows = self.parameters, self.rows()
        runs = plural(given["repeats"], "run")
        stock = {row.workers: row.later for row in rows if row.loader == "torch"}
        table = [_cells(row, stock.get(row.workers), self.limits[str(row.workers)]) for row in rows]
        columns = [name for name in table[0] if any(row[name] for row in table)] if table else []
        lines = [
            f"{self.title}, torch {self.versions['torch']}",
            f"{given['samples']:,} samples in batches of {given['batch_size']}; seconds an epoch, "
            f"median of {runs if self.complete else f'at most {runs} (unfinished)'}",
        ]
        widths = {name: max(len(name), *(len(r[name]) for r in table)) for name in columns}
        for row in [{name: name for name in columns}, *table]:
            texts = (f"{row[n]:{'<' if n == 'loader' else '>'}{widths[n]}}" for n in columns)
            lines.append("  ".join(texts))
        for workers, parts in {r["workers"]: r["limit"] for r in self.runs if "limit" in r}.items():
            alone = ", ".join(f"{name} {parts[name]:.2f}" for name in LIMIT if parts[name])
            lines.append(f"limit with {plural(workers, 'worker')}: the largest of {alone}")
        failures = {(r["loader"], r["workers"]): r["error"] for r in self.runs if "error" in r}
        lines += [f"{name} with {n} workers failed: {why}" for (name, n), why in failures.items()]
        return printable("\n".join(lines))


def _check(whole: dict[str, Any]) -> None:
    check_fields(whole, FILE)
    check_fields(whole["machine"], MACHINE)
    check_fields(whole["parameters"], PARAMETERS)
    check_fields(whole["versions"], dict.fromkeys(["torch", *whole["versions"]], TEXT))
    limits = {f"limits[{workers}]": each for workers, each in whole["limits"].items()}
    for number, run in enumerate(whole["runs"]):
        check_fields({f"runs[{number}]": run}, {f"runs[{number}]": PART})
        check_fields(run, RUN | ({"error": TEXT} if "error" in run else TIMED))
        for epoch in () if "error" in run else ("first", "later"):
            check_fields(run[epoch], EPOCH)
        if "limit" in run:
            check_fields(run, {"limit": PART})
            check_fields(run["limit"], LIMIT)
        check_fields(limits, {f"limits[{run['workers']}]": ([float, int, NONE], 0, 1e9)})


def _cells(row: Row, stock: float | None, limit: float | None) -> dict[str, str]:
    return {
        "loader": row.loader,
        "workers": str(row.workers),
        "first": f"{row.first:.2f}",
        "later": f"{row.later:.2f}",
        "spread": f"{row.fastest:.2f}-{row.slowest:.2f}",
        "/limit": f"{row.later / limit:.2f}" if limit else "",
        "speed-up": f"{stock / row.later:.2f}" if stock else "",
        "samples/s": f"{row.samples_per_second:,.0f}",
        "waiting": f"{row.waiting:.0%}",
        "device": f"{row.device_busy:.0%}",
        "RAM MB": f"{row.peak_bytes / 1e6:,.0f}" if row.peak_bytes else "",
        "GPU MB": f"{row.device_bytes / 1e6:,.0f}" if row.device_bytes else "",
    }
