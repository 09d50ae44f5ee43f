"""Samples a second against workers."""

from __future__ import annotations

import math
import textwrap
from typing import Any

from matplotlib.figure import Figure

from .._common.text import shorten
from ..viz.figures import drawable, new_figure, text_style
from .loaders import LOADERS
from .results import Results

COLOURS = "#555555", "#e69f00", "#cc79a7", "#d55e00", "#009e73", "#0072b2", "#56b4e9"  # Okabe-Ito
MARKERS = "os^vDP*X<>p"
COLUMNS = 3  # of panels, in a row


def plot_throughput(*results: Results) -> Figure:
    """Draw a panel for each result, on one scale. A whisker spans the fastest and slowest run."""
    if not results or not all(isinstance(each, Results) for each in results):
        raise TypeError("plot_throughput needs results, as in plot_throughput(Results.load(path)).")
    shape = math.ceil(len(results) / COLUMNS), min(len(results), COLUMNS)
    figure = new_figure(3 + 4.4 * shape[1], 3.6 * shape[0])
    axes = [figure.add_subplot(*shape, number + 1) for number in range(len(results))]
    top = max(
        (each.parameters["samples"] / row.fastest for each in results for row in each.rows()),
        default=0,
    )
    lines, styles = {}, list(LOADERS)
    for ax, each, title in zip(axes, results, _titles(results), strict=True):
        rows, samples = each.rows(), each.parameters["samples"]
        names = list(dict.fromkeys(row.loader for row in rows))
        counts = sorted({row.workers for row in rows})
        for number, name in enumerate(names):
            styles += [name] * (name not in styles)
            mine, style = [row for row in rows if row.loader == name], styles.index(name)
            nudge = 0.03 * (number - (len(names) - 1) / 2)  # so that whiskers stay apart
            lines[name] = ax.errorbar(
                [counts.index(row.workers) + nudge for row in mine],
                [row.samples_per_second for row in mine],
                [
                    [row.samples_per_second - samples / row.slowest for row in mine],
                    [samples / row.fastest - row.samples_per_second for row in mine],
                ],
                color=COLOURS[style % len(COLOURS)],
                marker=MARKERS[style % len(MARKERS)],
                elinewidth=0.8,
                clip_on=False,
            )
        ax.set_xticks(range(len(counts)), map(str, counts))
        ax.set(xlabel="workers", xlim=(-0.3, max(len(counts), 1) - 0.7))
        ax.set(ylabel="samples a second", ylim=(0, 1.08 * top or 1))
        ax.set_title(title, loc="left", size=10, **text_style(title))
        ax.spines[["top", "right"]].set_visible(False)
    labels = [shorten(drawable(name), 40) for name in lines]
    handles: Any = lines.values()  # containers, which the stubs do not accept as handles
    legend = figure.legend(handles, labels, loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set(**text_style(*labels))
    return figure


def _titles(results: tuple[Results, ...]) -> list[str]:
    """Name each panel. Several also get a number, and their file or date, to tell them apart."""

    def wrap(text: str) -> str:
        return textwrap.fill(drawable(text), 48, max_lines=4)

    if len(results) == 1:
        return [wrap(results[0].title)]
    return [
        wrap(f"{number}. {each.title}") + "\n" + wrap(each.file_name or each.date)
        for number, each in enumerate(results, 1)
    ]
