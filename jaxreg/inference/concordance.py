"""Harrell's concordance index."""

import numpy as np

from jaxreg.objective.families.cox import periods

_ROUNDING = 1e-6  # pairs for each event, which is what is left where they all cancel


def concordance(risk: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """Of the pairs in which one row is known to fail first, the share in which its risk is higher.

    A tie in risk counts a half. A row censored at the time of an event has outlasted it. Rows are
    compared within a stratum, and only with those that had entered by the event.
    """
    (entry, rank), event, level = periods(y), y[:, -1], np.unique(risk, return_inverse=True)[1]
    least = _ROUNDING * (weights * event).sum() * weights.mean()
    if y.shape[1] > 2:  # a negative twin, censored at a row's entry, cancels it until then
        rank, event = np.r_[rank, entry], np.r_[event, 0 * event]
        level, weights = np.r_[level, level], np.r_[weights, -weights]
    rank, levels, agreed, pairs = 2 * rank + (event == 0), level.max() + 1, 0.0, 0.0
    # Each pair is counted at the highest bit in which its ranks differ.
    for bit in range(int(rank.max()).bit_length()):
        later, block = (rank >> bit) & 1 == 1, (rank >> (bit + 1)) * levels
        keys, fails = (block + level)[later], ~later & (event == 1)
        order = keys.argsort()
        keys, below = keys[order], np.append(0, weights[later][order].cumsum())
        start, lower, upto, end = (
            below[keys.searchsorted(block[fails] + at)]
            for at in (0, level[fails], level[fails] + 1, levels)
        )
        agreed += (weights[fails] * ((lower + upto) / 2 - start)).sum()
        pairs += (weights[fails] * (end - start)).sum()
    if not pairs > least:
        raise ValueError(
            "Concordance needs an event while some other row is at risk, in each set that is "
            "scored. Use more rows, or fewer folds."
        )
    return agreed / pairs
