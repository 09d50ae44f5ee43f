"""`WeightedRandomSampler`, across ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._common.checks import whole_number
from .indices import pick, read_indices, read_weights
from .sharded import Order, Sharded
from .shuffle import uniform


class DistributedWeightedSampler(Sharded):
    """Draws by weight once for all ranks, and shares the draws out.

    Args:
        weights: One for each sample of the dataset, or for each of `indices`.
        num_samples: Draws in an epoch, for all ranks together. By default, one for each weight.
        replacement: Whether a sample may be drawn more than once.
        indices: Draw from these only.

    The other arguments are as for `DistributedSubsetSampler`.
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
        indices, key = self.indices, self._key()
        if self.replacement:
            sums = (self.weights / self.weights.max()).cumsum()
            sums /= sums[-1]
            return lambda at: pick(indices, sums.searchsorted(uniform(key, at), "right")).tolist()
        # Each sample gets an exponential waiting time at its weight's rate. The first are drawn.
        places = np.flatnonzero(self.weights)
        times = np.log(-np.log(uniform(key, places))) - np.log(self.weights[places])
        drawn = places[times.argsort(kind="stable")[: self._draws]]
        return lambda at: pick(indices, drawn[at]).tolist()
