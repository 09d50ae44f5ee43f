"""The exercises' checks. Each says why an answer is wrong, and none raises."""

from __future__ import annotations

import functools
import numbers
from collections import Counter
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader

from ..loader.loader import UnorderedLoader
from ..simulation.simulation import simulate
from ..timeline.record import Timeline
from ..viz import gantt, plot_shards
from .gallery import EXAMPLES

Verdict = tuple[bool, str]
Pictured = tuple[bool, str, Figure]


def _exercise(judge: Callable[..., Verdict | Pictured]) -> Callable[..., Figure | None]:
    @functools.wraps(judge)
    def check(answer: Any, *given: Any) -> Figure | None:
        try:
            is_right, words, *picture = _blank() if answer is ... else judge(answer, *given)
        except Exception as error:
            is_right, words, picture = False, f"That gave {type(error).__name__}: {error}", []
        print("✓" if is_right else "✗", words)
        return picture[0] if picture else None

    return check


def _blank() -> Verdict:
    return False, "Replace the ... with your answer, and run this cell again."


@_exercise
def workers(count: int) -> Pictured:
    timeline = simulate([0.03] * 240, num_workers=count, batch_size=4, step_seconds=0.02)
    chart = gantt({f"{count} workers": timeline})
    pace = f"A batch takes 120 ms to load, so you get one every {120 / max(count, 1):.0f} ms"
    if count < 6:
        return False, f"{pace}. The loop wants one every 20 ms, and waits.", chart
    if count > 6:
        return False, f"{pace}, which is more than the loop can use. Fewer would do.", chart
    return True, f"{pace}, just as the loop wants it.", chart


@_exercise
def exact_evaluation(make_sampler: Callable[[int], Any], indices: list[int]) -> Verdict | Pictured:
    samplers = [make_sampler(rank) for rank in range(4)]
    if ... in samplers:
        return _blank()
    chart, counts = plot_shards(samplers), Counter(i for each in samplers for i in each)
    if unexpected := counts.keys() - set(indices):
        return False, f"Index {min(unexpected)} is not one of the chosen ones.", chart
    if max(counts.values(), default=0) >= 4:
        return False, "Every rank gets the same indices. Pass num_replicas and rank.", chart
    if counts.total() > len(counts):
        return False, "Padding scores some samples twice. Leave the remainder uneven.", chart
    if len(counts) < len(indices):
        return False, "Some samples are never scored. Leave the remainder uneven.", chart
    return True, "Each sample is scored exactly once.", chart


@_exercise
def balanced(weights: Any, labels: Any) -> Verdict:
    weights, labels = np.asarray(weights, float), np.asarray(labels)
    if weights.shape != labels.shape:
        return (
            False,
            f"There must be a weight for each of the {len(labels)} samples, not each class.",
        )
    shares = np.bincount(labels, weights) / weights.sum()
    words = "The classes would be drawn " + ", ".join(f"{n:.0%}" for n in shares) + " of the time."
    if np.allclose(shares, 1 / len(shares), atol=0.005):
        return True, words
    return False, f"{words} A sample's weight should fall as its class grows."


@_exercise
def centred(centre: Callable[[torch.Tensor], torch.Tensor]) -> Verdict:
    batch = torch.tensor([[1.0, 2, 6], [10, 20, 60], [0, 0, 3]])
    if (found := centre(batch.clone())) is ...:
        return _blank()
    if found.shape != batch.shape:
        return False, f"The batch had shape (3, 3), and came back as {tuple(found.shape)}."
    for mean, words in [
        (batch.mean(), "the whole batch's mean, so a row now depends on its neighbours"),
        (batch.mean(0), "each column's mean. Dimension 0 is now the batch"),
        (batch.mean(1), "the row means from the columns. Try keepdim=True"),
    ]:
        if torch.allclose(found, batch - mean):
            return False, f"That subtracts {words}."
    if not torch.allclose(found, batch - batch.mean(1, keepdim=True)):
        return False, f"The row [1, 2, 6] should become [-2, -1, 3], not {found[0].tolist()}."
    return True, "Each row loses its own mean, whatever else is in the batch."


