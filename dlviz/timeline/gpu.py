"""What the GPU's events show, and what they cannot.

A step on the GPU holds its kernels, but also the gaps between them and any copy that the step
makes. So time outside steps is certainly idle, and time inside them need not be busy.
"""

from __future__ import annotations

import numpy as np

from .tables import Tables, lengths

# The share of a step that is still queued when the host ends it. On an H100 the median was 3% and
# 7% in runs that the host held back, and 39% or more in runs that it did not.
MIN_BACKLOG = 0.2


def share_in(tables: Tables, kind: str) -> float:
    """Return the share of the epochs with a span of this kind: "device", "pin" or "copy"."""
    columns = [f"{kind}_start", f"{kind}_end"]
    spans = np.sort(tables.batches[lengths(tables.batches, *columns) > 0], order=columns[0])
    duration = lengths(tables.epochs).sum()
    if not len(spans) or not duration:
        return 0.0
    ends = np.maximum.accumulate(spans[columns[1]])
    starts = np.maximum(spans[columns[0]], [-np.inf, *ends[:-1]])  # overlaps count once
    edges = np.column_stack([starts, ends]).ravel()
    totals = np.concatenate([[0], (ends - starts).cumsum()]).repeat(2)[1:-1]
    before, after = (np.interp(tables.epochs[each], edges, totals) for each in ("start", "end"))
    return min(float((after - before).sum() / duration), 1.0)


def idle_share(tables: Tables) -> float:
    """Return a lower bound on the share of the time in which the GPU ran no step's kernel."""
    return 1 - share_in(tables, "device")


def has_backlog(tables: Tables) -> bool:
    """Whether the host usually ends a step well ahead of the GPU, which so has work queued."""
    seconds = lengths(tables.batches, "device_start", "device_end")
    queued = lengths(tables.batches, "done", "device_end") >= MIN_BACKLOG * seconds
    return bool(seconds[queued].sum() > seconds.sum() / 2)


def copies_unpinned(tables: Tables) -> bool:
    """Whether the loader is known to leave its batches in pageable memory."""
    return tables.settings.pin_memory is False and not tables.settings.loader_device
