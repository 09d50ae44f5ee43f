"""Format 1: the names and types under which a timeline's tables are stored.

These are written out here so that they stay the same when `tables` changes. A field or column
that is added there gets its default when a file is read. One that is renamed there needs its old
name translated in `encode` and `decode`.
"""

from __future__ import annotations

import base64
import json
import math
from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields

from .._common.checks import check_fields, one_of
from .tables import COLUMNS, MAX_WORKERS, Settings, Tables, row_type
from .validation import check_tables

VERSION = 1
MAX_ITEMS = 20_000_000  # in keys and notes, where a list counts 3, a dict 6 and a comma 2

TABLES = {
    "epochs": row_type("", "start stop end"),
    "startups": row_type("epoch worker", "start end"),
    "samples": row_type("batch worker key count early", "start end cpu"),
    "stages": row_type("sample name notes", "start end"),
    "batches": row_type(
        "epoch number worker nbytes",
        "collated ready collate_cpu asked got done wait_cpu step_cpu device_start device_end",
    ),
}
# The types that a field may have, and a number's least and greatest value
FIELDS: dict[str, tuple[Any, ...]] = {
    "version": ([int], 1, VERSION),
    "origin_ns": ([int, float], -(2**63), 2**63),  # JavaScript and jq save it as a float
    "dropped": ([int], 0, 2**63),
    **dict.fromkeys([*TABLES, "values"], ([str],)),
    "settings": ([dict],),
}
SETTINGS: dict[str, tuple[Any, ...]] = {
    "num_workers": ([int], 0, MAX_WORKERS),
    **dict.fromkeys(["batch_size", "prefetch_factor"], ([int, type(None)], 1, 2**63)),
    "prefetch_bytes": ([int, float, type(None)], 0, math.inf),
    "cores": ([int, float], 0.001, 2**16),
    "rank": ([int], 0, 2**31),
    **dict.fromkeys(["loader", "device"], ([str],)),
    **dict.fromkeys(["in_order", "persistent_workers", "stream", "simulated"], ([bool],)),
}


def encode(tables: Tables) -> dict[str, Any]:
    rows = {name: require_fields(getattr(tables, name), TABLES[name]) for name in TABLES}
    return {
        "version": VERSION,
        "origin_ns": tables.origin_ns,
        "dropped": tables.dropped,
        "settings": {name: getattr(tables.settings, name) for name in SETTINGS},
        "values": json.dumps(tables.values),  # as text, since a note may be NaN
        **{name: base64.b64encode(table.tobytes()).decode() for name, table in rows.items()},
    }


def decode(stored: dict[str, Any]) -> Tables:
    """Return the tables, or raise a ValueError that names what is wrong."""
    check_fields(stored, FIELDS)
    check_fields(stored["settings"], SETTINGS)
    one_of("loader", stored["settings"]["loader"], "torch", "dlviz")
    rows = {name: _table(name, stored.pop(name)) for name in TABLES}
    values = _values(stored["values"], MAX_ITEMS + 16 * len(rows["samples"]))
    settings = Settings(**{name: stored["settings"][name] for name in SETTINGS})
    origin_ns, dropped = int(stored["origin_ns"]), stored["dropped"]
    tables = Tables(**rows, values=values, settings=settings, origin_ns=origin_ns, dropped=dropped)
    check_tables(tables)
    return tables


def _table(name: str, text: str) -> np.ndarray:
    try:
        table = np.frombuffer(base64.b64decode(text, validate=True), TABLES[name])
    except ValueError:
        raise ValueError(f"{name} is not a table") from None
    return require_fields(table, COLUMNS[name])


def _values(text: str, max_items: int) -> list[Any]:
    """Parse the keys and notes, unless their punctuation shows that they would fill the memory."""
    bare = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(bare.translate(None, bytes(set(range(256)) - set(b'"[{,'))), np.uint8)
    count, quoted = 0, np.array([False])
    for part in np.split(marks, range(2**20, len(marks), 2**20)):
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ quoted[-1]
        count += int(np.bincount(part[~quoted], minlength=256)[list(b"[{,")] @ [3, 6, 2])
        if count > max_items:
            raise ValueError("values holds more keys and notes than a trace can")
    del bare, marks
    try:
        values = json.loads(text)
        for position, value in enumerate(values):
            if type(value) is not dict:
                values[position] = _key(value)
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
