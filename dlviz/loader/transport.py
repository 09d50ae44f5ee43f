"""Moving batches between processes.

Large tensors and arrays each get a region of the heap, and small ones ride inside the pickle. So
no tensor costs a file descriptor, and keeping a batch's labels does not keep its images.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from . import shipping
from .heap import Heap, Region

LARGE = 128 * 1024  # bytes


class Parcel(NamedTuple):
    body: bytes
    regions: list[Region]

    @property
    def nbytes(self) -> int:
        return len(self.body) + sum(region.size for region in self.regions)

    def open(self, buffers: Sequence[np.ndarray]) -> Any:
        return pickle.loads(self.body, buffers=buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if is_dense(obj) and not vars(obj) and obj.numel():
            return _reduce_tensor(obj)
        if type(obj) is object and self.keep_identity:
            raise pickle.PicklingError("a sentinel would lose its identity")
        return shipping.reduce_if_shipped(obj)

    keep_identity = False


def dumps(
    value: Any,
    on_buffer: Callable[[pickle.PickleBuffer], bool] | None = None,
    *,
    keep_identity: bool = False,
) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file, 5, buffer_callback=on_buffer)
    pickler.keep_identity = keep_identity
    pickler.dump(value)
    return file.getvalue()


def is_dense(obj: Any) -> bool:
    """Say whether `obj` is a tensor that is nothing but bytes, a type and a shape."""
    return (
        type(obj) is torch.Tensor
        and obj.layout is torch.strided
        and obj.is_cpu
        and not (obj.requires_grad or obj.is_quantized or obj.is_nested)
    )


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    tensor = tensor.resolve_conj().resolve_neg()
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if span > 2 * tensor.numel():  # a thin slice of something large
        tensor, span = tensor.contiguous(), tensor.numel()
    data = tensor.as_strided((span,), (1,)).view(torch.uint8).numpy()
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
    return _rebuild_tensor, (pickle.PickleBuffer(data), *layout)  # type: ignore[arg-type]


def _rebuild_tensor(
    buffer: Any, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, stride).detach()


class Packer:
    """Packs a worker's results, one task at a time."""

    def __init__(self, heap: Heap, stack_in_place: bool) -> None:
        self._heap = heap
        # Only default_collate is known to keep no reference to what it stacks.
        self._stack_in_place = stack_in_place
        self.begin(0)

    def begin(self, ticket: int) -> None:
        self._ticket = ticket
        self._stacked: dict[int, Region] = {}  # by address
        self.collating = False

    def stack(self, tensors: list[torch.Tensor]) -> torch.Tensor | None:
        """Stack as `default_collate` does, straight into shared memory if that saves a copy."""
        first = tensors[0]
        if not is_dense(first):
            return None
        shape, nbytes = (len(tensors), *first.shape), len(tensors) * first.nbytes
        if (
            self._stack_in_place
            and self.collating
            and nbytes >= LARGE
            and not self._heap.is_crowded()
        ):
            region = self._heap.take(self._ticket, nbytes)
            if self._heap.is_mapped(region):
                out = torch.frombuffer(self._heap.view(region), dtype=first.dtype).view(shape)
                self._stacked[out.data_ptr()] = region
                return torch.stack(tensors, out=out)
            self._heap.free_region(region)
        return torch.stack(tensors, out=first.new_empty(shape))

    def pack(self, value: Any, *, keep_identity: bool = False) -> Parcel:
        regions = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) < LARGE:
                return True
            region = self._stacked.pop(np.frombuffer(data, np.uint8).ctypes.data, None)
            if region is None or region.size != len(data):
                if self._heap.is_crowded():
                    return True
                region = self._heap.put(self._ticket, data)
            regions.append(region)
            return False

        return Parcel(dumps(value, stays_inside, keep_identity=keep_identity), regions)
