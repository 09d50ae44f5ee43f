"""Who gets which index."""

from __future__ import annotations

import copy
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .._common import nesting
from .._common.text import plural, shorten
from .figures import drawable, new_figure, text_style
from .scene import KINDS

MOST_ITEMS = 5_000_000  # from one sampler
MOST_COLUMNS, MOST_RANKS = 400, 4096
COLOURS = {
    "": "#00000000",
    "once": KINDS["sample"],
    "duplicate": KINDS["slow sample"],
    "gap": KINDS["waited for"],
}
ONCE, DUPLICATE, GAP = 1, 2, 3


def plot_shards(samplers: Iterable[Any] | Mapping[str, Any]) -> Figure:
    """Draw who gets which index in one epoch, mark duplicates and gaps, and print the counts.

    Args:
        samplers: A sampler, batch sampler or sequence of indices for each rank, in order or by
            label. A gap is an index that no rank gets, among
            the `indices` or the dataset that the samplers hold.
    """
    labelled = _labelled(samplers)
    shards = {label: _read(sampler) for label, sampler in labelled.items()}
    counts = Counter(index for shard in shards.values() for index in shard)
    expected = set().union(*map(_expected, labelled.values()))
    gaps = expected - counts.keys()
    columns = sorted(
        expected | counts.keys(),
        key=lambda key: (0, key, "") if isinstance(key, int) else (1, 0, str(key)),
    )
    summary = (
        f"{plural(sum(counts.values()), 'draw')} of {plural(len(counts), 'index', 'indices')}: "
        f"{plural(sum(counts.values()) - len(counts), 'duplicate')}, {plural(len(gaps), 'gap')}"
    )
    print(f"{summary}; per rank {', '.join(f'{len(shard):,}' for shard in shards.values())}")

    # With more indices than pixels, a column shows the worst of several.
    width = max(min(len(columns), MOST_COLUMNS), 1)
    column_of = {key: place * width // len(columns) for place, key in enumerate(columns)}
    grid = np.zeros((len(shards) + 1, width), int)
    for row, shard in enumerate([*shards.values(), columns]):
        marks = [min(counts[key], DUPLICATE) or GAP for key in shard]
        np.maximum.at(grid[row], [column_of[key] for key in shard], marks)
    names = [f"{shorten(drawable(label), 40)} ({len(shard):,})" for label, shard in shards.items()]
    return _draw(grid, [*names, "all ranks"], columns, summary)


def _draw(grid: np.ndarray, names: list[str], columns: list[Any], summary: str) -> Figure:
    figure, (rows, width) = new_figure(9.6, 1.0 + 0.27 * min(len(grid), 65)), grid.shape
    ax = figure.subplots()
    edges: dict[str, Any] = (
        {"edgecolors": "white", "linewidth": 1} if max(grid.shape) <= 100 else {}
    )
    ax.pcolormesh(
        np.arange(width + 1) - 0.5,
        np.arange(rows + 1) - 0.5,
        grid,
        cmap=ListedColormap(list(COLOURS.values())),
        vmin=0,
        vmax=GAP,
        **edges,
    )
    ax.axhline(rows - 1.5, color="grey", linewidth=0.8)
    ax.set(ylim=(rows - 0.5, -0.5), xlabel="index")
    shown = range(rows - 1, -1, -math.ceil(rows / 65))
    ax.set_yticks(shown[::-1], [names[row] for row in shown[::-1]], size=9, **text_style(*names))
    every = 1 if width <= 30 else -(-width // 15)
    ticks = range(0, width if columns else 0, every)
    keys = [shorten(drawable(str(columns[-(-x * len(columns) // width)])), 12) for x in ticks]
    ax.set_xticks(ticks, keys, size=8, **text_style(*keys))
    ax.set_title(summary, loc="left", size=10, weight="bold")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    patches = [Patch(color=colour, label=name) for name, colour in COLOURS.items() if name]
    ax.legend(
        handles=patches,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=3,
        frameon=False,
        fontsize=9,
        borderaxespad=0,
        handlelength=1,
    )
    return figure


def _labelled(samplers: Any) -> dict[str, Any]:
    if isinstance(samplers, Mapping):
        labelled = {str(label): each for label, each in samplers.items()}
    else:
        found = samplers if _has_items(samplers) else []
        labelled = {
            f"rank {n}": each for n, each in zip(range(MOST_RANKS + 1), found, strict=False)
        }
    if not labelled or not all(map(_has_items, labelled.values())):
        raise TypeError(
            "plot_shards needs one sampler for each rank, as in "
            "[MySampler(..., num_replicas=4, rank=rank) for rank in range(4)]."
        )
    if len(labelled) > MOST_RANKS:
        raise ValueError(f"plot_shards draws at most {MOST_RANKS:,} ranks. Pass fewer.")
    return labelled


def _has_items(each: Any) -> bool:
    return isinstance(each, Iterable) and not isinstance(each, str) and getattr(each, "ndim", 1) > 0


def _read(sampler: Any) -> list[Any]:
    """Return one epoch's indices, from a copy so that the sampler does not count it as a pass."""
    indices: list[Any] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has given the same order twice")
        for item in copy.copy(sampler) if hasattr(sampler, "set_epoch") else _plain(sampler):
            item = _plain(item)
            indices += map(_plain, item) if isinstance(item, (list, tuple, range)) else [item]
            if len(indices) > MOST_ITEMS:
                raise ValueError(
                    f"{type(sampler).__name__} gives more than {MOST_ITEMS:,} indices, or is "
                    "endless. Audit it on a smaller dataset."
                )
    return indices


def _plain(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else item


def _expected(sampler: Any) -> set[Any]:
    """Return the indices that a sampler is meant to cover, as far as its attributes say."""
    for layer in nesting.layers(getattr(sampler, "wrapped", sampler)):
        indices: Any = getattr(layer, "indices", None)
        if _has_items(indices):  # a tensor's is a method
            return set(map(_plain, _plain(indices)))
        for name in "dataset", "data_source", "weights":
            if hasattr(getattr(layer, name, None), "__len__"):
                return set(range(len(getattr(layer, name))))
    return set()
