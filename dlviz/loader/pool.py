"""Owns the worker processes and what they share. Whatever it starts, `close` ends."""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import connection, resource_tracker, util
from typing import Any, NamedTuple

from . import transport, worker
from .board import LIMIT, SINCE, STOP, Board
from .failure import Failure
from .fetch import Job, Result
from .heap import Heap
from .schedule import Allowance, Task
from .shipping import Shipment
from .system import SharedFile

CHECK_SECONDS = 0.1  # between looks for dead and stuck workers, while the loop waits
MOST_IDLE_DEATHS = 8  # for each worker, with no task finished in between


class Started(NamedTuple):
    worker: int
    start: float
    end: float


class Finished(NamedTuple):
    ticket: int
    result: Result
    spilled: bool


class Lost(NamedTuple):
    """A worker died, or was ended because it was stuck."""

    worker: int
    ticket: int | None
    place: int
    how: str  # the cause of death, or the stack where it was stuck
    stuck: bool


@dataclass
class _Worker:
    process: Any
    pipe: Any
    start: float
    ready: bool = False
    since: float = 0.0  # when its sample began, and
    seen: float = 0.0  # when that was first seen, on the pool's clock


class AwakeClock:
    """Counts time only while it is being read, so a job that is suspended does not age."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.perf_counter()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.perf_counter()
        self._seconds += min(self._read_at - before, 2 * CHECK_SECONDS)
        return self._seconds


class Pool:
    def __init__(
        self, setup: worker.Setup, context: Any, seed: int, most_tasks: int, budget: int
    ) -> None:
        self.setup, self._context, self._seed = setup, context or multiprocessing, seed
        rows = most_tasks + setup.workers  # each worker may still be on an abandoned task
        self.board, self.heap = Board(rows, setup.workers), Heap(6 * rows + 256, budget)
        self._stacks = SharedFile.create()
        self._workers: dict[int, _Worker] = {}
        self._tickets, self._starts = itertools.count(1), itertools.count()
        self._checked, self._idle_deaths, self.pid = -math.inf, 0, os.getpid()
        self.clock = AwakeClock()
        # With a priority, it runs at exit before multiprocessing terminates the workers.
        resources = self._workers, self.board, self.heap, self._stacks
        self.close = util.Finalize(self, _close, resources, exitpriority=0)

    @property
    def is_open(self) -> bool:
        return self.close.still_active() and self.pid == os.getpid()

    @property
    def is_starting(self) -> bool:
        return not all(each.ready for each in self._workers.values())

    def post(self, jobs: list[tuple[Task, Job]], allowance: Allowance) -> list[int]:
        """Queue jobs and return their tickets, which own any memory until `heap.free`."""
        posts = []
        for task, job in jobs:
            ticket = next(self._tickets)
            posts.append((ticket, task, self.heap.send(ticket, transport.dumps(job))))
        for id in self.board.post(posts, allowance):
            with contextlib.suppress(OSError):  # a death is noticed by `poll`
                self._workers[id].pipe.send_bytes(worker.WAKE)
        return [ticket for ticket, *_ in posts]

    def withdraw(self) -> None:
        for ticket in self.board.withdraw():
            self.heap.free(ticket)

    def poll(self, *, wait: bool) -> list[Started | Finished | Lost]:
        """Return what has happened. With `wait`, give it a moment to happen."""
        events: list[Started | Finished | Lost] = [*self._collect(or_wait=wait)]
        if wait and not events:
            events += self._check(CHECK_SECONDS)
            events += self._collect(or_wait=False)
        elif self.is_starting or time.perf_counter() > self._checked + CHECK_SECONDS:
            events += self._check(0)
        return events

    def _collect(self, *, or_wait: bool) -> Iterator[Finished]:
        for ticket, report in self.board.collect(or_wait=or_wait):
            result = transport.loads(self.heap.receive(report))
            self._idle_deaths = 0
            regions = [] if isinstance(report, bytes) else [report]
            regions += result.value.regions if result.value else ()
            yield Finished(ticket, result, not all(map(self.heap.is_mapped, regions)))

    def start_one(self) -> bool:
        """Start a worker if one is missing, and say whether one was."""
        if len(self._workers) == self.setup.workers:
            return False
        id = min(set(range(self.setup.workers)) - self._workers.keys())
        self.board.reset(id)
        ours, theirs = self._context.Pipe()
        shipment, start = Shipment(self.setup), time.perf_counter()
        args = id, self._seed + next(self._starts), shipment, self.board, self.heap, self._stacks
        process = self._context.Process(
            target=worker.main, args=(*args, theirs), name=f"dlviz-worker-{id}", daemon=True
        )
        with theirs, contextlib.closing(shipment), _interrupt_held_back(self._context):
            process.start()
            self._workers[id] = _Worker(process, ours, start)
        return True

    def _check(self, seconds: float) -> Iterator[Started | Lost]:
        ends = [end for w in self._workers.values() for end in (w.pipe, w.process.sentinel)]
        stirring = set(connection.wait(ends, seconds))
        now = time.perf_counter()
        # A child of a dead worker can keep its pipes open, so ask the system too at times.
        thorough = now > self._checked + CHECK_SECONDS
        self._checked = now if thorough else self._checked
        for id, each in list(self._workers.items()):
            if each.pipe in stirring:
                yield from self._read(id, each)
            if each.process.sentinel in stirring or (thorough and not each.process.is_alive()):
                yield self._bury(id)
            elif self._is_overdue(id, each):
                stack = _kill_and_get_stack(each, self._stacks)
                is_same = self.board.workers[id, SINCE] == each.since
                lost = self._bury(id)
                yield lost._replace(how=stack, stuck=True) if is_same else lost

    def _is_overdue(self, id: int, each: _Worker) -> bool:
        since, limit = self.board.workers[id, [SINCE, LIMIT]]
        if since != each.since:
            each.since, each.seen = since, self.clock.now()
        return self.clock.now() - each.seen > limit

    def _read(self, id: int, each: _Worker) -> Iterator[Started]:
        try:
            message = each.pipe.recv_bytes()
        except (EOFError, OSError):
            each.process.join(CHECK_SECONDS)
            return
        if message != worker.WAKE:
            outcome = transport.loads(message)
            if isinstance(outcome, Failure):
                raise outcome.explain(f"worker {id}")
            each.ready = True
            yield Started(id, each.start, outcome)

    def _bury(self, id: int) -> Lost:
        each = self._workers.pop(id)
        code = _reap(each)
        ticket, place = self.board.running(id)
        self.board.reset(id)
        how = _cause_of_death(code)
        if ticket is not None:
            self.heap.free(ticket)
        else:
            self._idle_deaths += 1
            never_started = code >= 0 and not each.ready
            if never_started or self._idle_deaths > MOST_IDLE_DEATHS * self.setup.workers:
                raise RuntimeError(
                    f"Worker {id} {how} before it loaded anything. Look for its error above, and "
                    "check worker_init_fn. Unless workers are forked, a script must keep its "
                    "training code under `if __name__ == '__main__':`."
                )
        return Lost(id, ticket, place, how, stuck=False)

    def running(self) -> dict[int, tuple[int, int]]:
        """Return the worker and place of each ticket that is being loaded."""
        states = {id: self.board.running(id) for id in self._workers}
        return {ticket: (id, place) for id, (ticket, place) in states.items() if ticket}

    def stop_workers(self) -> dict[int, str]:
        """End all workers, and return the stacks of those that had to be killed."""
        late = _stop(self._workers, self.board)
        return {id: _kill_and_get_stack(self._workers[id], self._stacks) for id in late}


def _kill_and_get_stack(each: _Worker, stacks: SharedFile) -> str:
    """End a worker, and return where in the user's code it was, innermost call first."""
    file, text = stacks.file, ""
    if worker.SHOW_STACK and each.process.is_alive():
        file.seek(0)
        file.truncate()
        os.kill(each.process.pid, worker.SHOW_STACK)
        each.process.join(1)
        text = os.pread(file.fileno(), 2**16, 0).decode(errors="replace")
    each.process.kill()
    lines = (line for line in text.splitlines() if line.startswith("  File"))
    ours = os.path.dirname(__file__)
    return "\n".join(itertools.takewhile(lambda line: ours not in line, lines))


