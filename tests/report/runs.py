"""Simulated timelines, labelled as a watch labels them."""

from dataclasses import replace

import numpy as np

from dlviz import Timeline, simulate
from dlviz.timeline.tables import COLUMNS

MARKUP = "'\"></script><img src=x onerror=alert(1)>&amp;"


def changed(timeline, **settings):
    tables = timeline._tables
    return Timeline(replace(tables, settings=replace(tables.settings, **settings)))


def ranks(count, label, seconds=(0.5, *[0.01] * 49) * 4, batch_size=4):
    """Return a loader's ranks, each of which starts a second after the one before."""
    tables = simulate(seconds, num_workers=2, batch_size=batch_size)._tables
    timelines = (Timeline(replace(tables, origin_ns=n * 10**9)) for n in range(count))
    return {
        f"{label}, rank {rank}": changed(each, label=label, rank=rank, world_size=count)
        for rank, each in enumerate(timelines)
    }


def with_markup():
    """Return one long load, whose key, stage and note are markup."""
    tables = simulate([1.0])._tables
    tables.samples["key"] = ~0
    stages = np.array([(0, 0, 1, 0.0, 1.0)], COLUMNS["stages"])
    return Timeline(replace(tables, stages=stages, values=[MARKUP, {"path": MARKUP}]))
