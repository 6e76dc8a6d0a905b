"""`Resamples`: the refits that `resample` returns, and the summaries that are made from them.

`scheme.py` says which rows each draw held. `limits.py` has decided whether the intervals are
percentiles of the draws, come from the jackknife, or are refused.

A table has a row for each entry of theta, one target or class after another. So an array in the
shape of theta becomes a column by `.T.flatten()`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.model.assessment import Table, tail_probability, theta_table, wald_columns
from jaxreg.model.coefficients import Coefficients
from jaxreg.model.model import Model
from jaxreg.notices import warn
from jaxreg.objective.status import Status
from jaxreg.parameters import documented
from jaxreg.plots import fits as plots
from jaxreg.workflows.resampling.limits import PERCENTILES, Limits
from jaxreg.workflows.resampling.scheme import Scheme

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A permuted coefficient that falls short of the observed one by less than this share counts as
# equally large. Otherwise the solver's error would decide exact ties.
_TIE_TOLERANCE = 1e-6


@dataclass(eq=False, repr=False, kw_only=True)
class Resamples:
    """The result of `resample`: one refit for each random draw.

    `theta`, `intercept`, `coef` and `status` have the draws along their first axis. `model` is the
    fit to all the rows. Summaries use only the draws that converged.
    """

    theta: np.ndarray
    status: np.ndarray
    model: Model
    _scheme: Scheme
    # By name, the indices of each set of features that the penalty selects together.
    _units: dict[str, np.ndarray]
    # For each draw and feature, whether the feature is unpenalized and the draw made it constant.
    # Its 0 is then no estimate. Errors and percentiles skip it, and shares count it as selected.
    _unidentified: np.ndarray
    # It holds the jackknife's `errors`, or the text of a `refusal`, or neither for percentiles.
    _limits: Limits = PERCENTILES

    @property
    def method(self) -> str:
        """How the draws were made: "bootstrap", "subsample" or "permute"."""
        return self._scheme.method

    @property
    def intercept(self) -> np.ndarray:
        return self.theta[:, 0]

    @property
    def coef(self) -> np.ndarray:
        return self.theta[:, 1:]

    @property
    def feature_names(self) -> list[str]:
        return self.model.feature_names

    @property
    def failed(self) -> int:
        """The number of draws that did not converge."""
        return int(np.count_nonzero(self.status))

    @property
    def selected(self) -> np.ndarray:
        """For each feature, the share of the draws that use it for any class or target."""
        theta = self._converged_theta
        by_output = theta.reshape(*theta.shape[:2], -1)
        is_used = by_output[:, 1:].any(2)
        return is_used.mean(0)

    @property
    def p(self) -> np.ndarray | None:
        """The p-values of a permutation test, or None for the other methods.

        Each is the chance of a coefficient at least as large in size, were y unrelated to X.
        """
        if self.method != "permute":
            return None
        permuted = abs(self._converged_theta[:, 1:])
        as_large = permuted >= abs(self.model.coef) * (1 - _TIE_TOLERANCE)
        # The data as observed count as one more permutation, so no p-value is 0.
        return (1 + as_large.sum(0)) / (1 + len(permuted))

    @documented()
    def interval(self, level: float = 0.95) -> np.ndarray:
        """Return confidence limits for the coefficients, as an array of [lower, upper].

        They are percentiles of the draws where those are reliable. If a penalty biases a bootstrap,
        if there are few rows or groups, or if some draws failed, they are the jackknife's limits
        for the unpenalized fit. A level of a category then has the limits of its difference from
        the base level, as in `table`. Where neither kind is valid, a ValueError says why.

        After a permutation test, the limits hold the coefficients that chance alone gives.
        """
        if self._limits.refusal:
            raise ValueError(self._limits.refusal)
        if self._limits.errors is None:
            return self._percentiles(level)[:, 1:]

        columns = self._error_columns(level)
        transposed_shape = self.model.theta.T.shape
        lower = columns["lower"].reshape(transposed_shape).T
        upper = columns["upper"].reshape(transposed_shape).T
        return np.array([lower[1:], upper[1:]])

    @documented(draw="The index of the draw, as in `coef[draw]`.")
    def rows(self, draw: int) -> np.ndarray:
        """Return the indices of the rows in one draw, each as often as it was drawn.

        After a permutation test, they are the order in which y was taken. Rows of weight 0 are in
        no draw.
        """
        if not -len(self) <= draw < len(self):
            raise IndexError(f"There is no draw {draw}; they go from 0 to {len(self) - 1}.")
        return self._scheme.rows(draw % len(self))

    @documented()
    def table(self, level: float = 0.95) -> Table:
        """Return a dict of columns for `pandas.DataFrame`, with the intercept in the first row.

        The columns are `name`, `coef` from the fit to all the rows, and `selected`, the share of
        the draws in which the coefficient is not 0. A permutation test adds `p`. The other methods
        add `se`, `lower` and `upper`. Under a penalty, those three describe the unpenalized
        estimate, which is in the column `unpenalized`. They are NaN where `interval` would refuse.

        Where the limits are the jackknife's, a category's rows hold contrasts with a base level, as
        in `Model.table`. `selected` still describes each level's own coefficient.
        """
        context = self.model._context
        theta = self.model.theta
        table = theta_table(context, theta)
        p = self.p

        if self.failed == len(self):
            selected = np.full(theta.shape, np.nan)
        else:
            selected = (self._converged_theta != 0).mean(0)
        table["selected"] = selected.T.flatten()

        if self._limits.errors is not None:
            coefficients = Coefficients(context, theta, self._limits.errors)
            return table | _without_tests(coefficients.table(level))
        if p is None:
            return table | self._error_columns(level)
        # The intercept is not tested.
        return table | {"p": np.insert(p, 0, np.nan, axis=0).T.flatten()}

    @documented(top="How many features to show. None shows them all.")
    def plot(
        self, ax: "Axes | None" = None, *, level: float = 0.95, top: int | None = 20
    ) -> "Axes":
        """Draw the most important features, and return the matplotlib axes.

        For subsamples, the plot shows how often each feature is selected. For the other methods it
        shows each standardized effect, coef x sd, with the range that holds `level` of the draws.
        """
        if self.method == "subsample":
            return plots.selection_shares(self._selection_shares(), top, ax)

        context = self.model._context
        theta = self.model.theta
        names = _row_labels(theta_table(context, theta))
        lower, upper = self._percentiles(level)
        # The intercept gets an sd of 0, since the plot leaves out effects of 0.
        sd = np.tile(np.append(0, context.sd), theta[0].size)
        effects = np.array([values.T.flatten() * sd for values in (lower, theta, upper)])

        draws = "permutations" if self.method == "permute" else "draws"
        return plots.effect_intervals(names, effects, f"{level:.0%} of {draws}", top, ax)

    def __len__(self) -> int:
        return len(self.status)

    def __repr__(self) -> str:
        return f"<Resamples: {self.method}, {len(self):,} draws, {self.failed:,} failed>"

    @property
    def _converged_theta(self) -> np.ndarray:
        """A copy of theta for the draws that converged, with NaN where there is no estimate."""
        if self.failed == len(self):
            raise ValueError("No draw has converged, so there is nothing to sum up. See .status.")
        converged = self.status == Status.CONVERGED
        theta = self.theta[converged]
        slopes = theta[:, 1:]
        slopes[self._unidentified[converged]] = np.nan
        return theta

    def _percentiles(self, level: float) -> np.ndarray:
        """Return the lower and the upper percentile of theta, stacked on the first axis."""
        # `nanquantile` is much slower, so it is used only where it is needed.
        quantile = np.nanquantile if self._unidentified.any() else np.quantile
        theta = self._converged_theta
        # Weibull's rule puts the k-th of B draws at k / (B + 1), as is usual for the bootstrap.
        return quantile(
            theta, [tail_probability(level), 1 - tail_probability(level)], axis=0, method="weibull"
        )

    def _error_columns(self, level: float) -> Table:
        """Return the columns se, lower and upper, from the source that `_limits` names."""
        coef = self.model.theta.T.flatten()
        if self._limits.refusal:
            warn(f"se, lower and upper are NaN. {self._limits.refusal}", UserWarning)
            return {name: coef * np.nan for name in ("se", "lower", "upper")}
        if self._limits.errors is not None:
            return _without_tests(wald_columns(coef, self._limits.errors, level))

        theta = self._converged_theta
        lower, upper = self._percentiles(level)
        se = np.nanstd(theta, 0, ddof=1) if len(theta) > 1 else lower * np.nan
        return {"se": se.T.flatten(), "lower": lower.T.flatten(), "upper": upper.T.flatten()}

    def _selection_shares(self) -> dict[str, float]:
        """Return, by name, the share of the draws that use each of the sets in `_units`."""
        slopes = self._converged_theta[:, 1:]
        shares = {}
        for name, features in self._units.items():
            is_used = slopes[:, features].reshape(len(slopes), -1).any(1)
            shares[name] = float(is_used.mean())
        return shares


def _without_tests(table: Table) -> Table:
    """Return the table without Wald's z and p. Here a column `p` is a permutation test's."""
    return {name: values for name, values in table.items() if name not in ("z", "p")}


def _row_labels(table: Table) -> list[str]:
    """Return a label for each row of a table, such as "age" or "age (class B)"."""
    labels = list(table["name"])
    for kind in ("class", "target"):
        if kind in table:
            pairs = zip(labels, table[kind], strict=True)
            labels = [f"{label} ({kind} {output})" for label, output in pairs]
    return labels
