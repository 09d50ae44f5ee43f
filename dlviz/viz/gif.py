"""An animation as a file."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from . import charts
from .scene import Panel

FRAME_MS, HOLD_MS = 100, 2500  # how long each frame shows, and the last one


def save(panels: list[Panel], path: Path, seconds: float) -> None:
    """Draw the chart with and without its bars, and wipe from one to the other."""
    from tqdm.auto import tqdm

    ax = charts.new_axes(panels)
    figure = charts.draw(panels, ax)

    def pixels() -> np.ndarray:
        figure.canvas.draw()
        return np.array(figure.canvas.buffer_rgba())[..., :3]  # type: ignore[attr-defined]

    full = pixels()
    figure.set_layout_engine("none")
    for artist in [*ax.collections, *ax.lines, *(text for text in ax.texts if text.get_clip_on())]:
        artist.remove()
    empty, box = pixels(), ax.get_window_extent()
    palette = Image.fromarray(full).quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=1)
    frames, rows = [], slice(len(full) - int(box.y1), len(full) - int(box.y0))
    playheads = np.linspace(box.x0, box.x1, round(seconds * 1000 / FRAME_MS)).astype(int)
    for x in tqdm(playheads, path.name, unit="frame"):
        frame = empty.copy()
        frame[:, :x], frame[rows, x] = full[:, :x], 90
        frames.append(frame)
    images = map(Image.fromarray, [*frames, full])
    first, *rest = (each.quantize(palette=palette, dither=Image.Dither.NONE) for each in images)
    durations = [FRAME_MS] * len(frames) + [HOLD_MS]
    first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)
