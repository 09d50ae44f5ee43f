"""The pure scheduler, under any order of events."""

import random
from collections import Counter

from hypothesis import example, given, settings
from hypothesis import strategies as st

from dlviz.loader.history import History
from dlviz.loader.progress import Progress
from dlviz.loader.schedule import Schedule, most_tasks

SIZE, NBYTES = 4, 10  # samples in a batch, and bytes in a sample


def drive(schedule, numbers, chance, slow, stop_after):
    """Play workers, their deaths and a training loop at random. Yield the batches taken."""
    unread, queued, running, loaded, held = list(numbers), [], [], Counter(), {}
    untaken = []
    while not schedule.is_done and stop_after:
        for _ in range(min(schedule.wanted(), len(unread))):
            untaken.append(number := unread.pop(0))
            schedule.add(number, [number * SIZE + place for place in range(SIZE)])
        if not unread:
            schedule.end()
        queued += schedule.release()
        assert len(queued) + len(running) <= most_tasks(schedule.workers, schedule.window)
        assert all(task.early or task.batch in untaken[: schedule.window] for task in queued)
        allowance = schedule.allowance
        startable = [
            t for t in queued if allowance.has_room(0, len(running)) or t.batch == allowance.oldest
        ]
        moves = ["start"] * bool(startable and len(running) < schedule.workers)
        moves += ["finish", "finish", "die"] * bool(running)
        if not moves or chance.random() < 0.2:
            if (number := schedule.take()) is not None:
                assert [loaded[number, place] for place in range(SIZE)] == [1] * SIZE
                untaken.remove(number)
                stop_after -= 1
                yield number
            assert moves or number is not None or schedule.is_done, "deadlock"
        elif (move := chance.choice(moves)) == "start":
            queued.remove(task := min(startable))
            running.append(task)
        elif move == "die":
            queued.append(running.pop(chance.randrange(len(running))))
        else:
            task = running.pop(chance.randrange(len(running)))
            places = task.places or [p for p in range(SIZE) if not loaded[task.batch, p]]
            loaded.update((task.batch, place) for place in places)
            held[task.batch] = NBYTES * sum(loaded[task.batch, place] for place in range(SIZE))
            seconds = [1.0 if task.batch * SIZE + place in slow else 0.005 for place in places]
            schedule.finished(task, NBYTES * (len(task.places) or SIZE), places, seconds)
            most = schedule.budget + (schedule.workers + 1) * SIZE * NBYTES
            assert sum(held.get(number, 0) for number in untaken) <= most


@settings(max_examples=300)
@example(
    count=8,
    workers=2,
    depth=1,
    budget=1,
    in_order=False,
    divisible=True,
    slow={16, 17, 18, 19, 21},
    seed=0,
)  # parts count against the budget
@given(
    count=st.integers(0, 40),
    workers=st.integers(1, 4),
    depth=st.integers(1, 9),
    budget=st.sampled_from([1, 100, 10**6]),
    in_order=st.booleans(),
    divisible=st.booleans(),
    slow=st.sets(st.integers(0, 160), max_size=30),
    seed=st.integers(),
)
def test_every_batch_once_across_deaths_and_resumes(
    count, workers, depth, budget, in_order, divisible, slow, seed
):
    chance, history = random.Random(seed), History()
    for epoch in range(2):
        progress, taken = Progress(epoch), []
        while left := [*progress.missing, *range(progress.reached, count)]:
            schedule = Schedule(workers, workers * depth, budget, in_order, history, divisible)
            for number in drive(schedule, left, chance, slow, chance.randint(1, 60)):
                progress.deliver(number, 0)
                taken.append(number)
        assert (taken if in_order else sorted(taken)) == list(range(count))


def test_one_batch_a_worker_until_a_size_is_known():
    schedule = Schedule(2, 8, 1000, False, History(), True)
    for number in range(9):
        schedule.add(number, [number])
    first = schedule.release()
    assert [task.batch for task in first] == [0, 1]
    schedule.finished(first[0], 10, [0], [1e-5])
    assert [task.batch for task in schedule.release()] == [2, 3, 4, 5, 6, 7]


def test_the_first_and_last_batches_are_spread_only_when_samples_cost_enough():
    def cut_batches(seconds):
        history = History()
        history.loaded([0], [seconds], early=False)
        schedule = Schedule(2, 8, 1000, False, history, True)
        for number in range(7):
            schedule.add(number, [1, 2, 3])
        schedule.end()
        return Counter(task.batch for task in schedule.release() if task.places)

    assert cut_batches(0.005) == dict.fromkeys([0, 3, 4, 5, 6], 3)
    assert not cut_batches(0.0001)


def test_history_holds_only_the_samples_that_were_slow_last_time():
    history = History()
    history.loaded(
        range(1000), [1.0 if key in (3, 4) else 0.002 for key in range(1000)], early=False
    )
    assert history.slow == {3: 1.0, 4: 1.0}
    history.loaded([3], [0.002], early=True)
    assert history.slow == {4: 1.0}
