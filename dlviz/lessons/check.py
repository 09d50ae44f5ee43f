"""The exercises' checks. Each says why an answer is wrong, and none raises."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader

from .._common.text import plural
from ..loader.loader import UnorderedLoader
from ..simulation.simulation import simulate
from ..timeline.record import Timeline
from ..viz import gantt, plot_shards
from .gallery import EXAMPLES

MAX_WORKERS = 64  # more rows than this make the chart unreadable

Verdict = tuple[bool, str]
Pictured = tuple[bool, str, Figure]


def _exercise(judge: Callable[..., Verdict | Pictured]) -> Callable[..., Figure | None]:
    @functools.wraps(judge)
    def check(*args: Any, **kwargs: Any) -> Figure | None:
        try:
            answer, *given = inspect.signature(judge).bind(*args, **kwargs).args
            is_right, words, *picture = _blank() if answer is ... else judge(answer, *given)
        except Exception as error:
            is_right, words, picture = False, f"That gave {type(error).__name__}: {error}", []
        print("✓" if is_right else "✗", words)
        return picture[0] if picture else None

    return check


def _blank() -> Verdict:
    return False, "Replace the ... with your answer, and run this cell again."


def _number(answer: Any) -> float:
    """Read a number of any type, or its text. Anything else gives NaN, which fails every test."""
    try:
        return float(answer)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def _count(answer: Any) -> int:
    """Read a whole number, allowing for rounding as in 0.1 * 3 / 0.05. Anything else gives -1."""
    number = _number(answer)
    return round(number) if math.isfinite(number) and math.isclose(number, round(number)) else -1


def _array(values: Any) -> np.ndarray:
    """Read a tensor, an array or any iterable of numbers."""
    if isinstance(values, torch.Tensor):
        values = values.tolist()
    return np.array(list(values) if isinstance(values, Iterable) else values, float)


@_exercise
def workers(count: Any) -> Verdict | Pictured:
    if (whole := _count(count)) < 0:
        return False, f"The number of workers must be a whole number from 0 up, not {count!r}."
    if whole > MAX_WORKERS:
        return False, "That is far more than the loop can use. How long does one batch take?"
    timeline = simulate([0.03] * 240, num_workers=whole, batch_size=4, step_seconds=0.02)
    chart = gantt({plural(whole, "worker"): timeline})
    if whole == 0:
        return False, "With no workers, the loop waits 120 ms while it loads each batch.", chart
    pace = f"A batch takes 120 ms to load, so you get one every {120 / whole:.0f} ms"
    if whole < 6:
        return False, f"{pace}. The loop wants one every 20 ms, and waits.", chart
    if whole > 6:
        return False, f"{pace}, which is more than the loop can use. Fewer would do.", chart
    return True, f"{pace}, just as the loop wants it.", chart


@_exercise
def exact_evaluation(make_sampler: Callable[[int], Any], indices: Any) -> Verdict | Pictured:
    if not callable(make_sampler):
        return False, "Pass the function itself. The check calls it once for each rank."
    samplers = [make_sampler(rank) for rank in range(4)]
    if any(each is ... for each in samplers):
        return _blank()
    for each in samplers:
        if not isinstance(each, Iterable):
            return False, f"The function gave {each!r}. Return a sampler, or the rank's indices."
    shards = [[_count(index) for item in each for index in _array(item).flat] for each in samplers]
    counts, wanted = Counter(i for each in shards for i in each), set(map(_count, _array(indices)))
    if -1 in counts:
        return False, "Each index must be a whole number from 0 up."
    chart = plot_shards([_Shard(each, wanted) for each in shards])
    if unexpected := counts.keys() - wanted:
        words = f"Index {min(unexpected)} is not one of the chosen ones."
        if max(counts) < len(wanted):
            words += " These look like positions in the list. Yield the indices themselves."
        return False, words, chart
    if counts and all(set(each) == counts.keys() for each in shards):
        return False, "Every rank gets the same indices. Pass num_replicas=4 and rank=rank.", chart
    repeats, missing = counts.total() - len(counts), len(wanted) - len(counts)
    if repeats and (missing or repeats != -len(wanted) % 4):
        return False, "The ranks' shares overlap. Split one list, in one order, four ways.", chart
    if repeats:
        return False, "Padding scores some samples twice. Leave the remainder uneven.", chart
    if missing:
        fix = "Leave the remainder uneven" if missing < 4 else "Split all of them among four ranks"
        return False, f"Some samples are never scored. {fix}.", chart
    return True, "Each sample is scored exactly once.", chart


class _Shard(list[int]):
    """One rank's indices. From `indices`, `plot_shards` learns which ones no rank got."""

    def __init__(self, own: list[int], indices: set[int]) -> None:
        super().__init__(own)
        self.indices = sorted(indices)


