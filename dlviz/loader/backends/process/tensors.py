"""Turns a batch's tensors into plain buffers, and back.

Tensors that share memory in the worker share it on arrival, as under `DataLoader`. Only the bytes
that they cover are sent, so three rows of a large table cost three rows.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

ALIGNMENT = 16  # bytes: the widest dtype
SLACK = 4096  # unused bytes that are cheaper to send than to leave out


class View(NamedTuple):
    """Where a tensor lies in a buffer."""

    number: int  # its position among the batch's tensors
    dtype: torch.dtype
    start: int  # in bytes, as are `end` and `nbytes`
    end: int
    nbytes: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    requires_grad: bool

    @classmethod
    def of(cls, number: int, tensor: torch.Tensor) -> View:
        size, shape, stride = tensor.element_size(), tuple(tensor.shape), tensor.stride()
        start = int(tensor.storage_offset()) * size
        end = start + size * (1 + sum((n - 1) * k for n, k in zip(shape, stride, strict=True)))
        return cls(
            number, tensor.dtype, start, end, tensor.nbytes, shape, stride, tensor.requires_grad
        )

    def elements(self, memory: np.ndarray) -> np.ndarray:
        """Return the tensor's elements in `memory`, as raw bytes."""
        size = self.dtype.itemsize
        strides = [step * size for step in self.stride]
        return np.ndarray(self.shape, f"V{size}", memory.data, self.start, strides)


# Views, with the one buffer that they lie in, or else with a list of each one's own elements
Group = tuple[list[View], Any]


def is_dense(obj: Any) -> bool:
    """Say whether `obj` is a tensor that is nothing but bytes, a dtype and a shape."""
    return (
        type(obj) is torch.Tensor
        and obj.layout is torch.strided
        and obj.is_cpu
        and not (obj.is_quantized or obj.is_nested)
    )


def to_buffers(tensors: Sequence[torch.Tensor]) -> list[Group]:
    """Describe dense tensors, none of them empty, without copying more than is needed."""
    by_storage = defaultdict(list)
    for number, tensor in enumerate(tensors):
        by_storage[tensor.untyped_storage().data_ptr()].append(View.of(number, tensor))
    groups: list[Group] = []
    for views in by_storage.values():
        last = tensors[max(views, key=lambda view: view.end).number]
        memory = as_bytes(last.untyped_storage()).numpy()
        for members in [views] if _is_compact(views) else _overlapping(views, memory):
            start = min(view.start for view in members) // ALIGNMENT * ALIGNMENT
            moved = [v._replace(start=v.start - start, end=v.end - start) for v in members]
            if _is_compact(members):
                data = memory[start : max(view.end for view in members)].data
                groups.append((moved, pickle.PickleBuffer(data)))
            elif len(members) == 1:  # a thin slice, such as a column or a crop
                copy = tensors[members[0].number].contiguous()
                data = as_bytes(copy.untyped_storage()).numpy().data
                groups.append(([View.of(members[0].number, copy)], pickle.PickleBuffer(data)))
            else:
                groups.append((moved, [view.elements(memory).copy() for view in members]))
    return groups


def from_buffers(groups: list[Group]) -> dict[int, torch.Tensor]:
    """Return the tensors by number. They use the buffers, and do not copy them."""
    tensors = {}
    for views, buffer in groups:
        if isinstance(buffer, list):  # the pages that no view touches take no memory
            pieces, buffer = buffer, np.zeros(max(view.end for view in views), np.uint8)
            for view, piece in zip(views, pieces, strict=True):
                view.elements(buffer)[...] = piece
        storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
        # Putting a tensor on a queue moves its storage, while `.numpy()` still points here.
        storage.first_buffer = buffer  # type: ignore[attr-defined]
        for number, dtype, start, _, _, shape, stride, requires_grad in views:
            tensor = torch.empty(0, dtype=dtype, device="cpu")
            tensor.set_(storage, start // dtype.itemsize, shape, stride)
            tensors[number] = tensor.requires_grad_() if requires_grad else tensor
    return tensors


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _is_compact(views: list[View]) -> bool:
    span = max(view.end for view in views) - min(view.start for view in views)
    return span <= 2 * sum(view.nbytes for view in views) + SLACK


def _overlapping(views: list[View], memory: np.ndarray) -> Iterator[list[View]]:
    """Partition views so that any two with an element in common are together."""
    elements = {view.number: view.elements(memory) for view in views}
    groups: list[list[View]] = []
    for view in sorted(views, key=lambda view: view.start):
        joined, apart = [view], []
        for group in groups:
            if all(other.end <= view.start for other in group):
                yield group  # no later view can reach it either
            elif any(np.shares_memory(elements[view.number], elements[o.number]) for o in group):
                joined += group
            else:
                apart.append(group)
        groups = [*apart, joined]
    yield from groups
