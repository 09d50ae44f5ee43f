"""`SubsetRandomSampler`, across ranks."""

from __future__ import annotations

from typing import Any

from .indices import pick, read_indices
from .sharded import Order, Sharded
from .shuffle import permute


class DistributedSubsetSampler(Sharded):
    """Shares chosen indices out among ranks. It yields indices into the original dataset.

    Args:
        indices: A list, range, set, array, tensor or pandas column of indices, or a boolean mask.
        num_replicas, rank: By default those of the process group, or else of the launcher.
        shuffle, seed: The order depends on the indices, seed and epoch, and on nothing else.
        drop_last: Drop the remainder, in place of padding it with repeats.
        pad: False leaves the remainder uneven, so that evaluation sees each index once.
    """

    def __init__(
        self,
        indices: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        super().__init__(num_replicas, rank, seed, drop_last, pad)
        self.indices, self.shuffle = read_indices(indices), shuffle

    def _size(self) -> int:
        return len(self.indices)

    def _order(self) -> Order:
        indices, key = self.indices, self._key()
        if not self.shuffle:
            return lambda positions: pick(indices, positions).tolist()
        return lambda positions: pick(indices, permute(key, len(indices), positions)).tolist()