@_exercise
def balanced(weights: Any, labels: Any) -> Verdict:
    is_by_class = isinstance(weights, Mapping)
    weights, labels = _array(weights), _array(labels).astype(int)
    wanted = f"There must be a weight for each of the {len(labels)} samples"
    if is_by_class or weights.shape == (labels.max() + 1,) != labels.shape:
        return False, f"{wanted}, not each class. Look up each sample's label in yours."
    if weights.shape != labels.shape:
        return False, f"{wanted}, in one flat list. Yours has shape {weights.shape}."
    if not np.isfinite(weights).all() or (weights < 0).any():
        return False, "A weight is a relative chance, so it cannot be negative, infinite or NaN."
    if not weights.all():
        return False, f"Sample {weights.argmin()} has a weight of 0, so it would never be drawn."
    shares = np.bincount(labels, weights) / weights.sum()
    words = "The classes would be drawn " + ", ".join(f"{n:.0%}" for n in shares) + " of the time."
    if np.allclose(shares, 1 / len(shares), atol=0.005):
        return True, words
    if shares.argmax() == np.bincount(labels).argmax():
        return False, f"{words} A sample's weight should fall as its class grows."
    return False, f"{words} The weights of each class should add up to the same total."


@_exercise
def centred(centre: Callable[[torch.Tensor], Any]) -> Verdict:
    if not callable(centre):
        return False, "Pass the function itself. The check calls it with a batch."
    batch = torch.tensor([[1.0, 2, 6], [10, 20, 60], [0, 0, 3]])
    if (answer := centre(batch.clone())) is ...:
        return _blank()
    if answer is None:
        return False, "The function gave None. Return the new batch."
    found = torch.tensor(_array(answer), dtype=batch.dtype)
    if found.shape != batch.shape:
        return False, f"The batch had shape (3, 3), and came back as {tuple(found.shape)}."
    for mean, words in [
        (batch.mean(), "the whole batch's mean, so a row now depends on its neighbours"),
        (batch.mean(0), "each column's mean. Dimension 0 is now the batch"),
        (batch.mean(1), "the row means from the columns. Try keepdim=True"),
    ]:
        if torch.allclose(found, batch - mean, atol=1e-4):
            return False, f"That subtracts {words}."
    for row, got in zip(batch, found, strict=True):
        if not torch.allclose(got, right := row - row.mean(), atol=1e-4):
            words = f"The row {row.tolist()} should become {right.tolist()}, not {got.tolist()}."
            return False, words
    return True, "Each row loses its own mean, whatever else is in the batch."


@_exercise
def repeatable(loader: Any) -> Verdict:
    if isinstance(loader, type):
        return False, f"That is the class {loader.__name__}. Build a loader over the dataset."
    if not isinstance(loader, DataLoader):
        return False, f"That is a {type(loader).__name__}. Build a loader over the dataset."
    if loader.num_workers < 2:
        return False, f"That has {plural(loader.num_workers, 'worker')}. Use at least two."
    if not loader.in_order:
        return False, "The order of batches would depend on timing, so two runs would differ."
    if not isinstance(loader, UnorderedLoader):
        return False, "DataLoader seeds each worker, so another num_workers changes the noise."
    return True, "The sampler fixes the order, and each sample has its own seed."


