"""The still Gantt chart."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .._common.text import shorten
from ..timeline.record import Timeline
from . import scene
from .figures import drawable, new_figure, text_style
from .scene import BLOCKING, EARLY, KINDS, SAMPLE, SLOW, Run

WIDTH = 9.6  # inches
TITLE_ROWS, HEIGHT = 1.5, 0.8  # in rows


class Layout(NamedTuple):
    tops: list[float]  # of each run's first row
    thickness: list[float]  # of each run's worker rows
    height: float


def gantt(timelines: Timeline | Mapping[str, Timeline], *, ax: Axes | None = None) -> Figure:
    """Draw a row for each worker and one for the training loop, with all runs on one time axis.

    Red marks a slow sample while the training loop is waiting for it, and white is idle.
    """
    runs = scene.build(timelines, "gantt")
    return draw(runs, ax or new_axes(runs, managed=True))


def new_axes(runs: list[Run], *, managed: bool = False) -> Axes:
    return new_figure(WIDTH, 0.95 + 0.21 * _lay_out(runs).height, managed=managed).subplots()


def _lay_out(runs: list[Run]) -> Layout:
    tops, thickness, y = [], [], 0.0
    for run in runs:
        tops.append(y + TITLE_ROWS)
        thickness.append(min(1.0, 12 / run.loop))
        y = tops[-1] + run.loop * thickness[-1] + len(run.rows) - run.loop + 0.2
    return Layout(tops, thickness, y)


def draw(runs: list[Run], ax: Axes) -> Figure:
    layout, end = _lay_out(runs), max(max(run.end for run in runs), 1e-6)
    ticks: dict[float, str] = {}
    for run, top, thickness in zip(runs, layout.tops, layout.thickness, strict=True):
        heights = np.array([thickness] * run.loop + [1.0] * (len(run.rows) - run.loop))
        middles = top + heights.cumsum() - heights / 2
        _draw_bars(ax, run, middles, heights * HEIGHT, end)
        _draw_links(ax, run, middles, end)
        every = int(np.ceil(1 / thickness))
        ticks |= {
            middles[n]: name
            for n, name in enumerate(run.rows)
            if n >= run.loop or (n % every == 0 and n + every <= run.loop)
        }
        style: dict[str, Any] = {
            "va": "bottom",
            "size": 9.5,
            "transform": ax.get_yaxis_transform(),
            **text_style(run.title),
        }
        label = drawable(run.title)
        label = label and shorten(label, 72 * len(label) // _width(label)) + "   "
        title = ax.text(0, top - 0.1, label, weight="bold", **style)
        ax.annotate(
            drawable(run.headline),
            (1, 0),
            xycoords=title,
            va="bottom",
            size=9.5,
            **text_style(run.headline),
        ).set_in_layout(False)
    ax.set(xlim=(0, end * 1.005), ylim=(layout.height, 0), xlabel="seconds")
    ax.set_yticks(list(ticks), list(ticks.values()), size=8.5)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    used = {bar.kind for run in runs for bar in run.bars}
    keys = [
        Patch(color=colour, label=name)
        for n, (name, colour) in enumerate(KINDS.items())
        if n in used
    ]
    ax.legend(
        handles=keys,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(keys),
        frameon=False,
        fontsize=8.5,
        handlelength=1,
        handletextpad=0.4,
        columnspacing=1.2,
        borderaxespad=0,
        borderpad=0,
    )
    return ax.figure.figure


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _draw_bars(ax: Axes, run: Run, middles: np.ndarray, heights: np.ndarray, end: float) -> None:
    rows, kinds, starts, ends, fills = np.array([bar[:5] for bar in run.bars]).reshape(-1, 5).T
    rows, pixel = rows.astype(int), end / 850
    # A slow sample stays visible however long the run, and a gap parts the wide bars.
    ends = np.where(np.isin(kinds, (SLOW, EARLY)), np.maximum(ends, starts + pixel), ends)
    ends = ends - pixel * 0.7 * ((ends - starts > 4 * pixel) & (fills == 1) & (kinds != BLOCKING))
    bottoms = middles[rows] + heights[rows] / 2
    tops = bottoms - heights[rows] * fills
    corners = np.array(
        [(starts, bottoms), (starts, tops), (ends, tops), (ends, bottoms)]
    ).transpose(2, 0, 1)
    for kind, colour in enumerate(KINDS.values()):
        if (mine := kinds == kind).any():
            smooth = not (kind == SAMPLE or (fills[mine] < 1).any())  # smoothing makes seams
            ax.add_collection(
                PolyCollection(
                    corners[mine], facecolors=colour, linewidths=0, antialiaseds=smooth, snap=False
                ),
                autolim=False,
            )
    if 0 < (early := kinds == EARLY).sum() <= 200:
        ax.scatter(starts[early], middles[rows[early]], 12, "black", marker=">", linewidths=0)


def _draw_links(ax: Axes, run: Run, middles: np.ndarray, end: float) -> None:
    """Write each awaited sample's name on the loop's wait, if it fits, and join the two."""
    taken: list[tuple[float, float]] = []
    for link in run.links:
        name = drawable(link.name)
        fits = link.end - link.start > end * (_width(name) + 0.5) / 125
        if fits and all(link.end <= start or stop <= link.start for start, stop in taken):
            taken.append((link.start, link.end))
            ax.text(
                (link.start + link.end) / 2,
                middles[run.loop],
                name,
                size=7.5,
                color="black",
                ha="center",
                va="center_baseline",
                clip_on=True,
                **text_style(name),
            )
            ax.plot(
                [link.end] * 2,
                middles[[link.row, run.loop]],
                color=KINDS["waited for"],
                linewidth=0.7,
            )
