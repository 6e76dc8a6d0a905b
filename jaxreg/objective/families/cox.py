"""Cox's partial likelihood for times that may be censored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import Array, epsilon, namespace
from jaxreg.linalg.segments import scattered, totals
from jaxreg.objective.families import efron
from jaxreg.objective.families.base import BaseFamily, InverseLink, Weights
from jaxreg.objective.families.risk_sums import Intervals, Nested, RiskSums
from jaxreg.parameters import documented

_ROUNDING = 1e-9  # as a share of a time
# With strata or late entry, the fit calls put each row's stratum and entry before y's two columns.
FROM_THE_START = -1.0  # the entry of a row that has none


def _ranks_of_sorted(time: Array) -> Array:
    xp = namespace(time)
    least = _ROUNDING * xp.minimum(time, time[-1:] - time[:1])  # the span, for Unix times
    return (xp.diff(time, prepend=time[:1]) > least).cumsum()


def time_ranks(time: np.ndarray) -> np.ndarray:
    """Times that differ only by rounding, as differences of ages or dates do, are tied."""
    order = np.argsort(time)
    return np.asarray(_ranks_of_sorted(np.nan_to_num(time[order], posinf=0)))[np.argsort(order)]


def strata_and_entries(y: np.ndarray) -> np.ndarray:
    """As two rows. A y that has neither is one stratum, at risk from the start."""
    return y[:, :2].T if y.shape[1] > 2 else np.repeat([[0], [FROM_THE_START]], len(y), 1)


def periods(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's entry and time as ranks on one axis, along which the strata follow each other."""
    stratum, entry = strata_and_entries(y)
    late, before = entry != FROM_THE_START, np.zeros(len(y), int)
    ranks = 1 + time_ranks(np.r_[y[:, -2], entry[late]])
    before[late], time = ranks[len(y) :], ranks[: len(y)]
    before = np.minimum(before, time - (y[:, -1] == 1))  # rounding must not hide an event
    shift = stratum.astype(int) * (ranks.max(initial=0) + 1)
    return shift + before, shift + time


def _copies(weights: Array) -> Array:
    """How many observations each row is, for Efron's rule, when nobody has said.

    Whole weights count repeated rows. With any others each row is one observation, as in R, and
    so the scale of the weights does not matter.
    """
    xp = namespace(weights)
    whole = xp.round(weights)
    return xp.where((whole == weights).all(), whole, weights > 0)


