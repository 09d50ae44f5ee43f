"""What has been promised, and how the parts depend on each other."""

import ast
import inspect
import operator
import re
import sys

import pytest
from torch.utils.data import DataLoader

import dlviz
from tests.helpers import ROOT

PLACE = "num_replicas=None, rank=None"
SIGNATURES = {
    "BatchIndexed": "dataset, *, index_type='list', sort=False, transform=None",
    "DistributedSamplerWrapper": f"sampler, {PLACE}, *, seed=0, drop_last=False, pad=True",
    "DistributedSubsetSampler": f"indices, {PLACE}, shuffle=True, seed=0, drop_last=False, *, "
    "pad=True",
    "DistributedSubsetSampler.set_epoch": "self, epoch, start=0",
    "DistributedWeightedSampler": "weights, num_samples=None, replacement=True, *, indices=None, "
    f"{PLACE}, seed=0, drop_last=False, pad=True",
    "Timeline.epoch": "self, number",
    "Timeline.load": "path",
    "Timeline.save": "self, path",
    "Timeline.slowest": "self, n=5",
    "Timeline.to_frame": "self",
    "UnorderedLoader.close": "self",
    "UnorderedLoader.load_state_dict": "self, state",
    "UnorderedLoader.set_epoch": "self, epoch",
    "UnorderedLoader.state_dict": "self",
    "UnorderedLoader.with_indices": "self",
    "animate": "timelines",
    "diagnose": "timeline",
    "explore": "timeline_or_seconds_per_sample",
    "gantt": "timelines, *, ax=None",
    "plot_shards": "samplers",
    "profile": "loader, *, step=None, step_seconds=0, max_batches=None",
    "simulate": "timeline_or_seconds_per_sample, *, loader=None, in_order=None, num_workers=None, "
    "batch_size=None, prefetch_factor=None, step_seconds=None, stage_scale=None",
    "stage": "name, /, **notes",
    "trace": "loader",
}


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def test_public_names_and_signatures():
    assert dlviz.__all__ == sorted({name.partition(".")[0] for name in SIGNATURES})
    assert {name: signature(operator.attrgetter(name)(dlviz)) for name in SIGNATURES} == SIGNATURES
    ours = "in_order=False, prefetch_bytes=None, sample_timeout=None, on_error='raise'"
    ours += ", split_batches=None"
    stock = signature(DataLoader.__init__).replace("in_order=True", ours)
    assert signature(dlviz.UnorderedLoader.__init__) == stock


LAYERS = ["samplers", "batching", "loader", "timeline", "viz", "bench", "lessons"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    ours, others = set(), set()
    for path in (ROOT / "dlviz" / layer).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                others |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                (ours if node.level else others).add(node.module.partition(".")[0])
    is_base = layer in ("samplers", "batching")
    assert ours <= (set() if is_base else set(LAYERS[: LAYERS.index(layer)]))
    assert "dlviz" not in others
    if is_base:
        assert others - sys.stdlib_module_names <= {"torch", "numpy"}


def test_conda_and_pip_list_the_same_packages():
    project = (ROOT / "pyproject.toml").read_text().partition("dev = [")[0]
    for_pip = set(re.findall(r'"([\w-]+>=[\d.]+)"', project)) - {"torch>=2.11"}
    for_conda = (ROOT / "binder" / "environment.yml").read_text().replace("-base", "")
    assert set(re.findall(r"- (\S+>=\S+)", for_conda)) == for_pip
    assert (ROOT / "binder" / "environment.yml").samefile(ROOT / "environment.yml")
