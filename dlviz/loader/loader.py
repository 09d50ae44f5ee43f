"""`UnorderedLoader`: its arguments and public methods."""

from __future__ import annotations

import copy
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from .._common.frameworks import watch_for_accelerate
from .arguments import arguments_of
from .course import Course
from .epoch import Epoch, Skipped
from .progress import State

T_co = TypeVar("T_co", covariant=True)
ITERATION = "__iter__", "__next__", "__len__", "_get_iterator", "_index_sampler", "_auto_collation"


class UnorderedLoader(DataLoader[T_co]):
    """A `DataLoader` in which one slow sample holds up one worker, and not all of them.

    It takes `DataLoader`'s arguments, and differs in three ways. Any worker may load any batch.
    The global generators are seeded for each sample, so randomness does not depend on the worker.
    And `prefetch_factor` caps the batches in flight only if you give it.

    Args:
        in_order: False hands over each batch as soon as it is ready. True keeps the sampler's
            order, which makes a run repeatable. Either way batches keep their members.
        prefetch_bytes: How much loaded data may wait for the training loop, besides one batch a
            worker. By default it is set from the machine's memory and /dev/shm, up to 1 GiB.
        sample_timeout: Seconds after which a sample counts as failed, and its worker is replaced.
        on_error: "raise", or "skip" to leave a failed sample out and list it in `skipped`.
        split_batches: Whether one batch's samples may load in several workers. By default they
            may only under `default_collate`, since another `collate_fn` could tell the difference.
    """

    in_order = watch_for_accelerate("in_order")

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = False,
        prefetch_bytes: int | None = None,
        sample_timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        split_batches: bool | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if not self._is_stream:
            self.prefetch_factor = prefetch_factor  # DataLoader turns None into 2
        _check_positive("prefetch_factor", prefetch_factor, "a number of batches, such as 2")
        _check_positive("prefetch_bytes", prefetch_bytes, "a number of bytes, such as 2**30")
        _check_positive("sample_timeout", sample_timeout, "a number of seconds, such as 60")
        self.prefetch_bytes = None if prefetch_bytes is None else math.ceil(prefetch_bytes)
        self.sample_timeout, self.on_error = sample_timeout, on_error
        self.split_batches = split_batches
        self._check_options()
        # A stream is seeded by torch's iterator, which should find the generator untouched.
        seed = (
            0
            if self._is_stream
            else torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
        )
        self._course = Course(int(seed))

    @classmethod
    def from_loader(cls, loader: DataLoader[T_co], **changes: Any) -> UnorderedLoader[T_co]:
        """Return a loader with the dataset, sampler, functions and settings of `loader`.

        It keeps `in_order` too, which is True by default in a `DataLoader`. `changes` are
        arguments to replace, such as `num_workers=8` or `in_order=False`.
        """
        _check_replaceable(loader)
        return cls(**arguments_of(loader, changes))

    @property
    def _is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def _check_options(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", but is {self.on_error!r}.')
        if self.split_batches not in (None, True, False):
            raise ValueError(
                f"split_batches must be True, False or None, but is {self.split_batches!r}."
            )
        for name in "timeout", "sample_timeout":
            if getattr(self, name) and not self.num_workers:
                raise ValueError(
                    f"{name} needs num_workers > 0: only another process can be given up on."
                )
        if self._is_stream and (
            self.prefetch_bytes or self.sample_timeout or self.on_error == "skip"
        ):
            raise ValueError(
                "prefetch_bytes, sample_timeout and on_error need a dataset with indices. An "
                "IterableDataset runs on torch's own iterator, so leave them out."
            )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return super().__iter__() if self._is_stream else self._epoch(with_indices=False)

    def with_indices(self) -> Iterator[tuple[Any, Any]]:
        """Iterate one epoch of `(indices, batch)`, to tell which samples a batch holds."""
        if self._is_stream:
            raise TypeError(
                "An IterableDataset has no indices. Have it yield an id with each sample."
            )
        return self._epoch(with_indices=True)

    def _epoch(self, *, with_indices: bool) -> Iterator[Any]:
        self._check_options()
        epoch = Epoch(self, self._course, with_indices)
        self._course.iterators.add(epoch)
        return epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the next pass's epoch, here and in the sampler and dataset if they have one."""
        if not isinstance(epoch, numbers.Integral) or epoch < 0:
            raise ValueError(f"epoch must be a whole number from 0 up, but is {epoch!r}.")
        self._course.set_epoch(self, int(epoch))
        if self._is_stream:
            self._iterator = None  # torch's persistent workers would keep the old epoch

    @property
    def skipped(self) -> list[Skipped]:
        """The `(index, error)` of each sample that `on_error="skip"` has left out so far."""
        return list(self._course.skipped.values())

    def state_dict(self) -> dict[str, Any]:
        """Return which batches of the epoch have been delivered, and the seed."""
        return self._course.state(self).to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass deliver exactly the batches that were left when `state` was saved."""
        self._course.restore(self, State.from_dict(state))
        if self._is_stream:
            warnings.warn(
                "An IterableDataset cannot be resumed, so it starts from its beginning.",
                stacklevel=2,
            )

    def close(self) -> None:
        """End the workers and free their memory now. Iterating again starts new ones."""
        self._course.close()
        self._iterator = None

    def __copy__(self) -> UnorderedLoader[T_co]:
        """Return a loader at the same point, with workers of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _course=copy.deepcopy(self._course), _iterator=None)
        return twin


def _check_replaceable(loader: Any) -> None:
    """Refuse a loader whose class does more than to choose `DataLoader`'s arguments."""
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"from_loader needs a DataLoader, but got {type(loader).__name__}. Pass the loader "
            "before a framework wraps it."
        )
    for kind in type(loader).__mro__:
        overridden = [name for name in ITERATION if name in vars(kind)]
        if overridden and kind not in (DataLoader, UnorderedLoader):
            raise TypeError(
                f"{kind.__name__} has its own {overridden[0]}, which UnorderedLoader would not "
                "run, so the batches could differ. Keep that loader, or pass the plain DataLoader "
                "that it was made from."
            )


def _check_positive(name: str, value: Any, example: str) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 < value < math.inf):
        raise ValueError(f"{name} must be {example}, or None, but is {value!r}.")
