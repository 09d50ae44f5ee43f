"""A function for each cause. It reads the evidence, and then simulates its own fix."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._common.text import name_key, plural, span
from ..events import SLOW_SECONDS
from ..simulation import simulation
from ..simulation.clock import Work
from ..simulation.costs import COPY_RATE, FULL_LOAD
from ..timeline.tables import Tables, is_slow, lengths
from .baseline import Baseline

MIN_GAIN = 1.1  # a smaller gain is within the error of the simulator, and is not reported
TIE_RATIO = 1.08  # a simpler fix is preferred if the best beats it by less
MAX_WORKERS = 32  # to advise, unless there are more cores
TINY_SECONDS = 5e-5  # a load this short is all Python overhead
STOCK = "Stock PyTorch is enough: pass"
USE_UNORDERED = "Replace DataLoader(...) with dlviz.UnorderedLoader(...)"


@dataclass(frozen=True)
class Finding:
    """One cause of slowness, with the evidence for it and its fix."""

    cause: str
    evidence: str
    fix: str
    gain: float  # how many times faster an epoch would be
    changes: dict[str, Any] = field(default_factory=dict, hash=False)  # to the loader's arguments
    gain_range: tuple[float, float] | None = None  # if the gain rests on an assumption
    predicted: bool = True  # False if no gain can be predicted

    def __str__(self) -> str:
        gain = f" Predicted gain: {self.gain:.1f} times faster." if self.gain >= 1.05 else ""
        return f"{self.evidence} {self.fix}{gain}"


def slow_samples(base: Baseline) -> Finding | None:
    seconds, typical = base.seconds, np.median(base.seconds)
    if not (slow := is_slow(seconds)).any():  # the costs may still be uneven enough to stall
        slow = seconds >= max(3 * typical, SLOW_SECONDS)
    if not slow.any() or (share := seconds[slow].sum() / base.loading) < 0.15:
        return None
    keys = [key for costs in base.epochs for key in costs.keys]
    worst = dict.fromkeys(keys[i] for i in np.argsort(-seconds)[: min(3, slow.sum())])
    where = f", mostly in stage {stage[0]!r}" if (stage := base.main_stage(slow)) else ""
    evidence = (
        f"{slow.sum():,} of {len(slow):,} loads took {share:.0%} of the loading time: about "
        f"{span(np.median(seconds[slow]))} each, against a typical {span(typical)}. The slowest "
        f"are {', '.join(map(name_key, worst))}{where}. {_recurrence(base.tables)}"
    ).rstrip()
    gain, fix = _best_order(base)
    if gain >= MIN_GAIN:
        evidence += f" Workers stood idle {1 - base.timeline.utilization:.0%} of the time."
        return Finding("slow_samples", evidence, fix, gain)
    least = seconds[slow].min()
    capped = [
        each.scaled(np.where(each.seconds >= least, typical / np.maximum(each.seconds, 1e-9), 1))
        for each in base.epochs
    ]
    fix = (
        "Reordering would gain little, so make these samples as cheap as the rest: shrink or "
        "cache them. timeline.slowest(20) lists them."
    )
    return Finding("slow_samples", evidence, fix, base.gain(capped))


def _best_order(base: Baseline) -> tuple[float, str]:
    settings, options = base.settings, []
    is_stock, depth = settings.loader == "torch", 8 * (settings.prefetch_factor or 2)
    if settings.num_workers < 2:
        return 1.0, ""
    if settings.in_order:
        fix = f"{STOCK} in_order=False to the DataLoader." if is_stock else "Pass in_order=False."
        options.append((base.gain(in_order=False), fix))
    if is_stock:
        fix = f"{STOCK} prefetch_factor={depth} to the DataLoader."
        options.append((base.gain(prefetch_factor=depth), fix))
    if not settings.stream and (is_stock or settings.prefetch_factor):
        ours = replace(settings, loader="dlviz", in_order=False, prefetch_factor=None)
        fix = USE_UNORDERED if is_stock else "Leave in_order at False"
        fix += "." if is_stock and depth == 16 else ", and leave out prefetch_factor."
        options.append((base.before / simulation.run(base.epochs, ours), fix))
    return _simplest(options) if options else (1.0, "")


def _recurrence(tables: Tables) -> str:
    if tables.settings.stream:
        return ""
    if len(tables.epochs) < 2:
        return "Trace two epochs to see whether the same ones are slow again."
    keys, seconds = tables.samples["key"], lengths(tables.samples)
    slow = is_slow(seconds) | (seconds >= seconds.max() / 2)
    times_slow = Counter(tables.keys(slow))
    times_seen = Counter(tables.keys(np.isin(keys, keys[slow]) | (keys < 0)))
    again = [times_slow[key] == times_seen[key] for key in times_slow if times_seen[key] > 1]
    if not again:
        return "None of them was loaded twice."
    if np.mean(again) >= 0.5:
        return "The same ones are slow in every epoch."
    return "Other ones are slow in each epoch, so look at the storage or a cache, not the files."


def too_few_workers(base: Baseline) -> Finding | None:
    now, computing = base.settings.num_workers, base.computing / max(base.loading, 1e-12)
    limit = int(min(max(MAX_WORKERS, base.cores), math.ceil(base.cores / max(computing, 1e-3))))
    counts = sorted({min(n, limit) for n in (now + 1, *(base.workers * 2**k for k in range(1, 6)))})
    if not (options := [(base.gain(num_workers=n), n) for n in counts if n > now]):
        return None
    gain, count = _simplest(options)
    who = "The training process does the loading itself"
    if now:
        who = f"The loader keeps its {plural(now, 'worker')} {min(base.busy, 1):.0%} busy"
    why = f"loading uses {base.computing / base.running:.1f} of the {base.cores:g} cores"
    if computing < 0.5:
        why = f"{1 - computing:.0%} of a load is waiting, as for a disk, which needs no core"
    proviso = ", if the dataset splits its stream among them" if base.settings.stream else ""
    fix = f"{STOCK} num_workers={count}{proviso}."
    return Finding("too_few_workers", f"{who}, and {why}.", fix, gain)


def costly_samples(base: Baseline) -> Finding | None:
    stepping = sum(step.cpu * step.threads for each in base.epochs for step in each.steps)
    is_full = (base.computing + stepping) / base.running >= FULL_LOAD * base.cores
    if not (is_full and base.computing >= 0.5 * base.loading) and base.workers < MAX_WORKERS:
        return None
    hint = ""
    if base.collating > base.loading / 2:
        what, share = "collate_fn", base.collating / base.loading
        halved = [each.with_collation_scaled(0.5) for each in base.epochs]
    elif stage := base.main_stage():
        what, share = f"stage {stage[0]!r}", stage[1]
        halved = [each.with_stages_scaled({stage[0]: 0.5}) for each in base.epochs]
    else:
        what, share = "__getitem__", 1 - base.collating / base.loading
        halved = [each.scaled(0.5) for each in base.epochs]
        hint = ' To see its parts, wrap them in `with dlviz.stage("name"):`.'
    why = f"With {base.workers} workers already, more would hardly help."
    if is_full:
        cores = f"{base.cores:g} usable core{'s' * (base.cores != 1)}"
        why = f"With {cores} kept full, more workers cannot help."
    cost = span(base.loading / base.samples)
    evidence = f"A sample costs {cost}, {share:.0%} of it in {what}. {why}"
    fix = f"Make {what} cheaper, or cache its result. This assumes that its cost halves.{hint}"
    return Finding("costly_samples", evidence, fix, base.gain(halved))


def per_sample_overhead(base: Baseline) -> Finding | None:
    size = base.epochs[0].step_samples
    if base.settings.stream or base.samples > len(base.seconds) or size < 8:
        return None
    if base.seconds.mean() > TINY_SECONDS or base.collating > TINY_SECONDS * base.samples:
        return None
    batched = [replace(each.scaled(0.1), collate=Work(0.0), overhead=0.0) for each in base.epochs]
    evidence = (
        f"A sample loads in {span(np.median(base.seconds))}, so the time is spent on making "
        f"{size:.0f} Python calls a batch and stacking their results."
    )
    fix = (
        "If the dataset can take a list of indices, wrap it: "
        "DataLoader(dlviz.BatchIndexed(dataset), ...). This assumes that fetching gets 10 times "
        "cheaper."
    )
    return Finding("per_sample_overhead", evidence, fix, base.gain(batched))


def batch_transfer(base: Baseline) -> Finding | None:
    settings, batches = base.settings, base.tables.batches
    moving, work = base.copying + base.receiving, base.loading + base.receiving
    if moving < TINY_SECONDS * base.samples or moving < 0.4 * work:
        return None
    kept = 1 - 0.75 * base.copying / max(base.collating, 1e-12)
    lighter = [replace(e.with_collation_scaled(kept), receive=e.receive / 4) for e in base.epochs]
    nbytes = float(np.median(batches["nbytes"]))
    evidence = (
        f"Stacking and moving batches is {moving / work:.0%} of the loader's work, with "
        f"{nbytes / 1e6:.3g} MB of arrays in each."
    )
    if base.receiving > base.copying and nbytes < base.receiving / len(batches) * COPY_RATE:
        fix = "Return a few tensors or arrays: many Python objects are unpickled one by one."
    elif settings.loader == "torch" and settings.num_workers and not settings.stream:
        fix = f"{USE_UNORDERED}, which reuses its shared memory."
    else:
        fix = "Return smaller types, such as uint8 images, and convert them on the device."
    fix += " This assumes that moving batches gets 4 times cheaper."
    return Finding("batch_transfer", evidence, fix, base.gain(lighter))


def worker_startup(base: Baseline) -> Finding | None:
    if base.settings.persistent_workers or not base.settings.num_workers:
        return None
    cost, epoch = (span(n / len(base.epochs)) for n in (base.before - base.running, base.before))
    evidence = f"Starting and ending the workers takes {cost} of each {epoch} epoch."
    fix = f"{STOCK} persistent_workers=True, to pay that only once."
    kept = [replace(each, startup=0.0, shutdown=0.0) for each in base.epochs]
    return Finding("worker_startup", evidence, fix, base.gain(kept))


def training_step(base: Baseline) -> Finding:
    timeline = base.timeline
    evidence = f"The training loop waited for data {timeline.wait_fraction:.0%} of the time."
    fix = "No change to the loader would gain much. Look at the step with torch.profiler."
    return Finding("training_step", evidence, fix, 1.0)


def _simplest(options: list[tuple[float, Any]]) -> tuple[float, Any]:
    """Return the first option that gains about as much as the best."""
    best = max(gain for gain, _ in options)
    return next(option for option in options if option[0] * TIE_RATIO >= best)
