"""The saved form of a timeline: a Chrome trace, with the exact tables under the key "dlviz".

Viewers read `traceEvents` and skip the rest. `load` does the opposite.
"""

from __future__ import annotations

import base64
import dataclasses
import gzip
import io
import json
import math
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._common.checks import check_fields
from .._common.text import printable
from .tables import COLUMNS, MAIN, MOST_WORKERS, Settings, Tables

VERSION = 1
MOST_BYTES = 2**31  # of JSON, and a quarter for the tables; a full recorder writes 0.7 and 0.3 GB
MOST_ITEMS = 20_000_000  # in keys and notes, where a list counts 3 and a comma 2
QUARTER_NS = 7_889_238 * 10**9  # torch's profiler counts from the last multiple of this

OTHER_FORMATS = {
    "html htm png jpg jpeg svg pdf webp gif mp4 webm": (
        "For HTML, show animate(timeline) in a notebook and export that. For a picture, use "
        'gantt(timeline).savefig("run.png") or animate(timeline).save("run.gif").'
    ),
    "csv tsv parquet feather xlsx": 'For a table, use timeline.to_frame().to_csv("run.csv").',
    "zip tar tgz bz2 xz zst npy npz yaml yml": "Name it run.json, or run.json.gz to compress it.",
}
# The types that a field may have, and a number's least and greatest value
FIELDS: dict[str, tuple[Any, ...]] = {
    "version": ([int], 1, VERSION),
    "origin_ns": ([int, float], -(2**63), 2**63),  # JavaScript and jq save it as a float
    "dropped": ([int], 0, 2**63),
    **dict.fromkeys([*COLUMNS, "values"], ([str],)),
    "settings": ([dict],),
}
SETTINGS: dict[str, tuple[Any, ...]] = {
    "num_workers": ([int], 0, MOST_WORKERS),
    **dict.fromkeys(["batch_size", "prefetch_factor"], ([int, type(None)], 1, 2**63)),
    "prefetch_bytes": ([int, float, type(None)], 0, math.inf),
    "cores": ([int, float], 0.001, 2**16),
    "rank": ([int], 0, 2**31),
    **dict.fromkeys(["loader", "device"], ([str],)),
    **dict.fromkeys(["in_order", "persistent_workers", "stream", "simulated"], ([bool],)),
}


def save(tables: Tables, path: str | os.PathLike[str]) -> None:
    path, base = Path(path).expanduser(), tables.origin_ns // QUARTER_NS * QUARTER_NS
    name = path.name.lower()
    for suffixes, advice in OTHER_FORMATS.items():
        if Path(name.removesuffix(".gz")).suffix[1:] in suffixes.split():
            raise ValueError(f"Cannot save {str(path)!r}: a timeline is saved as JSON. {advice}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'run.json'}.")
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
        with gzip.open(partial, "wt", 3) if name.endswith(".gz") else partial.open("w") as file:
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
        yield from bar("load", row_of(worker), start, end, index=printable(str(tables.key(row))))
    for row, name, notes, start, end in tables.stages.tolist():
        texts = {printable(k): printable(str(v)) for k, v in tables.values[notes].items()}
        worker = int(samples["worker"][row])
        yield from bar(printable(tables.values[name]), row_of(worker), start, end, notes=texts)


def load(path: str | os.PathLike[str]) -> Tables:
    text = _read(Path(path).expanduser())
    try:
        text = _first_strings(text)
        exact = json.JSONDecoder().raw_decode(text)[0]
    except (ValueError, RecursionError):
        raise ValueError(f"{path} is truncated or damaged. Save or copy it again.") from None
    del text
    if type(exact.get("version")) is int and exact["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {exact['version']}, and this dlviz reads up to {VERSION}. "
            "Upgrade dlviz."
        )
    try:
        check_fields(exact, FIELDS)
        check_fields(exact["settings"], SETTINGS)
        columns = {name: _table(name, exact.pop(name)) for name in COLUMNS}
        tables = Tables(
            **columns,
            values=_values(exact["values"], MOST_ITEMS + 16 * len(columns["samples"])),
            settings=Settings(**exact["settings"]),
            origin_ns=int(exact["origin_ns"]),
            dropped=exact["dropped"],
        )
        _check(tables)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}. Save or copy it again.") from None
    return tables


