"""`simulate`: what an epoch would take under other settings."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ..loader.history import History
from ..timeline.record import Timeline, tables_of
from ..timeline.recorder import EpochLog, Recorder
from ..timeline.tables import MOST_WORKERS, Settings
from . import costs as costs_of
from .clock import Clock, Work
from .costs import MOST_SAMPLES, MOST_SECONDS, Costs
from .replay import Replay, TorchReplay
from .unordered import UnorderedReplay

RANGES = {"num_workers": (0, MOST_WORKERS), "batch_size": (1, 10**9), "prefetch_factor": (1, 10**6)}


def simulate(
    timeline_or_seconds_per_sample: Timeline | Iterable[float],
    *,
    loader: Literal["torch", "dlviz"] | None = None,
    in_order: bool | None = None,
    num_workers: int | None = None,
    batch_size: int | None = None,
    prefetch_factor: int | None = None,
    step_seconds: float | None = None,
    stage_scale: Mapping[str, float] | None = None,
) -> Timeline:
    """Replay measured or made-up sample costs, and return a timeline marked as simulated.

    A setting that is left out stays as it was in the measured run, or for made-up costs, at the
    loader's default. `stage_scale={"decode": 0.5}` asks what halving that `stage` would gain.
    """
    counts = num_workers, batch_size, prefetch_factor
    for (name, (least, most)), value in zip(RANGES.items(), counts, strict=True):
        if not (
            value is None or (isinstance(value, numbers.Integral) and least <= int(value) <= most)
        ):
            raise ValueError(
                f"{name} must be a whole number from {least} to {most:,}, but is {value!r}."
            )
    epochs, settings = starting_point(timeline_or_seconds_per_sample, loader)
    changed = change(epochs, settings, loader, in_order, *counts)
    return timeline_of(with_work(changed[0], step_seconds, stage_scale or {}), changed[1])


def starting_point(
    source: Any, loader: str | None = None, most_calls: int | None = None
) -> tuple[list[Costs], Settings]:
    if not isinstance(source, Timeline):
        return [costs_of.made_up(source)], Settings(in_order=loader != "dlviz", batch_size=None)
    tables = tables_of(source, "A simulation")
    if most_calls and len(tables.samples) > most_calls:
        whole = np.bincount(tables.batches["epoch"])[::-1]  # the last of the longest epochs
        tables = tables.of_epoch(len(whole) - 1 - int(whole.argmax()))
    return costs_of.measured(tables, most_calls), replace(tables.settings, batch_size=None)


def change(
    epochs: list[Costs],
    settings: Settings,
    loader: str | None = None,
    in_order: bool | None = None,
    num_workers: int | None = None,
    batch_size: int | None = None,
    prefetch_factor: int | None = None,
) -> tuple[list[Costs], Settings]:
    """Apply the settings that are given."""
    if loader not in (None, "torch", "dlviz"):
        raise ValueError(f'loader must be "torch" or "dlviz", but is {loader!r}.')
    if in_order not in (None, True, False):
        raise ValueError(f"in_order must be True or False, but is {in_order!r}.")
    counts = zip(RANGES, (num_workers, batch_size, prefetch_factor), strict=True)
    given: dict[str, Any] = {name: int(value) for name, value in counts if value is not None}
    if loader == "dlviz" and settings.loader == "torch" and settings.prefetch_factor == 2:
        settings = replace(settings, prefetch_factor=None)  # torch's default becomes ours
    if loader not in (None, settings.loader) and settings.num_workers and not settings.stream:
        epochs = [each.under(str(loader)) for each in epochs]
    if batch_size and epochs[0].count.max() > 1:
        epochs = [_regrouped(each, batch_size) for each in epochs]
        given["batch_size"] = None
    in_order = settings.in_order if in_order is None else bool(in_order)
    return epochs, replace(settings, loader=loader or settings.loader, in_order=in_order, **given)


def _regrouped(costs: Costs, batch_size: int) -> Costs:
    """For a dataset that loads whole batches: take each call's cost to be even over its samples."""
    if batch_size == costs.count.max():
        return costs
    if costs.count.sum() / batch_size > MOST_SAMPLES:
        raise ValueError(f"batch_size={batch_size} makes over {MOST_SAMPLES:,} batches. Raise it.")
    before = np.concatenate([[0], costs.count.cumsum()])
    edges = np.append(np.arange(0, before[-1], batch_size), before[-1])
    cpu, wait = (
        np.diff(np.interp(edges, before, np.concatenate([[0], each.cumsum()])))
        for each in (costs.cpu, costs.wait)
    )
    calls = np.searchsorted(before, edges[:-1], "right") - 1
    return replace(
        costs,
        keys=[f"batch {number}" for number in range(len(cpu))],
        cpu=cpu,
        wait=wait,
        count=np.diff(edges),
        sizes=np.ones(len(cpu), int),
        stages={name: shares[calls] for name, shares in costs.stages.items()},
        notes={},
    )


def with_work(epochs: list[Costs], step_seconds: Any, scales: Mapping[str, Any]) -> list[Costs]:
    """Change what the training step and the stages cost."""
    known = sorted({name for each in epochs for name in each.stages})
    if not isinstance(scales, Mapping):
        raise TypeError(f'stage_scale must be a dict such as {{"decode": 0.5}}, but is {scales!r}.')
    for name, value in [*scales.items(), ("step_seconds", step_seconds or 0)]:
        if not (isinstance(value, numbers.Real) and not value < 0 and value <= MOST_SECONDS):
            raise ValueError(
                f"{name} must be a number from 0 to {MOST_SECONDS:,}, but is {value!r}."
            )
        if name in scales and name not in known:
            raise ValueError(
                f"There is no stage {name!r} to scale. This timeline has {known or 'none'}; "
                f"mark one in the dataset with `with stage({name!r}):`."
            )
    if step_seconds is not None:
        step = (Work(0.0, float(step_seconds)),)
        epochs = [replace(each, steps=step, step_samples=0.0) for each in epochs]
    return [each.with_stages_scaled(scales) for each in epochs] if scales else epochs


def run(epochs: list[Costs], settings: Settings, recorder: Recorder | None = None) -> float:
    """Return the seconds that the epochs take."""
    clock, history = Clock(settings.cores), History()
    for costs in epochs:
        log = EpochLog(recorder, clock.now) if recorder else None
        if not settings.num_workers:
            Replay(costs, settings, clock, log).run()
        elif settings.loader == "torch" or settings.stream:
            enough = math.ceil(len(costs.keys) / settings.num_workers)  # to deal out every batch
            depth = min(settings.prefetch_factor or 2, enough)
            TorchReplay(costs, replace(settings, prefetch_factor=depth), clock, log).run()
        else:
            replay = UnorderedReplay(costs, settings, clock, log)
            replay.history = history
            replay.run()
    return clock.now


def timeline_of(epochs: list[Costs], settings: Settings) -> Timeline:
    recorder = Recorder(most_bytes=math.inf)
    recorder.settings = replace(settings, simulated=True, device="")
    run(epochs, settings, recorder)
    return Timeline(recorder.tables())
