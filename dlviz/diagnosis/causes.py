"""A function for each cause. It reads the evidence, and then simulates its own fix."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._common.text import name_key, plural, span
from ..simulation import simulation
from ..simulation.clock import Work
from ..simulation.costs import COPY_RATE, FULL
from ..timeline.record import device_utilization, is_slow
from ..timeline.tables import Tables, lengths
from .case import Case

WORTH_IT = 1.1  # the least gain that is reported
AS_GOOD = 1.08  # a simpler fix is preferred if the best beats it by less
MOST_WORKERS = 32  # to advise, unless there are more cores
TINY_SECONDS = 5e-5  # a load this short is all Python overhead
STOCK = "Stock PyTorch is enough: pass"
OURS = "Replace DataLoader(...) with dlviz.UnorderedLoader(...)"


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    fix: str
    gain: float  # how many times faster an epoch would be

    def __str__(self) -> str:
        gain = f" Predicted gain: {self.gain:.1f} times faster." if self.gain >= 1.05 else ""
        return f"{self.evidence} {self.fix}{gain}"


def slow_samples(case: Case) -> Finding | None:
    seconds, typical = case.seconds, np.median(case.seconds)
    if not (slow := is_slow(seconds)).any():  # the costs may still be uneven enough to stall
        slow = seconds >= max(3 * typical, 0.005)
    if not slow.any() or (share := seconds[slow].sum() / case.loading) < 0.15:
        return None
    keys = [key for costs in case.epochs for key in costs.keys]
    worst = dict.fromkeys(keys[i] for i in np.argsort(-seconds)[: min(3, slow.sum())])
    where = f", mostly in stage {stage[0]!r}" if (stage := case.main_stage(slow)) else ""
    evidence = (
        f"{slow.sum():,} of {len(slow):,} loads took {share:.0%} of the loading time: about "
        f"{span(np.median(seconds[slow]))} each, against a typical {span(typical)}. The slowest "
        f"are {', '.join(map(name_key, worst))}{where}. {_recurrence(case.tables)}"
    ).rstrip()
    gain, fix = _best_order(case)
    if gain >= WORTH_IT:
        evidence += f" Workers stood idle {1 - case.timeline.utilization:.0%} of the time."
        return Finding("slow_samples", evidence, fix, gain)
    least = seconds[slow].min()
    capped = [
        each.scaled(np.where(each.seconds >= least, typical / np.maximum(each.seconds, 1e-9), 1))
        for each in case.epochs
    ]
    fix = (
        "Reordering would gain little, so make these samples as cheap as the rest: shrink or "
        "cache them. timeline.slowest(20) lists them."
    )
    return Finding("slow_samples", evidence, fix, case.gain(capped))


def _best_order(case: Case) -> tuple[float, str]:
    settings, options = case.settings, []
    is_stock, depth = settings.loader == "torch", 8 * (settings.prefetch_factor or 2)
    if settings.num_workers < 2:
        return 1.0, ""
    if settings.in_order:
        fix = f"{STOCK} in_order=False to the DataLoader." if is_stock else "Pass in_order=False."
        options.append((case.gain(in_order=False), fix))
    if is_stock:
        fix = f"{STOCK} prefetch_factor={depth} to the DataLoader."
        options.append((case.gain(prefetch_factor=depth), fix))
    if not settings.stream and (is_stock or settings.prefetch_factor):
        ours = replace(settings, loader="dlviz", in_order=False, prefetch_factor=None)
        fix = OURS if is_stock else "Leave in_order at False"
        fix += "." if is_stock and depth == 16 else ", and leave out prefetch_factor."
        options.append((case.before / simulation.run(case.epochs, ours), fix))
    return _simplest(options) if options else (1.0, "")


def _recurrence(tables: Tables) -> str:
    if tables.settings.stream:
        return ""
    if len(tables.epochs) < 2:
        return "Trace two epochs to see whether the same ones are slow again."
    keys, seconds = tables.samples["key"], lengths(tables.samples)
    slow = is_slow(seconds) | (seconds >= seconds.max() / 2)
    times_slow = Counter(map(tables.key, np.flatnonzero(slow)))
    times_seen = Counter(map(tables.key, np.flatnonzero(np.isin(keys, keys[slow]) | (keys < 0))))
    again = [times_slow[key] == times_seen[key] for key in times_slow if times_seen[key] > 1]
    if not again:
        return "None of them was loaded twice."
    if np.mean(again) >= 0.5:
        return "The same ones are slow in every epoch."
    return "Other ones are slow in each epoch, so look at the storage or a cache, not the files."


def too_few_workers(case: Case) -> Finding | None:
    now, computing = case.settings.num_workers, case.computing / max(case.loading, 1e-12)
    most = int(min(max(MOST_WORKERS, case.cores), math.ceil(case.cores / max(computing, 1e-3))))
    counts = sorted({min(n, most) for n in (now + 1, *(case.workers * 2**k for k in range(1, 6)))})
    if not (options := [(case.gain(num_workers=n), n) for n in counts if n > now]):
        return None
    gain, count = _simplest(options)
    who = "The training process does the loading itself"
    if now:
        who = f"The loader keeps its {plural(now, 'worker')} {min(case.busy, 1):.0%} busy"
    why = f"loading uses {case.computing / case.running:.1f} of the {case.cores:g} cores"
    if computing < 0.5:
        why = f"{1 - computing:.0%} of a load is waiting, as for a disk, which needs no core"
    proviso = ", if the dataset splits its stream among them" if case.settings.stream else ""
    fix = f"{STOCK} num_workers={count}{proviso}."
    return Finding("too_few_workers", f"{who}, and {why}.", fix, gain)


def costly_samples(case: Case) -> Finding | None:
    stepping = sum(step.cpu * step.threads for each in case.epochs for step in each.steps)
    is_full = (case.computing + stepping) / case.running >= FULL * case.cores
    if not (is_full and case.computing >= 0.5 * case.loading) and case.workers < MOST_WORKERS:
        return None
    hint = ""
    if case.collating > case.loading / 2:
        what, share = "collate_fn", case.collating / case.loading
        halved = [each.with_collation_scaled(0.5) for each in case.epochs]
    elif stage := case.main_stage():
        what, share = f"stage {stage[0]!r}", stage[1]
        halved = [each.with_stages_scaled({stage[0]: 0.5}) for each in case.epochs]
    else:
        what, share = "__getitem__", 1 - case.collating / case.loading
        halved = [each.scaled(0.5) for each in case.epochs]
        hint = ' To see its parts, wrap them in `with dlviz.stage("name"):`.'
    why = f"With {case.workers} workers at it, more would hardly help."
    if is_full:
        cores = f"{case.cores:g} usable core{'s' * (case.cores != 1)}"
        why = f"With {cores} kept full, more workers cannot help."
    cost = span(case.loading / case.samples)
    evidence = f"A sample costs {cost}, {share:.0%} of it in {what}. {why}"
    fix = f"Make {what} cheaper, or cache its result; the gain is for half its cost.{hint}"
    return Finding("costly_samples", evidence, fix, case.gain(halved))


def per_sample_overhead(case: Case) -> Finding | None:
    size = case.epochs[0].step_samples
    if case.settings.stream or case.samples > len(case.seconds) or size < 8:
        return None
    if case.seconds.mean() > TINY_SECONDS or case.collating > TINY_SECONDS * case.samples:
        return None
    batched = [replace(each.scaled(0.1), collate=Work(0.0), overhead=0.0) for each in case.epochs]
    evidence = (
        f"A sample loads in {span(np.median(case.seconds))}, so the time goes on making "
        f"{size:.0f} Python calls a batch and stacking their results."
    )
    fix = (
        "If the dataset can take a list of indices, wrap it: "
        "DataLoader(dlviz.BatchIndexed(dataset), ...). The gain is for a tenth of the cost."
    )
    return Finding("per_sample_overhead", evidence, fix, case.gain(batched))


def batch_transfer(case: Case) -> Finding | None:
    settings, batches = case.settings, case.tables.batches
    moving, work = case.copying + case.receiving, case.loading + case.receiving
    if moving < TINY_SECONDS * case.samples or moving < 0.4 * work:
        return None
    kept = 1 - 0.75 * case.copying / max(case.collating, 1e-12)
    lighter = [replace(e.with_collation_scaled(kept), receive=e.receive / 4) for e in case.epochs]
    nbytes = float(np.median(batches["nbytes"]))
    evidence = (
        f"Stacking and moving batches is {moving / work:.0%} of the loader's work, with "
        f"{nbytes / 1e6:.3g} MB of arrays in each."
    )
    if case.receiving > case.copying and nbytes < case.receiving / len(batches) * COPY_RATE:
        fix = "Return a few tensors or arrays: many Python objects are unpickled one by one."
    elif settings.loader == "torch" and settings.num_workers and not settings.stream:
        fix = f"{OURS}, which reuses its shared memory."
    else:
        fix = "Return smaller types, such as uint8 images, and convert them on the device."
    fix += " The gain is for a quarter of the cost."
    return Finding("batch_transfer", evidence, fix, case.gain(lighter))


def worker_startup(case: Case) -> Finding | None:
    if case.settings.persistent_workers or not case.settings.num_workers:
        return None
    cost, epoch = (span(n / len(case.epochs)) for n in (case.before - case.running, case.before))
    evidence = f"Starting and ending the workers takes {cost} of each {epoch} epoch."
    fix = f"{STOCK} persistent_workers=True, to pay that only once."
    kept = [replace(each, startup=0.0, shutdown=0.0) for each in case.epochs]
    return Finding("worker_startup", evidence, fix, case.gain(kept))


def training_step(case: Case) -> Finding:
    timeline = case.timeline
    evidence = f"The training loop waited for data {timeline.wait_fraction:.0%} of the time."
    if device := case.tables.settings.device:
        evidence = f"The {device} spent {device_utilization(timeline):.0%} of the time in steps."
    fix = "No change to the loader would gain much. Look at the step with torch.profiler."
    return Finding("training_step", evidence, fix, 1.0)


def _simplest(options: list[tuple[float, Any]]) -> tuple[float, Any]:
    """Return the first option that gains about as much as the best."""
    best = max(gain for gain, _ in options)
    return next(option for option in options if option[0] * AS_GOOD >= best)
