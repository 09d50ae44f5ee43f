"""A timeline as events in the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from .._common.text import printable
from .tables import MAIN, MAX_WORKERS, Tables, lengths


def events(tables: Tables, shift_ns: int) -> Iterator[dict[str, Any]]:
    """Yield the names of the rows, and then the bars, with `shift_ns` added to their times."""
    settings, samples = tables.settings, tables.samples
    pid = 1 + settings.rank  # numbered so that ranks' files can be merged
    loop, gpu, copies = 1, 2, 3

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

    yield label("process", loop, f"rank {settings.rank}" + " (simulated)" * settings.simulated)
    yield label("thread", loop, "training loop")
    if settings.device:
        yield label("thread", gpu, settings.device)
    if lengths(tables.batches, "copy_start", "copy_end").any():
        yield label("thread", copies, "copy to GPU")
    for worker in range(settings.num_workers):
        yield label("thread", row_of(worker), f"worker {worker}")
    for _, worker, start, end in tables.startups.tolist():
        yield from bar("start-up", row_of(worker), start, end)
    for each in tables.batches:
        which = {"epoch": int(each["epoch"]), "batch": int(each["number"])}
        yield from bar("wait", loop, each["asked"], each["got"], **which)
        yield from bar("step", loop, each["got"], each["done"], **which)
        yield from bar("step", gpu, each["device_start"], each["device_end"], **which)
        yield from bar("copy", copies, each["copy_start"], each["copy_end"], **which)
        yield from bar("collate", row_of(int(each["worker"])), each["collated"], each["ready"])
    pinned = tables.batches[lengths(tables.batches, "pin_start", "pin_end") > 0]
    ends: list[float] = []  # batches may be pinned at the same time, and then take a row each
    for start, end, epoch, number in sorted(
        pinned[["pin_start", "pin_end", "epoch", "number"]].tolist()
    ):
        lane = next((n for n, last in enumerate(ends) if last <= start), len(ends))
        if lane == len(ends):
            yield label("thread", row_of(MAX_WORKERS + lane), "pinning")
        ends[lane : lane + 1] = [end]
        yield from bar("pin", row_of(MAX_WORKERS + lane), start, end, epoch=epoch, batch=number)
    loads = samples[["worker", "start", "end"]].tolist()
    for key, (worker, start, end) in zip(tables.keys(), loads, strict=True):
        yield from bar("load", row_of(worker), start, end, index=printable(str(key)))
    for row, name, notes, start, end in tables.stages.tolist():
        texts = {printable(k): printable(str(v)) for k, v in tables.values[notes].items()}
        yield from bar(
            printable(tables.values[name]), row_of(loads[row][0]), start, end, notes=texts
        )
