"""The method: a warm-up round, then timed rounds in which the loaders take turns.

Memory is read only in the warm-up, and tracing has runs of its own, so neither touches the times.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from .._common.text import plural
from ..timeline.record import Timeline
from . import isolation, trial
from .contenders import CONTENDERS
from .plan import Plan
from .results import Results


def sweep(plan: Plan) -> Results:
    with tempfile.TemporaryDirectory(prefix="dlviz-bench-") as folder:
        survey, _ = isolation.call(trial.survey, plan, Path(folder))
        cells = _cells(plan, survey)
        results = Results.begin(plan, survey)
        try:
            _measure(plan, Path(folder), cells, results)
        except BaseException:
            if plan.output:
                print(f"The runs that finished are in {plan.output}.", file=sys.stderr)
            raise
    return results


def before_and_after(plan: Plan, results: Results) -> dict[str, Timeline]:
    """Trace a later epoch of the stock loader and of the best other, with as many workers."""
    rows = [row for row in results.rows() if not CONTENDERS[row.loader].package]
    best = min(rows, key=lambda row: (row.loader == "torch", row.later), default=None)
    names, workers = (["torch", best.loader], best.workers) if best else (["torch"], 0)
    timelines = {}
    with tempfile.TemporaryDirectory(prefix="dlviz-bench-") as folder:
        for name in dict.fromkeys(names):
            (_, timeline), _ = isolation.call(trial.run, plan, Path(folder), name, workers, 0, True)
            timelines[f"{name}, {plural(workers, 'worker')}"] = timeline
    return timelines


def _cells(plan: Plan, survey: trial.Survey) -> list[tuple[str, int]]:
    cells = []
    for workers in survey.limits:
        for name in plan.loaders:
            contender = CONTENDERS[name]
            if contender.needs_batches and not survey.takes_batches:
                if plan.loaders_are_named:
                    raise RuntimeError(
                        f"loaders has {name}, but the dataset of {plan.workload} cannot take a "
                        "batch of indices. Leave it out, or try the triples workload."
                    )
            elif workers or not contender.needs_workers:
                cells.append((name, workers))
    if plan.loaders_are_named and (idle := set(plan.loaders) - {name for name, _ in cells}):
        raise RuntimeError(f"loaders has {min(idle)}, which needs workers above 0.")
    return cells


def _measure(plan: Plan, scratch: Path, cells: list[tuple[str, int]], results: Results) -> None:
    turns = [
        (lap, *cells[(lap + n) % len(cells)])  # each round starts one further on
        for lap in range(plan.repeats + 1)
        for n in range(len(cells))
    ]
    results.keep(plan.output, is_first=True)
    where = sys.stdout if "ipykernel" in sys.modules else sys.stderr  # Jupyter paints that one red
    for lap, name, workers in tqdm(turns, plan.workload, leave=False, file=where, delay=2):
        run = {"loader": name, "workers": workers, "round": lap}
        try:
            (found, _), peak = isolation.call(
                trial.run, plan, scratch, name, workers, lap, weigh=not lap
            )
        except RuntimeError as error:
            if not CONTENDERS[name].package:  # a peer's failure is a result, and not the end
                raise RuntimeError(f"{name} with {workers} workers failed.\n{error}") from None
            results.runs.append(run | {"error": str(error).strip().splitlines()[-1]})
        else:
            results.runs.append(run | found | {"peak_bytes": peak or None})
        results.keep(plan.output)
    results.complete = True
    results.keep(plan.output)
