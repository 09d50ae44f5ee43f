"""Tracing every loader that a process iterates, each under a label."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from .._common.datasets import under_subsets
from .._common.frames import CELL, is_library
from ..timeline.record import Timeline
from ..timeline.recorder import MAX_BYTES
from . import hooks
from .loop import LoaderTrace
from .patches import Patches

MAX_LOADERS = 64  # that are recorded apart

_lines: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # that made each loader


@dataclass
class _Entry:
    """A trace, and the loader that it now follows."""

    trace: LoaderTrace
    owner: weakref.ref[Any]
    kind: Any  # what a new loader must have in common with a dead one, to continue its trace
    is_ours: bool  # and not another session's, or `trace`'s


class Session:
    """Records between `start` and `stop`, in the process that started it, within `max_bytes`."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes, self.pid = max_bytes, os.getpid()
        self._entries: dict[str, _Entry] = {}  # by label

    def start(self) -> None:
        self.pid = os.getpid()
        hooks.acquire()
        CONSTRUCTOR.acquire()
        hooks.watchers.append(self)

    def stop(self) -> None:
        if self in hooks.watchers:
            hooks.watchers.remove(self)
            hooks.detach([each.trace for each in self._entries.values() if each.is_ours])
            CONSTRUCTOR.release()
            hooks.release()

    def timelines(self) -> dict[str, Timeline]:
        """Return the timeline so far of each loader that has loaded or delivered anything."""
        found = {label: each.trace.timeline() for label, each in list(self._entries.items())}
        return {label: each for label, each in found.items() if len(each._tables.batches)}

    def trace_for(
        self, owner: Any, dataset: Any, settings: dict[str, Any], taken: LoaderTrace | None
    ) -> LoaderTrace | None:
        line = _lines.get(owner) or _users_line(owner)
        name = f"{type(under_subsets(dataset)).__name__} ({line})"
        entries, kind = self._entries.values(), (name, settings)
        if taken:
            known = [each for each in entries if each.trace is taken]
        else:  # frameworks often build a new loader for each epoch
            known = [each for each in entries if each.is_ours and each.owner() is owner]
            known += [each for each in entries if each.owner() is None and each.kind == kind]
        if known:
            known[0].owner = weakref.ref(owner)
            return known[0].trace
        if len(entries) >= MAX_LOADERS:
            warnings.warn(f"dlviz watches only the first {MAX_LOADERS} loaders.", stacklevel=1)
            return None
        labels = itertools.chain([name], (f"{name} #{n}" for n in itertools.count(2)))
        label = next(each for each in labels if each not in self._entries)
        trace = taken or LoaderTrace(label)
        self._entries[label] = _Entry(trace, weakref.ref(owner), None if taken else kind, not taken)
        for each in entries:
            if each.is_ours:
                each.trace.recorder.max_bytes = self._max_bytes // len(entries)
        return trace


def _users_line(loader: Any) -> str:
    """Return the innermost line on the stack that is neither a library's nor the loader's own."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        path, is_method = frame.f_code.co_filename, frame.f_code.co_varnames[:1] == ("self",)
        if not (is_library(path) or (is_method and frame.f_locals.get("self") is loader)):
            return f"cell, line {line}" if CELL.search(path) else f"{os.path.basename(path)}:{line}"
    return "a library"


def _init(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    line = _users_line(loader)
    # A framework that rebuilds a loader keeps its dataset, and the first line says more.
    if sys._getframe(2).f_globals.get("__name__", "").startswith(("accelerate.", "lightning")):
        line = next((_lines[each] for each in list(_lines) if each.dataset is loader.dataset), line)
    _lines[loader] = line


CONSTRUCTOR = Patches({(DataLoader, "__init__"): _init})
