"""`diagnose`: which causes apply, and in what order."""

from __future__ import annotations

import html
from dataclasses import dataclass

import numpy as np

from .._common.text import plural
from ..timeline.record import Timeline, device_utilization, tables_of
from ..timeline.tables import lengths
from . import causes
from .case import Case
from .causes import WORTH_IT, Finding

FEWEST_BATCHES = 8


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
        items = "".join(f"<li><b>{f.cause}</b>: {html.escape(str(f))}</li>" for f in self.findings)
        title = "Of a simulated run:" * self.simulated
        # These classes keep a dollar sign in a path from being read as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}<ol>{items}</ol></div>'


def diagnose(timeline: Timeline) -> Diagnosis:
    """Return what slows this run down, with a fix for each cause and its predicted gain."""
    tables = tables_of(timeline, "diagnose")
    count = int((~np.isnan(tables.batches["got"])).sum())
    needed = max(FEWEST_BATCHES, 2 * tables.settings.num_workers)
    if count >= needed and len(tables.samples):
        return Diagnosis(_ranked(Case(timeline)), timeline.simulated)
    evidence = f"This trace is too short to judge: it has {plural(count, 'batch', 'batches')}."
    fix = f"Trace at least {needed}, and better a whole epoch."
    return Diagnosis([Finding("too_short", evidence, fix, 1.0)], timeline.simulated)


def _ranked(case: Case) -> list[Finding]:
    if case.tables.settings.device and device_utilization(case.timeline) >= 0.9:
        return [causes.training_step(case)]
    slow = causes.slow_samples(case)
    overhead = causes.batch_transfer(case) or causes.per_sample_overhead(case)
    found = [slow, causes.worker_startup(case), overhead]
    # More workers would only multiply an overhead, or join those that already stand idle.
    if not overhead and not (slow and slow.gain >= WORTH_IT and case.busy < 0.8):
        found += [causes.too_few_workers(case), causes.costly_samples(case)]
    ranked = sorted(filter(None, found), key=lambda each: -each.gain)
    if worthwhile := [each for each in ranked if each.gain >= WORTH_IT]:
        return worthwhile
    stepping = lengths(case.tables.batches, "got", "done").sum() / case.timeline.duration
    return ranked[:1] if ranked and stepping < 0.5 else [causes.training_step(case)]
