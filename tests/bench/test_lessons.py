"""What lessons 3, 5 and 7 rely on."""

import json
import queue
import re
import shutil
import threading

import pytest
from PIL import Image

from dlviz.bench.photos import Photos, find_photos
from dlviz.bench.results import Results
from dlviz.bench.throughput import plot_throughput
from dlviz.lessons import check_queue
from tests.helpers import FIXTURES, ROOT

STORED = FIXTURES / "benchmark_v1.json"


def test_a_half_copied_photo_is_named_in_full(tmp_path):
    path = tmp_path / ("long folder " * 10).strip() / "$5 to $6.jpg"
    path.parent.mkdir()
    Image.effect_noise((200, 200), 50).save(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(OSError, match=re.escape(str(path.relative_to(tmp_path)))):
        Photos(tmp_path, find_photos(tmp_path), 8)[0]


def test_several_files_are_found_and_told_apart(tmp_path):
    names = ["$a$.json", "run.json", "run.json.1", "run.json.2"]
    for name in [*names, ".run.json.7.part", "notes.txt"]:
        shutil.copy(STORED, tmp_path / name)
    figure = plot_throughput(*map(Results.load, Results.find(tmp_path)))
    assert [ax.get_title("left").splitlines()[-1] for ax in figure.axes] == names
    twice = plot_throughput(*[Results.load(STORED)] * 2)
    assert len({ax.get_title("left") for ax in twice.axes}) == 2


def test_a_lone_marker_has_room_above_it():
    results = Results.load(STORED)
    results.runs = [run for run in results.runs if run["loader"] == "dlviz"]
    top = max(row.samples_per_second for row in results.rows())
    assert plot_throughput(results).axes[0].get_ylim()[1] > 1.05 * top


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("", "", "✓"),
        ("pending == prefetch", "False", "tasks ahead of the loop"),
        ("pending == prefetch", "pending > prefetch", "got 5 tasks ahead"),
        ("range(pending)", "range(0)", "20 tasks gave 16 results"),
        ("put(load(task))", "put(task)", "what load returned"),
        ("put(load(task))", "put(1 / 0)", "ZeroDivisionError"),
    ],
)
def test_the_check_of_the_shared_queue(old, new, words, capsys):
    lesson = json.loads((ROOT / "notebooks" / "07_inside_the_loader.ipynb").read_bytes())
    text = "".join(line for cell in lesson["cells"] for line in cell["source"])
    solution = re.search(r"```python\n(def shared_queue.*?)```", text, re.S)[1]
    names = {"queue": queue, "threading": threading, "check_queue": check_queue}
    exec(solution.replace(old, new), names)
    assert words in capsys.readouterr().out
