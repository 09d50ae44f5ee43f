"""Inside a watched process: record its loaders, and save them however it ends."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from ..tracing.session import Session
from . import sigterm

MIN_SAVE_SECONDS = 10  # between the saves that outlast SIGKILL or a segmentation fault
SAVE_SHARE = 0.005  # of the time, at most, goes on those saves


class Recording:
    """One process's session and files."""

    def __init__(self, folder: str) -> None:
        self.folder, self.name = Path(folder), uuid.uuid4().hex[:12]
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.finished = False
        self.session = Session()

    def start(self) -> None:
        self.session.start()
        real_exit = os._exit

        def save_and_exit(status: int) -> NoReturn:  # a forked process ends so, without atexit
            try:
                self.finish()
            finally:
                real_exit(status)

        os._exit = save_and_exit
        atexit.register(sigterm.restore)  # runs second; no thread can act on a signal after it
        atexit.register(self.finish)
        sigterm.defer(self.saved)
        threading.Thread(target=self.save_regularly, name="dlviz-save", daemon=True).start()

    def save_regularly(self) -> None:
        cost = 0.0
        while not self.finished:
            threading.Event().wait(max(MIN_SAVE_SECONDS, cost / SAVE_SHARE))
            start = time.thread_time()
            with self.saved():
                cost = time.thread_time() - start

    def finish(self) -> None:
        if os.getpid() == self.pid:
            with self.saved():
                self.finished = True

    @contextlib.contextmanager
    def saved(self) -> Iterator[None]:
        """Save, and keep other threads from saving or exiting until the block ends."""
        with self.lock:
            try:
                if not self.finished:
                    for number, timeline in enumerate(self.session.timelines().values()):
                        timeline.save(self.folder / f"{self.name}-{number}.json.gz")
            except Exception as error:  # a full disk must not end the training
                print(f"dlviz: cannot save the timelines: {error!r}", file=sys.stderr)
            yield


def install(folder: str) -> None:
    """Record this process and those that multiprocessing starts, except the loaders' workers."""
    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

    def record_and_bootstrap(process: BaseProcess, *args: Any, **kwargs: Any) -> int:
        if not is_worker(process):
            Recording(folder).start()
        return bootstrap(process, *args, **kwargs)

    BaseProcess._bootstrap = record_and_bootstrap  # type: ignore[attr-defined]
    current = multiprocessing.current_process()
    # A spawned process that is still importing does not yet know what it will run.
    if not getattr(current, "_inheriting", False) and not is_worker(current):
        Recording(folder).start()


def is_worker(process: BaseProcess) -> bool:
    target = getattr(process, "_target", None)
    module = getattr(target, "__module__", None) or ""
    return module.startswith(("torch.utils.data.", "torchdata.", "dlviz."))
