"""Replacing methods for only as long as someone needs that."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any


class Patches:
    """Replacements by class and name. Each is called with the original as its first argument."""

    def __init__(self, replacements: dict[tuple[type, str], Callable[..., Any]]) -> None:
        self._replacements, self._users, self._lock = replacements, 0, threading.RLock()
        self._originals: dict[tuple[type, str], Any] = {}

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            for (owner, name), replacement in (
                self._replacements.items() if self._users == 1 else ()
            ):
                self._originals[owner, name] = vars(owner)[name]
                setattr(owner, name, _bind(replacement, getattr(owner, name)))

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while not self._users and self._originals:
                (owner, name), original = self._originals.popitem()
                setattr(owner, name, original)


def _bind(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)  # Lightning reads a constructor's signature
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return method