@_exercise
def guesses(causes: Mapping[str, str]) -> Verdict:
    if not isinstance(causes, Mapping):
        return False, 'Give a dict from letter to cause, as in {"A": "slow_rank"}.'
    causes = {str(letter).strip().upper(): cause for letter, cause in causes.items()}
    if unknown := causes.keys() - EXAMPLES.keys():
        return False, f"There is no loader {min(unknown)!r}. Use {', '.join(EXAMPLES)}."
    given = {letter: cause for letter, cause in causes.items() if cause is not ...}
    if not given:
        return _blank()
    known = {_letters(example.cause): example.cause for example in EXAMPLES.values()}
    lines = []
    for letter, typed in given.items():
        if (cause := known.get(_letters(typed))) is None:
            near = difflib.get_close_matches(_letters(typed), known, n=1)
            fix = f"Did you mean {known[near[0]]}?" if near else "Use a name from it."
            lines.append(f"{letter}: {typed!r} is not in the table. {fix}")
        elif cause != EXAMPLES[letter].cause:
            lines.append(f"{letter} is not {cause}. Look again: {EXAMPLES[letter].hint}.")
    right = len(given) - len(lines)
    asked = {*"ABCDEFG", *causes}  # some copies of the lesson end at G
    if left := asked - given.keys():
        lines.append(f"Still to answer: {', '.join(sorted(left))}.")
    return right == len(asked), "\n".join([f"{right} of {len(asked)} are right.", *lines])


def _letters(text: object) -> str:
    return re.sub("[^a-z]", "", str(text).lower())


@_exercise
def staged(timeline: Timeline) -> Verdict:
    if not isinstance(timeline, Timeline):
        return False, f"That is a {type(timeline).__name__}. Pass what profile(loader) returns."
    if not (slowest := timeline.slowest(1)):
        return False, "That run loaded no samples. Profile at least one batch."
    (sample,) = slowest
    if len(sample.stages) < 2:
        return False, "Wrap each of the two calls in its own `with stage(...):`, with its own name."
    if not sample.notes:
        return False, 'Both stages show. Now add the note, as in stage("name", file=name).'
    stage = max(sample.stages, key=sample.stages.__getitem__)
    return True, f"The slowest load was {sample.notes}, mostly in {stage!r}."


@_exercise
def best_gain(times: Any) -> Verdict:
    times = _number(times)
    if not 1 <= times < math.inf:
        return False, "Give how many times faster an epoch could get: a number from 1 up."
    if abs(times - 1.25) < 0.01:
        return True, "The other 80% is the step's, and 100 / 80 is 1.25."
    words = f"The epoch would then take {1 / times:.0%} of its time."
    if times < 1.25:
        return False, f"{words} A perfect loader does better: it removes all of the waiting."
    return False, f"{words} But a loader can remove only the waiting, so the step's 80% stays."


@_exercise
def worker_seed(seed_for: Callable[[Any], int]) -> Verdict:
    if not callable(seed_for):
        return False, "Pass the function itself. The check calls it for each worker."
    # As in torch, a worker's seed is its number plus a base that is drawn for each epoch.
    infos = [
        SimpleNamespace(id=worker, num_workers=2, seed=base + worker)
        for base in (6_909_045_637_428_952_499, 8_314_211_556_539_077_902)
        for worker in range(2)
    ]
    seeds = [seed_for(info) for info in infos]
    if any(seed is ... for seed in seeds):
        return _blank()
    if any(seed is None for seed in seeds):
        return False, "The function gave None, so no run could be repeated. Return a seed."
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
def threads(count: Any) -> Verdict:
    if (count := _count(count)) < 1:
        return False, "Give the threads of each worker: a whole number from 1 up."
    in_flight = 4 * count
    pace = f"4 workers keep {in_flight} requests in flight, for {in_flight * 20} samples a second"
    if in_flight < 100:
        return False, f"{pace}. The loop wants 2000, and waits."
    if count == 100:
        return False, f"{pace}. 100 is the total: share it among the workers."
    if in_flight > 100:
        return False, f"{pace}, which is more than the loop can use. Fewer would do."
    return True, f"{pace}: 2000 * 0.05 is 100."