@documented(ties="'efron' or 'breslow': how events at the same time share their risk set.")
@dataclass(frozen=True)
class Cox(BaseFamily):
    """Proportional hazards. y has two columns: the time, and 1 for an event or 0 if censored.

    There is no intercept, and the prediction is the relative risk exp(eta). A fitted model's
    is relative to the training means.
    """

    ties: str = "efron"
    couples_rows = True
    ratio_name = "hazard ratio"
    y_columns = ("time", "event")
    has_intercept = False
    is_survival = True
    prediction_name = "relative risk"

    def __post_init__(self) -> None:
        if self.ties not in ("efron", "breslow"):
            raise ValueError(f"ties must be 'efron' or 'breslow'; got {self.ties!r}.")

    @property
    def domain(self) -> str:
        return "a time of 0 or more, then an event of 0 or 1"

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (y < np.inf) & ((y == 0) | (y == 1) | np.array([True, False]))

    def before_rounding(self, y: np.ndarray) -> np.ndarray:
        """Only the order of the times matters, and rounding would tie Unix times."""
        ranks = time_ranks(y[:, 0])
        return np.c_[np.where(self.allows(y)[:, 0], ranks, y[:, 0]), y[:, 1]]

    def fitted_part(self, y: Array) -> Array:
        return namespace(y).where(self.allows(y[:, -2:]).all(1, keepdims=True), y[:, -1:], np.nan)

    @property
    def inverse_link(self) -> InverseLink:
        return "poisson"

    def mean(self, eta: Array) -> Array:
        return namespace(eta).exp(eta)

    def held_out_terms(self, train: Weights, test: Weights) -> list[tuple[int, Weights]]:
        """The held-out rows count for what they add to the loss of the training rows.

        Each is then compared with all who were at risk, however small the fold is. glmnet does
        the same (Verweij and van Houwelingen, 1993).
        """
        return [(1, train + test), (-1, train)]

    def informative_share(self, y_mean: float) -> float:
        """Only the events count. Their share is the mean of the last column of y."""
        return y_mean

    def lack_of_fit(self, y_mean: np.ndarray) -> str:
        if (y_mean <= 0).any():
            return (
                "There are no events to learn from: every time is censored. The event must be 1 in "
                "some rows, and in some of each training fold."
            )
        return ""

    def for_rows(self, y: Array, weights: Array, copies: Array | None = None) -> "RiskSets":
        xp = namespace(y, weights)
        copies = _copies(weights) if copies is None else copies
        y = xp.where((weights > 0)[:, None] | xp.isfinite(y), y, 0)
        entry, time = periods(np.asarray(y)) if y.shape[1] > 2 else (None, y[:, 0])
        order = xp.argsort(time)
        time, event, weights = time[order], 1 * (y[order, -1] == 1), weights[order]
        time = _ranks_of_sorted(time) if entry is None else time
        first, last = (xp.searchsorted(time, time, side) for side in ("left", "right"))
        deaths = totals(weights * event, first)
        count = totals((copies[order] * event).astype(weights.dtype), first)
        tied = np.arange(len(time)) if xp is not np else np.flatnonzero(event * count > 1)
        return RiskSets(
            order=order,
            back=xp.argsort(order),
            sets=Nested(first=first, last=last - 1)
            if entry is None
            else Intervals.of(entry[order], *map(np.asarray, (time, weights > 0, event > 0))),
            weights=weights,
            event=event.astype(weights.dtype),
            ties=_Ties(
                rows=tied,
                label=first if xp is not np else np.unique(first[tied], return_inverse=True)[1],
                deaths=deaths[tied],
                number=count[tied],
            )
            if self.ties == "efron" and len(tied)
            else None,
        )


class _Ties(NamedTuple):
    """The sorted rows that Efron's correction may apply to."""

    rows: Array
    label: Array
    deaths: Array  # the weight of the events at each one's time
    number: Array  # and their number


class _Risks(NamedTuple):
    """For each sorted row."""

    sums: RiskSums
    at_risk: Array  # the weighted risk of all in the risk set at its time

    @property
    def own(self) -> Array:
        return self.sums.own


