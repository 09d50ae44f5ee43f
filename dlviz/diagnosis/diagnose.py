"""`diagnose`: which causes apply, and in what order."""

from __future__ import annotations

import html
from dataclasses import dataclass

import numpy as np

from .._common.text import plural
from ..timeline import gpu
from ..timeline.record import Timeline, tables_of
from ..timeline.tables import step_seconds
from . import causes, device
from .baseline import Baseline
from .causes import MIN_GAIN, Finding

MIN_BATCHES = 8  # with fewer, start-up hides everything else


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it, or show it in a notebook."""

    findings: list[Finding]  # the largest gain first
    simulated: bool = False

    @property
    def cause(self) -> str:
        """The cause of the first finding."""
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
    """Say what slows a run down, with a fix for each cause and its predicted gain.

    Args:
        timeline: A `Timeline` of at least 8 batches, and 2 for each worker.

    Returns:
        A diagnosis. Its `.findings` are ranked by gain, and each has `.cause`, `.evidence`, `.fix`
        and `.gain`. Its `.cause` is the first one's.

    Example:
        >>> from dlviz import diagnose, simulate
        >>> diagnose(simulate([0.01] * 64, batch_size=4)).cause
        'too_few_workers'
    """
    tables = tables_of(timeline, "diagnose")
    if reason := tables.settings.incomplete:
        waiting = f"The training loop waited for it {timeline.wait_fraction:.0%} of the time."
        return Diagnosis(
            [Finding("incomplete_trace", f"Its loads were not recorded. {waiting}", reason, 1.0)]
        )
    count = int((~np.isnan(tables.batches["got"])).sum())
    needed = max(MIN_BATCHES, 2 * tables.settings.num_workers)
    if count >= needed and len(tables.samples):
        return Diagnosis(_ranked(Baseline(timeline)), timeline.simulated)
    evidence = f"This trace is too short to judge: it has {plural(count, 'batch', 'batches')}."
    fix = f"Trace at least {needed}, and better a whole epoch."
    return Diagnosis([Finding("too_short", evidence, fix, 1.0)], timeline.simulated)


def _ranked(base: Baseline) -> list[Finding]:
    has_gpu, copying = bool(base.tables.settings.device), device.host_to_device(base)
    fine = copying or (device.training_step if has_gpu else causes.training_step)(base)
    if has_gpu and gpu.idle_share(base.tables) <= 0.1:  # batches come soon enough
        return [fine]
    slow = causes.slow_samples(base)
    overhead = causes.batch_transfer(base) or causes.per_sample_overhead(base)
    found = [slow, causes.worker_startup(base), overhead, copying]
    # More workers would only multiply an overhead, or join those that already stand idle.
    if not overhead and not (slow and slow.gain >= MIN_GAIN and base.busy < 0.8):
        found += [causes.too_few_workers(base), causes.costly_samples(base)]
    ranked = sorted(filter(None, found), key=lambda each: -each.gain)
    if worthwhile := [each for each in ranked if each.gain >= MIN_GAIN]:
        is_unclear = has_gpu and not copying and not gpu.has_backlog(base.tables)
        return (
            [*worthwhile, fine] if is_unclear and gpu.idle_share(base.tables) < 0.5 else worthwhile
        )
    stepping = step_seconds(base.tables.batches).sum() / base.timeline.duration
    return ranked[:1] if ranked and stepping < 0.5 else [fine]
