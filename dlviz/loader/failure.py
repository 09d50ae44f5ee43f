"""An error from the user's code, on its way to the training loop."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass


class WorkerTraceback(Exception):
    """Shown as the cause of an error that happened in another process."""


@dataclass
class Failure:
    """An error, and what the loader was doing when it was raised."""

    error: BaseException
    doing: str = "loading"
    remote_traceback: str = ""

    def explain(self, what: str, advice: str = "") -> BaseException:
        """Return the error to raise, which now says that it concerns `what`."""
        error, context = self.error, f"while {self.doing} {what}.{advice}"
        if self.remote_traceback:
            error.__cause__ = WorkerTraceback(f"Raised {context}\n\n{self.remote_traceback}")
        if isinstance(error, StopIteration):  # raised as it is, it would end the epoch
            cause, error = error, RuntimeError(f"{error!r} was raised {context}")
            error.__cause__ = cause
        else:
            add_note(error, f"Raised {context}")
        return error


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    elif error.__cause__ is None:
        error.__cause__ = WorkerTraceback(note)


def warn_once(warned: set[str], message: str) -> None:
    if message not in warned:
        warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
