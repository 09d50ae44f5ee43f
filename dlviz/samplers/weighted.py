"""`WeightedRandomSampler`, across ranks."""

from typing import Any

import numpy as np

from .._common.checks import whole_number
from .indices import read_indices, read_weights, take
from .sharded import Order, ShardedSampler
from .shuffle import uniform


class DistributedWeightedSampler(ShardedSampler):
    """Splits weighted draws among ranks: `WeightedRandomSampler` for distributed training.

    Call `set_epoch` before each epoch, to get new draws.

    Args:
        weights: One for each sample of the dataset, or for each of `indices`.
        num_samples: Draws in an epoch, for all ranks together. By default, one for each weight.
        replacement: Whether a sample may be drawn more than once.
        indices: Draw from these only.
        num_replicas: The number of ranks. By default the process group's, or else `WORLD_SIZE`.
        rank: This process's rank. By default the process group's, or else `RANK`.
        seed: With the epoch, it decides the order. It must be the same on every rank.
        drop_last: Drop the remainder. By default it is padded with repeats, to equal lengths.
        pad: False leaves the remainder uneven, so that evaluation counts nothing twice.

    Returns:
        A sampler that yields this rank's share of the drawn indices.

    Example:
        >>> from dlviz import DistributedWeightedSampler
        >>> sampler = DistributedWeightedSampler([1, 0, 3], 100, num_replicas=2, rank=0)
        >>> len(sampler), set(sampler)
        (50, {0, 2})
    """

    def __init__(
        self,
        weights: Any,
        num_samples: int | None = None,
        replacement: bool = True,
        *,
        indices: Any = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
    ) -> None:
        super().__init__(num_replicas, rank, seed, drop_last, pad)
        self.weights, self.replacement = read_weights(weights), replacement
        count, possible = len(self.weights), np.count_nonzero(self.weights)
        self.indices = range(count) if indices is None else read_indices(indices)
        self._draws = count if num_samples is None else whole_number("num_samples", num_samples, 1)
        if len(self.indices) != count:
            raise ValueError(
                f"There are {count} weights for {len(self.indices)} indices, but weights line up "
                "with `indices`. If they are the whole dataset's, pass weights[indices]."
            )
        if not replacement and self._draws > possible:
            raise ValueError(
                f"Cannot draw {self._draws} samples without replacement, since only {possible} "
                f"have a weight above 0. Pass num_samples={possible}, or replacement=True."
            )

    def _size(self) -> int:
        return self._draws

    def _order(self) -> Order:
        indices, seed = self.indices, self._epoch_seed()
        if self.replacement:
            sums = (self.weights / self.weights.max()).cumsum()
            sums /= sums[-1]
            return lambda at: take(indices, sums.searchsorted(uniform(seed, at), "right"))
        # Each sample gets an exponential waiting time at its weight's rate. The first are drawn.
        nonzero = np.flatnonzero(self.weights)
        times = np.log(-np.log(uniform(seed, nonzero))) - np.log(self.weights[nonzero])
        drawn = nonzero[times.argsort(kind="stable")[: self._draws]]
        return lambda at: take(indices, drawn[at])
