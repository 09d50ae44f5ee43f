"""The workers' private memory over time."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._common.text import shorten
from .figures import LEGEND, WIDTH, drawable, new_figure, png, text_style
from .scene import Panel

HEIGHT = 1.9  # inches
COLOURS = "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"  # Okabe and Ito's


def require(panels: list[Panel]) -> None:
    if not any(len(panel.memory) for panel in panels):
        raise ValueError(
            "memory=True needs the workers' memory, and no timeline here has it. A simulation, a "
            "run with no workers and an older file have none. Use profile(loader) with "
            "num_workers of 1 or more, or leave out memory=True."
        )


def draw(panels: list[Panel], ax: Axes) -> None:
    """Draw a line for each worker process, in a colour for each run."""
    keys, labels = [], []
    for panel, colour in zip(panels, itertools.cycle(COLOURS)):
        for readings in _by_process(panel):
            times, megabytes = readings["time"] + panel.offset, readings["nbytes"] / 1e6
            ax.plot(times, megabytes, ".-", color=colour, linewidth=1.2, markersize=4)
        note = "a line for each worker" if len(panel.memory) else "memory was not recorded"
        labels.append(drawable(shorten(panel.title, 30) + ": " * bool(panel.title) + note))
        keys += ax.plot([], [], color=colour if len(panel.memory) else "none")
    place: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 2, "fontsize": 8.5}
    for text in ax.legend(keys, [""] * len(keys), **LEGEND, **place).get_texts():
        label = labels.pop(0)  # set afterwards, as a legend leaves out those that start with _
        text.set(text=label, **text_style(label))
    top = max(panel.memory["nbytes"].max(initial=1) for panel in panels) / 1e6
    end = max(1e-6, *(panel.end for panel in panels))
    ax.set(xlim=(0, end * 1.005), ylim=(0, top * 1.08), xlabel="seconds")
    ax.set_ylabel("private memory\n(MB)", size=8.5)
    ax.spines[["top", "right"]].set_visible(False)


def _by_process(panel: Panel) -> list[np.ndarray]:
    """Workers that are not persistent are new processes in each epoch."""
    readings = np.sort(panel.memory, order=["worker", "epoch", "time"])
    is_new = np.diff(readings["worker"]) != 0
    if not panel.persistent_workers:
        is_new |= np.diff(readings["epoch"]) != 0
    return np.split(readings, np.flatnonzero(is_new) + 1)


def picture(panels: list[Panel]) -> bytes:
    """Return this chart alone, as a PNG file."""
    figure = new_figure(WIDTH, HEIGHT + 0.6, managed=False)
    draw(panels, figure.subplots())
    return png(figure)
