"""The repository's public address, and the links and install cell that follow from it."""

import re

# As https://github.com/OWNER/REPOSITORY. After a change, run `make notebooks site`.
ADDRESS = ""

INSTALL = """\
# On Colab or Kaggle, this installs dlviz and keeps their torch. Elsewhere it does nothing.
import importlib.metadata
import importlib.util
import os

hosted = "COLAB_RELEASE_TAG" in os.environ or "KAGGLE_KERNEL_RUN_TYPE" in os.environ
if hosted and not importlib.util.find_spec("dlviz"):
    keep = f"torch=={importlib.metadata.version('torch')}"
"""
FROM_GITHUB = """\
    %pip install -q "dlviz-torch[bench] @ git+https://github.com/NAME" anywidget {keep}"""
BY_HAND = """\
    raise ModuleNotFoundError(
        "dlviz has no public address yet, and `dlviz` on PyPI is another project. Upload its "
        f"folder, and run: %pip install './FOLDER[bench]' anywidget {keep}"
    )"""


def github_name(address: str) -> str:
    """Return OWNER/REPOSITORY."""
    pattern = r"(?:(?:https?://)?(?:www\.)?|git@)github\.com[/:]([\w-]+/[\w.-]+?)(?:\.git)?/?"
    if not (found := re.fullmatch(pattern, address.strip())):
        raise ValueError(f"ADDRESS must be https://github.com/OWNER/REPOSITORY, not {address!r}")
    return found[1]


def install_cell(address: str) -> str:
    return INSTALL + (FROM_GITHUB.replace("NAME", github_name(address)) if address else BY_HAND)


def launch_links(address: str, notebook: str) -> str:
    """Return a line of Markdown that says where a reader can run a notebook."""
    local = "[on your machine](../docs/installing.md)"
    if not address:
        return f"Run this lesson {local}."
    name = github_name(address)
    colab = f"https://colab.research.google.com/github/{name}/blob/main/notebooks/{notebook}"
    binder = f"https://mybinder.org/v2/gh/{name}/main?urlpath=lab/tree/notebooks/{notebook}"
    return f"Run this lesson on [Colab]({colab}), on [Binder]({binder}) or {local}."
