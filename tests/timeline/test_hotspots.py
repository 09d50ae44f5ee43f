"""Each slow line waits until its stack has been sampled, so nothing here depends on timing."""

import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from dlviz import Timeline, UnorderedLoader, events, profile
from dlviz.viz import scene
from tests.helpers import PATIENCE, Items


class Sampled(threading.Event):
    """Its `wait`, which is library code, returns once the stack has been sampled 20 times."""

    def __init__(self):
        super().__init__()
        probe, self.count = events._probes[threading.get_ident()], 0
        sampler = events.stacks.sampler

        def count(frame):
            probe._sample(frame)
            self.count += frame.f_code.co_name == "wait"
            if self.count >= 20:
                self.set()

        sampler._callbacks[threading.get_ident()] = count


class GlassBlur(torch.nn.Module):
    def forward(self, index):
        return Sampled().wait(PATIENCE)


def read(index):
    return Sampled().wait(PATIENCE)


def line_of(function):
    return function.__code__.co_firstlineno + 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [DataLoader, UnorderedLoader])
def test_a_transform_is_named_by_class_and_line(kind, workers, tmp_path):
    transforms = torch.nn.Sequential(torch.nn.Identity(), GlassBlur())
    timeline = profile(kind(Items(2, transforms), num_workers=workers))
    timeline.save(tmp_path / "run.json")
    (spot,) = Timeline.load(tmp_path / "run.json").epoch(0).hotspots(1)
    assert (spot.file, spot.line, spot.function) == (
        __file__,
        line_of(GlassBlur.forward),
        "GlassBlur",
    )
    tips = [bar.tip for bar in scene.build(timeline, "test")[0].bars]
    assert sum("mostly in GlassBlur" in tip for tip in tips) == 2


def test_a_library_call_is_named_also_in_collate_fn():
    (spot,) = profile(DataLoader(range(2), collate_fn=read)).hotspots(1)
    assert (spot.line, spot.function.partition(".")[0]) == (line_of(read), "threading")


def test_slow_samples_are_attributed_apart():
    timeline = profile(DataLoader(Items(41, lambda index: index != 7 or read(index)), 41))
    assert [(each.line, each.slow) for each in timeline.hotspots(1)] == [(line_of(read), True)]


def test_signals_and_the_switch_interval_are_left_alone():
    def state():
        return (
            sys.getswitchinterval(),
            signal.getitimer(signal.ITIMER_PROF),
            signal.getsignal(signal.SIGPROF),
        )

    before, seen = state(), []
    profile(DataLoader(Items(1, read)), step=lambda _: seen.append(state()))
    assert seen == [before]


def test_a_batch_of_objects_has_a_size():
    def collate(samples):
        return [
            SimpleNamespace(image=torch.zeros(250), boxes={"a": torch.zeros(5)}) for _ in samples
        ]

    assert profile(DataLoader(range(2), 2, collate_fn=collate))._tables.batches["nbytes"] == [2040]
