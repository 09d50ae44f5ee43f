"""The report's sentences, which its text and its page share."""

from __future__ import annotations

from .._common.text import plural, printable, span
from .loaders import NO_PROBLEM, Finding, Loader, findings_of

MAX_FINDINGS = 3  # in the text, and likewise loaders
NO_LOADER = "No DataLoader or UnorderedLoader was iterated, so there is nothing to report."
TITLES = {
    "duplicate_samples": "Samples come more than once in an epoch",
    "missing_samples": "Samples are left out of each epoch",
    "uneven_ranks": "The ranks take different numbers of steps",
    "reused_buffer": "Samples are overwritten before they are batched",
    "shared_file": "Workers read through one open file",
    "repeated_randomness": "Random draws repeat",
    "same_order": "Each epoch has the same order",
    "memory_growth": "The workers' memory keeps growing",
    "slow_samples": "A few slow samples hold up the loop",
    "too_few_workers": "Too few workers load the data",
    "costly_samples": "Samples take too long to load",
    "per_sample_overhead": "Loading samples one at a time is too slow",
    "batch_transfer": "Batches take too long to reach the loop",
    "worker_startup": "Workers take too long to start",
    "uneven_shards": "Some workers have more of the stream than others",
    "slow_rank": "One rank's data holds up the others",
    "cpu_contention": "Other processes take the cores that loading needs",
    "incomplete_trace": "The loads could not be recorded",
    "host_to_device": "Batches take too long to reach the GPU",
    "training_step": "No bottleneck was found in this loader",
    "too_short": "Too few batches to judge",
}


def title(finding: Finding) -> str:
    return TITLES.get(finding.cause, finding.cause.replace("_", " ").capitalize())


def gain(finding: Finding) -> str:
    if finding.gain < 1.05:
        return finding.doubt
    saved = span(finding.seconds_saved)
    text = f"Predicted gain: {finding.gain:.1f} times faster, which saves {saved} of this run."
    return f"{text} {finding.doubt}".rstrip()


def is_problem(finding: Finding) -> bool:
    return finding.cause not in NO_PROBLEM


def counts(loader: Loader) -> str:
    """Return how much one loader did, on all of its ranks together."""
    tables = [each._tables for each in loader.ranks.values()]
    parts = [
        *[plural(len(tables), "rank")] * (len(tables) > 1),
        plural(max(len(each.epochs) for each in tables), "epoch"),
        plural(sum(len(each.batches) for each in tables), "batch", "batches"),
        plural(sum(int(each.samples["count"].sum()) for each in tables), "sample"),
    ]
    duration = span(max(each.duration for each in loader.ranks.values()))
    simulated = " (simulated)" * any(each.settings.simulated for each in tables)
    return f"{', '.join(parts)} in {duration}{simulated}"


def settings(loader: Loader) -> dict[str, str]:
    """Return the loader's arguments. Where ranks differ, each value is listed."""
    every = [each._tables.settings for each in loader.ranks.values()]
    names = "batch_size num_workers prefetch_factor prefetch_bytes persistent_workers in_order"
    found = {}
    for name in [
        *names.split(),
        "pin_memory",
        *["threads"] * any(each.threads > 1 for each in every),
    ]:
        values = dict.fromkeys(getattr(each, name) for each in every)
        if any(value is not None for value in values):
            found[name] = " or ".join(map(str, values))
    return found


def kind(loader: Loader) -> str:
    first = next(iter(loader.ranks.values()))._tables.settings
    return "UnorderedLoader" if first.loader == "dlviz" else "DataLoader"


def machines(loaders: list[Loader]) -> list[str]:
    """Return a line for each kind of machine that the run was measured on."""
    every = (each._tables.settings for loader in loaders for each in loader.ranks.values())
    parts = (
        (each.machine, f"{each.cores:g} {'core' if each.cores == 1 else 'cores'}", each.device)
        for each in every
        if each.machine or not each.simulated
    )
    return list(dict.fromkeys(", ".join(filter(None, each)) for each in parts))


def text(loaders: list[Loader]) -> str:
    """Return the verdict in a few lines, to print or to paste into a forum post."""
    if not loaders:
        return NO_LOADER
    findings, lines = findings_of(loaders), [f"dlviz report on {plural(len(loaders), 'loader')}"]
    for number, each in enumerate(findings[:MAX_FINDINGS], 1):
        lines.append(f"{number}. {each.loader}: {title(each)} [{each.cause}]")
        lines.append(f"   {each.evidence}")
        lines.append(f"   {'Fix: ' * is_problem(each)}{each.fix} {gain(each)}".rstrip())
    if rest := findings[MAX_FINDINGS:]:
        lines.append(f"The full report has {plural(len(rest), 'more finding')}.")
    shown = loaders[:MAX_FINDINGS]
    common = [it for it in shown[0].unchecked if all(it in each.unchecked for each in shown)]
    for loader in shown:
        arguments = ", ".join(f"{name}={value}" for name, value in settings(loader).items())
        lines += [f"{loader.label}: {counts(loader)}", f"   {kind(loader)}({arguments})"]
        lines += [f"   {reason}" for reason in loader.unchecked if reason not in common]
    lines += common
    lines += [f"Machine: {line}" for line in machines(loaders)[:MAX_FINDINGS]]
    return printable("\n".join(lines))
