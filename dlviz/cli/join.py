"""`dlviz report`: join saved timelines into one report."""

from __future__ import annotations

import argparse
import hashlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from . import output

if TYPE_CHECKING:
    from ..timeline.record import Timeline


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "dlviz report",
        description="Write one report from saved timelines, such as those of several machines.",
        allow_abbrev=False,
    )
    parser.add_argument("paths", nargs="+", metavar="FILE_OR_DIR")
    parser.add_argument(
        "--output", default="dlviz-report", metavar="DIR", help="default: %(default)s"
    )
    given = parser.parse_intermixed_args(arguments)
    try:
        found = load([Path(each).expanduser() for each in given.paths])
        folder = output.claim(Path(given.output).expanduser())
        for number, path in enumerate(found):
            suffix = ".json.gz" if path.suffix == ".gz" else ".json"
            shutil.copyfile(path, folder / "timelines" / f"{number}{suffix}")
        report = output.write_report(list(found.values()), folder)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"{report!r}\nThe report is {folder / 'report.html'}")
    return 0


def load(paths: list[Path]) -> dict[Path, Timeline]:
    """Load each timeline once, however many copies of it there are."""
    files = [file for path in paths for file in files_in(path)]
    from ..timeline.record import Timeline

    unique = {hashlib.sha256(file.read_bytes()).digest(): file for file in files}
    return {file: Timeline.load(file) for file in unique.values()}


def files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"there is no file or folder {path}")
    if path.is_file():
        return [path]
    folder = path / "timelines" if (path / "timelines").is_dir() else path
    files = [*folder.glob("[!.]*.json"), *folder.glob("[!.]*.json.gz")]
    if not (files := sorted(each for each in files if each.name != "report.json")):
        raise ValueError(
            f"{path} holds no timelines. Name the output folder of each `dlviz run`, "
            "or files from timeline.save."
        )
    return files
