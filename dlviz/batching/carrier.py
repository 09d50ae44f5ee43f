"""Getting a finished batch through `default_collate` untouched.

It looks at the type of the first sample, and calls whatever is registered for that type. Any other
`collate_fn` would take the carrier for a list of samples, so every other use of it is an error.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch.utils.data._utils.collate import default_collate_fn_map  # a documented extension point


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "BatchIndexed loads a whole batch, so there is no list of samples for a collate_fn. Leave "
        "collate_fn out, and pass what it does to the batch as BatchIndexed(dataset, "
        "transform=...)."
    )


class _Sealed:
    __iter__ = __len__ = __getitem__ = __contains__ = __array__ = __index__ = __float__ = _refuse
    __add__ = __radd__ = __mul__ = __truediv__ = __lt__ = _refuse
    __torch_function__ = classmethod(_refuse)

    def __init__(self, content: Any) -> None:
        self._content = content

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name == "pin_memory":
            raise AttributeError(name)
        _refuse()

    def __repr__(self) -> str:
        return "<a whole batch from BatchIndexed: use transform= in place of collate_fn>"


class Carrier(_Sealed):
    """Stands where `__getitems__` would return a list of samples."""

    def __getitem__(self, place: Any) -> Any:
        return _Sealed(None) if place == 0 else _refuse()


def _unwrap(carrier: Any, *, collate_fn_map: Any = None) -> Any:
    return carrier._content if isinstance(carrier, Carrier) else _refuse()


default_collate_fn_map[_Sealed] = _unwrap
