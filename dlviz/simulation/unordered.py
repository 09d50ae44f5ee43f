"""`UnorderedLoader` on the simulator's clock."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Sequence

from ..loader import schedule
from ..loader.history import History
from ..loader.schedule import Schedule, Task
from .clock import Process
from .replay import Replay


class UnorderedReplay(Replay):
    """Drives `Schedule` as `loader.run.Run` does, with heaps in place of the shared board."""

    history: History

    def run(self) -> None:
        settings, costs = self.settings, self.costs
        self.history.slow.update(costs.known_slow)
        self._schedule = Schedule(
            settings.num_workers,
            schedule.window_size(settings.num_workers, settings.prefetch_factor),
            settings.prefetch_bytes or math.inf,
            settings.in_order,
            self.history,
            divisible=bool(costs.count.max() == 1),
        )
        self._queues: tuple[list[Task], ...] = [], []  # ordinary and early
        self._done: list[tuple[Task, int, Sequence[int], list[float]]] = []  # and not yet collected
        self._idle: deque[Process] = deque()
        self._in_parts: dict[int, set[int]] = {}
        self._early = self._added = self._started = self._done_bytes = 0
        self._left: float | None = None
        self._top_up()
        super().run()

    def _top_up(self) -> None:
        for calls in self.batches[self._added : self._added + self._schedule.wanted()]:
            self._schedule.add(self._added, self.costs.keys[calls.start : calls.stop])
            self._added += 1
        if self._added == len(self.batches):
            self._schedule.end()
        for task in self._schedule.release():
            heapq.heappush(self._queues[task.early], task)
        self._allowance = self._schedule.allowance
        self.clock.wake(self._idle, sum(map(len, self._queues)))

    def _claim(self) -> Task | None:
        """Choose a task by the same rules as `Board.claim`."""
        allowance = self._allowance
        if has_room := allowance.has_room(self._done_bytes, self._started):
            choices = [queue[0] for queue in self._queues if queue]
        else:
            choices = [t for queue in self._queues for t in queue if t.batch == allowance.oldest]
        if self._early >= allowance.most_early:
            choices = [task for task in choices if not task.early] or choices
        task = min(choices, default=None)
        if task and has_room:
            heapq.heappop(self._queues[task.early])
        elif task:
            self._queues[task.early].remove(task)
            heapq.heapify(self._queues[task.early])
        return task

    def work(self, worker: int) -> Process:
        while True:
            while (task := self._claim()) is None:
                yield self._idle
            self._started, self._early = self._started + 1, self._early + task.early
            batch, in_parts = self.batches[task.batch], self._in_parts.setdefault(task.batch, set())
            places = task.places or [p for p in range(len(batch)) if p not in in_parts]
            in_parts.update(task.places)
            calls = [batch[place] for place in places]
            yield from self.load(worker, task.batch, calls, not task.places, task.early)
            nbytes = round(self.costs.nbytes * (len(task.places) or self.size(task.batch)))
            self._done.append((task, nbytes, places, [self._cpu[c] + self._wait[c] for c in calls]))
            self._done_bytes, self._early = self._done_bytes + nbytes, self._early - task.early
            self.clock.wake(self.loop)

    def take(self) -> int | None:
        if self._left is not None:
            self.history.stepped(self.clock.now - self._left)
        for report in self._done:
            self._schedule.finished(*report)
        self._started -= len(self._done)
        self._done, self._done_bytes = [], 0
        number = self._schedule.take()
        self._left = None if number is None else self.clock.now + self.receiving(number)
        self._top_up()
        return number
