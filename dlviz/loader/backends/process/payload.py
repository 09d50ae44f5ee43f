"""Getting the user's dataset and functions into a worker that was not forked.

What a worker can import goes by name, as with `DataLoader`. Lambdas, and classes from a notebook
cell, go by value. When those come back inside a batch or an error, they go by number, so that
the training process sees its own class again and not a copy.
"""

from __future__ import annotations

import pickle
import sys
import types
import weakref
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any

import torch

from ...._common.shared_file import SharedFile

_by_number: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class WorkerPayload:
    """Carries one object to a new worker, through a file unless the worker is forked.

    The start-up pipe would block the parent until the child has imported torch, and forever if
    the child dies first.
    """

    def __init__(self, contents: Any, file: SharedFile | None = None) -> None:
        self._contents, self._file = contents, file

    def __reduce__(self) -> tuple[Any, ...]:
        # This runs during Process.start, the only time that locks and shared values pickle.
        self._file = SharedFile.create()
        with self._file.reopen() as file:
            try:
                _dump(self._contents, file)
            except Exception as error:
                raise TypeError(
                    "Workers that are not forked need a picklable dataset, collate_fn and "
                    f"worker_init_fn, but: {error}. Open files and connections on first use or in "
                    "worker_init_fn, or pass num_workers=0."
                ) from error
        return WorkerPayload, (None, self._file)

    def open(self) -> Any:
        if self._file is None:
            return self._contents
        with self._file.reopen() as file:
            contents, by_value = pickle.load(file)
        self.close()
        _remember(by_value)
        return contents

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _dump(contents: Any, file: IO[bytes]) -> None:
    import cloudpickle

    by_value: dict[int, Any] = {}

    tables: Any = ForkingPickler(file).dispatch_table, cloudpickle.Pickler.dispatch_table
    both = ChainMap(*tables)

    class Pickler(cloudpickle.Pickler):
        """Shares tensors and locks as multiprocessing does, and notes what goes by value."""

        dispatch_table = both

        def reducer_override(self, obj: Any) -> Any:
            if obj is Pickler:  # the last thing pickled, so by_value is complete
                return dict, (dict(by_value),)
            if type(obj) is torch.Tensor and (obj.is_conj() or obj.is_neg()):
                return obj.__reduce_ex__(2)  # torch's way of sharing it would lose the sign
            if _is_in_script(obj):
                return NotImplemented
            recipe = super().reducer_override(obj)
            if recipe is not NotImplemented:
                by_value[id(obj)] = obj
            return recipe

    Pickler(file, pickle.HIGHEST_PROTOCOL).dump((contents, Pickler))
    _remember(by_value)


def _is_in_script(obj: Any) -> bool:
    """Say whether a worker will define `obj` itself, as it imports the main script."""
    main = sys.modules["__main__"]
    if not isinstance(obj, (type, types.FunctionType)) or obj.__module__ != "__main__":
        return False
    is_package = getattr(main.__spec__, "name", "").endswith("__main__")  # never imported again
    found: Any = main
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return hasattr(main, "__file__") and not is_package and found is obj


def _remember(by_value: dict[int, Any]) -> None:
    _by_number.update(by_value)
    _numbers.update({obj: number for number, obj in by_value.items()})


def reduce_if_sent_by_value(obj: Any) -> Any:
    if isinstance(obj, (type, types.FunctionType)) and obj in _numbers:
        return _sent_by_value, (_numbers[obj],)
    return NotImplemented


def _sent_by_value(number: int) -> Any:
    return _by_number[number]
