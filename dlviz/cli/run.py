"""`dlviz run`: watch a script or a command, and write its report."""

from __future__ import annotations

import argparse
import math
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from . import output
from .job import Job

if TYPE_CHECKING:
    from ..report.report import Report

STARTUP = Path(__file__).parent / "startup"
STRICT_FAILURE = 3  # 1 is Python's code for an exception, and 2 argparse's for bad usage
NO_LOADER = (
    "No DataLoader gave a batch, so there is no report. If one did, check that the command keeps "
    "PYTHONPATH and DLVIZ_TIMELINES, and does not start Python with -I, -E or -S."
)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "dlviz run",
        usage="%(prog)s [--output DIR] [--seconds N] [--strict] (SCRIPT | -- COMMAND) [ARGS ...]",
        description="Run a script unchanged, watch its data loaders, and write a report.",
        epilog="Example: dlviz run --seconds 120 -- torchrun --nproc-per-node 8 train.py",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--output", default="dlviz-report", metavar="DIR", help="default: %(default)s")
    add("--seconds", type=seconds, default=math.inf, metavar="N", help="end the job after so long")
    add("--strict", action="store_true", help=f"exit with {STRICT_FAILURE} if the data is wrong")
    add("command", nargs=argparse.REMAINDER, help="a Python script, or any command")
    given = parser.parse_args(arguments)
    try:
        command = to_command(given.command)
        folder = output.claim(Path(given.output).expanduser())
    except (ValueError, OSError) as error:
        parser.error(str(error))
    try:
        job = Job(command, environment(folder / "timelines"))
    except OSError as error:
        output.release(folder)
        parser.error(f"cannot start {command[0]}: {error.strerror}")

    code = job.wait(given.seconds)
    if job.timed_out:
        output.say(f"Ended the job after {given.seconds:g} s.")
        code = 0
    try:
        report = report_on(folder)
    except (ValueError, OSError) as error:
        output.say(f"Cannot write the report in {folder}: {error}")
        return pass_through(code or 1)
    if given.strict and (reason := strict_failure(report)):
        output.say(f"--strict failed: {reason}.")
        code = code or STRICT_FAILURE
    return pass_through(code)


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, but is {text}")
    return float(text)


def to_command(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ValueError("name a script, as in: dlviz run train.py")
    first = words[0]
    if first.endswith(".ipynb"):
        raise ValueError("in a notebook, run %load_ext dlviz, and start a cell with %%dlviz")
    if not first.endswith(".py") and shutil.which(first):
        return words
    if not os.path.exists(first):
        raise ValueError(f"there is no script or command {first!r}")
    if first.endswith(".sh"):
        raise ValueError(f"{first} is not executable. Use: dlviz run -- bash {first}")
    return [sys.executable, *words]


def environment(timelines: Path) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "DLVIZ_TIMELINES": str(timelines.resolve())}


def report_on(folder: Path) -> Report | None:
    """Write the report of the timelines that the job left, and print its verdict."""
    for partial in folder.glob("timelines/.*.part"):  # of a process that was killed as it saved
        partial.unlink(missing_ok=True)
    if not (paths := sorted(folder.glob("timelines/*.json.gz"))):
        output.release(folder)
        output.say(NO_LOADER)
        return None
    from ..timeline.record import Timeline

    report = output.write_report(list(map(Timeline.load, paths)), folder)
    output.say(f"Wrote {folder / 'report.html'}\n{report!r}")
    return report


def strict_failure(report: Report | None) -> str:
    """Say why `--strict` fails, if it does. A run that recorded nothing must not pass as clean."""
    if report is None:
        return "no loader was recorded, so nothing was checked"
    causes = dict.fromkeys(each.cause for each in report.findings if each.wrong_data)
    return f"the data is wrong ({', '.join(causes)})" if causes else ""


def pass_through(code: int) -> int:
    """End as the job did. A shell's loop stops only if the signal itself ended its command."""
    if -code in (signal.SIGINT, signal.SIGTERM):
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code if code >= 0 else 128 - code
