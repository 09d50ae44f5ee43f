"""`diagnose`: why a loader is slow. Each check reads the evidence, then simulates its own fix."""

from __future__ import annotations

import html
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import simulation
from .clock import Work
from .costs import COPY_RATE, FULL, Costs
from .record import Timeline, device_utilization, is_slow, name_key, plural, span, tables_of
from .tables import lengths

MOST_CALLS = 50_000  # to replay
FEWEST_BATCHES = 8
WORTH_IT = 1.1  # the least gain that is reported
AS_GOOD = 1.08  # a simpler fix is preferred if the best beats it by less
MOST_WORKERS = 32  # to advise, unless there are more cores
TINY_SECONDS = 5e-5  # a load this short is all Python overhead


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    fix: str
    gain: float  # how many times faster an epoch would be

    def __str__(self) -> str:
        gain = f" Predicted gain: {self.gain:.1f} times faster." if self.gain >= 1.05 else ""
        return f"{self.evidence} {self.fix}{gain}"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    findings: list[Finding]  # the largest gain first
    simulated: bool = False

    @property
    def cause(self) -> str:
        return self.findings[0].cause

    def __repr__(self) -> str:
        lines = [f"{n}. {each.cause}: {each}" for n, each in enumerate(self.findings, 1)]
        return "\n".join(["Of a simulated run:"] * self.simulated + lines)

    def _repr_html_(self) -> str:
        items = ""
        for each in self.findings:
            # tex2jax_ignore keeps a dollar sign in a path from being read as mathematics
            items += f"<li><b>{each.cause}</b>: {html.escape(str(each))}</li>"
        title = "Of a simulated run:" * self.simulated
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}<ol>{items}</ol></div>'


def diagnose(timeline: Timeline) -> Diagnosis:
    """Return what slows this run down, with a fix for each cause and its predicted gain."""
    tables = tables_of(timeline, "diagnose")
    batches = int((~np.isnan(tables.batches["got"])).sum())
    needed = max(FEWEST_BATCHES, 2 * tables.settings.num_workers)
    if batches < needed or not len(tables.samples):
        evidence = (
            f"This trace is too short to judge: it has {plural(batches, 'batch', 'batches')}."
        )
        findings = [
            Finding(
                "too_short", evidence, f"Trace at least {needed}, and better a whole epoch.", 1.0
            )
        ]
    else:
        findings = _Case(timeline).findings()
    return Diagnosis(findings, timeline.simulated)


