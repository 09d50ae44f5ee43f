"""Sliders over the simulator."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import numpy as np

from .._common import machine
from .._common.text import span
from ..simulation import simulation
from ..simulation.costs import Costs
from ..timeline.record import Timeline, headline
from ..timeline.tables import Settings, is_slow
from . import embed, scene
from .player import Player
from .sliders import Sliders

MAX_CALLS = 2400  # to replay, so that a control answers at once
MAX_BATCHES = 600  # likewise
BATCH_SIZES = [2**n for n in range(10)]
DEPTHS = [0, 1, 2, 4, 8, 16, 32, 64]  # of prefetching, where 0 is the loader's default
SHARES = [0, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4]
TIMES = [n * 10.0**power for power in range(-4, 2) for n in (1, 2, 5)]
LOADERS = {
    "DataLoader": ("torch", True),
    "DataLoader, in_order=False": ("torch", False),
    "UnorderedLoader": ("dlviz", False),
    "UnorderedLoader, in_order=True": ("dlviz", True),
}


class Explorer(Sliders):
    """The widget that `explore` returns: `controls` by name, and their simulated `timeline`."""

    def __init__(self, source: Any) -> None:
        epochs, settings = simulation.starting_point(source, max_calls=MAX_CALLS)
        self._costs = max(reversed(epochs), key=lambda each: len(each.keys))
        measured = isinstance(source, Timeline)
        self._settings = settings if measured else replace(settings, num_workers=4)
        self._slow = is_slow(self._costs.seconds)
        self.controls = _controls(self._costs, self._settings, self._slow)
        self._initial = self._values()
        self._summary, self._player = widgets.HTML(), Player([])
        self._update()
        for control in self.controls.values():
            control.observe(self._update, "value")
        super().__init__(list(self.controls.values()), [self._summary, self._player])

    def _values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    @machine.garbage_collection_put_off()
    def _update(self, _: Any = None) -> None:
        now = self._values()
        moved = {name: value for name, value in now.items() if value != self._initial[name]}
        costs = self._costs
        if "slow_share" in moved or "slow_seconds" in moved:
            costs = self._with_slow_samples(now["slow_share"], now["slow_seconds"])
        changes = {name: now[name] or None for name in ("batch_size", "prefetch_factor")}
        if costs.sizes is not None and "batch_size" not in moved:
            changes["batch_size"] = None  # keep the measured batches
        changes["loader"], changes["in_order"] = LOADERS[now["loader"]]
        changes["num_workers"] = now["num_workers"]
        epochs = simulation.with_work([costs], moved.get("step_seconds"), {})
        epochs, settings = simulation.change(epochs, self._settings, **changes)
        shown = epochs[0].first(min(MAX_CALLS, MAX_BATCHES * now["batch_size"]))
        self.timeline = simulation.timeline_of([shown], settings)
        self._text = f"Simulated, {shown.count.sum():,} samples: {headline(self.timeline)}"
        if now["slow_share"] and not round(now["slow_share"] * len(self._slow)):
            self._text += (
                f"\nNo sample is slow: {now['slow_share'] * 100:.3g}% of {len(self._slow):,} "
                "samples rounds to 0. Raise the slow share."
            )
        elif "slow_seconds" in moved and not now["slow_share"]:
            self._text += "\nThe slow cost changes nothing while the slow share is 0%."
        self._summary.value = embed.preformatted(self._text)
        self._player.show(scene.build({now["loader"]: self.timeline}, "explore"))

    def _with_slow_samples(self, share: float, seconds: float) -> Costs:
        """Make this share of the samples slow: those that are slow already, and then others."""
        costs, was = self._costs, self._slow
        shuffled = np.random.default_rng(0).permutation(len(was))
        chosen = shuffled[np.argsort(~was[shuffled], kind="stable")][: round(share * len(was))]
        wanted = np.where(was, np.median(costs.seconds), costs.seconds)
        wanted[chosen] = seconds
        computing = costs.cpu / np.maximum(costs.seconds, 1e-12)
        computing[chosen] = computing[was].mean() if was.any() else computing.mean()
        return replace(costs, cpu=wanted * computing, wait=wanted * (1 - computing), known_slow={})

    def still(self) -> tuple[str, bytes]:
        return self._text, self._player.still()

    def __repr__(self) -> str:
        return "<sliders over a simulated loader>"


def _controls(costs: Costs, settings: Settings, slow: np.ndarray) -> dict[str, Any]:
    """Return the controls, set to describe the run as it is."""
    typical = max(float(np.median(costs.seconds)), 1e-6)
    slow_cost = float(costs.seconds[slow].mean()) if slow.any() else 20 * typical
    step = float(np.mean([each.cpu + each.wait for each in costs.steps]))
    loader = next(k for k, v in LOADERS.items() if v == (settings.loader, settings.in_order))
    is_default = settings.loader == "torch" and settings.prefetch_factor == 2
    depth = 0 if is_default else settings.prefetch_factor or 0
    return {
        "loader": widgets.Dropdown(options=list(LOADERS), value=loader, description="loader"),
        "num_workers": _slider("workers", settings.num_workers, [*range(9), 12, 16, 24, 32]),
        "batch_size": _slider("batch size", round(costs.step_samples) or 4, BATCH_SIZES),
        "prefetch_factor": _slider("prefetch", depth, DEPTHS, lambda n: str(n or "default")),
        "step_seconds": _slider("step time", step, [0, *TIMES[:15]], span),
        "slow_share": _slider("slow share", slow.mean(), SHARES, lambda n: f"{n * 100:.3g}%"),
        "slow_seconds": _slider("slow cost", slow_cost, [n for n in TIMES if n > typical], span),
    }


def _slider(name: str, value: float, choices: list[Any], label: Any = str) -> Any:
    by_label = {label(each): each for each in [*choices, value]}
    options = sorted(by_label.items(), key=lambda option: option[1])
    return widgets.SelectionSlider(
        options=options, value=value, description=name, continuous_update=False
    )
