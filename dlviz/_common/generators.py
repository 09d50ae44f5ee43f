"""Seeding the global generators of torch, `random` and NumPy, and putting them back."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch

MASK = 2**64 - 1
seed_torch = torch.default_generator.manual_seed  # torch.manual_seed is 50 times slower

_python: Any = random.seed.__self__  # type: ignore[attr-defined]
_python_in_c: Any = super(random.Random, _python)
_GETTERS: Any = (
    torch.default_generator.get_state,
    _python_in_c.getstate,
    partial(np.random.get_state, legacy=False),
)
_SETTERS = torch.default_generator.set_state, _python_in_c.setstate, np.random.set_state
_SEEDERS = seed_torch, _python_in_c.seed, np.random.seed


def _seeds(seed: int) -> tuple[int, int, int]:
    # torch draws from the low 32 bits alone, and `initial_seed()` must fit an int64.
    # NumPy's is changed because torch's seed would give torch's stream.
    return seed & MASK >> 1, seed & MASK, (seed ^ 0x9E37_79B9) & 0xFFFF_FFFF


def seed_globals(seed: int) -> None:
    for_torch, for_python, for_numpy = _seeds(seed)
    seed_torch(for_torch)
    _python_in_c.seed(for_python)
    _python.gauss_next = None
    np.random.seed(for_numpy)


def mix(*parts: object) -> int:
    """Return a 63-bit seed that depends on every part, the same on every machine."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def _swap(setters: tuple[Callable[..., Any], ...], values: Any, gauss_next: Any) -> tuple[Any, Any]:
    """Give each generator its value, and return the states that they had.

    A draw by another thread between reading a state and replacing it would be drawn again when
    the state is put back. So all calls are made from C, where Python does not switch threads.
    """
    calls: list[Callable[[], Any]] = []
    for get, set_, value in zip(_GETTERS, setters, values, strict=True):
        calls += get, partial(set_, value)
    calls += (
        partial(getattr, _python, "gauss_next"),
        partial(setattr, _python, "gauss_next", gauss_next),
    )
    calls = [gc.disable, *calls, gc.enable if gc.isenabled() else gc.disable]  # it runs Python
    *states, old_gauss_next = list(map(methodcaller("__call__"), calls))[1:-1:2]
    return states, old_gauss_next


class PrivateGlobals:
    """Inside `with`, the global generators continue a stream of their own."""

    def __init__(self, seed: int) -> None:
        self._inner: tuple[Any, ...] = _SEEDERS, _seeds(seed), None

    def __enter__(self) -> None:
        self._outer = _swap(*self._inner)

    def __exit__(self, *_: object) -> None:
        self._inner = _SETTERS, *_swap(_SETTERS, *self._outer)


def generators_in(owners: Iterable[Any]) -> list[Any]:
    """Return the generators, of any of four kinds, that these objects hold as attributes."""
    kinds = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
    attributes = (value for each in owners for value in getattr(each, "__dict__", {}).values())
    return [value for value in attributes if isinstance(value, kinds)]


@contextlib.contextmanager
def preserved(owners: Iterable[Any]) -> Iterator[None]:
    """Put the global generators, and those that `owners` hold, back as they were."""
    with contextlib.ExitStack() as restore:
        for generator in torch.default_generator, random, np.random, *generators_in(owners):
            restore.callback(set_state, generator, state_of(generator))
        yield


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def globals_fingerprint() -> bytes:
    """Return a value that changes whenever a global generator is used."""
    return fingerprint([torch.default_generator, random, np.random])


def fingerprint(generators: list[Any]) -> bytes:
    """Return a value that changes when any of the generators is used."""
    states = map(state_of, generators)
    return pickle.dumps([s.tolist() if isinstance(s, torch.Tensor) else s for s in states])
