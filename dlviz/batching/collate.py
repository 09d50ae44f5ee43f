"""Getting a finished batch through `default_collate` untouched.

It looks at the type of the first sample, and calls whatever is registered for that type. Any other
`collate_fn` would take the batch for a list of samples, so every other use of it is an error.
"""

from typing import Any, NoReturn

from torch.utils.data._utils.collate import default_collate_fn_map  # a documented extension point


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "BatchIndexed loads a whole batch, so there is no list of samples for a collate_fn. Leave "
        "collate_fn out, and pass what it does to the batch as BatchIndexed(dataset, "
        "transform=...)."
    )


class _Placeholder:
    """A placeholder sample. Any use of it raises an error that says to pass `transform`."""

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


class WholeBatch(_Placeholder):
    """Holds a whole batch, in place of the list of samples that `__getitems__` would return."""

    def __getitem__(self, position: Any) -> Any:
        return _Placeholder(None) if position == 0 else _refuse()


def _unwrap(batch: Any, *, collate_fn_map: Any = None) -> Any:
    return batch._content if isinstance(batch, WholeBatch) else _refuse()


default_collate_fn_map[_Placeholder] = _unwrap
