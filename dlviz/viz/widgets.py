"""`animate` and `explore`, which load Jupyter's libraries only when they are called."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..timeline.record import Timeline
from . import scene

if TYPE_CHECKING:
    from .explorer import Explorer
    from .player import Player


def animate(timelines: Timeline | Mapping[str, Timeline]) -> Player:
    """Return `gantt`'s chart as a widget to play, scrub, zoom and hover over, or to `.save`."""
    _require_widgets("animate")
    from .player import Player

    return Player(scene.build(timelines, "animate"), autoplay=True)


def explore(timeline_or_seconds_per_sample: Timeline | Iterable[float]) -> Explorer:
    """Return a widget with sliders over `simulate`."""
    _require_widgets("explore")
    from .explorer import Explorer

    return Explorer(timeline_or_seconds_per_sample)


def _require_widgets(caller: str) -> None:
    if not (find_spec("anywidget") and find_spec("ipywidgets") and find_spec("tqdm")):
        raise ImportError(
            f"{caller} is a Jupyter widget. Install dlviz-torch with its notebook extra, or run "
            "`pip install anywidget ipywidgets tqdm`. gantt draws the same chart without them."
        )
