"""`device=` and pinning: on a fake card whose copies end only when told to, and on a real one."""

import collections
import contextlib
import dataclasses
import multiprocessing
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from dlviz import UnorderedLoader
from dlviz._common.batches import map_leaves
from dlviz.loader import cuda
from tests.helpers import PATIENCE, Items

pytestmark = pytest.mark.filterwarnings("ignore:Worker . was killed:RuntimeWarning")


class Card:
    """Reads a copy's source only when the copy ends, and by its address, as the bus does."""

    def __init__(self):
        self.queued, self.ended, self.waited_for = [], 0, []
        self.locked, self.pinning_copies, self.refusal = {}, 0, 0

    def to_device(self, batch, device):
        def copy(source):
            target = torch.full_like(source, -1)
            raw = {"data": (source.data_ptr(), False), "shape": (source.nbytes,), "typestr": "|u1"}
            by_address = np.asarray(SimpleNamespace(__array_interface__=raw))
            self.queued.append((by_address, target))
            return target

        return map_leaves(copy, batch)

    def finish(self, count=None):
        for source, target in self.queued[self.ended : count]:
            target.view(-1).view(torch.uint8).numpy()[:] = source
            self.ended += 1

    def event(self, enable_timing):
        event = SimpleNamespace()
        event.record = lambda _: setattr(event, "after", len(self.queued))
        event.query = lambda: self.ended >= event.after
        event.synchronize = lambda: self.finish(event.after)
        return event

    def pin(self, tensor):
        first, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        if any(
            start <= first and last <= start + size for start, size in self.locked.copy().items()
        ):
            return tensor
        self.pinning_copies += 1
        return tensor.clone()

    def cudaHostRegister(self, address, size, flags):
        self.locked.update({} if self.refusal else {address: size})
        return self.refusal

    def cudaHostUnregister(self, address):
        size = self.locked.pop(address)
        assert not any(0 <= s.ctypes.data - address < size for s, _ in self.queued[self.ended :])


@pytest.fixture(params=[False, True], ids=["pinned", "page-locked"])
def page_lock(request, monkeypatch):
    monkeypatch.setattr("dlviz.loader.config._PAGE_LOCK", request.param)
    return request.param


@pytest.fixture
def card(monkeypatch, page_lock):
    card = Card()
    stream = SimpleNamespace(wait_stream=lambda _: None, wait_event=card.waited_for.append)
    fake = SimpleNamespace(
        Event=card.event,
        current_device=int,
        current_stream=lambda _: stream,
        stream=lambda _: contextlib.nullcontext(),
    )
    monkeypatch.setattr(cuda, "cuda", fake)
    monkeypatch.setattr(cuda, "_side_stream", lambda _: stream)
    monkeypatch.setattr(cuda, "to_device", card.to_device)
    monkeypatch.setattr("dlviz.loader.loader.available_device", torch.device)
    monkeypatch.setattr("torch.accelerator.set_device_index", lambda _: None)
    monkeypatch.setattr("torch.cuda.cudart", lambda: card)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: card.pin(tensor))
    return card


def images(length=40, size=50_000):
    return Items(length, lambda index: torch.full((size,), float(index)))


