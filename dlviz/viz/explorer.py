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
from ..simulation.simulation import timeline_of
from ..timeline.record import Timeline, headline, is_slow
from . import scene
from .player import Player, with_still

MOST_CALLS = 2400  # to replay, so that a control answers at once
MOST_BATCHES = 600  # likewise
LOADERS = {
    "DataLoader": ("torch", True),
    "DataLoader, in_order=False": ("torch", False),
    "UnorderedLoader": ("dlviz", False),
    "UnorderedLoader, in_order=True": ("dlviz", True),
}


class Explorer(widgets.VBox):
    """`controls` holds the sliders by name, and `timeline` the simulation that they describe."""

    def __init__(self, source: Any) -> None:
        epochs, settings = simulation.starting_point(source, most_calls=MOST_CALLS)
        self._costs = costs = max(reversed(epochs), key=lambda each: len(each.keys))
        measured = isinstance(source, Timeline)
        self._settings = settings if measured else replace(settings, num_workers=4)
        self._slow = is_slow(costs.seconds)
        typical = max(float(np.median(costs.seconds)), 1e-6)
        slow = float(costs.seconds[self._slow].mean()) if self._slow.any() else 20 * typical
        size = round(costs.step_samples) or 4
        step = float(np.mean([each.cpu + each.wait for each in costs.steps]))
        times = [n * 10.0**power for power in range(-4, 2) for n in (1, 2, 5)]
        loader = next(k for k, v in LOADERS.items() if v == (settings.loader, settings.in_order))
        depth = (
            None
            if settings.loader == "torch" and settings.prefetch_factor == 2
            else settings.prefetch_factor
        )
        self.controls = {
            "loader": widgets.Dropdown(options=list(LOADERS), value=loader, description="loader"),
            "num_workers": _slider(
                "workers", self._settings.num_workers, [*range(9), 12, 16, 24, 32], str
            ),
            "batch_size": _slider("batch size", size, [2**n for n in range(10)], str),
            "prefetch_factor": _slider(
                "prefetch", depth or 0, [0, 1, 2, 4, 8, 16, 32, 64], lambda n: str(n or "default")
            ),
            "step_seconds": _slider("step time", step, [0, *times[:15]], span),
            "slow_share": _slider(
                "slow share",
                float(self._slow.mean()),
                [0, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4],
                lambda n: f"{n * 100:.3g}%",
            ),
            "slow_seconds": _slider(
                "slow cost", slow, [each for each in times if each > typical], span
            ),
        }
        self._initial = self._values()
        self._summary, self._player = widgets.Label(), Player([])
        self._update()
        for control in self.controls.values():
            control.observe(self._update, "value")
        box = widgets.Layout(flex_flow="row wrap")
        super().__init__(
            [widgets.Box(list(self.controls.values()), layout=box), self._summary, self._player]
        )

    def _values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    @machine.garbage_collection_put_off()
    def _update(self, _: Any = None) -> None:
        now = self._values()
        moved = {name: value for name, value in now.items() if value != self._initial[name]}
        costs = self._costs
        if "slow_share" in moved or "slow_seconds" in moved:
            costs = self._with_slow_samples(now["slow_share"], now["slow_seconds"])
        keep_batches = costs.sizes is not None and "batch_size" not in moved
        epochs, settings = simulation.change(
            simulation.with_work([costs], moved.get("step_seconds"), {}),
            self._settings,
            *LOADERS[now["loader"]],
            now["num_workers"],
            None if keep_batches else now["batch_size"],
        )
        settings = replace(settings, prefetch_factor=now["prefetch_factor"] or None)
        shown = epochs[0].first(min(MOST_CALLS, MOST_BATCHES * now["batch_size"]))
        self.timeline = timeline_of([shown], settings)
        self._summary.value = f"Simulated, {shown.count.sum():,} samples: {headline(self.timeline)}"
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

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        return with_still(super()._repr_mimebundle_(**kwargs), self._player.still(), repr(self))

    def __repr__(self) -> str:
        return "<sliders over a simulated loader>"


def _slider(name: str, value: float, choices: list[Any], label: Any) -> widgets.SelectionSlider:
    options = {label(each): each for each in [*choices, value]}
    return widgets.SelectionSlider(
        options=sorted(options.items(), key=lambda option: option[1]),
        value=value,
        description=name,
        continuous_update=False,
    )
