"""For nbval, which runs each cell of notebooks/ as a test."""

import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # kernels run side by side, and idle threads would spin


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb":  # its cells share a kernel, and so a test process
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
