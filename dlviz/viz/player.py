"""The Python half of the player. It sends the bars once, and player.js does the rest."""

from __future__ import annotations

import base64
import json
import os
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from . import charts, figures, gif
from .scene import KINDS, Run

PLAY_SECONDS = 6.0  # that a whole run takes to play, about


class Player(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("player.js").read_text(encoding="utf-8")
    scene = traitlets.Unicode().tag(sync=True)  # as one string, which a notebook stores compactly
    autoplay = traitlets.Bool(False).tag(sync=True)

    def __init__(self, runs: list[Run], *, autoplay: bool = False) -> None:
        self._runs = runs
        super().__init__(scene=_encode(runs), autoplay=autoplay)

    def show(self, runs: list[Run]) -> None:
        self._runs, self.scene = runs, _encode(runs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the animation as a GIF."""
        gif.save(self._runs, path, PLAY_SECONDS)

    def still(self) -> bytes:
        return figures.png(charts.draw(self._runs, charts.new_axes(self._runs)))

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return with_still(super()._repr_mimebundle_(**kwargs), self.still(), repr(self))

    def __repr__(self) -> str:
        return f"<animated Gantt chart: {', '.join(run.title or 'one run' for run in self._runs)}>"


def with_still(bundle: Any, png: bytes, text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add a picture to a widget's output, for viewers that have no kernel."""
    data, metadata = bundle if isinstance(bundle, tuple) else (bundle, {})
    return {**data, "image/png": base64.b64encode(png).decode(), "text/plain": text}, metadata


def _encode(runs: list[Run]) -> str:
    def rounded(item: tuple[Any, ...]) -> list[Any]:
        return [round(each, 7) if isinstance(each, float) else each for each in item]

    plain = [
        {**vars(run), "bars": list(map(rounded, run.bars)), "links": list(map(rounded, run.links))}
        for run in runs
    ]
    scene = {"runs": plain, "kinds": list(KINDS.items()), "playSeconds": PLAY_SECONDS}
    return json.dumps(scene, separators=(",", ":"), ensure_ascii=False)
