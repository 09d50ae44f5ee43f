"""Moving batches between processes.

Large tensors and arrays each get a region of the heap, and small ones ride inside the pickle. So
no tensor costs a file descriptor, and keeping a batch's labels does not keep its images.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from . import internals, shipping, tensors
from .heap import Heap, Region
from .tensors import is_dense

LARGE = 128 * 1024  # bytes


class Parcel(NamedTuple):
    body: bytes
    regions: list[Region]

    @property
    def nbytes(self) -> int:
        return len(self.body) + sum(region.size for region in self.regions)

    def open(self, buffers: Sequence[np.ndarray]) -> Any:
        return loads(self.body, buffers)


class _Pickler(ForkingPickler):
    """Pickles whatever `DataLoader` can send, and sets the dense tensors aside."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, (torch.UntypedStorage, torch.TypedStorage)):
            return internals.reduce_storage(obj)
        if type(obj) is np.ndarray and not (
            obj.flags.forc and obj.flags.writeable and obj.dtype.isnative
        ):
            return obj.__reduce_ex__(4)  # as under DataLoader, which delivers it as all three
        return shipping.reduce_if_shipped(obj)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if type(tensor) is torch.Tensor and tensor.layout is not torch.strided and tensor.is_cpu:
            return NotImplemented  # multiprocessing takes a sparse tensor apart
        if not is_dense(tensor) or vars(tensor):
            return internals.reduce_tensor(tensor)
        if not tensor.numel():
            return _empty, (tensor.shape, tensor.dtype, tensor.requires_grad)
        self.tensors.append(tensor.resolve_conj().resolve_neg())
        return _tensor, (len(self.tensors) - 1,)


def _empty(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)


def _tensor(number: int) -> torch.Tensor:
    raise pickle.UnpicklingError("This pickle's tensors are stored apart: use transport.loads.")


class _Unpickler(pickle.Unpickler):
    tensors: dict[int, torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.tensors.__getitem__ if found is _tensor else found


def dumps(value: Any, on_buffer: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle `value`. A buffer for which `on_buffer` returns False is left out."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, 5, True, buffers.append)
    pickler.dump(value)
    parts = file.getvalue(), buffers, tensors.to_buffers(pickler.tensors)
    return pickle.dumps(parts, 5, buffer_callback=on_buffer)


def loads(data: Any, buffers: Sequence[np.ndarray] = ()) -> Any:
    structure, arrays, groups = pickle.loads(data, buffers=buffers)
    unpickler = _Unpickler(io.BytesIO(structure), buffers=arrays)
    unpickler.tensors = tensors.from_buffers(groups)
    return unpickler.load()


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
        if not is_dense(first) or first.requires_grad:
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

    def pack(self, value: Any) -> Parcel:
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

        return Parcel(dumps(value, stays_inside), regions)
