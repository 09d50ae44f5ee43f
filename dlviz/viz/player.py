"""The Python half of the player. It sends the bars once, and player.js does the rest."""

from __future__ import annotations

import base64
import os
from typing import Any

import anywidget
import traitlets

from ..timeline.files import output_path
from . import charts, embed, figures, gif
from .scene import Panel

WIDGET = """
export default {
  render({ model, el }) {
    const player = mount(el, model.get("scene"), model.get("autoplay"));
    const load = () => player.load(model.get("scene"));
    model.on("change:scene", load);
    return () => (model.off("change:scene", load), player.close());
  },
};
"""


class Player(anywidget.AnyWidget):
    """The widget that `animate` returns.

    As a cell's output it is plain HTML, which still plays when the kernel is gone.
    """

    _ipython_display_ = None  # ipywidgets 7 has one, which IPython would prefer
    _esm = embed.PLAYER + WIDGET
    scene = traitlets.Unicode().tag(sync=True)  # as one string, which a notebook stores compactly
    autoplay = traitlets.Bool(False).tag(sync=True)

    def __init__(self, panels: list[Panel], *, autoplay: bool = False) -> None:
        self._panels = panels
        super().__init__(scene=embed.encode(panels), autoplay=autoplay)

    def show(self, panels: list[Panel]) -> None:
        self._panels, self.scene = panels, embed.encode(panels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the animation as a GIF, or as a web page that plays with no kernel or network.

        Args:
            path: The file to write, whose name must end in .gif or .html.
        """
        path = output_path(path)
        if embed.is_html(path):
            embed.save(path, "Data loading timeline", embed.chart(self._panels) + embed.script())
        elif path.suffix.lower() == ".gif":
            gif.save(self._panels, path, embed.PLAY_SECONDS)
        else:
            raise ValueError(f"To save an animation, {str(path)!r} must end in .gif or .html.")

    def still(self) -> bytes:
        return figures.small_png(charts.draw(self._panels, charts.new_axes(self._panels)))

    def _repr_mimebundle_(self, **_: Any) -> Any:
        png = self.still()
        return {
            "text/html": embed.output(self._panels, png),
            "image/png": base64.b64encode(png).decode(),
            "text/plain": repr(self),
        }, {}

    def __repr__(self) -> str:
        titles = ", ".join(panel.title or "one run" for panel in self._panels)
        return f"<animated Gantt chart: {titles}>"
