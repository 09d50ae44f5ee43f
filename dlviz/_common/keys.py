"""Keys, which a sampler yields and a dataset takes. Most are indices."""

from __future__ import annotations

import operator
from typing import Any


def plain_key(key: Any) -> Any:
    """Return a key as an int, a string or a tuple of those: hashable, and fit to save."""
    if type(key) is int:
        return key
    if isinstance(key, str):
        return str(key)
    if hasattr(key, "tolist"):  # a tensor, an array or a NumPy scalar
        key = key.tolist()
    if isinstance(key, (tuple, list, range)):
        return tuple(key if set(map(type, key)) == {int} else map(plain_key, key))  # for speed
    return operator.index(key) if hasattr(key, "__index__") else repr(key)


def is_batch_of_keys(key: Any) -> bool:
    """Say whether `key` asks for several samples at once."""
    return isinstance(key, (list, range)) or getattr(key, "ndim", 0) > 0
