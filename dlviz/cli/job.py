"""Run the user's command as a shell would, and see its processes out."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import time
import uuid
from collections.abc import Iterator

import psutil

POLL_SECONDS = 0.5
GRACE_SECONDS = 45  # from SIGTERM to SIGKILL; torchrun gives its own ranks 30
LINGER_SECONDS = 15  # for the other ranks to save, once the command has succeeded
INTERRUPT_SECONDS = 2  # for a job to act on a SIGINT that its whole process group may have got
PASSED_ON = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"


class Job:
    """A command and its descendants. It shares our streams, terminal and process group."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self.mark = uuid.uuid4().hex
        environment = {**environment, "DLVIZ_JOB": self.mark}
        self.process = subprocess.Popen(command, env=environment, close_fds=False)
        self.started = psutil.Process(self.process.pid).create_time()
        self.known = {psutil.Process(self.process.pid)}
        self.timed_out = False
        self.interrupt_at = math.inf

    def wait(self, seconds: float = math.inf) -> int:
        """Return the exit code, which is negative after a signal. End the job after `seconds`."""
        deadline = time.monotonic() + seconds
        with self.passing_signals():
            while self.process.poll() is None and not self.timed_out:
                self.alive()
                if time.monotonic() >= self.interrupt_at:
                    self.interrupt_at = math.inf
                    self.process.send_signal(signal.SIGINT)
                self.timed_out = time.monotonic() >= deadline
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(min(POLL_SECONDS, max(deadline - time.monotonic(), 0)))
            self.find_orphans()
            if self.process.returncode == 0:
                for _ in self.while_alive(LINGER_SECONDS):  # what stays longer was meant to
                    pass
            else:
                self.end()
            return self.process.wait()

    def alive(self) -> set[psutil.Process]:
        """Return the job's running processes, with those whose parent has ended."""
        found: set[psutil.Process] = set()
        for process in self.known:
            with contextlib.suppress(psutil.Error):
                if process not in found and process.is_running():
                    family = process, *process.children(recursive=True)
                    found.update(filter(is_running, family))
        self.known = found
        return found

    def find_orphans(self) -> None:
        """Add the processes whose parent ended before `alive` had seen them."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_new = process.create_time() >= self.started
                if is_new and process.environ().get("DLVIZ_JOB") == self.mark:
                    self.known.add(process)

    def while_alive(self, seconds: float) -> Iterator[set[psutil.Process]]:
        deadline = time.monotonic() + seconds
        while (alive := self.alive()) and time.monotonic() < deadline:
            yield alive
            time.sleep(POLL_SECONDS / 5)

    def end(self) -> None:
        """Terminate parents first, so that each can end its children in its own way."""
        told: set[psutil.Process] = set()
        for alive in self.while_alive(GRACE_SECONDS):
            for process in alive - told:
                with contextlib.suppress(psutil.Error):
                    if process.parent() not in alive:
                        process.terminate()
                        told.add(process)
        self.find_orphans()
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()

    @contextlib.contextmanager
    def passing_signals(self) -> Iterator[None]:
        numbers = [getattr(signal, name) for name in PASSED_ON if hasattr(signal, name)]
        before = {number: signal.signal(number, self.pass_on) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def pass_on(self, number: int, frame: object) -> None:
        if number != signal.SIGINT:
            self.process.send_signal(number)
        elif not in_foreground():  # a terminal sends Ctrl-C to the job itself
            self.interrupt_at = min(self.interrupt_at, time.monotonic() + INTERRUPT_SECONDS)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def in_foreground() -> bool:
    if os.name != "posix":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
