"""Calling a function in a fresh process, so that no run inherits another's threads or memory."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from .errors import WorkloadError

SAMPLE_SECONDS = 0.1


def call(function: Callable[..., Any], *args: Any, measure_memory: bool = False) -> tuple[Any, int]:
    """Return the result, and if asked the peak bytes of that process and its children."""
    context: Any = multiprocessing.get_context("spawn")
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")  # a plain fork would break CUDA
        context.set_forkserver_preload([function.__module__, "torch._dynamo"])  # slow to import
    vars(sys.modules["__main__"]).setdefault("__spec__", None)  # IPython's %reset deletes it
    ours, theirs = context.Pipe()
    method = multiprocessing.get_start_method(allow_none=True)
    process = context.Process(target=_serve, args=(theirs, method, function, args))
    peak, shared = 0, _shared_bytes()
    with theirs:
        process.start()
    try:
        while not ours.poll(SAMPLE_SECONDS) and process.is_alive():
            peak = max(peak, _memory_in_use(process.pid, shared) if measure_memory else 0)
        try:
            result, error = ours.recv() if ours.poll() else (None, "")
        except EOFError:
            error = ""
        peak = max(peak, _memory_in_use(process.pid, shared) if measure_memory else 0)
    finally:
        for each in _process_tree(process.pid) if process.is_alive() else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.join()
        ours.close()
    if error is not None:
        raise RuntimeError(error or f"Its process died, with exit code {process.exitcode}.")
    return result, peak


def _serve(pipe: Connection, method: str | None, function: Callable[..., Any], args: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.set_start_method(method, force=True)  # for its workers: the user's own
    watcher = threading.Thread(target=_end_with_parent, daemon=True)
    watcher.start()
    try:
        pipe.send((function(*args), None))
    except Exception as error:
        is_ours = isinstance(error, WorkloadError)
        pipe.send((None, str(error) if is_ours else traceback.format_exc()))
    watcher.join()  # the caller measures and ends this process and its children


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _process_tree(pid: int) -> list[psutil.Process]:
    try:
        head = psutil.Process(pid)
        return [head, *head.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _shared_bytes() -> int:
    return psutil.virtual_memory().shared if psutil.LINUX else 0


def _memory_in_use(pid: int, shared_before: int) -> int:
    """On Linux, count each page once, and also shared memory that no process has mapped."""
    total = max(_shared_bytes() - shared_before, 0)
    for each in _process_tree(pid):
        with contextlib.suppress(psutil.Error, OSError):
            if psutil.LINUX:
                text = Path(f"/proc/{each.pid}/smaps_rollup").read_text()
                sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", text))
                total += 1024 * (int(sizes.get("Pss", 0)) - int(sizes.get("Pss_Shmem", 0)))
            else:
                total += each.memory_info().rss
    return total
