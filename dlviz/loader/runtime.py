"""What a loader keeps between epochs, and does not save."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from .backends.base import Backend
from .backends.in_process import InProcessBackend, ThreadBackend
from .backends.process.pool import ProcessPool
from .config import LoaderConfig
from .fetch import Fetcher
from .stats import LoadStats

# Persistent workers are replaced if one of these has changed.
POOL_SETTINGS = (
    "num_workers",
    "prefetch_factor",
    "prefetch_bytes",
    "skip_errors",
    "sample_timeout",
    "device",
    "threads",
)


class Skipped(NamedTuple):
    """A sample that was left out, with the index that the sampler gave."""

    index: Any
    error: BaseException


class LoaderRuntime:
    """Holds the persistent workers, the live iterators, and what was learnt about the samples."""

    def __init__(self, stats: LoadStats | None = None) -> None:
        self.stats = stats or LoadStats()
        self.skipped: dict[Any, Skipped] = {}
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idle: dict[tuple[Any, ...], Backend] = {}  # at most one, under its settings
        self.warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderRuntime, (self.stats,)

    def acquire(self, config: LoaderConfig, seed: int) -> Backend:
        """Return a backend for one epoch: the persistent one, if it is free and still fits."""
        if not config.num_workers:
            return ThreadBackend(config) if config.loaders else InProcessBackend(Fetcher(config))
        backend = self._idle.pop(_settings(config), None)
        self._idle.clear()
        return backend if backend and backend.reset() else ProcessPool(config, seed, self.warned)

    def release(self, config: LoaderConfig, backend: Backend, *, reusable: bool) -> None:
        if reusable and config.persistent_workers and not self._idle and backend.reset():
            self._idle[_settings(config)] = backend
        else:
            backend.close()

    def close(self) -> None:
        for each in [*self.iterators, *self._idle.values()]:
            each.close()
        self._idle.clear()


def _settings(config: LoaderConfig) -> tuple[Any, ...]:
    return tuple(getattr(config, name) for name in POOL_SETTINGS)
