"""What all still pictures share."""

from __future__ import annotations

import io
import sys
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

DPI = 96
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a label is never mathematics


class Picture(Figure):
    """Shows once as a cell's result. Outside a notebook, pyplot can show it too."""

    def _repr_png_(self) -> bytes:
        return png(self)


def new_figure(width: float, height: float, *, managed: bool = True) -> Figure:
    options: dict[str, Any] = {
        "figsize": (width, height),
        "dpi": DPI,
        "layout": ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08),
    }
    if managed and "matplotlib.pyplot" in sys.modules and "ipykernel" not in sys.modules:
        return sys.modules["matplotlib.pyplot"].figure(**options)
    figure = Picture(**options)
    FigureCanvasAgg(figure)
    return figure


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=DPI, metadata={"Software": None})
    return file.getvalue()
