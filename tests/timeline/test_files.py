import gzip
import json

import pytest
import torch
from torch.utils.data import DataLoader

from dlviz import Timeline, diagnose, gantt, profile, simulate, stage
from tests.helpers import FIXTURES, Items

STORED = FIXTURES / "timeline_v1.json"


def staged(key):
    with stage("décode", path=f"<b>{key}</b>", score=float("nan")):
        return 0


@pytest.fixture(scope="module")
def timeline():
    return profile(DataLoader(Items(0, staged), 2, sampler=[3, "a", (1, "b"), -2], num_workers=2))


def bars(path, name):
    return [each for each in json.loads(path.read_text())["traceEvents"] if each["name"] == name]


@pytest.mark.parametrize("name", ["run.json", "run.json.gz"])
def test_a_saved_timeline_comes_back_whole(timeline, name, tmp_path):
    for each in timeline, simulate([0.1, 0.2], num_workers=2):
        each.save(tmp_path / name)
        loaded = Timeline.load(str(tmp_path / name))
        assert loaded.to_frame().equals(each.to_frame())
        assert repr(loaded) == repr(each)
        assert loaded._tables.settings == each._tables.settings
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_version_1_keeps_opening():
    timeline = Timeline.load(STORED)
    assert repr(timeline).startswith("Timeline: 2 epochs, 16 batches, 32 samples, 2 workers")
    (slowest,) = timeline.slowest(1)
    assert (slowest.index, slowest.notes, [*slowest.stages]) == (5, {"path": "5.jpg"}, ["read"])
    assert diagnose(timeline).findings and gantt(timeline).axes


def test_the_file_is_a_chrome_trace(timeline, tmp_path):
    timeline.save(path := tmp_path / "run.json")
    whole = json.loads(path.read_text(), parse_constant=pytest.fail)
    ends = {}
    for event in sorted(whole["traceEvents"], key=lambda e: (e.get("ts", 0), -e.get("dur", 0))):
        assert event["ph"] in "MX" and {"name", "pid", "tid", "args"} <= event.keys()
        if event["ph"] == "X":  # bars on a row nest, and never overlap
            end, row = event["ts"] + event["dur"], ends.setdefault(event["tid"], [])
            assert event["dur"] >= 0 and all(each <= event["ts"] or end <= each for each in row)
            row.append(end)
    assert [each["args"]["index"] for each in bars(path, "load")] == ["3", "a", "(1, 'b')", "-2"]


def test_the_clock_is_torch_profilers(tmp_path):
    def step(_):
        with torch.profiler.record_function("mine"):
            pass

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        profile(DataLoader(Items(1)), step=step).save(tmp_path / "ours.json")
    profiler.export_chrome_trace(str(tmp_path / "torch.json"))
    (ours,), (theirs,) = bars(tmp_path / "ours.json", "step"), bars(tmp_path / "torch.json", "mine")
    assert ours["ts"] - 5000 <= theirs["ts"] <= ours["ts"] + ours["dur"] + 5000


def edited(**changes):
    whole = json.loads(STORED.read_text())
    whole["dlviz"].update(changes)
    return json.dumps(whole).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: STORED.read_bytes()[:-99], "truncated"),
        (lambda: gzip.compress(STORED.read_bytes())[:-99], "truncated"),
        (lambda: b"", "truncated"),
        (lambda: b'{"traceEvents": []}', "not a dlviz timeline"),
        (lambda: b"cos\nsystem\n(S'exit 1'\ntR.", "not a dlviz timeline"),
        (lambda: edited(version=2), "Upgrade dlviz"),
        (lambda: edited(batches=""), "damaged"),
        (lambda: edited(values="[]"), "damaged"),
        (lambda: edited(settings={"num_workers": 10**9}), "damaged"),
        (lambda: gzip.compress(b"{" + b" " * 2**21), "too large"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr("dlviz.timeline.files.MOST_BYTES", 2**20)
    (tmp_path / "bad.json").write_bytes(content())
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        Timeline.load(tmp_path / "bad.json")
