"""Compares the ranks of one loader. In distributed training, all wait for the slowest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._common.text import span
from ..simulation import simulation
from ..timeline.record import Timeline, tables_of
from ..timeline.tables import lengths
from .baseline import Baseline
from .finding import MIN_GAIN, Finding


def by_rank(timelines: Mapping[Any, Timeline], caller: str = "diagnose") -> dict[int, Timeline]:
    """A key is the rank if it is a whole number. Otherwise the timeline knows its own."""
    if not timelines:
        raise ValueError(f"{caller} got no timelines. Pass one, or a dict from rank to timeline.")
    ranks: dict[int, Timeline] = {}
    for key, timeline in timelines.items():
        settings = tables_of(timeline, caller).settings
        rank = int(key) if isinstance(key, (int, np.integer)) else settings.rank
        if rank in ranks:
            raise ValueError(
                f"{caller} got two timelines of rank {rank}. Pass one loader at a time, as a dict "
                "from rank to timeline."
            )
        ranks[rank] = timeline
    return ranks


def wait_per_batch(timeline: Timeline) -> float:
    """Return the loop's mean wait for a batch, apart from start-up."""
    batches = timeline._tables.batches
    batches = np.sort(batches[~np.isnan(batches["got"])], order="got")
    waits = lengths(batches, "asked", "got")[1:][np.diff(batches["epoch"]) == 0]
    return float(waits.mean()) if len(waits) else 0.0


def slow_rank(waits: dict[int, float], base: Baseline, peer: Baseline) -> Finding | None:
    """Compare the rank that waited longest with a typical one."""
    usual, (rank, longest) = wait_per_batch(peer.timeline), max(waits.items(), key=lambda x: x[1])
    least = max(1.5 * usual, usual + 0.15 * base.timeline.duration / len(base.tables.batches))
    if longest < least:
        return None
    # The peer's own steps include its wait for the slow rank.
    epochs = [replace(each, steps=base.epochs[-1].steps) for each in peer.epochs]
    after = simulation.run(epochs, peer.settings) * base.samples / peer.samples
    gain = float(base.before / max(after, 1e-9))
    evidence = (
        f"Rank {rank} waited {span(longest)} for each batch, against {span(usual)} on a typical "
        f"rank, and a sample costs it {span(base.loading / base.samples)}, against "
        f"{span(peer.loading / peer.samples)}. Ranks that share gradients wait for it each step."
    )
    if others := [str(n) for n, wait in sorted(waits.items()) if wait >= least and n != rank]:
        evidence += f" Also slow: rank {', '.join(others[:8])}{' and more' * (len(others) > 8)}."
    fix = (
        f"Find what differs on rank {rank}: its share of the data, its storage or its cores. This "
        "assumes that it gets as fast as the others."
    )
    if gain < MIN_GAIN:
        return None
    return Finding("slow_rank", evidence, fix, gain, gain_range=(1.0, gain))
