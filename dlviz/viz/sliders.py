"""A box of widgets that leaves a picture in a saved notebook.

A widget lives in its kernel. Without that kernel, JupyterLab shows an error in its place, and
ignores any picture in the same output. So the picture is a second output, whose style sheet shows
only one of the two.
"""

from __future__ import annotations

import base64
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from . import embed

WIDGET = "application/vnd.jupyter.widget-view+json"
NOTE = "This is a saved result. To use the controls, run the notebook again, up to this cell."
STYLE = """<style>
body:has(.live-ID) .still-ID,
.jp-OutputArea-child:has(+ * .still-ID):not(:has(.live-ID)) { display: none !important; }
</style>"""


class Sliders(widgets.VBox):
    """Controls that wrap, above their results. A subclass gives `still` and `__repr__`."""

    def __init__(self, controls: list[Any], results: list[Any]) -> None:
        row = widgets.Box(controls, layout={"flex_flow": "row wrap"})
        super().__init__([row, *results])
        self.add_class(f"live-{self.model_id}")

    def still(self) -> tuple[str, bytes]:
        """Return the present result as text and a PNG. Either may be empty."""
        raise NotImplementedError

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        text, png = self.still()
        body = embed.preformatted(text) + embed.image(png, "The result") + f"<p><i>{NOTE}</i></p>"
        data = {
            WIDGET: {"version_major": 2, "version_minor": 0, "model_id": self.model_id},
            "text/html": STYLE.replace("ID", self.model_id)
            + f'<div class="still-{self.model_id}">{body}</div>',
            "text/plain": repr(self),
        }
        return data | ({"image/png": base64.b64encode(png).decode()} if png else {}), {}

    def _ipython_display_(self, **_: Any) -> None:
        data = self._repr_mimebundle_()[0]
        display({WIDGET: data.pop(WIDGET), "text/plain": ""}, raw=True)
        display(data, raw=True)
