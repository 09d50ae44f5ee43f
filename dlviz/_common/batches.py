"""Walking a batch, however its fields are nested."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any


def fields_of(batch: Any) -> Mapping[Any, Any] | None:
    """Return a container's parts by name or place, or None if it is no container."""
    if isinstance(batch, (tuple, list)):
        return dict(enumerate(batch))
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {each.name: getattr(batch, each.name) for each in dataclasses.fields(batch)}
    return None


def rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, (tuple, list)):
        return getattr(like, "_make", type(like))(fields.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return fields
    twin = copy.copy(like)
    for name, value in fields.items():
        if isinstance(twin, MutableMapping):
            twin[name] = value
        else:
            object.__setattr__(twin, name, value)  # it may be frozen
    return twin