def _read(path: Path) -> str:
    """Return the text from the tables on. The events before them are neither kept nor parsed."""
    foreign = f"{path} is not a dlviz timeline. Timeline.load reads what timeline.save writes."
    kept: list[str] = []
    tail, size, step = "", 0, 2**20
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            file = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace", "")
            while size <= MOST_BYTES and (chunk := file.read(step)):
                if not size and not chunk.lstrip().startswith("{"):
                    raise ValueError(foreign)
                if not kept and (key := re.search(r'"dlviz"\s*:\s*\{', tail + chunk)):
                    kept.append(key.string[key.end() - 1 :])
                elif kept and len(kept) * step <= MOST_BYTES // 4:
                    kept.append(chunk)
                size, tail = size + len(chunk), (tail + chunk[-256:])[-256:]
        except (EOFError, gzip.BadGzipFile, zlib.error):
            tail = ""
    if size > MOST_BYTES:
        raise ValueError(
            f"{path} holds more than {MOST_BYTES:,} bytes, which is too large to load. "
            "Save one epoch instead: timeline.epoch(-1).save(path)."
        )
    if not tail.rstrip().endswith("}"):
        raise ValueError(f"{path} is truncated or damaged. Save or copy it again.")
    if not kept:
        raise ValueError(foreign)
    return "".join(kept)


def _first_strings(text: str) -> str:
    """The tables are about 40 strings with little between them. Cut off all that may follow."""
    end = 0
    for _ in range(100):
        if (start := text.find('"', end, end + 4096)) >= 0:
            end = json.JSONDecoder().raw_decode(text, start)[1]
    return text[: end + 4096]


def _table(name: str, text: str) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), COLUMNS[name])
    except ValueError:
        raise ValueError(f"{name} is not a table") from None


def _values(text: str, most: int) -> list[Any]:
    """Parse the keys and notes, unless their punctuation shows that they would fill the memory."""
    bare = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(bare.translate(None, bytes(set(range(256)) - set(b'"[{,'))), np.uint8)
    count, quoted = 0, np.array([False])
    for part in np.split(marks, range(2**20, len(marks), 2**20)):
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ quoted[-1]
        count += int(np.bincount(part[~quoted], minlength=256)[list(b"[{,")] @ [3, 6, 2])
        if count > most:
            raise ValueError("values holds more keys and notes than a trace can")
    del bare, marks
    try:
        values = json.loads(text)
        for place, value in enumerate(values):
            if type(value) is not dict:
                values[place] = _key(value)
            elif {list, dict} & set(map(type, value.values())):
                raise TypeError
    except (TypeError, ValueError, RuntimeError):
        values = None
    if type(values) is not list:
        raise ValueError("values is not a list of keys and notes")
    return values


def _key(value: Any) -> Any:
    if type(value) is dict:
        raise TypeError
    return tuple(map(_key, value)) if type(value) is list else value


def _check(tables: Tables) -> None:
    """Raise unless every row points at something, so that no later call can trip."""
    settings, values = tables.settings, len(tables.values)
    if settings.loader not in ("torch", "dlviz"):
        raise ValueError(f'loader must be "torch" or "dlviz", but is {settings.loader!r:.60}')
    if len(tables.epochs) > len(tables.batches):
        raise ValueError("there are more epochs than batches")
    ranges = {
        "epoch": (0, len(tables.epochs)),
        "worker": (MAIN, settings.num_workers),
        "batch": (0, len(tables.batches)),
        "sample": (0, len(tables.samples)),
        "key": (-values, math.inf),
        "early": (0, 2),
        "count": (0, 2**31),
        **dict.fromkeys(["name", "notes"], (0, values)),
        **dict.fromkeys(["number", "nbytes"], (0, math.inf)),
        **dict.fromkeys(["cpu", "collate_cpu", "wait_cpu", "step_cpu"], (-1e-3, 1e18)),
    }
    earlier = {"end": "start", "ready": "collated", "got": "asked", "done": "got"}
    for name, columns in COLUMNS.items():
        table = getattr(tables, name)
        for column in columns.names or ():
            low, high = ranges.get(column, (-1e18, 1e18))
            good = (low <= table[column]) & (table[column] < high)
            if column in earlier:
                good &= table[earlier[column]] <= table[column]
            if name == "batches" and column not in ranges:  # what never happened
                good |= np.isnan(table[column]) & np.isnan(table[earlier.get(column, column)])
            if not good.all():
                row = good.argmin()
                raise ValueError(f"{column} is {table[column][row]} in row {row} of {name}")
    keys, stages = tables.samples["key"], tables.stages
    kinds = np.array([type(each) for each in tables.values])
    if set(kinds[stages["name"]]) - {str} or set(kinds[stages["notes"]]) - {dict}:
        raise ValueError("a stage's name or notes are wrong")
    if dict in set(kinds[~keys[keys < 0]]):
        raise ValueError("a sample's key is wrong")
