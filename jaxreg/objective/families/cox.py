"""`Cox`: the proportional hazards model, for times that may be censored.

The "risk set" at a time holds the rows that are still under observation then. Each event is
compared with the risk set at its time, so the loss couples the rows. `Cox` therefore has no loss of
its own. `Cox.for_rows` sorts the rows by time, and returns a `RiskSets`, which the solvers use.
`risk_sets.py` has that class, with the formulas for the loss, gradient and curvature.

y has the columns (time, event). With strata or late entry, the fit calls put two more in front:
(stratum, entry, time, event). A row is then at risk in its own stratum, for entry < t <= time.
"""

from dataclasses import dataclass

import numpy as np

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families.base import BaseFamily, InverseLink, Weights
from jaxreg.objective.families.risk_sets import DOMAIN, RiskSets
from jaxreg.parameters import documented

# The entry time of a row that is at risk from the start.
FROM_THE_START = -1.0

# Times within this relative distance are tied, since times that were computed from ages or dates
# often differ by rounding alone. The value is a tuning choice, far above float64's rounding.
_TIE_TOLERANCE = 1e-9


@documented(
    ties="The rule for events at the same time: 'efron' or 'breslow'. Efron's is the more accurate "
    "when there are many ties. With no ties they agree."
)
@dataclass(frozen=True)
class Cox(BaseFamily):
    """Cox's proportional hazards model, for times to an event that may be censored.

    y has two columns: the time, and then 1 for an event or 0 if the time is censored. The loss is
    the negative log of the partial likelihood. `family="cox"` is the same as `Cox()`.

    There is no intercept, and the prediction is the relative risk exp(eta). A model from the fit
    calls predicts the risk relative to a row at the training means.
    """

    ties: str = "efron"

    y_columns = ("time", "event")
    has_intercept = False
    is_survival = True
    couples_rows = True
    ratio_name = "hazard ratio"
    prediction_name = "relative risk"

    def __post_init__(self) -> None:
        if self.ties not in ("efron", "breslow"):
            raise ValueError(f"ties must be 'efron' or 'breslow'; got {self.ties!r}.")

    def for_rows(self, y: Array, weights: Array, copies: Array | None = None) -> RiskSets:
        xp = namespace(y, weights)
        if copies is None:
            copies = _default_copies(weights)
        # A row of weight 0 may hold NaN, which must not disturb the sorting.
        y = xp.where((weights > 0)[:, None] | xp.isfinite(y), y, 0)

        entry: np.ndarray | None = None
        if _has_periods(y):
            entry, time = periods(np.asarray(y))
            order = xp.argsort(time)
            time_rank: Array = time[order]
            entry = entry[order]
        else:
            given_time = y[:, 0]
            order = xp.argsort(given_time)
            time_rank = _ranks_of_sorted(given_time[order])

        return RiskSets.of_sorted(
            order=order,
            entry=entry,
            time=time_rank,
            event=1 * (y[order, -1] == 1),
            weights=weights[order],
            copies=copies[order],
            use_efron=self.ties == "efron",
        )

    def solver_y(self, y: Array) -> Array:
        """Return the event column, with NaN in invalid rows so that later checks notice them."""
        is_valid = self.allows(y[:, -2:]).all(1, keepdims=True)
        return namespace(y).where(is_valid, y[:, -1:], np.nan)

    def before_rounding(self, y: np.ndarray) -> np.ndarray:
        """Replace valid times by their ranks.

        Only their order matters, and float32 would round nearby Unix timestamps to the same value.
        """
        time = y[:, 0]
        ranks = time_ranks(time)
        is_valid_time = self.allows(y)[:, 0]
        return np.c_[np.where(is_valid_time, ranks, time), y[:, 1]]

    def mean(self, eta: Array) -> Array:
        return namespace(eta).exp(eta)

    def allows(self, y: Array) -> Array:
        in_range = (y >= 0) & (y < np.inf)
        is_binary = (y == 0) | (y == 1)
        is_time_column = np.array([True, False])
        return in_range & (is_binary | is_time_column)

    @property
    def domain(self) -> str:
        return DOMAIN

    def why_nothing_to_fit(self, y_mean: np.ndarray) -> str:
        if (y_mean <= 0).any():
            return (
                "There are no events to learn from: every time is censored. The event must be 1 in "
                "some rows, and in some of each training fold."
            )
        return ""

    def held_out_terms(self, train: Weights, test: Weights) -> list[tuple[int, Weights]]:
        """The held-out rows count for what they add to the loss of the training rows.

        Each held-out event is then compared with its whole risk set, however small the fold is.
        glmnet does the same (Verweij and van Houwelingen, 1993).
        """
        return [(1, train + test), (-1, train)]

    @property
    def inverse_link(self) -> InverseLink:
        return "poisson"

    def informative_share(self, y_mean: float) -> float:
        """Only the events count. Their share is the mean of the last column of y."""
        return y_mean


def _default_copies(weights: Array) -> Array:
    """Return how many observations each row stands for in Efron's rule, if the user has not said.

    Integer weights count repeated rows. With any other weights each row is one observation, as in
    R, and so the scale of the weights does not matter.
    """
    xp = namespace(weights)
    rounded = xp.round(weights)
    are_integers = (rounded == weights).all()
    return xp.where(are_integers, rounded, weights > 0)


def _ranks_of_sorted(time: Array) -> Array:
    """Return the ranks 0, 1, 2, ... of sorted times. Times within the tolerance share a rank."""
    xp = namespace(time)
    # Unix times are huge but close together, so the tolerance is also limited by their span.
    span = time[-1:] - time[:1]
    tolerance = _TIE_TOLERANCE * xp.minimum(time, span)
    is_new_time = xp.diff(time, prepend=time[:1]) > tolerance
    return is_new_time.cumsum()


def time_ranks(time: np.ndarray) -> np.ndarray:
    """Return the rank of each time, from 0. Times that differ only by rounding share a rank."""
    order = np.argsort(time)
    # An infinite time is refused elsewhere. Here it must just not make the span infinite.
    sorted_time = np.nan_to_num(time[order], posinf=0)
    ranks = np.asarray(_ranks_of_sorted(sorted_time))
    return ranks[np.argsort(order)]


def _has_periods(y: Array) -> bool:
    """Return whether y has the columns for strata and entry times."""
    return y.shape[1] > 2


def strata_and_entries(y: np.ndarray) -> np.ndarray:
    """Return the strata and the entry times, as an array of shape (2, rows).

    A y without those columns is one stratum, in which every row is at risk from the start.
    """
    if _has_periods(y):
        return y[:, :2].T
    return np.repeat([[0], [FROM_THE_START]], len(y), 1)


def periods(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's entry and time as integer ranks, with the strata laid end to end.

    Periods in different strata then never overlap, so strata become a case of late entry.
    """
    n_rows = len(y)
    stratum, entry = strata_and_entries(y)
    enters_late = entry != FROM_THE_START

    # Times and entries are ranked together, from 1. Rank 0 is the start.
    ranks = 1 + time_ranks(np.r_[y[:, -2], entry[enters_late]])
    time_rank = ranks[:n_rows]
    entry_rank = np.zeros(n_rows, int)
    entry_rank[enters_late] = ranks[n_rows:]

    # A row must be at risk at its own event, even if rounding has tied that with its entry.
    has_event = y[:, -1] == 1
    latest_entry = np.where(has_event, time_rank - 1, time_rank)
    entry_rank = np.minimum(entry_rank, latest_entry)

    stratum_start = stratum.astype(int) * (ranks.max(initial=0) + 1)
    return stratum_start + entry_rank, stratum_start + time_rank