@dataclass(frozen=True, eq=False)
class RiskSets(BaseFamily):
    """`Cox` on given rows, which are held in order of time."""

    order: Array
    back: Array
    sets: Nested | Intervals
    weights: Array
    event: Array
    ties: _Ties | None

    couples_rows = True
    has_intercept = False
    is_survival = True

    def traceable(self) -> tuple[str, ...]:
        return tuple(vars(self))

    @property
    def name(self) -> str:
        return "cox"

    @property
    def inverse_link(self) -> InverseLink:
        return Cox().inverse_link

    @property
    def domain(self) -> str:
        return f"{Cox().domain}, with at least one event"

    def allows(self, y: Array) -> Array:
        return namespace(y).isfinite(y) & ((self.weights * self.event).sum() > 0)

    def _among_ties(self, ties: _Ties, values: Array) -> Array:
        return totals((self.weights * self.event * values).take(ties.rows, -1), ties.label)

    def _risks(self, eta: Array) -> _Risks:
        sums = self.sets.at(self._sorted(eta), self.weights, self.event)
        return _Risks(sums=sums, at_risk=_above_zero(sums.over_rows(np.ones((), eta.dtype))))

    def _efron(self, ties: _Ties, risks: _Risks, formula: Callable[[Array, Array], Array]) -> Array:
        """One of `efron`'s formulas, for each sorted row."""
        xp, real = namespace(risks.own), ties.number > 1
        share = self._among_ties(ties, risks.own) / risks.at_risk[..., ties.rows]
        count = xp.where(real, ties.number, 2)
        u = count / xp.where(share > epsilon(share), share, epsilon(share))
        return scattered(xp.where(real, formula(u, count), 0), ties.rows, len(self.order))

    def _tied_hazard(self, ties: _Ties, risks: _Risks) -> Array:
        """deaths / their risk, for each event that is tied."""
        hazard = ties.deaths / _above_zero(self._among_ties(ties, risks.own))
        return self.event * scattered(hazard, ties.rows, len(self.order))

    def _tied_mean(self, ties: _Ties, risks: _Risks, v: Array) -> Array:
        """That of v over the events that each is tied with, by their risks."""
        total, risk = (self._among_ties(ties, risks.own * each) for each in (v, 1))
        return scattered(total / _above_zero(risk), ties.rows, len(self.order))

    def _expected(self, risks: _Risks) -> Array:
        """The number of events that each row was expected to have."""
        if self.ties is None:
            return risks.sums.over_events(1 / risks.at_risk)
        slope = self._efron(self.ties, risks, efron.slope)
        expected = risks.sums.over_events((1 + slope) / risks.at_risk)
        return expected - risks.own * slope * self._tied_hazard(self.ties, risks)

    def _loss(self, risks: _Risks) -> Array:
        tied = 0 if self.ties is None else self._efron(self.ties, risks, efron.correction)
        return self.event * (namespace(risks.own).log(risks.at_risk) + tied - risks.sums.eta)

    def _sorted(self, values: Array) -> Array:
        return values[..., 0].take(self.order, -1)

    def _unsorted(self, values: Array) -> Array:
        return values.take(self.back, -1)[..., None]

    def loss(self, eta: Array, y: Array) -> Array:
        return self._unsorted(self._loss(self._risks(eta)))

    def gradient(self, eta: Array, y: Array) -> Array:
        return self._unsorted(self._expected(self._risks(eta)) - self.event)

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        risks = self._risks(eta)
        return self._unsorted(self._loss(risks)), self._unsorted(self._expected(risks) - self.event)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        """A bound from above, since the risk sets only take curvature away."""
        return self._unsorted(self._expected(self._risks(eta)).clip(0))

    def hvp(self, eta: Array, y: Array, change: Array) -> Array:
        return self.hessian_operator(eta, y)(change)

    def hessian_operator(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        risks, ties = self._risks(eta), self.ties
        expected, (sums, at_risk) = self._expected(risks), risks
        if ties is not None:
            slope, bend = (self._efron(ties, risks, f) for f in (efron.slope, efron.curvature))
            hazard = risks.own * self._tied_hazard(ties, risks)

        def times(change: Array) -> Array:
            v = self._sorted(change)
            mean = sums.over_rows(v) / at_risk  # of v over each risk set
            if ties is None:
                return self._unsorted(expected * v - sums.over_events(mean / at_risk))
            tied_mean = self._tied_mean(ties, risks, v)
            turn = bend * (mean - tied_mean)
            fall = sums.over_events(((1 + slope) * mean - turn) / at_risk)
            return self._unsorted(expected * v - fall - hazard * (turn - slope * tied_mean))

        return times

    def row_scores(self, eta: np.ndarray, y: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The score residuals of Lin and Wei (1989), with the sign of the loss."""
        risks, v, ties = self._risks(eta), self._sorted(change), self.ties
        mean = risks.sums.over_rows(v) / risks.at_risk
        if ties is not None:
            slope = self._efron(ties, risks, efron.slope)
            mean += slope * (mean - self._tied_mean(ties, risks, v))
        scores = self.hvp(eta, y, change) - self._unsorted(self.event * (v - mean))
        return np.asarray(scores[..., 0])

    def log_hazards(self, eta: np.ndarray) -> np.ndarray:
        """Each event's part in the baseline hazard, by the rule for ties, and -inf elsewhere."""
        risks = self._risks(eta)
        slope = 0 if self.ties is None else self._efron(self.ties, risks, efron.slope)
        share = self.weights * self.event * (1 + slope) / risks.at_risk
        return np.asarray(self._unsorted(np.log(share) + risks.sums.eta) - eta)[:, 0]


def _above_zero(risk: Array) -> Array:
    """The rows at risk may all have weight 0."""
    return namespace(risk).where(risk > np.finfo(risk.dtype).tiny ** 0.9, risk, 1)
