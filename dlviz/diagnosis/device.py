"""The causes that concern a GPU: copies to it, and steps that may not keep it busy."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._common.text import span
from ..simulation.clock import Work
from ..timeline import gpu
from ..timeline.tables import Tables, lengths, total_until
from .baseline import Baseline
from .causes import STOCK
from .finding import MIN_GAIN, Finding

# Bytes a second, estimated from runs on one H100 machine with batches in new shared memory
PAGEABLE_RATE = 3.6e9  # of a copy to the GPU without pinning
PIN_RATE = 2.7e9  # of torch's pinning thread
MAX_COPY_SHARE = 0.7  # of a step, which also has to launch its kernels
SMALLER = "Return smaller types, such as uint8 images, and convert them on the GPU."


def host_to_device(base: Baseline) -> Finding | None:
    tables, settings = base.tables, base.tables.settings
    if not settings.device:
        return None
    if gpu.copies_unpinned(tables):
        return _unpinned(base, "Batches are not pinned.")
    if settings.pin_memory is None and _no_pinning_thread(tables):
        return _unpinned(base, "Batches seem not to be pinned: no CPU time went to pinning.")
    share, what = max(
        (gpu.share_in(tables, "pin"), "Pinning batches"),
        (gpu.share_in(tables, "copy"), "Copying batches to the GPU"),
    )
    if share < 0.8 or (idle := gpu.idle_share(tables)) < 0.1:
        return None
    evidence = f"{what} took {share:.0%} of the time, and the GPU was idle at least {idle:.0%}."
    after = max(1 - share / 2, 1 - idle, base.timeline.utilization)
    fix = f"{SMALLER} This assumes that batches get half as large."
    return Finding("host_to_device", evidence, fix, 1 / after, gain_range=(1.0, 1 / after))


def _no_pinning_thread(tables: Tables) -> bool:
    """For a file that does not say: pinning uses CPU time beside the training thread's."""
    batches = tables.batches
    beside = np.maximum(batches["step_cpu"] - lengths(batches, "got", "done"), 0)
    least = batches["nbytes"].sum() / PIN_RATE / 4
    return not gpu.has_backlog(tables) and (beside + batches["wait_cpu"]).sum() < least


def _unpinned(base: Baseline, reason: str) -> Finding | None:
    batches = base.tables.batches[~np.isnan(base.tables.batches["got"])]
    nbytes, step = batches["nbytes"].mean(), lengths(batches, "got", "done").mean()
    copy = min(nbytes / PAGEABLE_RATE, MAX_COPY_SHARE * step)  # such a copy blocks the host
    if (share := copy * len(batches) / base.timeline.duration) < 0.1:
        return None
    kept = 1 - copy / max(step, lengths(batches, "device_start", "device_end").mean())
    epochs = [
        replace(each, steps=tuple(Work(s.cpu * kept, s.wait * kept, s.threads) for s in each.steps))
        for each in base.epochs
    ]
    gain = min(base.gain(epochs), base.timeline.duration * PIN_RATE / (nbytes * len(batches)))
    if gain < MIN_GAIN and share < 0.3:
        return None
    evidence = (
        f"{reason} Copying {nbytes / 1e6:.3g} MB to the GPU then takes an estimated {span(copy)} "
        f"of each {span(step)} step. Events cannot tell that copy from computing."
    )
    fix = (
        f"{STOCK} pin_memory=True, and copy with .to(device, non_blocking=True). Pinning is a "
        f"copy too, so fewer bytes gain more. {SMALLER}"
    )
    gain = max(gain, 1.0)
    return Finding("host_to_device", evidence, fix, gain, {"pin_memory": True}, (1.0, gain))


def training_step(base: Baseline) -> Finding:
    tables = base.tables
    evidence = f"The GPU was idle at least {gpu.idle_share(tables):.0%} of the time"
    fix = "No change to the loader would gain much. Look at the step with torch.profiler."
    if gpu.has_backlog(tables):
        evidence += ", and most steps ended with work still queued on it."
        return Finding("training_step", evidence, fix, 1.0)
    evidence += (
        ". It finished each step about when the host did, so events cannot tell whether it was "
        "busy: it may wait for kernel launches or copies, or the step may wait for it, as .item() "
        "does."
    )
    fix = "Look at the step with torch.profiler, which shows each kernel."
    if slowdown := _slowdown(tables):
        evidence += f" {slowdown}"
        fix = "Try fewer workers or larger batches, and look at the step with torch.profiler."
    return Finding("training_step", evidence, fix, 1.0)


def _slowdown(tables: Tables) -> str:
    """Compare the steps beside which most workers were loading with those beside few."""
    steps, samples = tables.batches[lengths(tables.batches, "got", "done") > 0], tables.samples
    before, after = (
        total_until(steps[n], samples["start"], samples["end"]) for n in ("got", "done")
    )
    seconds = lengths(steps, "got", "done")
    busy = (after - before) / seconds / max(tables.settings.num_workers, 1)
    quiet, crowded = seconds[busy < 0.2], seconds[busy > 0.5]
    if min(len(quiet), len(crowded)) < 8 or np.median(crowded) < 1.25 * np.median(quiet):
        return ""
    return (
        f"A step took {span(np.median(crowded))} while most workers were loading, and "
        f"{span(np.median(quiet))} while few were."
    )
