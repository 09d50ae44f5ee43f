"""Pickling jobs and results, so that they arrive as `DataLoader` would deliver them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from ...failure import Failure
from . import errors, payload, tensors


def dumps(value: Any, on_buffer: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle `value`. A buffer for which `on_buffer` returns False is left out."""
    file, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, 5, True, arrays.append)
    pickler.tensors = []
    pickler.dump(value)
    parts = file.getvalue(), arrays, tensors.to_buffers(pickler.tensors)
    return pickle.dumps(parts, 5, buffer_callback=on_buffer)


def loads(data: Any, buffers: Sequence[np.ndarray] = ()) -> Any:
    """Unpickle what `dumps` returned, given the buffers that it left out."""
    structure, arrays, groups = pickle.loads(data, buffers=buffers)
    unpickler = _Unpickler(io.BytesIO(structure), buffers=arrays)
    unpickler.tensors = tensors.from_buffers(groups)
    return unpickler.load()


class _Pickler(ForkingPickler):
    """Sets dense tensors aside, and writes only their numbers."""

    tensors: list[torch.Tensor]

    def reducer_override(self, obj: Any) -> Any:
        if tensors.is_dense(obj) and not vars(obj):
            if not obj.numel():
                return _empty, (obj.shape, obj.dtype, obj.requires_grad)
            self.tensors.append(obj.resolve_conj().resolve_neg())
            return _tensor, (len(self.tensors) - 1,)
        if isinstance(obj, torch.Tensor):
            return _reduce_other_tensor(obj)
        if isinstance(obj, (torch.UntypedStorage, torch.TypedStorage)):
            return _reduce_storage(obj)
        if type(obj) is np.ndarray and not (
            obj.flags.forc and obj.flags.writeable and obj.dtype.isnative
        ):
            return obj.__reduce_ex__(4)  # DataLoader delivers it contiguous, writable and native
        if isinstance(obj, Failure):
            return errors.reduce_failure(obj, dumps, loads)
        return payload.reduce_if_sent_by_value(obj)


class _Unpickler(pickle.Unpickler):
    """Puts the tensors back."""

    tensors: dict[int, torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.tensors.__getitem__ if found is _tensor else found


def _tensor(number: int) -> torch.Tensor:
    raise pickle.UnpicklingError("This pickle's tensors are stored apart: use `loads`.")


def _empty(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)


# The rest uses torch's private API, since no public one describes a subclass or a typed storage.


def _reduce_other_tensor(tensor: torch.Tensor) -> Any:
    """Reduce a subclass as pickle does, but to a plain view, and not to its whole storage."""
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is not torch.strided:
        return NotImplemented  # multiprocessing takes a sparse tensor apart
    rebuild, args, *rest = reduced = tensor.__reduce_ex__(4)
    if rebuild is torch._tensor._rebuild_from_type_v2 and tensor.is_cpu:
        rebuild_plain, kind, plain_args, state = args
        if rebuild_plain in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3):
            return rebuild, (_same, kind, (rebuild_plain(*plain_args),), state), *rest
    return reduced


def _same(value: Any) -> Any:
    return value


def _reduce_storage(storage: Any) -> Any:
    """Reduce a storage to a tensor of bytes. On a GPU, it is copied through the host."""
    dtype = storage.dtype if isinstance(storage, torch.TypedStorage) else None
    untyped = storage._untyped_storage if dtype else storage
    is_cpu = untyped.device.type == "cpu"
    return (_storage_of, (tensors.as_bytes(untyped), dtype)) if is_cpu else storage.__reduce__()


def _storage_of(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    storage = data.untyped_storage()
    return (
        torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True) if dtype else storage
    )
