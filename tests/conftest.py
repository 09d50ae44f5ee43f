import gc
import inspect
import multiprocessing
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import wait_until

settings.register_profile(
    "dlviz", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dlviz")
torch.set_num_threads(1)
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["dlviz.tracing.trace"])  # so workers need no imports


SLOW_FOLDERS = {"course", "frameworks", "notebooks"}
SPAWN_FILES = {"test_drop_in.py", "test_promises.py", "test_tracing.py", "test_watch.py"}
PURE_FILES = {"test_scheduler.py", "test_simulation.py", "test_diagnosis.py", "test_package.py"}
SLOW_SOURCE = re.compile(r'\b(python|torchrun|bench|sweep)\(|subprocess\.|"(spawn|forkserver)"')


def is_slow(item):
    """Say whether a test runs the course, a framework or a benchmark, or starts a new Python."""
    if item.path.parent.name in SLOW_FOLDERS:
        return True
    if re.search(r"\[.*\b(spawn|forkserver)\b", item.name):
        return True
    fixtures = [getattr(item.module, name, None) for name in item.fixturenames]
    sources = (inspect.getsource(each) for each in [item.function, *fixtures] if is_code(each))
    bodies = (source.partition("def ")[2] for source in sources)  # without the decorators
    return any(map(SLOW_SOURCE.search, bodies))


def is_portable(item):
    """Say whether a test should also pass on macOS and Windows."""
    is_spawned = re.search(r"\[.*\bspawn\b", item.name) and item.path.name in SPAWN_FILES
    return is_spawned or item.path.parent.name == "samplers" or item.path.name in PURE_FILES


def is_code(value):
    return inspect.isfunction(inspect.unwrap(value))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if is_portable(item):
            item.add_marker(pytest.mark.portable)
        if is_slow(item):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def no_worker_left(monkeypatch):
    for name in "RANK", "WORLD_SIZE":
        monkeypatch.delitem(os.environ, name, raising=False)
    yield
    if multiprocessing.active_children():
        gc.collect()
    wait_until(lambda: not multiprocessing.active_children())  # torch ends its own without waiting


@pytest.fixture(params=multiprocessing.get_all_start_methods())
def start_method(request):
    return request.param
