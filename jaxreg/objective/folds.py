"""The default folds of cross-validation, which are stratified and dealt like cards.

The rows of each stratum (a class, or events against censored times) are taken in order, in rounds
of as many rows as there are folds. Each round gives one row to each fold, in a random order. So the
folds are balanced, both in size and in their classes.

The random order comes from a hash of each row's position in its stratum, and not from a generator
with a state. So data that arrive in batches get the same folds as data in one array. The callers
are `workflows/holdout/splits.py` and `solvers/cross_validate.py`.
"""

import numpy as np

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.metrics import has_classes

# The hash is three rounds of an xorshift and a multiplication. The multipliers are odd, so each
# round is a bijection of 64-bit integers, and no two positions tie. Changing any of these numbers
# would change every user's folds.
_HASH_SHIFT = 31
_HASH_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xD1342543DE82EF95, 0x9E3779B97F4A7C15)


def strata(family: BaseFamily, y: Array) -> Array:
    """Return each row's stratum, which is an integer from 0 to at most `family.n_outputs`.

    The stratum is the row's class or its event indicator, and is unrelated to a Cox model's strata.
    With any other kind of target, or with several targets, all the rows are in stratum 0.
    """
    if family.n_outputs > 1:
        return y.argmax(1)
    if family.is_survival or (has_classes(family) and y.shape[1] == 1):
        return (y[:, -1] > 0.5).astype(int)
    return namespace(y).zeros(len(y), int)


def stratum_keys(family: BaseFamily, seed: int) -> np.ndarray:
    """Return a random key for each stratum, to pass to `deal_folds`."""
    generator = np.random.default_rng(seed)
    return generator.integers(2**63, size=family.n_outputs + 1, dtype=np.uint64)


def deal_folds(first: int, rows: int, count: int, key: np.uint64) -> np.ndarray:
    """Return the fold, from 0 to `count` - 1, of each of the next `rows` rows of one stratum.

    `first` is the number of rows that the stratum has had before these.
    """
    # The positions are widened to whole rounds, and the surplus is dropped at the end.
    already_dealt = first % count
    start = first - already_dealt
    stop = (first + rows + count - 1) // count * count

    hashes = np.arange(start, stop, dtype=np.uint64) + key
    for multiplier in _HASH_MULTIPLIERS:
        hashes = (hashes ^ (hashes >> np.uint64(_HASH_SHIFT))) * np.uint64(multiplier)

    # Sorting a round's hashes gives a random permutation of the folds.
    folds = hashes.reshape(-1, count).argsort(1).ravel()
    return folds[already_dealt : already_dealt + rows]
