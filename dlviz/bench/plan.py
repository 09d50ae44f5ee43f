"""What to measure: parameters as people type them, checked before anything runs."""

from __future__ import annotations

import math
import re
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import devices, photos
from .loaders import DEFAULT_LOADERS, LOADERS
from .photos import is_off
from .workloads import WORKLOADS


@dataclass(frozen=True)
class Plan:
    """A benchmark's checked parameters. None or an empty list means the workload's default."""

    device: str
    workload: str
    data_dir: str | None
    loaders: list[str]
    loaders_are_named: bool  # or else those that do not apply are left out
    workers: list[int]
    batch_size: int | None
    repeats: int
    scale: float
    output: str | None
    sweeps_workers: bool = False  # a quarter, a half and all of the workload's own number

    @classmethod
    def read(
        cls,
        device: Any = "auto",
        workload: Any = "photos",
        data_dir: Any = None,
        loaders: Any = "auto",
        workers: Any = "auto",
        batch_size: Any = "auto",
        repeats: Any = 3,
        scale: Any = 1,
        output: Any = "auto",
    ) -> Plan:
        workload = str(workload).strip()
        if workload not in WORKLOADS and ":" not in workload:
            raise ValueError(
                f"workload must be one of {', '.join(WORKLOADS)}, or package.module:function, "
                f"but is {workload!r}."
            )
        sweeps = [word.lower() for word in _words(workers)] == ["sweep"]
        counts = [] if sweeps or _is_auto(workers) else _words(workers) or [workers]
        return cls(
            str(devices.find(device)),
            workload,
            _data_dir(data_dir, workload),
            *_loaders(loaders, workload),
            sorted({_whole("workers", each, 0) for each in counts}),
            None if _is_auto(batch_size) else _whole("batch_size", batch_size, 1),
            _whole("repeats", repeats, 1),
            _scale(scale),
            _output(output, workload),
            sweeps,
        )


def _is_auto(value: Any) -> bool:
    return _words(value) in (["auto"], ["None"], ["none"], ["null"])


def _words(value: Any) -> list[str]:
    """Split 4, "0,2,4", "[0, 2]" or a list."""
    items = value if isinstance(value, (list, tuple, range)) else [value]
    return [word for item in items for word in re.findall(r"[^\s,\[\]'\"]+", str(item))]


def _whole(name: str, value: Any, least: int) -> int:
    text = str(value).strip().removesuffix(".0")
    if not (text.isdecimal() and int(text) >= least):
        raise ValueError(f"{name} must be a whole number from {least} up, but is {value!r}.")
    return int(text)


def _scale(value: Any) -> float:
    try:
        if 0 < float(str(value)) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise ValueError(f"scale must be a number above 0, but is {value!r}.")


def _data_dir(value: Any, workload: str) -> str | None:
    if is_off(value):
        return None
    if workload not in ("photos", "decode"):
        raise ValueError(f"data_dir is for the photos workload, and {workload!r} would ignore it.")
    photos.find_photos(folder := photos.photo_folder(value))
    return str(folder)


def _loaders(value: Any, workload: str) -> tuple[list[str], bool]:
    def is_installed(name: str) -> bool:
        return not LOADERS[name].package or bool(find_spec(LOADERS[name].package))

    names = list(dict.fromkeys(_words(value)))
    if _is_auto(value) or names == ["all"]:
        usual = [*DEFAULT_LOADERS, "dlviz-threads"] if workload == "remote" else DEFAULT_LOADERS
        return list(filter(is_installed, LOADERS if names == ["all"] else usual)), False
    for name in names or [""]:
        if name not in LOADERS:
            raise ValueError(
                f"loaders must be auto, all, or some of {', '.join(LOADERS)}, but has {name!r}."
            )
        if not is_installed(name):
            package = LOADERS[name].package
            raise ValueError(f"loaders has {name}, which is not installed: pip install {package}")
    return names, True


def _output(value: Any, workload: str) -> str | None:
    if is_off(value):
        return None
    if str(value).strip().lower() in ("auto", "true"):
        name = re.sub(r"\W+", "-", workload)
        return f"benchmark-results/{name}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    path = Path(str(value)).expanduser()
    if (path.exists() and not path.is_file()) or any(parent.is_file() for parent in path.parents):
        raise ValueError(f"output must be a file such as run.json, or false, but is {value!r}.")
    return str(path)
