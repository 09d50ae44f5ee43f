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
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from .._common import machine


def prepare() -> None:
    """Let DataLoader use classes from a cell, and more workers than cores with no warning."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise RuntimeError(
            "The lessons give classes from a cell to torch's DataLoader, which needs forked "
            "workers. On Windows, run them under WSL. The library itself does not need fork."
        )
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(max(1, math.floor(machine.usable_cores() / 2)))  # the rest is for workers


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
