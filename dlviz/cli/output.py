"""The output folder: timelines/, report.html and report.json."""

from __future__ import annotations

import contextlib
import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .._common.text import printable

if TYPE_CHECKING:
    from ..report.report import Report
    from ..timeline.record import Timeline


def say(message: str) -> None:
    """Write to stderr, since stdout is the script's."""
    with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that was reading it
        print(f"dlviz: {printable(message)}", file=sys.stderr)


def claim(wanted: Path) -> Path:
    """Return `wanted`, or the first of wanted-2, wanted-3, ... that no other run has used."""
    numbered = (Path(f"{wanted.resolve()}-{number}") for number in itertools.count(2))
    folder = next(filter(_reserve, itertools.chain([wanted], numbered)))
    if folder != wanted:
        say(f"{wanted} holds another run, which is kept. This one goes to {folder}.")
    return folder


def _reserve(folder: Path) -> bool:
    if (folder / "report.html").exists() or (folder / "report.json").exists():
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / "timelines").mkdir()  # of several runs that start at once, one succeeds
    except FileExistsError:
        return False
    return True


def release(folder: Path) -> None:
    """Remove what `claim` made, if it is still empty."""
    with contextlib.suppress(OSError):
        (folder / "timelines").rmdir()
        folder.rmdir()


def write_report(timelines: list[Timeline], folder: Path) -> Report:
    from ..report.report import Report

    report = Report(by_name(timelines))
    report.save(folder / "report.html")
    (folder / "report.json").write_text(report.to_json(), encoding="utf-8")
    return report


def by_name(timelines: list[Timeline]) -> dict[str, Timeline]:
    named: dict[str, Timeline] = {}
    for timeline in sorted(timelines, key=_order):
        settings = timeline._tables.settings
        name = base = settings.label or "loader"
        if (settings.world_size or 1) > 1:
            name = base = f"{base}, rank {settings.rank}"
        numbers = itertools.count(2)
        while name in named:
            name = f"{base} ({next(numbers)})"
        if name != base:
            say(f"{base} was recorded more than once. The later one is named {name}.")
        named[name] = timeline
    return named


def _order(timeline: Timeline) -> tuple[int, int]:
    return timeline._tables.settings.rank or 0, timeline._tables.origin_ns
