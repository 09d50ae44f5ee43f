"""Causes planted on the simulator's clock. The benchmark plants them in real runs."""

import random
from dataclasses import replace

import numpy as np
import pytest

from dlviz import Timeline, diagnose, simulate
from dlviz.simulation import costs, simulation
from dlviz.simulation.clock import Work
from dlviz.timeline.tables import Settings


def run(seconds, computing=False, settings=None, **more):
    epoch = costs.from_seconds(seconds)
    if computing:
        epoch = replace(epoch, cpu=epoch.wait, wait=epoch.cpu)
    settings = Settings(**{"num_workers": 2, "batch_size": 8, "cores": 2, **(settings or {})})
    return simulation.timeline_of([replace(epoch, **more)], settings)


TAIL = random.Random(0).sample([0.002] * 1980 + [0.5] * 20, 2000)
DECODE = {"decode": np.full(400, 0.9)}


@pytest.mark.parametrize(
    ("cause", "words", "timeline"),
    [
        ("slow_samples", "20 of 2,000 loads", lambda: run(TAIL, settings={"num_workers": 8})),
        ("too_few_workers", "waiting, as for a disk", lambda: run([0.01] * 400)),
        ("too_few_workers", "num_workers=8", lambda: run([0.01] * 800, True, {"cores": 8})),
        ("costly_samples", "stage 'decode'", lambda: run([0.01] * 400, True, stages=DECODE)),
        (
            "per_sample_overhead",
            "BatchIndexed",
            lambda: run([5e-6] * 4000, True, {"batch_size": 256}),
        ),
        (
            "batch_transfer",
            "8 MB",
            lambda: run([1e-4] * 400, True, collate=Work(1e-3), nbytes=1e6),
        ),
        ("worker_startup", "persistent_workers=True", lambda: run([0.001] * 200, startup=2.0)),
        ("training_step", "torch.profiler", lambda: run([0.001] * 400, steps=(Work(0, 0.1),))),
        ("too_short", "Trace at least 8", lambda: run([0.01] * 16)),
    ],
)
def test_the_planted_cause_comes_first(cause, words, timeline):
    diagnosis = diagnose(timeline())
    assert diagnosis.cause == cause
    assert words in str(diagnosis.findings[0])
    gains = [finding.gain for finding in diagnosis.findings]
    assert gains == sorted(gains, reverse=True)
    assert repr(diagnosis).startswith("Of a simulated run")


def test_stock_pytorch_is_advised_where_it_is_enough_and_the_gain_is_the_simulators():
    timeline = simulate(TAIL * 5, num_workers=4, batch_size=8)
    finding = diagnose(timeline).findings[0]
    assert finding.fix.startswith("Stock PyTorch is enough: pass in_order=False")
    after = simulate(timeline, in_order=False)
    assert finding.gain == pytest.approx(timeline.duration / after.duration)


@pytest.mark.parametrize(("shift", "words"), [(0, "The same ones"), (1, "Other ones")])
def test_it_says_whether_the_same_samples_are_slow_again(shift, words):
    epochs = [costs.from_seconds(TAIL), costs.from_seconds(np.roll(TAIL, shift))]
    timeline = simulation.timeline_of(epochs, Settings(num_workers=8, batch_size=8))
    assert words in diagnose(timeline).findings[0].evidence


def test_names_stay_text():
    timeline = run([0.01] * 400, True, stages={"<img src=x>": DECODE["decode"]})
    assert "<img" not in diagnose(timeline)._repr_html_()


def test_it_needs_a_timeline():
    with pytest.raises(TypeError, match=r"profile\(loader\)"):
        diagnose(Timeline)
