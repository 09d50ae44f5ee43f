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
from .limits import Limit
from .loaders import LOADERS
from .plan import Plan
from .results import Results


def sweep(plan: Plan) -> Results:
    with tempfile.TemporaryDirectory(prefix="dlviz-bench-") as folder:
        info, _ = isolation.call(trial.describe, plan, Path(folder))
        combinations = _combinations(plan, info)
        results = Results.begin(plan, info)
        try:
            _measure(plan, Path(folder), combinations, info.limits, results)
        except BaseException:
            if plan.output:
                print(f"The runs that finished are in {plan.output}.", file=sys.stderr)
            raise
    return results


def before_and_after(plan: Plan, results: Results) -> dict[str, Timeline]:
    """Trace a later epoch of the stock loader and of the best other, with as many workers."""
    rows = [row for row in results.rows() if not LOADERS[row.loader].package]
    best = min(rows, key=lambda row: (row.loader == "torch", row.later), default=None)
    names, workers = (["torch", best.loader], best.workers) if best else (["torch"], 0)
    timelines = {}
    with tempfile.TemporaryDirectory(prefix="dlviz-bench-") as folder:
        for name in dict.fromkeys(names):
            (_, timeline), _ = isolation.call(trial.run, plan, Path(folder), name, workers, 0, True)
            timelines[f"{name}, {plural(workers, 'worker')}"] = timeline
    return timelines


def _combinations(plan: Plan, info: trial.WorkloadInfo) -> list[tuple[str, int]]:
    combinations = []
    for workers in info.limits:
        for name in plan.loaders:
            factory = LOADERS[name]
            if factory.needs_accelerator and plan.device == "cpu" and not plan.loaders_are_named:
                continue
            if factory.needs_batches and not info.takes_batches:
                if plan.loaders_are_named:
                    raise RuntimeError(
                        f"loaders has {name}, but the dataset of {plan.workload} cannot take a "
                        "batch of indices. Leave it out, or try the triples workload."
                    )
            elif workers or not factory.needs_workers:
                combinations.append((name, workers))
    if plan.loaders_are_named and (idle := set(plan.loaders) - {name for name, _ in combinations}):
        raise RuntimeError(f"loaders has {min(idle)}, which needs workers above 0.")
    return combinations


def _measure(
    plan: Plan,
    scratch: Path,
    combinations: list[tuple[str, int]],
    limits: dict[int, Limit],
    results: Results,
) -> None:
    count = len(combinations)
    runs = [
        (round_, *combinations[(round_ + n) % count])  # each round starts one further on
        for round_ in range(plan.repeats + 1)
        for n in range(count)
    ]
    results.save(plan.output, is_first=True)
    where = sys.stdout if "ipykernel" in sys.modules else sys.stderr  # Jupyter shows stderr in red
    for round_, name, workers in tqdm(runs, plan.workload, leave=False, file=where, delay=2):
        run = {"loader": name, "workers": workers, "round": round_}
        try:
            (found, _), peak = isolation.call(
                trial.run, plan, scratch, name, workers, round_, measure_memory=not round_
            )
        except RuntimeError as error:
            if not LOADERS[name].package:  # a peer's failure is recorded, and the sweep goes on
                raise RuntimeError(f"{name} with {workers} workers failed.\n{error}") from None
            results.runs.append(run | {"error": str(error).strip().splitlines()[-1]})
        else:
            found |= {"peak_bytes": peak or None, "limit": limits[workers]._asdict()}
            results.runs.append(run | found)
        results.save(plan.output)
    results.complete = True
    results.save(plan.output)
