"""The player as plain HTML, which needs no network, widget or kernel.

A page holds any number of `chart`s, and one `script` after them.
"""

from __future__ import annotations

import base64
import html
import json
import os
import zlib
from pathlib import Path
from typing import Any

from .._common.text import printable
from .scene import KINDS, Panel

PLAY_SECONDS = 6.0  # about how long a whole run takes to play
PLAYER = Path(__file__).with_name("player.js").read_text(encoding="utf-8")

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:;
    script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{title}</title>
<body style="max-width: 1100px; margin: 0 auto; padding: 12px">
{body}
</body>
</html>
"""


def escape(text: str) -> str:
    return html.escape(printable(text))


def encode(panels: list[Panel]) -> str:
    """Return the JSON that player.js draws."""

    def rounded(items: list[Any]) -> list[list[Any]]:
        return [[round(x, 7) if isinstance(x, float) else x for x in item] for item in items]

    plain = [
        {name: getattr(panel, name) for name in ("title", "headline", "rows", "loop", "end")}
        | {"bars": rounded(panel.bars), "links": rounded(panel.links)}
        for panel in panels
    ]
    scene = {"runs": plain, "kinds": list(KINDS.items()), "playSeconds": PLAY_SECONDS}
    return json.dumps(scene, separators=(",", ":"), ensure_ascii=False)


def chart(panels: list[Panel]) -> str:
    """Return an element that `script` turns into a player. Until then it shows the headlines."""
    lines = [f"{panel.title} {panel.headline}" for panel in panels]
    lines.append("The chart needs JavaScript. Open the file in a browser, or trust the notebook.")
    data = html.escape(encode(panels), quote=False).replace("'", "&#39;")  # JSON is full of "
    return f"<div data-dlviz-scene='{data}'>{'<br>'.join(map(escape, lines))}</div>"


def output(panels: list[Panel], png: bytes) -> str:
    """Return a whole player for a notebook to store. Where no script runs, it shows `png`."""
    packed = base64.b64encode(zlib.compress(encode(panels).encode())).decode()
    still = image(png, "; ".join(f"{panel.title} {panel.headline}" for panel in panels))
    return f'<div data-dlviz-packed="{packed}">{still}</div>{script()}'


def image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" style="max-width: 100%">' * bool(png)


def preformatted(text: str) -> str:
    style = "line-height: 1.4; white-space: pre-wrap; overflow-wrap: anywhere"
    lines = "\n".join(map(escape, text.splitlines()))
    return f'<pre style="{style}">{lines}</pre>' * bool(text)


def script() -> str:
    return f"<script>(() => {{\n{PLAYER}\nmountEmbedded();\n}})();</script>"


def is_html(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")


def save(path: Path, title: str, body: str) -> None:
    """Write a whole page. An old file stays as it was unless the new one is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        partial.write_text(PAGE.format(title=escape(title), body=body), encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
