"""Score `dlviz.audit` on loaders with a planted bug, and on healthy ones.

    python benchmarks/audit.py [--set open|blind] [--dry-run] [CASE ...]

The targets are at least 19 in 20 bugs caught, and no false alarm. Each run also confirms, from
the batches or the workers' memory, that the case is as labelled. The cases are model-labelled.
Cases that need MONAI, albumentations or `datasets` are skipped where these are missing. Linux only.
"""

import argparse
import gc
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import blind_audit
import open_audit
from planted_bugs import Case

import dlviz

SETS = {"open": open_audit.CASES, "blind": blind_audit.CASES}


def judge(case: Case, dry_run: bool) -> tuple[str, str]:
    """Return a case's outcome, and what `audit` said."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = case.run(Path(folder))
        except ModuleNotFoundError as error:
            return "skipped", f"needs {error.name}"
    if not case.truth(run):
        return "MISLABELLED", "the run does not show what the case says"
    if dry_run:
        return ("sick" if case.cause else "healthy"), ""
    result = dlviz.audit(run.timelines if case.ranks > 1 else run.timelines[0])
    found = {finding.cause for finding in result.findings}
    said = ", ".join(sorted(found))
    if case.cause is None:
        return ("FALSE ALARM" if found else "clean"), said
    if case.cause not in found:
        reason = result.unchecked.get(case.cause)
        return "MISSED", said + (f" (unchecked: {reason})" if reason else "")
    return ("WRONG EXTRA" if found - {case.cause, *case.also} else "caught"), said


def summary(counts: Counter[str]) -> str:
    caught = counts["caught"] + counts["WRONG EXTRA"]
    return (
        f"caught {caught} of {caught + counts['MISSED']} "
        f"({counts['WRONG EXTRA']} with a wrong cause besides), "
        f"false alarms {counts['FALSE ALARM']} of {counts['FALSE ALARM'] + counts['clean']}, "
        f"skipped {counts['skipped']}, mislabelled {counts['MISLABELLED']}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="CASE", help="run only these cases")
    parser.add_argument("--set", choices=SETS, help="run only this set")
    parser.add_argument("--dry-run", action="store_true", help="confirm the labels; do not audit")
    args = parser.parse_args()
    sets = {name: cases for name, cases in SETS.items() if args.set in (None, name)}
    known = {case.build.__name__ for cases in sets.values() for case in cases}
    if unknown := set(args.names) - known:
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

    counts: dict[str, Counter[str]] = {name: Counter() for name in sets}
    queue = [(name, case) for name, cases in sets.items() for case in cases]
    # MONAI imports so much that every later fork is slower, so its cases run last.
    queue.sort(key=lambda entry: "monai" in entry[1].build.__name__)
    for name, case in queue:
        if args.names and case.build.__name__ not in args.names:
            continue
        outcome, said = judge(case, args.dry_run)
        gc.collect()  # ends this case's persistent workers before the next
        gc.freeze()  # so that the next collection skips the imported libraries
        counts[name][outcome] += 1
        label = f"{name:6}{case.build.__name__:34}{case.cause or 'healthy':21}"
        print(f"{label}{outcome:12}{said}".rstrip(), flush=True)

    total = sum(counts.values(), Counter[str]())
    print()
    for name, count in {**counts, "all": total}.items():
        print(f"{name:6}{dict(count) if args.dry_run else summary(count)}")
    missed_too_many = 19 * total["MISSED"] > total["caught"] + total["WRONG EXTRA"]
    return int(missed_too_many or total["FALSE ALARM"] + total["MISLABELLED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
