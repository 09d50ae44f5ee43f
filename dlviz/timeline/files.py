"""The saved form of a timeline: a Chrome trace, with the exact tables under the key "dlviz".

Viewers read `traceEvents` and skip the rest. `load` does the opposite.
"""

from __future__ import annotations

import base64
import dataclasses
import gzip
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .tables import COLUMNS, MAIN, Settings, Tables

VERSION = 1
MOST_BYTES = 2**30  # of JSON; a full recorder writes less
MOST_WORKERS = 4096
QUARTER_NS = 7_889_238 * 10**9  # torch's profiler counts from the last multiple of this


def save(tables: Tables, path: str | os.PathLike[str]) -> None:
    path, base = Path(path).expanduser(), tables.origin_ns // QUARTER_NS * QUARTER_NS
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {path.parent}.")
    exact = {
        "version": VERSION,
        "origin_ns": tables.origin_ns,
        "dropped": tables.dropped,
        "settings": dataclasses.asdict(tables.settings),
        "values": json.dumps(tables.values),  # as text, since a note may be NaN
        **{name: base64.b64encode(getattr(tables, name).tobytes()).decode() for name in COLUMNS},
    }
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with gzip.open(partial, "wt", 3) if path.suffix == ".gz" else partial.open("w") as file:
            file.write('{"traceEvents": [\n')
            for number, event in enumerate(_events(tables, tables.origin_ns - base)):
                file.write((",\n" if number else "") + json.dumps(event, separators=(",", ":")))
            file.write(f'\n],\n"baseTimeNanoseconds": {base},\n"dlviz": {json.dumps(exact)}}}\n')
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _events(tables: Tables, shift_ns: int) -> Iterator[dict[str, Any]]:
    settings, samples = tables.settings, tables.samples
    pid, loop, gpu = 1 + settings.rank, 1, 2  # numbered so that ranks' files can be merged

    def label(kind: str, row: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": row, "args": {"name": name}}

    def bar(name: str, row: int, start: float, end: float, **args: Any) -> Iterator[dict[str, Any]]:
        if not math.isnan(start + end):
            # Whole microseconds stay exact in a float, so that bars nest and never overlap.
            first, last = ((shift_ns + round(each * 1e9)) // 1000 for each in (start, end))
            where = {"pid": pid, "tid": row, "ts": first, "dur": last - first}
            yield {"ph": "X", "name": name, **where, "args": args}

    def row_of(worker: int) -> int:
        return loop if worker == MAIN else 10 + worker

    title = f"rank {settings.rank}" + (" (simulated)" if settings.simulated else "")
    yield label("process", loop, title)
    yield label("thread", loop, "training loop")
    if settings.device:
        yield label("thread", gpu, settings.device)
    for worker in range(settings.num_workers):
        yield label("thread", row_of(worker), f"worker {worker}")
    for _, worker, start, end in tables.startups.tolist():
        yield from bar("start-up", row_of(worker), start, end)
    for each in tables.batches:
        which = {"epoch": int(each["epoch"]), "batch": int(each["number"])}
        yield from bar("wait", loop, each["asked"], each["got"], **which)
        yield from bar("step", loop, each["got"], each["done"], **which)
        yield from bar("step", gpu, each["device_start"], each["device_end"], **which)
        yield from bar("collate", row_of(int(each["worker"])), each["collated"], each["ready"])
    for row, (worker, start, end) in enumerate(samples[["worker", "start", "end"]].tolist()):
        yield from bar("load", row_of(worker), start, end, index=str(tables.key(row)))
    for row, name, notes, start, end in tables.stages.tolist():
        texts = {key: str(value) for key, value in tables.values[notes].items()}
        yield from bar(
            tables.values[name], row_of(int(samples["worker"][row])), start, end, notes=texts
        )


def load(path: str | os.PathLike[str]) -> Tables:
    exact = _read(Path(path).expanduser())
    if exact["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {exact['version']}, and this dlviz reads up to {VERSION}. "
            "Upgrade dlviz."
        )
    try:
        tables = Tables(
            **{
                name: np.frombuffer(base64.b64decode(exact[name], validate=True), columns)
                for name, columns in COLUMNS.items()
            },
            values=[_with_tuples(value) for value in json.loads(exact["values"])],
            settings=Settings(**exact["settings"]),
            origin_ns=int(exact["origin_ns"]),
            dropped=int(exact["dropped"]),
        )
        _check(tables)
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Save or copy it again.") from None
    return tables


def _read(path: Path) -> dict[str, Any]:
    foreign = f"{path} is not a dlviz timeline. Timeline.load reads what timeline.save writes."
    with path.open("rb") as raw:
        zipped = raw.peek(2)[:2] == b"\x1f\x8b"
        file, data = gzip.GzipFile(fileobj=raw) if zipped else raw, bytearray()
        try:
            while len(data) <= MOST_BYTES and (chunk := file.read(2**24)):
                data += chunk
                if not data[:64].lstrip().startswith(b"{"):
                    raise ValueError(foreign)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise ValueError(f"{path} is truncated or damaged. Save or copy it again.") from None
    if len(data) > MOST_BYTES:
        raise ValueError(
            f"{path} holds more than {MOST_BYTES:,} bytes, which is too large to load. "
            "Save one epoch instead: timeline.epoch(-1).save(path)."
        )
    try:
        whole = json.loads(data, object_hook=lambda found: None if "ph" in found else found)
    except (ValueError, RecursionError):
        raise ValueError(f"{path} is truncated or damaged. Save or copy it again.") from None
    exact = (whole or {}).get("dlviz")
    if not isinstance(exact, dict) or type(exact.get("version")) is not int:
        raise ValueError(foreign)
    return exact


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _check(tables: Tables) -> None:
    """Raise unless every row points at something, so that no later call can trip."""
    settings, samples, stages = tables.settings, tables.samples, tables.stages
    for name, value in dataclasses.asdict(settings).items():
        kinds: Any = {"cores": (int, float)}.get(name, (type(getattr(Settings, name)),))
        if name == "batch_size" or name.startswith("prefetch"):
            kinds = (int, type(None))
        if type(value) not in kinds:
            raise ValueError(f"{name} is {value!r}")
    workers, values = settings.num_workers, len(tables.values)
    ranges = [
        (np.array([workers]), 0, MOST_WORKERS + 1),
        (tables.startups["epoch"], 0, len(tables.epochs)),
        (tables.batches["epoch"], 0, len(tables.epochs)),
        *((each["worker"], MAIN, workers) for each in (tables.startups, tables.batches, samples)),
        (samples["batch"], 0, len(tables.batches)),
        (samples["key"], -values, math.inf),
        (stages["sample"], 0, len(samples)),
        (stages["name"], 0, values),
        (stages["notes"], 0, values),
        *((each["end"] - each["start"], 0, math.inf) for each in (tables.epochs, samples, stages)),
    ]
    if not all(((low <= column) & (column < high)).all() for column, low, high in ranges):
        raise ValueError("a number is out of range")
    for column, kind in ("name", str), ("notes", dict):
        if not all(type(tables.values[each]) is kind for each in np.unique(stages[column])):
            raise ValueError(f"a stage's {column} is wrong")
