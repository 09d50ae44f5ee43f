from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from dlviz import diagnose, gantt, profile, trace
from dlviz.timeline.gpu import idle_share
from tests.helpers import Items


@pytest.fixture
def card(monkeypatch):
    """A made-up stream, on a clock that only the test moves. `free_at` is when its queue ends."""
    card = SimpleNamespace(now=100.0, free_at=0.0, stalls=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            assert stream == 1
            self.reached = max(card.now, card.free_at)

        def query(self):
            return card.now >= self.reached

        def synchronize(self):
            card.stalls += not self.query()
            card.now = max(card.now, self.reached)

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return 1000 * (later.reached - self.reached)

    cuda = SimpleNamespace(
        Event=Event,
        is_initialized=lambda: True,
        current_device=int,
        device_count=lambda: 2,
        memory_reserved=lambda index: index,  # the model is on the second
        current_stream=int,
        get_device_name=lambda _: "Made-up card",
    )
    monkeypatch.setattr("dlviz.tracing.device.torch", SimpleNamespace(cuda=cuda))
    for module in "tracing.device", "tracing.loop", "events":
        monkeypatch.setattr(f"dlviz.{module}.perf_counter", lambda: card.now)
    return card


def test_the_gpu_row_shows_work_that_the_host_never_waits_for(card):
    def load(index):
        card.now += 0.1
        return index

    traced = trace(DataLoader(Items(20, load)))
    for _ in traced:
        card.free_at = max(card.now, card.free_at) + 1
    assert card.stalls == 0
    timeline = traced.timeline
    batches = timeline._tables.batches
    assert batches["device_start"] == pytest.approx([0.1 + n for n in range(20)])
    assert batches["device_end"] == pytest.approx([1.1 + n for n in range(20)])
    assert timeline.wait_fraction == pytest.approx(1)
    assert diagnose(timeline).cause == "training_step"
    assert "GPU" in [label.get_text() for label in gantt(timeline).axes[0].get_yticklabels()]


@pytest.mark.gpu
def test_a_real_gpu_has_a_row():
    matrix = torch.ones(2048, 2048, device="cuda")
    timeline = profile(DataLoader(Items(20)), step=lambda _: matrix @ matrix)
    batches = timeline._tables.batches
    assert (batches["device_start"] < batches["device_end"]).all()
    assert idle_share(timeline._tables) < 1
    assert torch.cuda.get_device_name() in repr(timeline)
