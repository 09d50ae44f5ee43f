"""Finding the generators and files that a dataset holds, without running any of its code."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import random
import types
from collections import deque
from collections.abc import Iterator
from multiprocessing import synchronize
from typing import Any

import numpy as np
import torch

from .._common.frames import is_library

GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
SOUGHT = *GENERATORS, io.IOBase, synchronize.SemLock
PLAIN = str, bytes, int, float, type(None), torch.Tensor, np.ndarray, type, types.ModuleType
MAX_OBJECTS, MAX_ITEMS = 500, 40  # in all, and from one container: about a millisecond


def find(dataset: Any, kinds: Any) -> dict[str, Any]:
    """Return the objects of some `SOUGHT` kinds, by a path such as "dataset.transform.rng"."""
    found, seen, queue = {}, {id(dataset)}, deque([("dataset", dataset)])
    for _ in range(MAX_OBJECTS):
        if not queue:
            break
        path, value = queue.popleft()
        if issubclass(type(value), kinds):
            found[path] = value
        with contextlib.suppress(Exception):  # an empty cell, or a dict that another thread changes
            for name, child in () if issubclass(type(value), SOUGHT) else _children(path, value):
                if not issubclass(type(child), PLAIN) and id(child) not in seen:
                    seen.add(id(child))
                    queue.append((name, child))
    return found


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), MAX_ITEMS)
        yield from ((f"{path}[{key!r:.40}]", each) for key, each in items)
    elif kind in (list, tuple):
        yield from ((f"{path}[{n}]", each) for n, each in enumerate(value[:MAX_ITEMS]))
    elif kind is types.MethodType:
        yield path, value.__self__
    elif kind is functools.partial:
        yield from ((path, each) for each in (value.func, value.args, value.keywords))
    elif kind is types.FunctionType:  # a variable that it uses is known by its own name
        code = value.__code__
        if not is_library(code.co_filename):
            yield from ((n, value.__globals__[n]) for n in code.co_names if n in value.__globals__)
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells)
    else:
        for owner in kind.__mro__[:-1]:
            for name, each in vars(owner).items():
                is_entry = (
                    name in ("__getitem__", "__iter__", "__call__")
                    and type(each) is types.FunctionType
                )
                if is_entry or issubclass(type(each), SOUGHT):
                    yield f"{owner.__name__}.{name}", each
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((f"{path}.{name}", each) for name, each in list(attributes.items()))
