"""Sampling the stacks of threads that are loading, by wall time, so that waiting shows too.

A thread does it, and not a timer signal, which would interrupt the user's system calls. Profilers
that hook every call cost too much, and those that read from outside need special rights.
"""

from __future__ import annotations

import os
import random
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType

from .frames import OUR_FOLDER, is_library

# Often at first, so that a short trace has enough samples, and then seldom, to cost little
FIRST_SECONDS, LATER_SECONDS, FIRST_COUNT = 0.002, 0.02, 500
# The sampler needs the GIL. If it waited the usual 5 ms for it, it would mostly get it where the
# loading thread lets go by itself, and so would blame those calls for the Python code before them.
SWITCH_SECONDS = 0.0002
IDLE_SECONDS = 0.5  # after which the thread ends
NOT_THE_DATASET = tuple(OUR_FOLDER + name for name in ("tracing", "loader", "events"))

Site = tuple[str, int, str]  # the user's file and line, and what is running there


class StackSampler:
    """Calls each registered thread's function with that thread's frame, at random intervals."""

    def __init__(self) -> None:
        self._callbacks: dict[int, Callable[[FrameType], None]] = {}
        self._lock, self._is_running, self._count = threading.Lock(), False, 0
        self._users_switch = sys.getswitchinterval()

    def add(self, callback: Callable[[FrameType], None]) -> None:
        with self._lock:
            if not self._callbacks:
                self._users_switch = sys.getswitchinterval()
            # Several loading threads would switch among themselves so often that it slowed them.
            sys.setswitchinterval(self._users_switch + 1e-9 if self._callbacks else SWITCH_SECONDS)
            self._callbacks[threading.get_ident()] = callback
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="dlviz-stacks", daemon=True).start()

    def remove(self) -> None:
        with self._lock:
            if self._callbacks.pop(threading.get_ident(), None) and not self._callbacks:
                sys.setswitchinterval(self._users_switch + 1e-9)  # it rounds down to microseconds

    def _run(self) -> None:
        jitter, last_seen = random.Random(0), time.perf_counter()
        while True:
            mean = FIRST_SECONDS if self._count < FIRST_COUNT else LATER_SECONDS
            time.sleep(mean * jitter.uniform(0.5, 1.5))
            if callbacks := self._callbacks.copy():
                self._count, last_seen = self._count + 1, time.perf_counter()
                _call_all(callbacks)
            elif time.perf_counter() > last_seen + IDLE_SECONDS:
                with self._lock:
                    if not self._callbacks:
                        self._is_running = False
                        return


def _call_all(callbacks: dict[int, Callable[[FrameType], None]]) -> None:
    """A function of its own, so that no frame, with the user's data in it, is kept afterwards."""
    for thread, frame in sys._current_frames().items():
        if thread in callbacks:
            callbacks[thread](frame)


def site_of(frame: FrameType | None, roots: tuple[CodeType, ...]) -> Site | None:
    """Return the user's innermost line under any of `roots`, and what is running there."""
    frames = []  # innermost first
    while frame is not None and frame.f_code not in roots:
        if not frame.f_code.co_filename.startswith(NOT_THE_DATASET):
            frames.append(frame)
        frame = frame.f_back
    if frame is None or not frames:
        return None
    # In a library's dataset no line is the user's, and its own outermost line stands in.
    users = (n for n, each in enumerate(frames) if not is_library(each.f_code.co_filename))
    depth = next(users, len(frames) - 1)
    line, beneath = frames[depth], frames[:depth]
    # In a Compose, the innermost object that is being called is the transform.
    called = (each for each in [*beneath, line] if each.f_code.co_name in ("__call__", "forward"))
    name = next(filter(None, map(_class_of, called)), "") or _name_of([line, *beneath][-1])
    return line.f_code.co_filename, line.f_lineno or 0, name


def _class_of(frame: FrameType) -> str:
    is_method = frame.f_code.co_varnames[:1] == ("self",)
    return type(frame.f_locals.get("self")).__name__ if is_method else ""


def _name_of(frame: FrameType) -> str:
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return f"{package}.{name}" if is_library(code.co_filename) else name


sampler = StackSampler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=sampler.__init__)  # type: ignore[misc]
