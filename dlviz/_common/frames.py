"""Telling the user's code from that of libraries."""

from __future__ import annotations

import functools
import os
import re
import sysconfig

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARY_FOLDERS = OUR_FOLDER, sysconfig.get_path("stdlib") + os.sep, "<frozen"
# What IPython's kernel and its terminal give as the file name of a cell
CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input-")


@functools.cache
def is_library(path: str) -> bool:
    """Say whether a file belongs to Python, to dlviz or to an installed package."""
    return path.startswith(LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path
