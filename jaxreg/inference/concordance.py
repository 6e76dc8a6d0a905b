"""Harrell's concordance index, which scores how well a survival model orders the rows.

A pair of rows is *comparable* if one of them is known to fail first, and *concordant* if that row
also has the higher predicted risk. The index is the share of comparable pairs that are concordant.

Looking at every pair would take time in proportion to rows^2. Instead the times are replaced by
integer ranks, and each pair is counted at the highest bit in which its two ranks differ. That takes
one sort for each bit.
"""

import numpy as np

from jaxreg.objective.families.cox import periods

# With fewer comparable pairs than this for each event, there are taken to be none. Where the twins
# in `concordance` cancel every pair, rounding leaves a small remainder in place of 0.
_MIN_PAIRS_PER_EVENT = 1e-6


def concordance(risk: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """Return the concordance of `risk` with y, where a pair counts by the product of its weights.

    A tie in risk counts a half. A row censored at the time of an event has outlasted it. Rows are
    compared only within a stratum, and only with those that had entered by the time of the event.
    """
    entry_rank, time_rank = periods(y)
    event = y[:, -1]
    _, risk_rank = np.unique(risk, return_inverse=True)
    min_pairs = _MIN_PAIRS_PER_EVENT * (weights * event).sum() * weights.mean()

    # A row must not be compared with events before its entry, or in the strata before its own,
    # whose ranks come earlier. So each row gets a twin of negative weight, censored at the row's
    # entry, whose pairs cancel exactly those.
    has_strata_or_entries = y.shape[1] > 2
    if has_strata_or_entries:
        time_rank = np.concatenate([time_rank, entry_rank])
        event = np.concatenate([event, np.zeros_like(event)])
        risk_rank = np.concatenate([risk_rank, risk_rank])
        weights = np.concatenate([weights, -weights])

    # At each time, the censored rows are ranked after the events.
    time_rank = 2 * time_rank + (event == 0)

    concordant = 0.0
    comparable = 0.0
    for bit in range(int(time_rank.max()).bit_length()):
        new_concordant, new_comparable = _count_pairs(bit, time_rank, event, risk_rank, weights)
        concordant += new_concordant
        comparable += new_comparable

    if not comparable > min_pairs:
        raise ValueError(
            "Concordance needs an event while some other row is at risk, in each set that is "
            "scored. Use more rows, or fewer folds."
        )
    return concordant / comparable


def _count_pairs(
    bit: int, time_rank: np.ndarray, event: np.ndarray, risk_rank: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the weights of the concordant and the comparable pairs that are counted at `bit`.

    Rows whose time ranks agree in all the higher bits form a bucket. Within a bucket, each event
    with a 0 in this bit comes before every row with a 1.
    """
    is_later = (time_rank >> bit) & 1 == 1
    is_earlier_event = ~is_later & (event == 1)

    # Sort the later rows by bucket and then by risk, and take running totals of their weights.
    n_risks = risk_rank.max() + 1
    bucket_start = (time_rank >> (bit + 1)) * n_risks
    keys = (bucket_start + risk_rank)[is_later]
    order = keys.argsort()
    sorted_keys = keys[order]
    running_weight = np.append(0, weights[is_later][order].cumsum())

    def weight_before(key: np.ndarray) -> np.ndarray:
        return running_weight[sorted_keys.searchsorted(key)]

    event_bucket = bucket_start[is_earlier_event]
    event_key = event_bucket + risk_rank[is_earlier_event]
    before_bucket = weight_before(event_bucket)
    below_risk = weight_before(event_key)
    up_to_risk = weight_before(event_key + 1)
    through_bucket = weight_before(event_bucket + n_risks)

    # The mean of the totals without and with the ties in risk counts each tie as a half.
    concordant = (below_risk + up_to_risk) / 2 - before_bucket
    comparable = through_bucket - before_bucket
    event_weights = weights[is_earlier_event]
    return (event_weights * concordant).sum(), (event_weights * comparable).sum()
