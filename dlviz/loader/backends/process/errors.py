"""Sending an error from a worker with its type and attributes, even if it does not pickle."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ...failure import Failure
from .payload import reduce_if_sent_by_value


def reduce_failure(failure: Failure, dumps: Callable[..., bytes], loads: Callable[..., Any]) -> Any:
    error, kind = failure.error, type(failure.error)
    text = failure.remote_traceback or "".join(traceback.format_exception(error))

    def or_repr(value: Any) -> Any:
        with contextlib.suppress(Exception):
            loads(dumps(value))
            return value
        return repr(value)

    with contextlib.suppress(Exception):
        copy = loads(packed := dumps(error))
        if type(copy) is kind and str(copy) == str(error):
            return _rebuild_failure, (loads, packed, failure.doing, text)
    # Its constructor wants other arguments, or a part of it does not pickle. Send the parts.
    names = ("errno", "strerror", "filename") if isinstance(error, OSError) else ()
    attributes = vars(error) | {
        n: getattr(error, n) for n in names if getattr(error, n) is not None
    }
    attributes = {name: or_repr(value) for name, value in attributes.items()}
    is_local = "<locals>" in kind.__qualname__ and reduce_if_sent_by_value(kind) is NotImplemented
    found_by = (id(kind), kind.__qualname__) if is_local else or_repr(kind)
    packed = dumps((found_by, attributes | {"args": tuple(map(or_repr, error.args))}))
    return _rebuild_failure, (loads, packed, failure.doing, text)


def _rebuild_failure(loads: Callable[..., Any], packed: bytes, doing: str, text: str) -> Failure:
    try:
        error = loads(packed)
        error = _from_parts(*error) if isinstance(error, tuple) else error
    except Exception:  # its class exists only in the worker
        error = RuntimeError(text.strip().splitlines()[-1])
    return Failure(error, doing, text)


def _from_parts(kind: Any, attributes: dict[str, Any]) -> BaseException:
    if not isinstance(kind, type):  # a class with no importable name, which a fork left in place
        kind = {(id(each), each.__qualname__): each for each in _subclasses(BaseException)}[kind]
    error = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error


def _subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)