class _Case:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.tables = timeline, timeline._tables
        epochs, self.settings = simulation.starting_point(timeline, most_calls=MOST_CALLS)
        if self.settings.persistent_workers or not self.settings.num_workers:
            epochs = [replace(each, startup=0.0) for each in epochs]  # paid once in a whole run
        self.epochs, self.before = epochs, simulation.run(epochs, self.settings)
        self.workers, self.cores = max(self.settings.num_workers, 1), self.settings.cores
        self.seconds = np.concatenate([each.seconds for each in epochs])
        self.samples = max(sum(int(each.count.sum()) for each in epochs), 1)
        # Seconds in all
        self.collating = self._total(lambda costs: costs.collate.cpu + costs.collate.wait)
        self.loading = float(self.seconds.sum()) + self.collating
        self.computing = sum(e.cpu.sum() for e in epochs) + self._total(lambda e: e.collate.cpu)
        self.copying = min(self.collating, self._total(lambda costs: costs.nbytes) / COPY_RATE)
        self.receiving = self._total(lambda costs: costs.receive)
        self.running = max(self.before - sum(e.startup + e.shutdown for e in epochs), 1e-9)
        self.busy = self.loading / self.workers / self.running

    def _total(self, per_sample: Any) -> float:
        return float(sum(per_sample(costs) * costs.count.sum() for costs in self.epochs))

    def gain(self, epochs: list[Costs] | None = None, **changes: Any) -> float:
        after = simulation.run(*simulation.change(epochs or self.epochs, self.settings, **changes))
        return self.before / after if after else 1.0

    def findings(self) -> list[Finding]:
        if self.tables.settings.device and device_utilization(self.timeline) >= 0.9:
            return [self.training_step()]
        found = [self.slow_samples(), self.worker_startup()]
        # Where the time goes on overhead, more workers would only multiply it.
        found += (
            [overhead] if (overhead := self.batch_transfer() or self.per_sample_overhead()) else []
        )
        if not overhead:
            # Nor is a lack of workers the cause while those there are stand idle.
            is_stalled = self.busy < 0.8 and any(
                each and each.gain >= WORTH_IT for each in found[:1]
            )
            found += [] if is_stalled else [self.too_few_workers(), self.costly_samples()]
        ranked = sorted(filter(None, found), key=lambda each: -each.gain)
        worthwhile = [each for each in ranked if each.gain >= WORTH_IT]
        stepping = lengths(self.tables.batches, "got", "done").sum() / self.timeline.duration
        if worthwhile or (ranked and stepping < 0.5):
            return worthwhile or ranked[:1]
        return [self.training_step()]

    def slow_samples(self) -> Finding | None:
        slow = is_slow(self.seconds)
        if not slow.any():  # the costs may still be uneven enough to stall
            slow = self.seconds >= max(3 * np.median(self.seconds), 0.005)
        if self.seconds[slow].sum() < 0.15 * self.loading or not slow.any():
            return None
        keys = [key for costs in self.epochs for key in costs.keys]
        worst = dict.fromkeys(keys[i] for i in np.argsort(-self.seconds)[: min(3, slow.sum())])
        stage = self._main_stage(slow)
        evidence = (
            f"{slow.sum():,} of {len(slow):,} loads took "
            f"{self.seconds[slow].sum() / self.loading:.0%} of "
            f"the loading time: about {span(np.median(self.seconds[slow]))} each, against a "
            "typical "
            f"{span(np.median(self.seconds))}. The slowest are {', '.join(map(name_key, worst))}"
            + (f", mostly in stage {stage[0]!r}. " if stage else ". ")
            + self._recurrence()
        )
        gain, fix = self._best_order()
        if gain >= WORTH_IT:
            evidence += f" Workers stood idle {1 - self.timeline.utilization:.0%} of the time."
            return Finding("slow_samples", evidence, fix, gain)
        typical = np.median(self.seconds)
        capped = [
            e.scaled(
                np.where(
                    e.seconds >= self.seconds[slow].min(), typical / np.maximum(e.seconds, 1e-9), 1
                )
            )
            for e in self.epochs
        ]
        fix = (
            "Reordering would gain little, so make these samples as cheap as the rest: shrink or "
            "cache them. timeline.slowest(20) lists them."
        )
        return Finding("slow_samples", evidence, fix, self.gain(capped))

    def _best_order(self) -> tuple[float, str]:
        settings, options = self.settings, []
        if settings.num_workers < 2:
            return 1.0, ""
        stock = "Stock PyTorch is enough: pass"
        if settings.loader == "torch":
            depth = 8 * (settings.prefetch_factor or 2)
            if settings.in_order:
                options.append(
                    (self.gain(in_order=False), f"{stock} in_order=False to the DataLoader.")
                )
            options.append(
                (
                    self.gain(prefetch_factor=depth),
                    f"{stock} prefetch_factor={depth} to the DataLoader.",
                )
            )
        elif settings.in_order:
            options.append((self.gain(in_order=False), "Pass in_order=False."))
        if not settings.stream and (settings.loader == "torch" or settings.prefetch_factor):
            ours = replace(settings, loader="dlviz", in_order=False, prefetch_factor=None)
            fix = (
                "Replace DataLoader(...) with dlviz.UnorderedLoader(...)"
                if settings.loader == "torch"
                else "Leave in_order at False"
            )
            fix += (
                ", and leave out prefetch_factor."
                if settings.prefetch_factor != 2 or settings.loader != "torch"
                else "."
            )
            options.append((self.before / simulation.run(self.epochs, ours), fix))
        return _simplest(options) if options else (1.0, "")

    def _recurrence(self) -> str:
        samples = self.tables.samples
        if self.tables.settings.stream or len(self.tables.epochs) < 2:
            return (
                ""
                if self.tables.settings.stream
                else "Trace two epochs to see whether the same ones are slow again."
            )
        seconds = lengths(samples)
        slow = is_slow(seconds) | (seconds >= np.sort(seconds)[-1] / 2)
        times_slow = Counter(map(self.tables.key, np.flatnonzero(slow)))
        related = np.isin(samples["key"], samples["key"][slow]) | (samples["key"] < 0)
        times_seen = Counter(map(self.tables.key, np.flatnonzero(related)))
        again = [times_slow[key] == times_seen[key] for key in times_slow if times_seen[key] > 1]
        if not again:
            return "None of them was loaded twice."
        if np.mean(again) >= 0.5:
            return "The same ones are slow in every epoch."
        return (
            "Other ones are slow in each epoch, so look at the storage or a cache, not the files."
        )

    def _main_stage(self, among: Any = slice(None)) -> tuple[str, float] | None:
        """Return the stage that takes most of these loads' time, and its share."""
        totals = {}
        for name in dict.fromkeys(name for costs in self.epochs for name in costs.stages):
            shares = [each.stages.get(name, np.zeros(len(each.keys))) for each in self.epochs]
            totals[name] = float((np.concatenate(shares) * self.seconds)[among].sum())
        name = max(totals, key=totals.__getitem__, default="")
        share = totals.get(name, 0) / max(self.seconds[among].sum(), 1e-12)
        return (name, share) if share >= 0.25 else None

    def too_few_workers(self) -> Finding | None:
        now, computing = self.settings.num_workers, self.computing / max(self.loading, 1e-12)
        most = min(max(MOST_WORKERS, self.cores), math.ceil(self.cores / max(computing, 1e-3)))
        counts = sorted(
            {min(n, int(most)) for n in (now + 1, *(self.workers * 2**k for k in range(1, 6)))}
        )
        if not (options := [(self.gain(num_workers=n), n) for n in counts if n > now]):
            return None
        gain, count = _simplest(options)
        who = (
            f"The loader keeps its {plural(now, 'worker')} {min(self.busy, 1):.0%} busy"
            if now
            else "The training process does the loading itself"
        )
        why = (
            f"{1 - computing:.0%} of a load is waiting, as for a disk or network, which "
            "needs no core"
            if computing < 0.5
            else f"loading uses {self.computing / self.running:.1f} of the {self.cores:g} cores"
        )
        fix = f"Stock PyTorch is enough: pass num_workers={count}"
        fix += ", if the dataset splits its stream among them." if self.settings.stream else "."
        return Finding("too_few_workers", f"{who}, and {why}.", fix, gain)

    def costly_samples(self) -> Finding | None:
        stepping = sum(step.cpu * step.threads for each in self.epochs for step in each.steps)
        is_full = (self.computing + stepping) / self.running >= FULL * self.cores
        if not (is_full and self.computing >= 0.5 * self.loading) and self.workers < MOST_WORKERS:
            return None
        if self.collating > self.loading / 2:
            what, share = "collate_fn", self.collating / self.loading
            halved = [
                replace(e, collate=Work(e.collate.cpu / 2, e.collate.wait / 2)) for e in self.epochs
            ]
        elif stage := self._main_stage():
            what, share = f"stage {stage[0]!r}", stage[1]
            halved = [each.with_stages_scaled({stage[0]: 0.5}) for each in self.epochs]
        else:
            what, share = "__getitem__", 1 - self.collating / self.loading
            halved = [each.scaled(0.5) for each in self.epochs]
        evidence = (
            f"A sample costs {span(self.loading / self.samples)}, {share:.0%} of it in "
            f"{what}. With "
            f"{self.cores:g} usable core{'s' * (self.cores != 1)} kept full, more workers "
            "cannot help."
        )
        fix = f"Make {what} cheaper, or cache its result; the gain is for half its cost."
        fix += ' To see its parts, wrap them in `with dlviz.stage("name"):`.' * (
            what == "__getitem__"
        )
        return Finding("costly_samples", evidence, fix, self.gain(halved))

    def per_sample_overhead(self) -> Finding | None:
        size = self.samples / sum(len(costs.sizes) for costs in self.epochs)  # type: ignore[arg-type,misc]
        if self.settings.stream or self.samples > len(self.seconds) or size < 8:
            return None
        if self.seconds.mean() > TINY_SECONDS or self.collating > TINY_SECONDS * self.samples:
            return None
        batched = [replace(e.scaled(0.1), collate=Work(0.0), overhead=0.0) for e in self.epochs]
        evidence = (
            f"A sample loads in {span(np.median(self.seconds))}, so the time goes on making "
            f"{size:.0f} Python calls a batch and stacking their results."
        )
        fix = (
            "If the dataset can take a list of indices, wrap it: "
            "DataLoader(dlviz.BatchIndexed(dataset), ...). "
            "The gain is for a tenth of the cost."
        )
        return Finding("per_sample_overhead", evidence, fix, self.gain(batched))

    def batch_transfer(self) -> Finding | None:
        moving = self.copying + self.receiving
        if moving < TINY_SECONDS * self.samples or moving < 0.4 * (self.loading + self.receiving):
            return None
        kept = 1 - 0.75 * self.copying / max(self.collating, 1e-12)
        lighter = [
            replace(
                e, collate=Work(e.collate.cpu * kept, e.collate.wait * kept), receive=e.receive / 4
            )
            for e in self.epochs
        ]
        nbytes = float(np.median(self.tables.batches["nbytes"]))
        evidence = (
            f"Stacking and moving batches is {moving / (self.loading + self.receiving):.0%} of the "
            f"loader's work, with {nbytes / 1e6:.3g} MB of arrays in each."
        )
        if (
            self.receiving > self.copying
            and nbytes < self.receiving / len(self.tables.batches) * COPY_RATE
        ):
            fix = (
                "Return a few tensors or arrays, not many Python objects, which are unpickled "
                "one by one."
            )
        elif (
            self.settings.loader == "torch"
            and self.settings.num_workers
            and not self.settings.stream
        ):
            fix = (
                "Replace DataLoader(...) with dlviz.UnorderedLoader(...), which reuses its "
                "shared memory."
            )
        else:
            fix = "Return smaller types, such as uint8 images, and convert them on the device."
        return Finding(
            "batch_transfer",
            evidence,
            f"{fix} The gain is for a quarter of the cost.",
            self.gain(lighter),
        )

    def worker_startup(self) -> Finding | None:
        if self.settings.persistent_workers or not self.settings.num_workers:
            return None
        evidence = (
            "Starting and ending the workers takes "
            f"{span((self.before - self.running) / len(self.epochs))} "
            f"of each {span(self.before / len(self.epochs))} epoch."
        )
        fix = "Stock PyTorch is enough: pass persistent_workers=True, to pay that only once."
        kept = [replace(each, startup=0.0, shutdown=0.0) for each in self.epochs]
        return Finding("worker_startup", evidence, fix, self.gain(kept))

    def training_step(self) -> Finding:
        if device := self.tables.settings.device:
            evidence = (
                f"The {device} spent {device_utilization(self.timeline):.0%} of the time in steps."
            )
        else:
            evidence = (
                f"The training loop waited for data {self.timeline.wait_fraction:.0%} of the time."
            )
        fix = "No change to the loader would gain much. Look at the step with torch.profiler."
        return Finding("training_step", evidence, fix, 1.0)


def _simplest(options: list[tuple[float, Any]]) -> tuple[float, Any]:
    """Return the first option that gains about as much as the best."""
    best = max(gain for gain, _ in options)
    return next(option for option in options if option[0] * AS_GOOD >= best)
