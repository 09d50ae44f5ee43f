import numpy as np
import pytest
from torch.utils.data import DataLoader

from dlviz import DistributedSubsetSampler, UnorderedLoader, profile
from dlviz.lessons import check, gallery
from dlviz.timeline.hotspots import Hotspot

LABELS = np.array([0, 0, 0, 1])


def causes(letters):
    return {letter: gallery.EXAMPLES[letter].cause for letter in letters}


def evaluation(**options):
    return lambda rank: DistributedSubsetSampler(range(9), 4, rank, **options), range(9)


@pytest.mark.parametrize(
    ("judge", "answer", "words"),
    [
        (check.workers, [5], "and waits"),
        (check.workers, [7], "Fewer would do"),
        (check.workers, ["six"], "must be a whole number"),
        (check.exact_evaluation, evaluation(), "scores some samples twice"),
        (check.exact_evaluation, evaluation(drop_last=True), "never scored"),
        (check.exact_evaluation, [lambda _: range(9), range(9)], "the same indices"),
        (check.worker_seed, [lambda info: 0], "the same seed"),
        (check.worker_seed, [lambda info: info.id], "the next epoch repeats"),
        (check.worker_seed, [lambda info: None], "no run could be repeated"),
        (check.balanced, [[1, 3], LABELS], "not each class"),
        (check.balanced, [[1, 1, 1, 1], LABELS], "75%, 25%"),
        (check.centred, [lambda batch: batch - batch.mean()], "whole batch's mean"),
        (check.centred, [lambda batch: batch - batch.mean(1)], "keepdim"),
        (check.centred, [lambda batch: 1 / 0], "ZeroDivisionError"),
        (check.repeatable, [DataLoader([1], num_workers=2)], "seeds each worker"),
        (check.repeatable, [UnorderedLoader([1], num_workers=2)], "depend on timing"),
        (check.guesses, [{"A": "slow_samples", "B": "training_step"}], "A is not slow_samples"),
        (check.guesses, [{"A": "too few workers"}], "not in the table"),
        (check.guesses, [{"A": "too_few_workers"}], "1 of 7"),
        (check.guesses, [{**causes("ABCDEFG"), "H": ..., "I": ...}], "7 of 9"),
        (check.staged, [profile(DataLoader([1]))], "Wrap each"),
        (check.best_gain, [1.2], "83% of its time"),
    ],
)
def test_a_wrong_answer_is_explained(judge, answer, words, capsys):
    judge(*answer)
    verdict = capsys.readouterr().out.partition("✗ ")[2]
    assert words in verdict


@pytest.mark.parametrize("letters", ["ABCDEFG", "ABCDEFGHI"])
def test_right_guesses_are_ticked_with_or_without_the_last_two(letters, capsys):
    check.guesses(causes(letters))
    assert capsys.readouterr().out == f"✓ {len(letters)} of {len(letters)} are right.\n"


def test_the_gallerys_ranks_split_the_samples():
    ranks = gallery.examine_ranks()
    first, second = ({each.index for each in ranks[rank].slowest(128)} for rank in (0, 1))
    assert len(first) == len(second) == 64 and first | second == set(range(128))


@pytest.mark.parametrize(
    ("file", "place"),
    [
        ("/tmp/ipykernel_41/2718281828.py", "line 7 of a notebook cell"),
        (r"C:\Temp\ipykernel_41\2718281828.py", "line 7 of a notebook cell"),
        ("<ipython-input-3-0a1b2c>", "line 7 of a notebook cell"),
        ("/project/2024.py", "2024.py:7"),
    ],
)
def test_a_hotspot_has_a_readable_place(file, place):
    assert str(Hotspot(file, 7, "Blur", 0.5)) == f"`Blur`, called from {place}"
