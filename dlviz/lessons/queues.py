"""The check for lesson 7, in which the reader builds a shared queue."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from .check import Verdict, _exercise

SharedQueue = Callable[[Callable[[int], int], Iterable[int], int, int], Iterable[int]]

TASKS, PREFETCH = 20, 4
TIMEOUT = 3.0  # seconds, which only a wrong answer waits for
PAUSE = 0.2  # seconds, in which a queue with no bound starts too many tasks


@_exercise
def check_queue(shared_queue: SharedQueue) -> Verdict:
    """Check a generator `shared_queue(load, tasks, workers, prefetch)`, and say what is wrong."""
    verdict: Future[Verdict] = Future()

    def judge() -> None:
        try:
            verdict.set_result(_judge(shared_queue))
        except Exception as error:
            verdict.set_exception(error)

    thread = threading.Thread(target=judge, daemon=True)  # since a wrong answer may never end
    thread.start()
    thread.join(3 * TIMEOUT)
    if not verdict.done():
        return False, "It waits for a result that never comes. Take one only while one is pending."
    return verdict.result()


def _judge(shared_queue: SharedQueue) -> Verdict:
    for count in TASKS, PREFETCH - 1, 0:
        results = list(shared_queue(lambda task: 100 + task, range(count), 2, PREFETCH))
        if len(results) != count:
            return False, f"{count} tasks gave {len(results)} results. Yield each pending result."
        if set(results) != set(range(100, 100 + count)):
            return False, "Yield what load returned, once for each task."
    ahead = _most_ahead(shared_queue)
    if ahead > PREFETCH:
        return False, (
            f"With prefetch={PREFETCH}, it got {ahead} tasks ahead of the loop. "
            "When that many are pending, yield a result before you add a task."
        )
    if ahead < PREFETCH:
        return False, f"With prefetch={PREFETCH}, it got only {ahead} ahead, so workers sit idle."
    if not _passes_a_slow_task(shared_queue):
        return False, "One slow task held up the others. Yield whichever result is ready first."
    return True, "Each result comes once, a slow task holds up no other, and prefetch is bounded."


def _most_ahead(shared_queue: SharedQueue) -> int:
    """Count the tasks that start ahead of the loop, while loads are slow and while the loop is."""
    started: list[int] = []
    ahead: list[int] = []
    is_full, go = threading.Event(), threading.Event()

    def load(task: int) -> int:
        started.append(task)
        if len(started) >= PREFETCH:
            is_full.set()
        go.wait()
        return task

    def release() -> None:
        is_full.wait(TIMEOUT)
        time.sleep(PAUSE)
        ahead.append(len(started))
        go.set()

    threading.Thread(target=release, daemon=True).start()
    for taken, _ in enumerate(shared_queue(load, range(TASKS), 2 * PREFETCH, PREFETCH), 1):
        if taken == PREFETCH:
            time.sleep(PAUSE)
            ahead.append(len(started) - taken)
    return max(ahead)


def _passes_a_slow_task(shared_queue: SharedQueue) -> bool:
    others_came = threading.Event()

    def load(task: int) -> int:
        return task if task or others_came.wait(TIMEOUT) else -1

    results = []
    for result in shared_queue(load, range(TASKS), 2, PREFETCH):
        results.append(result)
        if len(results) == TASKS - 1:
            others_came.set()
    return -1 not in results
