"""The command line."""

from __future__ import annotations

import argparse
import sys
from importlib.util import find_spec


def main(arguments: list[str] | None = None) -> int:
    if missing := [name for name in ("PIL", "psutil", "tqdm") if not find_spec(name)]:
        sys.exit(f"The benchmark needs {missing[0]}. Install dlviz-torch with its bench extra.")
    from .loaders import LOADERS
    from .plan import Plan
    from .results import Results
    from .sweep import sweep
    from .workloads import WORKLOADS

    parser = argparse.ArgumentParser(
        "dlviz bench",
        description="Time data loaders side by side, on the same work.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--workload", help=f"{', '.join(WORKLOADS)}, or package.module:function (default: photos)")
    add("--device", help="auto (the default), cpu, cuda, cuda:1, mps, ...")
    add("--data-dir", help="your own folder of images, for the photos workload")
    add("--loaders", nargs="+", help=f"auto (the default), all, or some of {', '.join(LOADERS)}")
    add("--workers", nargs="+", help="such as 0,2,4, or sweep (default: the workload's own)")
    add("--batch-size", help="default: the workload's own")
    add("--repeats", help="timed runs of each loader (default: 3)")
    add("--scale", help="times the workload's usual number of samples (default: 1)")
    add("--output", help="a JSON file, or false (default: a new file in benchmark-results/)")
    add("--show", nargs="+", metavar="FILE", help="print saved results, and run nothing")
    given = vars(parser.parse_args(arguments))
    try:
        if "show" in given:
            print(*map(Results.load, given["show"]), sep="\n\n")
            return 0
        plan = Plan.read(**given)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    try:
        print(sweep(plan))
    except RuntimeError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
