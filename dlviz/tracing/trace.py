"""`trace` and `profile`: a copy of a loader that records what it and the training loop do."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from torch.utils.data import DataLoader

from .._common import datasets, generators, nesting
from .._common.checks import number, whole_number
from ..loader.loader import UnorderedLoader
from ..timeline.record import Timeline
from . import hooks
from .loop import EpochTimer, LoaderTrace, TimedIterator, end_steps

NO_ITERATOR = "This loader makes its batches without torch's iterator, or in another thread."

# At run time it must come just before the loader's own class, which may only pose as a DataLoader.
if TYPE_CHECKING:
    _Base = DataLoader[Any]
else:
    _Base = object


def trace(loader: DataLoader[Any]) -> TracedLoader:
    """Return a copy of a loader that yields the same batches, and records how they were loaded.

    Args:
        loader: Any `DataLoader` or subclass. It is not changed.

    Returns:
        A loader whose `.timeline` holds every epoch so far. It shares the dataset and sampler,
        and has workers of its own.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from dlviz import trace
        >>> loader = trace(DataLoader(range(4), batch_size=2))
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3]]
        >>> len(loader.timeline.slowest(10))
        4
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"Tracing needs a DataLoader, but got {type(loader).__name__}. "
            "Pass the loader itself, or iterate it inside `with dlviz.watch() as report:`."
        )
    plain = loader._untraced() if isinstance(loader, TracedLoader) else copy.copy(loader)
    # The record lives on a class of its own, since frameworks rebuild a loader from its type.
    state = {"_trace": LoaderTrace(), "_base": type(plain)}
    traced_class = type(type(plain).__name__, (TracedLoader, type(plain)), state)
    return _copy_as(traced_class, plain)


def profile(
    loader: DataLoader[Any],
    *,
    step: Callable[[Any], object] | None = None,
    step_seconds: float = 0,
    max_batches: int | None = None,
    epochs: int = 1,
) -> Timeline:
    """Run a copy of a loader, and return its timeline.

    Args:
        loader: Any `DataLoader` or subclass.
        step: Your training step, which is called with each batch.
        step_seconds: How long to sleep after each batch, instead of a step.
        max_batches: Stop each epoch after this many batches.
        epochs: How many to run. With several, `set_epoch` is called as a correct loop would.

    Returns:
        A `Timeline`, for `diagnose`, `gantt` or `simulate`.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from dlviz import profile
        >>> timeline = profile(DataLoader(range(8), batch_size=2), step=print, max_batches=2)
        tensor([0, 1])
        tensor([2, 3])
    """
    if step is not None and not callable(step):
        raise TypeError(f"step must be a function of a batch, but is {step!r}. Try step_seconds.")
    step_seconds = number("step_seconds", step_seconds)
    if max_batches is not None:
        max_batches = whole_number("max_batches", max_batches, 1)
    epochs, traced = whole_number("epochs", epochs, 1), trace(loader)
    sampler = nesting.sampler_of(traced)
    first = nesting.epoch_of(sampler) or 0
    # The copy shares the loader's generators, whose next shuffle must stay what it was.
    with generators.preserved([traced, *nesting.layers(sampler)]):
        try:
            for epoch in range(first, first + epochs):
                if epochs > 1:
                    _set_epoch(traced, epoch)
                _run_epoch(traced, step, step_seconds, max_batches)
        finally:
            if epochs > 1:
                _set_epoch(traced, first)
            traced._iterator = None  # a traceback would keep persistent workers alive
            if isinstance(traced, UnorderedLoader):
                traced.close()
    return traced.timeline


def _set_epoch(loader: Any, epoch: int) -> None:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    else:
        nesting.set_epoch(nesting.sampler_of(loader), epoch)
        datasets.set_epoch(loader.dataset, epoch)


def _run_epoch(traced: TracedLoader, step: Any, step_seconds: float, max_batches: Any) -> None:
    batches = itertools.islice(traced, max_batches)
    try:
        for batch in batches:
            if step is not None:
                step(batch)
            if step_seconds:
                time.sleep(step_seconds)
            end_steps(traced._trace)
    finally:
        del batches


def _copy_as(kind: type, loader: Any) -> Any:
    clone: Any = object.__new__(kind)
    vars(clone).update(vars(loader), _iterator=None)
    if vars(loader).get("_initial_iter_for_state_dict"):  # a StatefulDataLoader that has been saved
        clone.load_state_dict(loader.state_dict())
    return clone


class TracedLoader(_Base):
    """What `trace` returns. It comes before the loader's own class, whose members all remain."""

    _trace: ClassVar[LoaderTrace]
    _base: ClassVar[type]

    @property
    def timeline(self) -> Timeline:
        """The `Timeline` of every epoch so far."""
        return self._trace.timeline()

    def _claiming(self) -> contextlib.AbstractContextManager[None]:
        return hooks.claiming(self.dataset, self._trace)

    def __iter__(self) -> Any:
        with self._claiming():
            batches = super().__iter__()
        return batches if hooks.is_traced(batches) else _ClaimingIterator(self, batches)

    def _get_iterator(self) -> Any:
        with self._claiming():
            return super()._get_iterator()

    def _epoch(self, **options: Any) -> Any:
        """`UnorderedLoader.with_indices` comes here, and not through `__iter__`."""
        with self._claiming():
            return super()._epoch(**options)  # type: ignore[misc]

    def _untraced(self) -> Any:
        return copy.copy(_copy_as(self._base, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return trace, (self._untraced(),)


class _ClaimingIterator(TimedIterator):
    """Wraps a subclass's own iterator, which may make or use one of torch's at any time."""

    def __init__(self, loader: TracedLoader, batches: Iterator[Any]) -> None:
        super().__init__(batches, EpochTimer(loader._trace))
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        trace = self._loader._trace
        if trace.recorder.settings.incomplete == NO_ITERATOR:  # so only the loop can be timed
            return super().__next__()
        with self._loader._claiming():
            batch = next(self._batches)
        if not trace.recorder.settings.machine:  # no iterator has described itself
            trace.update(incomplete=NO_ITERATOR)
            return self._timer.time_next(lambda: batch)
        return batch
