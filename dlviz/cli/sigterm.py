"""Run a function before SIGTERM ends the process.

A handler from `signal.signal` would change the program. Lightning, for one, calls any handler that
it finds, and none runs while the main thread waits in a collective. `faulthandler` installs one
that Python does not see, and that the program's own replaces. It writes to a pipe, which wakes a
thread of ours.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

_masks = threading.local()
_pipe: list[int] = []


def defer(before_ending: Callable[[], AbstractContextManager[object]]) -> None:
    """On SIGTERM, end inside `before_ending()`, unless the program handles the signal itself."""
    if os.name != "posix" or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    _pipe[:] = read, write = os.pipe()
    os.set_blocking(write, False)

    def wait() -> None:
        os.read(read, 1)
        with before_ending():
            faulthandler.unregister(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

    faulthandler.register(signal.SIGTERM, write, all_threads=False)
    threading.Thread(target=wait, name="dlviz-sigterm", daemon=True).start()


def restore() -> None:
    """Leave SIGTERM as the program has set it. Only the main thread may call this."""
    if _pipe:
        handler = signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        if handler not in (signal.SIG_DFL, None):
            signal.signal(signal.SIGTERM, handler)


def _block() -> None:
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _leave_parent() -> None:
    restore()
    while _pipe:
        os.close(_pipe.pop())
    _unblock()


if os.name == "posix":  # or a signal to a new child would reach its parent's pipe
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_leave_parent)
