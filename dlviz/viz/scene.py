"""Turns timelines into bars, once for the still chart and the player alike.

A long run has more loads than a screen has pixels. Then the slowest keep their own bars, and the
rest merge into slices whose height shows how busy the row was.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._common.text import name_key, shorten, span
from ..timeline.record import Timeline, headline, is_slow, samples_at, tables_of
from ..timeline.tables import MAIN, Tables, lengths, total_until

MOST_BARS = 12_000  # in a whole scene
MOST_TEXT = 600_000  # bytes of tooltips, likewise

# In the order of painting. The colours differ in lightness too, for colour-blind readers.
KINDS = {
    "start-up": "#a8a8a8",
    "sample": "#7fbfe8",
    "collate": "#1f5fa0",
    "slow sample": "#f0b429",
    "started early": "#9467bd",
    "loop waiting": "#f3b9b4",
    "step": "#1b8a6b",
    "waited for": "#c1272d",
}
STARTUP, SAMPLE, COLLATE, SLOW, EARLY, WAIT, STEP, BLOCKING = range(len(KINDS))


class Bar(NamedTuple):
    row: int
    kind: int
    start: float
    end: float
    fill: float = 1.0  # of the row's height
    tip: str = ""


class Link(NamedTuple):
    """The training loop waited for a slow sample on this row."""

    row: int
    start: float
    end: float
    name: str


@dataclass
class Run:
    title: str
    headline: str
    rows: list[str]
    loop: int  # the training loop's row
    end: float
    bars: list[Bar] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)


def build(timelines: Timeline | Mapping[str, Timeline], caller: str) -> list[Run]:
    labelled = timelines if isinstance(timelines, Mapping) else {"": timelines}
    if not labelled:
        raise ValueError(f"{caller} needs at least one timeline, as in {{'before': timeline}}.")
    tables = [tables_of(timeline, caller) for timeline in labelled.values()]
    runs = []
    for (label, timeline), offset in zip(labelled.items(), _offsets(tables), strict=True):
        title = (
            f"{shorten(str(label), 60)} (simulated)".strip()
            if timeline.simulated
            else shorten(str(label), 60)
        )
        runs.append(
            _Painter(timeline._tables, offset, len(labelled)).paint(title, headline(timeline))
        )
    return runs


def _offsets(runs: list[Tables]) -> list[float]:
    """Runs all start at 0, unless they are ranks of one job, which share the wall clock."""
    first = min(each.origin_ns for each in runs)
    starts = [(each.origin_ns - first) / 1e9 + each.epochs["start"].min() for each in runs]
    ends = [(each.origin_ns - first) / 1e9 + each.epochs["end"].max() for each in runs]
    are_ranks = len({each.settings.rank for each in runs}) == len(runs)
    if are_ranks and max(starts) - min(starts) < max(np.subtract(ends, starts).max(), 60):
        return [(each.origin_ns - first) / 1e9 - min(starts) for each in runs]
    return [-each.epochs["start"].min() for each in runs]


class _Painter:
    def __init__(self, tables: Tables, offset: float, runs: int) -> None:
        self.tables, self.offset = tables, float(offset)
        self.most_bars, self.text_left = MOST_BARS // runs, MOST_TEXT // runs
        self.loop = max(tables.settings.num_workers, 1)
        self.window = tables.epochs["start"].min(), tables.epochs["end"].max()
        self.bars: list[Bar] = []

    def paint(self, title: str, headline: str) -> Run:
        tables, batches = self.tables, self.tables.batches
        rows = [f"worker {n}" for n in range(tables.settings.num_workers)] or ["loading"]
        rows += ["training loop", *["GPU"] * bool(tables.settings.device)]
        links = self._samples()
        for kind, start, end, row in [
            (WAIT, "asked", "got", self.loop),
            (STEP, "got", "done", self.loop),
            (STEP, "device_start", "device_end", self.loop + 1),
            (COLLATE, "collated", "ready", _rows(batches)),
        ]:
            self._spans(
                kind, batches[start], batches[end], row, self.most_bars // 8, self._batch_tips
            )
        self._spans(
            WAIT, tables.epochs["stop"], tables.epochs["end"], self.loop, self.most_bars // 16
        )
        startups = tables.startups
        self._spans(
            STARTUP, startups["start"], startups["end"], _rows(startups), self.most_bars // 16
        )
        self.bars.sort(key=lambda bar: bar.kind)
        return Run(
            title, headline, rows, self.loop, float(self.window[1]) + self.offset, self.bars, links
        )

    def _samples(self) -> list[Link]:
        samples = self.tables.samples
        slow = is_slow(lengths(samples))
        kinds = np.where(samples["early"] == 1, EARLY, np.where(slow, SLOW, SAMPLE))
        self._spans(
            kinds,
            samples["start"],
            samples["end"],
            _rows(samples),
            self.most_bars // 2,
            self._sample_tips,
        )
        # The loop waits for a slow sample while it is waiting for that sample's batch.
        batches = self.tables.batches[samples["batch"][slow]]
        starts = np.maximum(samples["start"][slow], batches["asked"])
        ends = np.minimum(samples["end"][slow], batches["got"])
        overlaps, found = np.nan_to_num(ends - starts), np.flatnonzero(slow)
        links = []
        for each in np.argsort(-overlaps)[: min((overlaps > 0).sum(), self.most_bars // 12)]:
            row = max(int(samples["worker"][found[each]]), 0)
            start, end = float(starts[each]) + self.offset, float(ends[each]) + self.offset
            self.bars.append(Bar(row, BLOCKING, start, end))
            key = self.tables.key(found[each])
            name = f"#{key}" if isinstance(key, int) else name_key(key).removeprefix("index ")
            links.append(Link(row, start, end, shorten(name, 24)))
        return links

    def _spans(
        self, kinds: Any, starts: Any, ends: Any, rows: Any, most: int, tips: Any = None
    ) -> None:
        """Add at most `most` bars for these spans. The longest get their tooltips first."""
        kinds, rows = np.broadcast_to(kinds, len(starts)), np.broadcast_to(rows, len(starts))
        seconds = np.nan_to_num(ends - starts)
        chosen = np.flatnonzero(seconds > 0)
        if len(chosen) > most:
            least = np.partition(seconds[chosen], -most // 2)[-most // 2]
            stands_out = seconds[chosen] > max(least, 2 * np.median(seconds[chosen]))
            merged, chosen = chosen[~stands_out], chosen[stands_out]
            self._merge(
                int(kinds[merged].min()),
                starts[merged],
                ends[merged],
                rows[merged],
                most - len(chosen),
            )
        chosen = chosen[np.argsort(-seconds[chosen])]
        for at, tip in zip(chosen, tips(chosen) if tips else [""] * len(chosen), strict=True):
            self.text_left -= len(tip.encode())
            if self.text_left < 0:
                tip = shorten(tip.partition("\n")[0], 24)
            start, end = float(starts[at]) + self.offset, float(ends[at]) + self.offset
            self.bars.append(Bar(int(rows[at]), int(kinds[at]), start, end, 1.0, tip))

    def _merge(
        self, kind: int, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray, most: int
    ) -> None:
        used = np.unique(rows).tolist()
        edges = np.linspace(*self.window, max(most // len(used), 8) + 1)
        times = (edges + self.offset).tolist()
        for row in used:
            busy = np.diff(total_until(edges, starts[rows == row], ends[rows == row])) / np.diff(
                edges
            )
            for at in np.flatnonzero(busy >= 0.005):
                self.bars.append(
                    Bar(row, kind, times[at], times[at + 1], round(min(float(busy[at]), 0.99), 2))
                )

    def _sample_tips(self, rows: np.ndarray) -> list[str]:
        tips = []
        for sample in samples_at(self.tables, rows):
            lines = [name_key(sample.index)]
            lines += [f"{name}: {span(seconds)}" for name, seconds in sample.stages.items()]
            lines += [f"{name} = {value}" for name, value in sample.notes.items()]
            tips.append("\n".join(shorten(line, 120) for line in lines[:16]))
        return tips

    def _batch_tips(self, rows: np.ndarray) -> list[str]:
        tips = []
        for number, ready, got in self.tables.batches[["number", "ready", "got"]][rows].tolist():
            tips.append(
                f"batch {number}"
                + ("" if math.isnan(got - ready) else f"\nsat for {span(max(got - ready, 0))}")
            )
        return tips


def _rows(table: np.ndarray) -> np.ndarray:
    return np.where(table["worker"] == MAIN, 0, table["worker"])
