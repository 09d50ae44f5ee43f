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
from .scene import KINDS, Panel

PLAY_SECONDS = 6.0  # about how long a whole run takes to play


class Player(anywidget.AnyWidget):
    """The widget that `animate` returns."""

    _esm = Path(__file__).with_name("player.js").read_text(encoding="utf-8")
    scene = traitlets.Unicode().tag(sync=True)  # as one string, which a notebook stores compactly
    autoplay = traitlets.Bool(False).tag(sync=True)

    def __init__(self, panels: list[Panel], *, autoplay: bool = False) -> None:
        self._panels = panels
        super().__init__(scene=_encode(panels), autoplay=autoplay)

    def show(self, panels: list[Panel]) -> None:
        self._panels, self.scene = panels, _encode(panels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the animation as a GIF.

        Args:
            path: The file to write, whose name must end in .gif.
        """
        gif.save(self._panels, path, PLAY_SECONDS)

    def still(self) -> bytes:
        return figures.png(charts.draw(self._panels, charts.new_axes(self._panels)))

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return with_still(super()._repr_mimebundle_(**kwargs), self.still(), repr(self))

    def __repr__(self) -> str:
        titles = ", ".join(panel.title or "one run" for panel in self._panels)
        return f"<animated Gantt chart: {titles}>"


def with_still(bundle: Any, png: bytes, text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add a picture to a widget's output, for viewers that have no kernel."""
    data, metadata = bundle if isinstance(bundle, tuple) else (bundle, {})
    return {**data, "image/png": base64.b64encode(png).decode(), "text/plain": text}, metadata


def _encode(panels: list[Panel]) -> str:
    def rounded(items: list[Any]) -> list[list[Any]]:
        return [[round(x, 7) if isinstance(x, float) else x for x in item] for item in items]

    plain = [
        {name: getattr(panel, name) for name in ("title", "headline", "rows", "loop", "end")}
        | {"bars": rounded(panel.bars), "links": rounded(panel.links)}
        for panel in panels
    ]
    scene = {"runs": plain, "kinds": list(KINDS.items()), "playSeconds": PLAY_SECONDS}
    return json.dumps(scene, separators=(",", ":"), ensure_ascii=False)
