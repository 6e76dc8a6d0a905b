"""The default folds: each run of `count` rows of a class is dealt to them in a random order.

That balances folds and classes, and needs no memory, so a stream gets the same folds.
"""

import numpy as np

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.metrics import has_classes


def strata(family: BaseFamily, y: Array) -> Array:
    """Each row's class or event, from 0 to `family.n_outputs`. Other targets are one stratum."""
    if family.n_outputs > 1:
        return y.argmax(1)
    if family.is_survival or (has_classes(family) and y.shape[1] == 1):
        return (y[:, -1] > 0.5).astype(int)
    return namespace(y).zeros(len(y), int)


def stratum_keys(family: BaseFamily, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**63, size=family.n_outputs + 1, dtype=np.uint64)


def dealt(first: int, rows: int, count: int, key: np.uint64) -> np.ndarray:
    """The folds of so many rows of one stratum, which has had `first` rows before them."""
    skip = first % count
    x = np.arange(first - skip, -(-(first + rows) // count) * count, dtype=np.uint64) + key
    for odd in (0x9E3779B97F4A7C15, 0xD1342543DE82EF95, 0x9E3779B97F4A7C15):
        x = (x ^ (x >> np.uint64(31))) * np.uint64(odd)
    return x.reshape(-1, count).argsort(1).ravel()[skip : skip + rows]
