"""One pass over the loader: the iterator that the training loop holds."""

from __future__ import annotations

import traceback
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import events
from .._common import datasets
from .fetch import WHOLE
from .run import InProcess, Loaded, Observer, Run

if TYPE_CHECKING:
    from .course import Course, Pass
    from .loader import UnorderedLoader

MOST_FAILURES_IN_A_ROW = 1000
SPLIT_NOTE = (
    " This batch was split: its samples were loaded by several workers. If they must be loaded "
    "together, as when the dataset counts its calls, pass split_batches=False."
)


class Skipped(NamedTuple):
    index: Any
    error: BaseException


class Epoch:
    """Reads the sampler at the first `next`, since frameworks call `set_epoch` after `iter`.

    Any exception stops the workers, because its traceback may keep this object alive for long. As
    with `DataLoader`, a further `next` carries on with the batches that remain.
    """

    def __init__(self, loader: UnorderedLoader[Any], course: Course, with_indices: bool) -> None:
        self._loader, self._course, self._with_indices = loader, course, with_indices
        self.observe: Observer | None = None  # `trace` sets it before the first `next`
        self._pass: Pass | None = None
        self._run: Run | InProcess | None = None
        self._closed = False
        self._failures_in_a_row, self._any_loaded = 0, False
        self._last_error: BaseException | None = None

    def __iter__(self) -> Epoch:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with torch.profiler.record_function("enumerate(DataLoader)#UnorderedLoader.__next__"):
            return self._next()

    def _next(self) -> Any:
        if self._pass and self._pass.order.is_settled:
            raise StopIteration
        if self._closed:
            raise RuntimeError(
                "The loader was closed during this epoch. Iterate it again to start a new one."
            )
        self._pass = self._pass or self._course.begin(self._loader)
        try:
            while loaded := self._receive(self._pass):
                if (keys := self._accept(loaded, self._pass)) is not None:
                    if self.observe:
                        self.observe(events.Delivered(loaded.batch.number))
                    if not self._with_indices:
                        return loaded.value
                    return keys if self._loader.batch_sampler is not None else keys[0], loaded.value
            self._pass.order.raise_any_error()
            self._course.finish(self._pass)
            if self._last_error and not self._any_loaded and not self._pass.resumed:
                raise self._broken_dataset() from self._last_error
        except BaseException:
            self._stop(healthy=True)
            raise
        self._stop(healthy=True)
        raise StopIteration

    def _receive(self, this: Pass) -> Loaded | None:
        if this.order.is_settled:
            return None
        try:
            if self._run is None:
                this.order.rewind()
                self._run = self._course.start(self._loader, this, self.observe)
            return self._run.next()
        except BaseException:
            self._stop(healthy=False)
            raise

    def _accept(self, loaded: Loaded, this: Pass) -> list[Any] | None:
        """Settle a batch. Return its keys, or None if none is left; raise if it failed."""
        keys, failures, dataset = loaded.batch.keys, loaded.failures, self._loader.dataset
        keys = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        fatal = bool(failures) and (self._loader.on_error == "raise" or WHOLE in failures)
        this.order.settle(loaded.batch.number, delivered=not fatal)
        if this.order.is_settled:  # now, since a loop may never ask beyond the last batch
            self._stop(healthy=True)
            if not fatal:
                self._course.finish(this)
        if fatal:
            place = min(failures)
            what = datasets.describe(dataset, keys if place == WHOLE else [keys[place]])
            raise failures[place].explain(what, SPLIT_NOTE if loaded.is_split else "")
        for place in sorted(failures):
            what = datasets.describe(dataset, [keys[place]])
            error = self._last_error = failures[place].explain(what)
            traceback.clear_frames(error.__traceback__)
            key = datasets.plain_key(keys[place])
            self._course.skipped[key] = Skipped(key, error)
            warnings.warn(
                f"Skipped {what}: {type(error).__name__}: {error}", RuntimeWarning, stacklevel=4
            )
        if not failures or len(failures) < len(keys):
            self._failures_in_a_row, self._any_loaded = 0, True
            return (
                [key for place, key in enumerate(keys) if place not in failures]
                if failures
                else keys
            )
        self._failures_in_a_row += len(keys)
        if this.world_size > 1:
            raise RuntimeError(
                f"The whole batch of {datasets.describe(dataset, keys)} failed. Leaving it out "
                "would put this rank out of step with the others. Mend or remove these samples."
            ) from self._last_error
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise self._broken_dataset() from self._last_error
        return None

    def _broken_dataset(self) -> RuntimeError:
        return RuntimeError(
            f"All of the last {self._failures_in_a_row} samples failed, so the dataset itself "
            f"seems broken. The last error was {self._last_error!r}; loader.skipped has the others."
        )

    def _stop(self, *, healthy: bool) -> None:
        run, self._run = self._run, None
        if isinstance(run, Run):
            keep = healthy and self._loader.persistent_workers
            if not keep:
                run.pool.close()
            run.close()
            if keep:
                self._course.keep(run.pool)

    def close(self) -> None:
        self._closed = True
        self._stop(healthy=False)

    def __del__(self) -> None:
        self._stop(healthy=True)
