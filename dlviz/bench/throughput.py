"""Samples a second against workers."""

from __future__ import annotations

import textwrap

from matplotlib.figure import Figure

from .._common.text import shorten
from ..viz.figures import drawable, new_figure, text_style
from .loaders import LOADERS
from .results import Results

COLOURS = "#555555", "#e69f00", "#cc79a7", "#d55e00", "#009e73", "#0072b2", "#56b4e9"  # Okabe-Ito
MARKERS = "os^vDP*X<>p"


def plot_throughput(*results: Results) -> Figure:
    """Draw a panel for each result, on one scale. A whisker spans the fastest and slowest run."""
    if not results or not all(isinstance(each, Results) for each in results):
        raise TypeError("plot_throughput needs results, as in plot_throughput(Results.load(path)).")
    figure = new_figure(min(3 + 4.4 * len(results), 16), 3.6)
    axes = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    lines, styles = {}, list(LOADERS)
    for ax, each in zip(axes, results, strict=True):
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
            )
        ax.set_xticks(range(len(counts)), map(str, counts))
        ax.set(xlabel="workers", xlim=(-0.3, max(len(counts), 1) - 0.7))
        title = textwrap.fill(drawable(each.title), 48, max_lines=4)
        ax.set_title(title, loc="left", size=10, **text_style(title))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set(ylabel="samples a second", ylim=(0, None))
    labels = [shorten(drawable(name), 40) for name in lines]
    legend = figure.legend(lines.values(), labels, loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set(**text_style(*labels))
    return figure
