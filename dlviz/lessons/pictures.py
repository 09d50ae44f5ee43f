"""Pictures that only the lessons need."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..viz import embed, figures
from ..viz.scene import KINDS


def live(function: Callable[..., Figure | None], **controls: Any) -> Any:
    """Like `ipywidgets.interact`, but a viewer with no kernel still shows the first result."""
    import ipywidgets as widgets

    from ..viz.sliders import Sliders

    text = widgets.HTML()
    picture = widgets.Image(layout={"max_width": "100%", "width": "922px", "margin": "0"})

    class Live(Sliders):
        """The controls and their output, with a still picture for viewers with no kernel."""

        text = ""

        def update(self, _: Any = None) -> None:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                figure = function(**{name: each.value for name, each in inputs.items()})
            self.text = printed.getvalue().rstrip()
            text.value = embed.preformatted(self.text)
            picture.value = figures.small_png(figure) if figure else b""
            picture.layout.display = None if figure else "none"

        def still(self) -> tuple[str, bytes]:
            return self.text, bytes(picture.value)

        def __repr__(self) -> str:
            return self.text

    inputs = {}
    for name, choices in controls.items():
        if isinstance(choices, tuple):
            low, value, high = choices
            inputs[name] = widgets.IntSlider(value, low, high, continuous_update=False)
        else:
            inputs[name] = widgets.Dropdown(options=choices)
        inputs[name].description, inputs[name].style.description_width = name, "100px"
    box = Live(list(inputs.values()), [text, picture])
    box.update()
    for each in inputs.values():
        each.observe(box.update, "value")
    return box


def plot_moves(arrivals: Sequence[int], slow_counts: Sequence[int]) -> Figure:
    """Draw how far each batch moved. `arrivals` are batch numbers in the order of delivery."""
    figure = figures.new_figure(9.6, 2.6)
    ax, numbers = figure.subplots(), np.array(arrivals)
    moves, counts = np.arange(len(numbers)) - numbers, np.array(slow_counts)[numbers]
    for label, kind, mine in [
        ("no slow sample", "sample", counts == 0),
        ("one", "slow sample", counts == 1),
        ("two or more", "waited for", counts > 1),
    ]:
        ax.scatter(numbers[mine], moves[mine], 14, KINDS[kind], label=label)
    ax.axhline(0, color="grey", linewidth=0.8)
    ax.set(xlabel="batch, in the sampler's order", ylabel="steps late")
    title = f"No batch of {len(numbers)} moved more than {abs(moves).max()} steps"
    ax.set_title(title, loc="left", size=10, weight="bold")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def plot_images(rows: Mapping[str, Any]) -> Figure:
    """Draw a labelled row for each batch of small grey images, whose values are from 0 to 1."""
    figure = figures.new_figure(9.6, 0.15 + 0.6 * len(rows))
    for ax, (label, batch) in zip(
        figure.subplots(len(rows), squeeze=False)[:, 0], rows.items(), strict=True
    ):
        spaced = np.pad(np.asarray(batch, float), [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
        ax.imshow(np.hstack(list(spaced)), "gray", vmin=0, vmax=1, interpolation="nearest")
        ax.set_ylabel(label, rotation=0, ha="right", va="center", size=9.5)
        ax.set(xticks=[], yticks=[], frame_on=False, anchor="W")
    return figure


def plot_scores(scores: Mapping[str, Sequence[float]]) -> Figure:
    """Draw a row for each setting, with a dot for each seed's accuracy and a bar at their mean."""
    figure = figures.new_figure(9.6, 0.8 + 0.35 * len(scores))
    ax = figure.subplots()
    for row, values in enumerate(scores.values()):
        ax.scatter(values, [row] * len(values), 30, KINDS["collate"], alpha=0.6, linewidths=0)
        ax.vlines(np.mean(values), row - 0.3, row + 0.3, "black")
    ax.set_yticks(range(len(scores)), list(scores))
    ax.set(xlabel="held-out accuracy: a dot for each seed, and a bar at their mean")
    ax.xaxis.set_major_formatter("{x:.1%}")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    return figure
