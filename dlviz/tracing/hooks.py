"""Where tracing enters torch's iterators and ours. The hooks are there only while needed."""

from __future__ import annotations

import contextlib
import os
import platform
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .._common import machine, nesting
from ..events import is_loading
from ..evidence import sampling
from ..loader.loader import UnorderedLoader
from .fetcher import FETCHERS
from .loop import EpochTimer, LoaderTrace, TimedIterator
from .patches import Patches
from .stock import StockTracer


class Watcher(Protocol):
    """Wants every loader of its process traced."""

    pid: int

    def trace_for(
        self, owner: Any, dataset: Any, settings: dict[str, Any], taken: LoaderTrace | None
    ) -> LoaderTrace | None:
        """Return a loader's trace. If another has `taken` it, share that one."""


watchers: list[Watcher] = []
_claim: ContextVar[tuple[Any, LoaderTrace] | None] = ContextVar("claim", default=None)
_tracers: weakref.WeakKeyDictionary[Any, tuple[StockTracer, weakref.finalize]] = (
    weakref.WeakKeyDictionary()
)


def acquire() -> None:
    FETCHERS.acquire()
    ITERATORS.acquire()


def release() -> None:
    ITERATORS.release()
    FETCHERS.release()


@contextlib.contextmanager
def claiming(dataset: Any, trace: LoaderTrace) -> Iterator[None]:
    """Record in `trace` any iterator over `dataset` that this thread makes or uses meanwhile."""
    acquire()
    token = _claim.set((dataset, trace))
    try:
        yield
    finally:
        _claim.reset(token)
        release()


def is_traced(iterator: Any) -> bool:
    return isinstance(iterator, TimedIterator) or (
        isinstance(iterator, _BaseDataLoaderIter) and iterator in _tracers
    )


def detach(traces: Any) -> None:
    """Stop recording in these traces."""
    for iterator, (tracer, finish) in list(_tracers.items()):
        if tracer.trace in traces:
            del _tracers[iterator]
            finish()
    for trace in traces:
        trace.is_active = False


def _find_trace(owner: Any, dataset: Any, describe: Any) -> LoaderTrace | None:
    claim, mine = _claim.get(), [each for each in watchers if each.pid == os.getpid()]
    trace = claim[1] if claim and claim[0] is dataset else None
    if is_loading() or not (trace or mine):  # a loader inside a dataset is part of a load
        return None
    settings = describe()
    for watcher in reversed(mine):
        trace = watcher.trace_for(owner, dataset, settings, trace) or trace
    if trace:
        trace.update(**settings)
    return trace


def _settings(get: Any, sampler: Any, batched: bool) -> dict[str, Any]:
    size = getattr(sampler, "batch_size", None) if batched else 1
    rank, world_size = nesting.rank_and_world(sampler)
    system = f"{platform.system()} {platform.machine()}"
    return {
        "num_workers": int(get("num_workers")),
        "batch_size": size if type(size) is int else None,
        "in_order": get("in_order") is not False,
        "prefetch_factor": get("prefetch_factor") and int(get("prefetch_factor")),
        "persistent_workers": bool(get("persistent_workers")),
        "pin_memory": bool(get("pin_memory")),
        "loader_device": "",
        "stream": isinstance(get("dataset"), IterableDataset),
        "cores": machine.usable_cores(),
        "run_queue": machine.queue_seconds() > 0,
        "local_ranks": machine.local_ranks(),
        **sampling.describe(get("dataset"), sampler),
        "rank": rank,
        "world_size": world_size,
        "machine": f"{system}, Python {platform.python_version()}, torch {torch.__version__}",
    }


# torch's iterators


def _attach(iterator: Any, loader: Any, is_new: bool) -> StockTracer | None:
    """An iterator that is already running does not know its loader, but has copied its settings."""
    owner, prefix = (iterator, "_") if loader is None else (loader, "")

    def get(name: str) -> Any:
        return getattr(owner, prefix + name, None)

    describe = partial(_settings, get, iterator._index_sampler, iterator._auto_collation)
    if (trace := _find_trace(owner, get("dataset"), describe)) is None:
        return None
    tracer = StockTracer(iterator, trace, is_new)
    acquire()
    finish = weakref.finalize(iterator, _finish, tracer, os.getpid())
    finish.atexit = False
    _tracers[iterator] = tracer, finish
    return tracer


def _finish(tracer: StockTracer, pid: int) -> None:
    if pid == os.getpid():  # a forked worker still needs the hooks
        release()
        tracer.collect()


def _init(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    original(iterator, loader, *args, **kwargs)
    _attach(iterator, loader, is_new=True)


def _reset(original: Any, iterator: Any, loader: Any, first_iter: bool = False) -> None:
    if not first_iter:  # persistent workers begin another epoch
        if iterator in _tracers:
            _tracers[iterator][0].begin_epoch(iterator)
        else:
            _attach(iterator, loader, is_new=False)
    original(iterator, loader, first_iter)


def _next_index(original: Any, iterator: Any) -> Any:
    keys, found = original(iterator), _tracers.get(iterator)
    return found[0].tag(iterator, keys) if found else keys


def _next(original: Any, iterator: Any) -> Any:
    found = _tracers.get(iterator)
    tracer = found[0] if found else _attach(iterator, None, is_new=False)
    return tracer.time_next(iterator, original) if tracer else original(iterator)


# Ours


def _epoch(original: Any, loader: UnorderedLoader[Any], **options: Any) -> Any:
    def describe() -> dict[str, Any]:
        found = _settings(
            partial(getattr, loader), nesting.sampler_of(loader), loader.batch_sampler is not None
        )
        ours = {"prefetch_bytes": loader.prefetch_bytes, "loader_device": str(loader.device or "")}
        return found | ours | {"loader": "dlviz", "threads": loader.threads}

    batches = original(loader, **options)
    if (trace := _find_trace(loader, loader.dataset, describe)) is None:
        return batches
    timer = EpochTimer(trace, loader.dataset, nesting.sampler_of(loader))
    batches.observer = timer.log
    return TimedIterator(batches, timer)


ITERATORS = Patches(
    {
        (_BaseDataLoaderIter, "__init__"): _init,
        (_BaseDataLoaderIter, "_reset"): _reset,
        (_BaseDataLoaderIter, "_next_index"): _next_index,
        (_BaseDataLoaderIter, "__next__"): _next,
        (UnorderedLoader, "_epoch"): _epoch,
    }
)
