"""Starting workers and ranks from a notebook."""

from __future__ import annotations

import inspect
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import types
import warnings
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from .._common import machine

# fork is the quickest, but is unsafe on macOS and absent on Windows.
START_METHODS = {"linux": "fork", "darwin": "forkserver"}


def prepare() -> None:
    """Let DataLoader use classes from a cell, and more workers than cores with no warning.

    A start method that has been chosen already is kept.
    """
    if multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method(START_METHODS.get(sys.platform, "spawn"))
    if multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_forkserver_preload(["dlviz.lessons"])  # and so torch, just once
    ForkingPickler.reducer_override = _reduce_from_cell  # type: ignore[method-assign]
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(max(1, math.floor(machine.usable_cores() / 2)))  # the rest is for workers


def _reduce_from_cell(pickler: Any, obj: Any) -> Any:
    """Send by value a class or function that a worker which is not forked could not import."""
    if not isinstance(obj, (type, types.FunctionType)):
        return NotImplemented
    in_cell = obj.__module__ == "__main__" and not hasattr(sys.modules["__main__"], "__file__")
    is_nameless = "<" in obj.__qualname__  # a lambda, or one defined inside a function
    return (
        (cloudpickle.loads, (cloudpickle.dumps(obj),)) if in_cell or is_nameless else NotImplemented
    )


def torchrun(function: Callable[[], None], ranks: int) -> None:
    """Run a function that makes its own imports as a script, and print what it prints."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        source = textwrap.dedent(inspect.getsource(function))
        script.write_text(f"{source}\n\nif __name__ == '__main__':\n    {function.__name__}()\n")
        launcher = sys.executable, "-m", "torch.distributed.run", "--standalone"
        with subprocess.Popen(
            [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", str(script)],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                printed, log = process.communicate()
            finally:
                process.terminate()  # after an interrupt; torchrun then ends its ranks
    if process.returncode:
        raise RuntimeError(f"torchrun failed:\n{log}")
    print(*(line for line in printed.splitlines() if not line.startswith("[Gloo]")), sep="\n")
