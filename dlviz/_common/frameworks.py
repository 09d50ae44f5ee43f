"""Detecting when a framework wraps, shards or rebuilds a sampler or loader.

Neither accelerate nor Lightning tells the object that it wraps or rebuilds, so these checks look
at the call stack. If a framework renames what they look for, they find nothing.
"""

import sys
import traceback
import warnings
from typing import Any

RECIPES = "docs/frameworks.md has the recipes for accelerate and Hugging Face Trainer."


def _callers(module: str) -> list[Any]:
    """Return the frames on the stack that belong to a module whose name ends in `module`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [each for each in frames if str(each.f_globals.get("__name__")).endswith(module)]


def check_sampler(name: str, num_replicas: int, *, has_epoch: bool) -> None:
    """Raise if accelerate shards a sampler again, and warn if it resumes in the wrong epoch."""
    owners = (frame.f_locals.get("self") for frame in _callers("accelerate.data_loader"))
    wrappers = {type(owner).__name__: owner for owner in owners}
    shards = getattr(wrappers.get("BatchSamplerShard"), "num_processes", 1) > 1
    if num_replicas > 1 and (shards or "DataLoaderDispatcher" in wrappers):
        raise RuntimeError(
            f"accelerate is sharding this {name} a second time, so only 1/{num_replicas} of the "
            "data would be used. Build it with num_replicas=1, rank=0 and let accelerate shard "
            f"it, or do not pass its loader to prepare(). {RECIPES}"
        )
    if "SkipBatchSampler" in wrappers and not has_epoch:
        warnings.warn(
            f"accelerate is skipping batches to resume, but this {name} has not been given the "
            "epoch, so it has epoch 0's order. In a later epoch that loses and repeats samples. "
            f"Call sampler.set_epoch(epoch) first, under Trainer from a callback. {RECIPES}",
            stacklevel=3,
        )


def watch_for_accelerate(name: str) -> Any:
    """Return a plain attribute for a loader, which warns when accelerate copies it."""

    def get(loader: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader":
            functions = {frame.f_code.co_name for frame in _callers("accelerate.data_loader")}
            advice = "Prepare the model and optimizer, and not the loader."
            if "skip_first_batches" in functions:
                advice = (
                    "Skipping batches to resume can also lose and repeat samples. Resume with the "
                    "loader's state_dict and load_state_dict."
                )
            warnings.warn(
                "accelerate is replacing this UnorderedLoader with a plain DataLoader, which has "
                f"none of its scheduling, seeding, error handling or state. {advice} {RECIPES}",
                stacklevel=2,
            )
        return vars(loader)[name]

    return property(get, lambda loader, value: vars(loader).update({name: value}))


def is_under_fabric() -> bool:
    """Say whether Fabric is iterating the loader, and so has just set the sampler's epoch."""
    return any(frame.f_code.co_name == "__iter__" for frame in _callers("fabric.wrappers"))


def being_rebuilt() -> Any:
    """Return the loader that Lightning or Fabric is now building a replacement for, if any."""
    frames = _callers("fabric.utilities.data")
    return next((f.f_locals["orig_object"] for f in frames if "orig_object" in f.f_locals), None)
