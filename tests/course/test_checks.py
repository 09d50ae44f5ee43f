import numpy as np
import pytest
from torch.utils.data import DataLoader

from dlviz import DistributedSubsetSampler, UnorderedLoader, profile
from dlviz.lessons import check

LABELS = np.array([0, 0, 0, 1])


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
        (check.balanced, [[1, 3], LABELS], "not each class"),
        (check.balanced, [[1, 1, 1, 1], LABELS], "75%, 25%"),
        (check.centred, [lambda batch: batch - batch.mean()], "whole batch's mean"),
        (check.centred, [lambda batch: batch - batch.mean(1)], "keepdim"),
        (check.centred, [lambda batch: 1 / 0], "ZeroDivisionError"),
        (check.repeatable, [DataLoader([1], num_workers=2)], "seeds each worker"),
        (check.repeatable, [UnorderedLoader([1], num_workers=2)], "depend on timing"),
        (check.guesses, [{"A": "slow_samples", "B": "training_step"}], "A is not slow_samples"),
        (check.staged, [profile(DataLoader([1]))], "Wrap each"),
        (check.best_gain, [1.2], "83% of its time"),
    ],
)
def test_a_wrong_answer_is_explained(judge, answer, words, capsys):
    judge(*answer)
    verdict = capsys.readouterr().out.partition("✗ ")[2]
    assert words in verdict
