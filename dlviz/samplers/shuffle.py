"""Random orders that can be read at any position, in integer arithmetic alone.

So they need no memory, and are the same on every machine and in every torch and NumPy version.
Saved runs depend on these orders: do not change them.
"""

import numpy as np

SORTED_UP_TO = 4096  # a Feistel network is not uniform enough on few items
ROUNDS = 3  # each changes both halves

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ODD_1, _ODD_2 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def bits(seed: int, positions: np.ndarray) -> np.ndarray:
    """Return 64 random bits for each position: SplitMix64."""
    mixed = positions.astype(np.uint64) * _GOLDEN + np.uint64(seed)
    mixed = (mixed ^ (mixed >> 30)) * _ODD_1
    mixed = (mixed ^ (mixed >> 27)) * _ODD_2
    return mixed ^ (mixed >> 31)


def uniform(seed: int, positions: np.ndarray) -> np.ndarray:
    """Return a number strictly between 0 and 1 for each position."""
    return ((bits(seed, positions) >> 12) + 0.5) / 2**52


def permute(seed: int, size: int, positions: np.ndarray) -> np.ndarray:
    """Return the values at `positions` in a shuffle of `range(size)`."""
    if size <= SORTED_UP_TO:
        return bits(seed, np.arange(size)).argsort(kind="stable")[positions]
    keys = bits(seed, np.arange(2 * ROUNDS)).reshape(ROUNDS, 2)
    values = _feistel(keys, size, positions.astype(np.uint64))
    while len(outside := np.flatnonzero(values >= size)):  # cycle walking: repeat until in range
        values[outside] = _feistel(keys, size, values[outside])
    return values.view(np.int64)


def _feistel(keys: np.ndarray, size: int, values: np.ndarray) -> np.ndarray:
    """Permute a grid that just covers `size`, by shifting its columns and its rows in turn."""
    width = (size.bit_length() + 1) // 2
    rows = np.uint64(-(-size >> width))
    row, column = values >> width, values & (2**width - 1)
    for first, second in keys:
        column ^= _scramble(row, first) >> (64 - width)
        row += (_scramble(column, second) >> 32) * rows >> 32
        np.minimum(row, row - rows, out=row)  # modulo, since a negative result wraps around
    return row << width | column


def _scramble(values: np.ndarray, seed: np.uint64) -> np.ndarray:
    mixed = values ^ seed
    mixed *= _ODD_1
    mixed ^= mixed >> 32
    mixed *= _ODD_2
    return mixed