@contextlib.contextmanager
def _interrupt_held_back(context: Any) -> Iterator[None]:
    """Keep Ctrl-C from a new worker, which inherits the mask, until it can ignore it."""
    if not hasattr(signal, "pthread_sigmask") or context.get_start_method() == "forkserver":
        yield  # a fork server would pass the mask on to other people's processes
        return
    if context.get_start_method() == "spawn":
        resource_tracker.ensure_running()  # starting it clears the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    hints = {"SIGKILL": " (out of memory?)", "SIGSEGV": " (a crash in C code)"}
    return f"was killed by {name}{hints.get(name, '')}"


def _reap(each: _Worker) -> int:
    each.process.kill()
    each.process.join()
    code = each.process.exitcode
    each.pipe.close()
    with contextlib.suppress(ValueError):
        each.process.close()
    return -1 if code is None else code


def _stop(workers: dict[int, _Worker], board: Board) -> list[int]:
    """Let workers finish the sample in hand, and return those that did not in time.

    Killing a busy one could leave a cache file half written, or a lock held.
    """
    board.workers[:, STOP] = True
    for each in workers.values():
        with contextlib.suppress(OSError):
            each.pipe.send_bytes(worker.WAKE)
    give_up = time.perf_counter() + worker.GRACE_SECONDS
    for each in workers.values():
        each.process.join(max(0, give_up - time.perf_counter()))
    return [id for id, each in workers.items() if each.process.is_alive()]


def _close(workers: dict[int, _Worker], board: Board, heap: Heap, stacks: SharedFile) -> None:
    try:
        if not board.workers[0, STOP]:
            _stop(workers, board)
    finally:
        while workers:
            _reap(workers.popitem()[1])
        for resource in board, heap, stacks:
            resource.close()
