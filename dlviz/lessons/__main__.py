"""Copies the lessons to a folder of the user's own."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

IN_WHEEL, IN_CHECKOUT = Path(__file__).parent / "notebooks", Path(__file__).parents[2] / "notebooks"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "dlviz lessons", description="Copy the lessons. No file is overwritten."
    )
    parser.add_argument("folder", nargs="?", default="dlviz-lessons", help="default: %(default)s")
    folder = Path(parser.parse_args(arguments).folder).expanduser()
    source = IN_WHEEL if IN_WHEEL.is_dir() else IN_CHECKOUT
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in sorted([*source.glob("*.ipynb"), *source.glob("*.gif")]):
            try:
                with (folder / path.name).open("xb") as file:
                    file.write(path.read_bytes())
                print("copied", path.name)
            except FileExistsError:
                print("kept your", path.name)
    except OSError as error:
        parser.error(f"cannot copy to {folder}: {error}")
    print("Start with: jupyter lab", shlex.quote(str(folder / "00_start_here.ipynb")))


if __name__ == "__main__":
    main()