def values(batches):
    return [batch.unique().item() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
def test_no_region_is_reused_before_its_copy_has_ended(card, page_lock, workers):
    loader = UnorderedLoader(images(), num_workers=workers, device="cuda", in_order=True)
    loader.prefetch_bytes, kept = 1, []
    for batch in loader:
        kept.append(batch)
        assert card.waited_for[-1].after == len(kept)  # the step waits for this very copy
        assert len(card.queued) <= len(kept) + 1 and len(card.queued) - card.ended <= 2
        time.sleep(0.002)  # gives workers the chance to overwrite it
    assert values(kept) == list(range(40))
    assert card.pinning_copies == (0 if page_lock and workers else 40)
    assert not card.locked


def test_the_next_batch_is_copied_during_the_step(card):
    batches = iter(UnorderedLoader(images(4), num_workers=2, device="cuda", in_order=True))
    next(batches)
    dispatcher = batches._dispatcher
    while dispatcher._scheduler.peek() is None or len(dispatcher._scheduler._ready) < 3:
        dispatcher._submit_more()
        dispatcher._poll(wait=True)
    for future in dispatcher.delivery._pinning.values():
        future.result()
    next(batches)
    assert len(card.queued) == 3


def test_deaths_breaks_and_resumes_lose_nothing(card):
    def make():
        return UnorderedLoader(images(), num_workers=2, device="cuda", persistent_workers=True)

    loader, kept = make(), []
    for batch in loader:
        kept.append(batch)
        if len(kept) == 5:
            multiprocessing.active_children()[0].kill()
        if len(kept) == 15:
            break
    (resumed := make()).load_state_dict(loader.state_dict())
    kept += [*resumed, *loader]
    assert sorted(values(kept)) == sorted([*range(40)] * 2)
    loader.close(), resumed.close()
    assert not card.locked


@pytest.mark.parametrize("page_lock", [True], indirect=True)
def test_growing_batches_stay_inside_one_registration(card):
    dataset = Items(12, lambda index: torch.full((50_000 * (1 + index),), float(index)))
    assert values(list(UnorderedLoader(dataset, num_workers=1, device="cuda"))) == [*range(12)]
    assert card.pinning_copies == 0


@pytest.mark.parametrize("page_lock", [True], indirect=True)
def test_a_refused_page_lock_falls_back_with_one_warning(card, monkeypatch):
    card.refusal = 2
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    loader = UnorderedLoader(images(6), num_workers=1, device="cuda")
    with pytest.warns(RuntimeWarning, match="cannot be page-locked") as caught:
        assert values([*loader, *loader]) == [*range(6)] * 2
    assert [each.category for each in caught].count(RuntimeWarning) == 1


def test_several_threads_pin_at_once(monkeypatch):
    monkeypatch.setattr("dlviz.loader.delivery.can_pin", lambda: True)
    monkeypatch.setattr("torch.accelerator.current_device_index", lambda: 0)
    monkeypatch.setattr("torch.accelerator.set_device_index", lambda _: None)
    both = threading.Barrier(2, timeout=PATIENCE)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: (both.wait(), tensor)[1])
    batches = iter(UnorderedLoader(images(2), num_workers=2, pin_memory=True))
    # Hold both back until they are ready, since the loop would otherwise wait for the first.
    monkeypatch.setattr(
        "dlviz.loader.scheduler.Scheduler.peek",
        lambda self: (
            next(iter(self._ready), None) if len(self._ready) == len(self._batches) else None
        ),
    )
    assert sorted(values(batches)) == [0, 1]


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Plain:
    def __init__(self, samples):
        x = torch.stack(samples)
        self.fields = {"pair": Pair(x, "text"), "frozen": Frozen(x + 1), "array": np.ones(2)}
        self.packed = torch.nn.utils.rnn.pack_sequence(samples)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_of_any_structure_arrives_on_the_device(workers):
    (batch,) = UnorderedLoader(images(2), 2, num_workers=workers, collate_fn=Plain, device="meta")
    pair, frozen, array = batch.fields.values()
    assert pair.x.is_meta and frozen.x.is_meta and batch.packed.data.is_meta
    assert batch.packed.batch_sizes.is_cpu and pair.y == "text" and array.tolist() == [1, 1]


def test_a_stream_arrives_on_the_device():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    assert [batch.is_meta for batch in UnorderedLoader(Stream(), 2, device="meta")] == [True] * 2


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 1.5])
def test_an_absent_device_is_refused_at_once(device):
    with pytest.raises(ValueError, match="not on this machine"):
        UnorderedLoader([1], device=device)


@pytest.mark.gpu
def test_a_soak_on_a_real_card(page_lock):
    """10,000 batches from two loaders, under a slow consumer, kept batches and kills."""
    options = {"num_workers": 3, "device": "cuda", "persistent_workers": True, "shuffle": True}
    loaders = [UnorderedLoader(images(500, 250_000), **options) for _ in range(2)]
    chance, kept = random.Random(0), collections.deque(maxlen=50)
    wrong, busy = torch.zeros((), device="cuda"), torch.ones(4096, 4096, device="cuda")
    for _ in range(10):
        for pair in zip(*(loader.with_indices() for loader in loaders), strict=True):
            if chance.random() < 0.1:
                busy @ busy  # the device falls behind the host
            if chance.random() < 0.002:
                chance.choice(multiprocessing.active_children()).kill()
            kept.extend(pair)
            for (index,), batch in *pair, kept[0]:
                wrong += (batch != index).any()
    assert wrong.item() == 0