@_exercise
def repeatable(loader: Any) -> Verdict:
    if not isinstance(loader, DataLoader):
        return False, f"That is a {type(loader).__name__}. Build a loader over the dataset."
    if loader.num_workers < 2:
        return False, "That is repeatable, but it loads one sample at a time. Add workers."
    if not loader.in_order:
        return False, "The order of batches would depend on timing, so two runs would differ."
    if not isinstance(loader, UnorderedLoader):
        return False, "DataLoader seeds each worker, so another num_workers changes the noise."
    return True, "The sampler fixes the order, and each sample has its own seed."


@_exercise
def guesses(causes: Mapping[str, str]) -> Verdict:
    given = {letter: cause for letter, cause in causes.items() if cause is not ...}
    if not given:
        return _blank()
    known = [example.cause for example in EXAMPLES.values()]
    lines = [
        f"{letter} is not {cause}. Look again: {EXAMPLES[letter].hint}."
        if cause in known
        else f"{letter}: {cause!r} is not in the table. Check its spelling."
        for letter, cause in given.items()
        if cause != EXAMPLES[letter].cause
    ]
    right = len(given) - len(lines)
    asked = len({*"ABCDEFG", *causes})  # some copies of the lesson end at G
    return right == asked, "\n".join([f"{right} of {asked} are right.", *lines])


@_exercise
def staged(timeline: Timeline) -> Verdict:
    (sample,) = timeline.slowest(1)
    if len(sample.stages) < 2:
        return False, 'Wrap each of the two calls in its own `with stage("name"):`.'
    if not sample.notes:
        return False, 'Both stages show. Now add the note, as in stage("name", file=name).'
    stage = max(sample.stages, key=sample.stages.__getitem__)
    return True, f"The slowest load was {sample.notes}, mostly in {stage!r}."


@_exercise
def best_gain(times: float) -> Verdict:
    if not isinstance(times, numbers.Real) or times < 1:
        return False, "Give how many times faster an epoch could get: a number from 1 up."
    if abs(float(times) - 1.25) < 0.01:
        return True, "The other 80% is the step's, and 100 / 80 is 1.25."
    return False, (
        f"The epoch would then take {1 / float(times):.0%} of its time. But a loader can remove "
        "only the waiting, so the step's 80% stays."
    )


@_exercise
def worker_seed(seed_for: Callable[[Any], int]) -> Verdict:
    # As in torch, a worker's seed is its number plus a base that is drawn for each epoch.
    infos = [
        SimpleNamespace(id=worker, num_workers=2, seed=base + worker)
        for base in (6_909_045_637_428_952_499, 8_314_211_556_539_077_902)
        for worker in range(2)
    ]
    seeds = [seed_for(info) for info in infos]
    if ... in seeds:
        return _blank()
    first, again = (
        [np.random.default_rng(seed).random() for seed in each]
        for each in (seeds, map(seed_for, infos))
    )
    if first != again:
        return False, "The crops would vary, but no run could be repeated. Use only `info`."
    if first[0] == first[1]:
        return False, "Both workers get the same seed, so they make the same crops."
    if len(set(first)) < len(first):
        return False, "The workers differ, but the next epoch repeats their crops."
    return True, "Each worker has its own seed in each epoch, and torch.manual_seed repeats them."


@_exercise
def threads(count: int) -> Verdict:
    if not isinstance(count, numbers.Real) or count < 1 or count % 1:
        return False, "Give the threads of each worker: a whole number from 1 up."
    in_flight = 4 * int(count)
    pace = f"4 workers keep {in_flight} requests in flight, for {in_flight * 20} samples a second"
    if in_flight < 100:
        return False, f"{pace}. The loop wants 2000, and waits."
    if in_flight > 100:
        return False, f"{pace}, which is more than the loop can use. Fewer would do."
    return True, f"{pace}: 2000 * 0.05 is 100."
