"""`RiskSets`: Cox's loss and its derivatives on given rows. `Cox.for_rows` builds it.

Row i has the weight w_i, the event d_i (0 or 1) and the risk r_i = exp(eta_i). Let R_i be the sum
of w r over the risk set at its time. With Breslow's rule for ties, and for each unit of weight:

    loss_i        = d_i (log R_i - eta_i)
    expected_i    = r_i * sum of w_k / R_k, over the events k at which row i was at risk
    gradient_i    = expected_i - d_i
    (Hessian v)_i = expected_i v_i - r_i * sum of w_k mean_k(v) / R_k, over the same events

`expected` is the number of events that the model expects of the row, and mean_k(v) is the mean of v
over the risk set of event k, weighted by w r. `risk_sums.py` computes both kinds of sum.

Efron's rule adds a correction to the loss of each tied event (`efron.py`). That depends on eta only
through log R - log T, where T is the sum of w r over the tied events. So by the chain rule, each
derivative gains one term from the risk set, and one of the opposite sign from the tied events.

The public methods take and return the shape (..., rows, 1), in the caller's order of rows. The
private ones work on (..., rows), sorted by time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from jaxreg.linalg.arrays import Array, epsilon, namespace, scattered, totals
from jaxreg.objective.families import efron
from jaxreg.objective.families.base import BaseFamily, InverseLink
from jaxreg.objective.families.risk_sums import IntervalSets, NestedSets, RiskSums

# The valid values of y, in the words of `BaseFamily.domain`.
DOMAIN = "a time of 0 or more, then an event of 0 or 1"

# A total risk below (smallest float)^this counts as 0. An exponent under 1 leaves room to divide a
# weight by the total without overflow. The exact value is a tuning choice.
_NEGLIGIBLE_RISK_EXPONENT = 0.9


class _Ties(NamedTuple):
    """The rows that Efron's correction may apply to. Each field has one entry for each of them.

    With NumPy arrays they are the tied events. A compiled program needs fixed shapes, so there they
    are all the rows.
    """

    rows: Array  # The positions among the sorted rows.
    label: Array  # Rows with the same time share a label.
    event_weight: Array  # The total weight of the events at the row's time.
    event_count: Array  # The number of those events.


class _Risks(NamedTuple):
    """What all the formulas need at one eta."""

    sums: RiskSums
    set_risk: Array  # R, for each sorted row.

    @property
    def row_risk(self) -> Array:
        """r, for each sorted row, in the same unit as its R. `risk_sums.py` explains the units."""
        return self.sums.risk


@dataclass(frozen=True, eq=False)
class RiskSets(BaseFamily):
    """`Cox` on given rows. It holds their times and events, so its formulas ignore y."""

    order: Array  # The permutation that sorts the rows by time.
    inverse_order: Array
    sets: NestedSets | IntervalSets
    weights: Array  # Sorted, as `event` is.
    event: Array
    ties: _Ties | None  # None means that Breslow's formulas apply.

    couples_rows = True
    has_intercept = False
    is_survival = True

    @classmethod
    def of_sorted(
        cls,
        *,
        order: Array,
        entry: np.ndarray | None,
        time: Array,
        event: Array,
        weights: Array,
        copies: Array,
        use_efron: bool,
    ) -> Self:
        """Build the risk sets from arrays that `order` has already sorted by time.

        `entry` and `time` are integer ranks. `entry` is None if every row is at risk from the
        start. `copies` says how many observations each row stands for.
        """
        xp = namespace(order, event, weights)
        # The rows that share a row's time are those from `start` up to, but not including, `stop`.
        start = xp.searchsorted(time, time, "left")
        stop = xp.searchsorted(time, time, "right")
        event_weight = totals(weights * event, start)
        event_count = totals((copies * event).astype(weights.dtype), start)

        sets: NestedSets | IntervalSets
        if entry is None:
            sets = NestedSets(first=start, last=stop - 1)
        else:
            has_weight = np.asarray(weights > 0)
            sets = IntervalSets.of(entry, np.asarray(time), has_weight, np.asarray(event > 0))

        return cls(
            order=order,
            inverse_order=xp.argsort(order),
            sets=sets,
            weights=weights,
            event=event.astype(weights.dtype),
            ties=_find_ties(start, event, event_weight, event_count) if use_efron else None,
        )

    def loss(self, eta: Array, y: Array) -> Array:
        return self._unsorted(self._loss(self._risks(eta)))

    def gradient(self, eta: Array, y: Array) -> Array:
        return self._unsorted(self._expected(self._risks(eta)) - self.event)

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        risks = self._risks(eta)
        loss = self._unsorted(self._loss(risks))
        gradient = self._unsorted(self._expected(risks) - self.event)
        return loss, gradient

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        """Return `expected`, which is an upper bound on the Hessian's diagonal.

        The rest of the Hessian is negative semidefinite, so it only takes curvature away.
        """
        expected = self._expected(self._risks(eta))
        return self._unsorted(expected.clip(0))

    def hvp(self, eta: Array, y: Array, change: Array) -> Array:
        return self.hessian_operator(eta, y)(change)

    def hessian_operator(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        risks = self._risks(eta)
        expected = self._expected(risks)
        if self.ties is None:
            return self._breslow_operator(risks, expected)
        return self._efron_operator(self.ties, risks, expected)

    def row_scores(self, eta: np.ndarray, y: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Return the score residuals of Lin and Wei (1989), with the sign of the loss."""
        risks = self._risks(eta)
        v = self._sorted(change)
        set_mean = risks.sums.over_rows(v) / risks.set_risk
        if self.ties is not None:
            slope = self._efron(self.ties, risks, efron.slope)
            set_mean += slope * (set_mean - self._tied_mean(self.ties, risks, v))

        # A row counts as a member of risk sets, and again if it is an event.
        scores = self.hvp(eta, y, change) - self._unsorted(self.event * (v - set_mean))
        return np.asarray(scores[..., 0])

    def log_hazards(self, eta: np.ndarray) -> np.ndarray:
        """Return the log of each event's step in the baseline hazard, and -inf for other rows."""
        risks = self._risks(eta)
        slope = 0 if self.ties is None else self._efron(self.ties, risks, efron.slope)
        hazard = self.weights * self.event * (1 + slope) / risks.set_risk
        # R is in its risk set's unit, whose log is eta - log_risk.
        return np.asarray(self._unsorted(np.log(hazard) + risks.sums.log_risk) - eta)[:, 0]

    def allows(self, y: Array) -> Array:
        """`Cox.solver_y` has put NaN in the invalid rows."""
        return namespace(y).isfinite(y) & ((self.weights * self.event).sum() > 0)

    @property
    def domain(self) -> str:
        return f"{DOMAIN}, with at least one event"

    def traceable(self) -> tuple[str, ...]:
        return tuple(vars(self))

    @property
    def inverse_link(self) -> InverseLink:
        return "poisson"

    @property
    def name(self) -> str:
        return "cox"

    # The formulas, on sorted rows.

    def _sorted(self, values: Array) -> Array:
        return values[..., 0].take(self.order, -1)

    def _unsorted(self, values: Array) -> Array:
        return values.take(self.inverse_order, -1)[..., None]

    def _risks(self, eta: Array) -> _Risks:
        sums = self.sets.at(self._sorted(eta), self.weights, self.event)
        set_risk = sums.over_rows(np.ones((), eta.dtype))
        return _Risks(sums=sums, set_risk=_safe_divisor(set_risk))

    def _loss(self, risks: _Risks) -> Array:
        correction = 0 if self.ties is None else self._efron(self.ties, risks, efron.correction)
        log_set_risk = namespace(risks.row_risk).log(risks.set_risk)
        return self.event * (log_set_risk + correction - risks.sums.log_risk)

    def _expected(self, risks: _Risks) -> Array:
        """Return the number of events that each row was expected to have."""
        if self.ties is None:
            return risks.sums.over_events(1 / risks.set_risk)
        slope = self._efron(self.ties, risks, efron.slope)
        from_risk_sets = risks.sums.over_events((1 + slope) / risks.set_risk)
        from_ties = risks.row_risk * slope * self._tied_hazard(self.ties, risks)
        return from_risk_sets - from_ties

    def _breslow_operator(self, risks: _Risks, expected: Array) -> Callable[[Array], Array]:
        def hessian_times(change: Array) -> Array:
            v = self._sorted(change)
            set_mean = risks.sums.over_rows(v) / risks.set_risk
            return self._unsorted(expected * v - risks.sums.over_events(set_mean / risks.set_risk))

        return hessian_times

    # Efron's rule.

    def _efron_operator(
        self, ties: _Ties, risks: _Risks, expected: Array
    ) -> Callable[[Array], Array]:
        slope = self._efron(ties, risks, efron.slope)
        curvature = self._efron(ties, risks, efron.curvature)
        tied_share = risks.row_risk * self._tied_hazard(ties, risks)

        def hessian_times(change: Array) -> Array:
            """Differentiate `_expected` along v. log R and log T each move by their mean of v."""
            v = self._sorted(change)
            set_mean = risks.sums.over_rows(v) / risks.set_risk
            tied_mean = self._tied_mean(ties, risks, v)
            slope_change = curvature * (set_mean - tied_mean)

            by_event = ((1 + slope) * set_mean - slope_change) / risks.set_risk
            from_risk_sets = risks.sums.over_events(by_event)
            return self._unsorted(
                expected * v - from_risk_sets - tied_share * (slope_change - slope * tied_mean)
            )

        return hessian_times

    def _efron(self, ties: _Ties, risks: _Risks, formula: Callable[[Array, Array], Array]) -> Array:
        """Return one of the functions of `efron.py` for each row, with 0 where there is no tie."""
        xp = namespace(risks.row_risk)
        is_tied = ties.event_count > 1
        share = self._sum_over_tie(ties, risks.row_risk) / risks.set_risk[..., ties.rows]

        # `share` is T / R. The stand-in count of 2 and the floor under the share keep the formula
        # finite, even where its value is then discarded.
        count = xp.where(is_tied, ties.event_count, 2)
        u = count / xp.where(share > epsilon(share), share, epsilon(share))
        return self._on_all_rows(ties, xp.where(is_tied, formula(u, count), 0))

    def _tied_hazard(self, ties: _Ties, risks: _Risks) -> Array:
        """Return, for each tied event, the total weight of its tie divided by T."""
        tied_risk = _safe_divisor(self._sum_over_tie(ties, risks.row_risk))
        return self.event * self._on_all_rows(ties, ties.event_weight / tied_risk)

    def _tied_mean(self, ties: _Ties, risks: _Risks, v: Array) -> Array:
        """Return, for each tied event, the mean of v over its tie, weighted by w r."""

        def weighted_sum(values: Array | int) -> Array:
            return self._sum_over_tie(ties, risks.row_risk * values)

        return self._on_all_rows(ties, weighted_sum(v) / _safe_divisor(weighted_sum(1)))

    def _sum_over_tie(self, ties: _Ties, values: Array) -> Array:
        """Return, for each of `ties.rows`, the sum of w * values over the events at its time."""
        weighted = (self.weights * self.event * values).take(ties.rows, -1)
        return totals(weighted, ties.label)

    def _on_all_rows(self, ties: _Ties, values: Array) -> Array:
        """Return the values at `ties.rows`, and 0 in the other rows."""
        return scattered(values, ties.rows, len(self.order))


def _find_ties(label: Array, event: Array, event_weight: Array, event_count: Array) -> _Ties | None:
    """Return the rows that Efron's correction may apply to, or None if there are none."""
    if namespace(label) is np:
        rows = np.flatnonzero(event * event_count > 1)
        # `totals` needs labels that are no larger than the number of rows it is given.
        _, label = np.unique(label[rows], return_inverse=True)
    else:
        rows = np.arange(len(label))

    if len(rows) == 0:
        return None
    return _Ties(
        rows=rows, label=label, event_weight=event_weight[rows], event_count=event_count[rows]
    )


def _safe_divisor(risk: Array) -> Array:
    """Replace a total risk of about 0 by 1. That happens where all its rows have weight 0."""
    negligible = np.finfo(risk.dtype).tiny ** _NEGLIGIBLE_RISK_EXPONENT
    return namespace(risk).where(risk > negligible, risk, 1)
