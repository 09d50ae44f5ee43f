"""Runs the core suite a second time, with three threads in each worker."""

import inspect
import re

import pytest

from dlviz import UnorderedLoader
from tests.helpers import own_draws

CORE = "test_drop_in", "test_endings", "test_faults", "test_resume"
# These rest on stored draws, on one sample at a time, or on a new process.
ONE_THREAD = (
    "FIXTURES",
    "filename",
    "overtaken",
    "IterableDataset",
    "Stream",
    "inspect.",
    "stuck",
    "subprocess",
)


def pytest_generate_tests(metafunc):
    source, module = inspect.getsource(metafunc.function), metafunc.module.__name__
    if module.endswith(CORE) and not hasattr(metafunc.function, "hypothesis"):
        counts = [1] if any(word in source for word in ONE_THREAD) else [1, 3]
        metafunc.parametrize("default_threads", counts, indirect=True, ids=lambda n: f"threads{n}")


@pytest.fixture(autouse=True)
def default_threads(request, monkeypatch):
    if (threads := getattr(request, "param", 1)) == 1:
        return
    original = UnorderedLoader.__init__

    def init(self, *args, **options):
        in_order = not options.get("num_workers")  # as it is with no workers and one thread
        original(self, *args, **{"threads": threads, "in_order": in_order} | options)

    monkeypatch.setattr(UnorderedLoader, "__init__", init)
    monkeypatch.setattr(request.module, "draws", own_draws, raising=False)


def pytest_collection_modifyitems(items):
    """A start method is tried with one thread only, but for fork."""
    items[:] = [
        i for i in items if not ("threads3" in i.name and re.search("spawn|forkserver", i.name))
    ]
