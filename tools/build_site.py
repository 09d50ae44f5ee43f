"""Build the lessons, from their stored outputs, the manual and the API reference with Sphinx.

The pages go to the folder given, or to build/site.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from repository import ADDRESS, launch_links
from sphinx.cmd.build import build_main

ROOT = Path(__file__).parent.parent
PREDICT = re.compile(r"\bPredict\b|\band predict\b")


def adapt_lesson(path: Path) -> None:
    """Collapse the output that answers each prediction, and say where to run the lesson."""
    notebook, asked = nbformat.read(path, 4), False
    notebook.cells = [c for c in notebook.cells if "install" not in c.metadata.get("tags", [])]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            asked = asked or bool(PREDICT.search(cell.source))
        elif asked and cell.get("outputs"):
            cell.metadata.setdefault("tags", []).append("hide-output")
            asked = False
    title, _, rest = notebook.cells[0].source.partition("\n")
    notebook.cells[0].source = f"{title}\n\n{launch_links(ADDRESS, path.name)}\n\n{rest}"
    nbformat.write(notebook, path)


def build(output: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "source"  # laid out as the repository is, so that links hold
        shutil.copytree(ROOT / "site", source)
        for name in "docs", "notebooks":
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns(".*"))
        for name in "README.md", "LICENSE":
            shutil.copy(ROOT / name, source)
        for path in (source / "notebooks").glob("*.ipynb"):
            adapt_lesson(path)
        pages = Path(folder) / "html"  # the notebook plug-in writes beside it
        status = build_main(["-qW", "-d", f"{folder}/doctrees", str(source), str(pages)])
        if pages.exists():
            shutil.copytree(pages, output, dirs_exist_ok=True)
        return status


if __name__ == "__main__":
    sys.exit(build(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build" / "site"))
