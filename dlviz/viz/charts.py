"""The still Gantt chart."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from .._common.text import shorten
from ..timeline.record import Timeline
from . import memory as memory_chart
from . import scene
from .figures import WIDTH, add_legend, drawable, new_figure, text_style
from .scene import BLOCKING, EARLY, KINDS, SAMPLE, SLOW, WAIT, Panel

TITLE_HEIGHT, BAR_HEIGHT, GAP = 1.5, 0.8, 0.2  # in rows
MARGIN = 0.95  # inches for the legend and the time axis
MAX_WORKER_ROWS = 12  # more workers share the height of this many


def gantt(
    timelines: Timeline | Mapping[str, Timeline], *, ax: Axes | None = None, memory: bool = False
) -> Figure:
    """Draw a row for each worker and one for the training loop, with all runs on one time axis.

    Red marks a slow sample while the training loop is waiting for it, and blank is idle. With
    `threads`, the height of a worker's row shows how many are busy, and slow samples go below.

    Args:
        timelines: One `Timeline`, or a dict from label to timeline.
        ax: The axes to draw on. By default, those of a new figure.
        memory: Whether to add a panel of each worker's private memory, on the same time axis.

    Returns:
        The matplotlib figure.

    Example:
        >>> from dlviz import gantt, simulate
        >>> timeline = simulate([0.01] * 15 + [0.2], num_workers=2)
        >>> gantt({"2 workers": timeline}).savefig("gantt.png")
    """
    panels = scene.build(timelines, "gantt")
    if not memory:
        return draw(panels, ax or new_axes(panels, managed=True))
    memory_chart.require(panels)
    heights = [_height(panels) - MARGIN, memory_chart.HEIGHT - 0.5]  # less labels and legend
    if ax is None:
        figure = new_figure(WIDTH, _height(panels) + memory_chart.HEIGHT)
        ax, below = figure.subplots(2, sharex=True, height_ratios=heights)
    else:
        below = _split(ax, heights)
    figure = draw(panels, ax)
    ax.set_xlabel("")
    memory_chart.draw(panels, below)
    return figure


def _split(ax: Axes, heights: list[float]) -> Axes:
    """Move `ax` to the top of its place in the figure, and return new axes under it."""
    if (place := ax.get_subplotspec()) is None:
        raise ValueError("memory=True divides ax in two, so ax must come from subplots().")
    grid = place.subgridspec(2, 1, height_ratios=heights)
    ax.set_subplotspec(grid[0])
    ax.tick_params(labelbottom=False)
    return ax.figure.add_subplot(grid[1], sharex=ax)


def new_axes(panels: list[Panel], *, managed: bool = False) -> Axes:
    return new_figure(WIDTH, _height(panels), managed=managed).subplots()


def _height(panels: list[Panel]) -> float:
    return MARGIN + 0.21 * sum(TITLE_HEIGHT + _row_heights(panel).sum() + GAP for panel in panels)


def _row_heights(panel: Panel) -> np.ndarray:
    heights = np.ones(len(panel.rows))
    heights[: panel.loop] = min(1.0, MAX_WORKER_ROWS / panel.loop)
    return heights


def draw(panels: list[Panel], ax: Axes) -> Figure:
    y, end = 0.0, max(1e-6, *(panel.end for panel in panels))
    ticks: dict[float, str] = {}
    for panel in panels:
        top, heights = y + TITLE_HEIGHT, _row_heights(panel)
        middles, y = top + heights.cumsum() - heights / 2, top + heights.sum() + GAP
        _draw_bars(ax, panel, middles, end)
        _draw_links(ax, panel, middles, end)
        _draw_title(ax, panel, top - 0.1)
        every = int(np.ceil(1 / heights[0]))  # thin rows are not all labelled
        for row in [*range(0, panel.loop - every + 1, every), *range(panel.loop, len(heights))]:
            ticks[middles[row]] = panel.rows[row]
    ax.set(xlim=(0, end * 1.005), ylim=(y, 0), xlabel="seconds")
    ax.set_yticks(list(ticks), list(ticks.values()), size=8.5)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    used = {bar.kind for panel in panels for bar in panel.bars}
    colours = dict(item for kind, item in enumerate(KINDS.items()) if kind in used)
    spacing = {"handletextpad": 0.4, "columnspacing": 1.2, "borderpad": 0}
    add_legend(ax, colours, loc="lower left", bbox_to_anchor=(0, 1), fontsize=8.5, **spacing)
    return ax.figure.figure


def _draw_title(ax: Axes, panel: Panel, y: float) -> None:
    style: Any = {"va": "bottom", "size": 9.5, **text_style(panel.title, panel.headline)}
    label = drawable(panel.title)
    label = label and shorten(label, 72 * len(label) // _width(label)) + "   "
    title = ax.text(0, y, label, weight="bold", transform=ax.get_yaxis_transform(), **style)
    ax.annotate(drawable(panel.headline), (1, 0), xycoords=title, **style).set_in_layout(False)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _draw_bars(ax: Axes, panel: Panel, middles: np.ndarray, end: float) -> None:
    heights = _row_heights(panel) * BAR_HEIGHT
    rows, kinds, starts, ends, fills = np.array([bar[:5] for bar in panel.bars]).reshape(-1, 5).T
    rows, pixel = rows.astype(int), end / 850
    # A slow sample stays visible however long the run, and a gap separates the wide bars.
    ends = np.where(np.isin(kinds, (SLOW, EARLY)), np.maximum(ends, starts + pixel), ends)
    ends = ends - pixel * 0.7 * ((ends - starts > 4 * pixel) & (fills == 1) & (kinds != BLOCKING))
    # Merged waits hang from the top of the row, or the merged steps would cover them.
    bottoms = middles[rows] + heights[rows] * np.where(kinds == WAIT, fills - 0.5, 0.5)
    tops = bottoms - heights[rows] * fills
    corners = np.array([(starts, bottoms), (starts, tops), (ends, tops), (ends, bottoms)])
    for kind, colour in enumerate(KINDS.values()):
        if (chosen := kinds == kind).any():
            smooth = not (kind == SAMPLE or (fills[chosen] < 1).any())  # smoothing makes seams
            style: Any = {"facecolors": colour, "linewidths": 0, "antialiaseds": smooth}
            bars = PolyCollection(corners.transpose(2, 0, 1)[chosen], snap=False, **style)
            ax.add_collection(bars, autolim=False)
    if 0 < (early := kinds == EARLY).sum() <= 200:
        ax.scatter(starts[early], middles[rows[early]], 12, "black", marker=">", linewidths=0)


def _draw_links(ax: Axes, panel: Panel, middles: np.ndarray, end: float) -> None:
    """Write each awaited sample's name on the loop's wait, if it fits, and join the two."""
    taken: list[tuple[float, float]] = []
    style: dict[str, Any] = {"size": 7.5, "color": "black", "ha": "center", "va": "center_baseline"}
    for row, start, stop, name in panel.links:
        name, y = drawable(name), middles[panel.loop]
        fits = stop - start > end * (_width(name) + 0.5) / 125
        if fits and all(stop <= left or right <= start for left, right in taken):
            taken.append((start, stop))
            ax.text((start + stop) / 2, y, name, clip_on=True, **style, **text_style(name))
            ax.plot([stop, stop], [middles[row], y], color=KINDS["waited for"], linewidth=0.7)
