"""An error on its way from a worker to the training loop, with its type and traceback."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from .shipping import reduce_if_shipped
from .transport import dumps, loads


class WorkerTraceback(Exception):
    """Shown as the cause of an error that happened in another process."""


class Failure:
    def __init__(
        self, error: BaseException, doing: str = "loading", remote_trace: str = ""
    ) -> None:
        self.error, self.doing, self.remote_trace = error, doing, remote_trace

    def __reduce__(self) -> tuple[Any, ...]:
        trace = self.remote_trace or "".join(traceback.format_exception(self.error))
        return _arrive, (_portable(self.error), self.doing, trace)

    def explain(self, what: str, advice: str = "") -> BaseException:
        """Return the error to raise, which now says that it concerns `what`."""
        error, context = self.error, f"Raised while {self.doing} {what}.{advice}"
        if self.remote_trace:
            error.__cause__ = WorkerTraceback(f"{context}\n\n{self.remote_trace}")
        if isinstance(error, StopIteration):  # raised as it is, it would end the epoch
            cause, error = error, RuntimeError(f"{error!r} was raised while {self.doing} {what}.")
            error.__cause__ = cause
        else:
            add_note(error, context)
        return error


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    elif error.__cause__ is None:
        error.__cause__ = WorkerTraceback(note)


def _arrive(packed: bytes, doing: str, trace: str) -> Failure:
    try:
        error = loads(packed)
    except Exception:  # its class exists only in the worker
        error = RuntimeError(trace.strip().splitlines()[-1])
    return Failure(error, doing, trace)


def _portable(error: BaseException) -> bytes:
    """Pickle as much of an error as survives the trip."""
    for candidate in error, _Bare(error):
        with contextlib.suppress(Exception):
            packed = dumps(candidate)
            copy = loads(packed)
            if type(copy) is type(error) and (candidate is not error or str(copy) == str(error)):
                return packed
    return dumps(RuntimeError(f"{type(error).__name__}, which cannot be pickled: {error}"))


class _Bare:
    """Pickles an error without calling its constructor, which may want other arguments."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        args = tuple(map(_or_repr, self.error.args))
        attributes = {name: _or_repr(value) for name, value in vars(self.error).items()}
        if isinstance(self.error, OSError):
            fields = {name: getattr(self.error, name) for name in ("errno", "strerror", "filename")}
            attributes |= {name: value for name, value in fields.items() if value is not None}
        kind = type(self.error)
        is_local = "<locals>" in kind.__qualname__ and reduce_if_shipped(kind) is NotImplemented
        return _rebuild, ((id(kind), kind.__qualname__) if is_local else kind, args, attributes)


def _or_repr(value: Any) -> Any:
    try:
        loads(dumps(value))
    except Exception:
        return repr(value)
    return value


def _subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)


def _rebuild(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    if isinstance(kind, tuple):  # a class with no importable name, which a fork left in its place
        kind = {(id(each), each.__qualname__): each for each in _subclasses(BaseException)}[kind]
    error = kind.__new__(kind)
    error.args = args
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error
