"""What `resample` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.model.assessment import Table, named_rows, tail, wald_columns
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

_TIE = 1e-6  # a permuted coefficient within this share of the observed one is as large


@dataclass(eq=False, repr=False, kw_only=True)
class Resamples:
    """Refits along the first axis. Only those that converged count in what is made of them."""

    theta: np.ndarray
    status: np.ndarray
    model: Model  # the fit to all the rows
    _scheme: Scheme
    _units: dict[str, np.ndarray]  # the features that are selected together, by name
    _unidentified: np.ndarray  # for each draw and feature, whether its 0 is no estimate
    _limits: Limits = PERCENTILES

    @property
    def method(self) -> str:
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
        return int(np.count_nonzero(self.status))

    @property
    def _sound(self) -> np.ndarray:
        """The draws that converged, with NaN for a coefficient that one could not estimate."""
        if self.failed == len(self):
            raise ValueError("No draw has converged, so there is nothing to sum up. See .status.")
        converged = self.status == Status.CONVERGED
        sound = self.theta[converged]
        sound[:, 1:][self._unidentified[converged]] = np.nan
        return sound

    @property
    def selected(self) -> np.ndarray:
        """The share of the draws in which each feature is in use, for any class or target."""
        sound = self._sound
        return sound.reshape(*sound.shape[:2], -1)[:, 1:].any(2).mean(0)

    @property
    def p(self) -> np.ndarray | None:
        """For a permutation test: the chance of a coefficient as large, were y unrelated to X."""
        if self.method != "permute":
            return None
        null = abs(self._sound[:, 1:])
        return (1 + (null >= abs(self.model.coef) * (1 - _TIE)).sum(0)) / (1 + len(null))

    def _percentiles(self, level: float) -> np.ndarray:
        quantile = np.nanquantile if self._unidentified.any() else np.quantile  # which is quicker
        return quantile(self._sound, [tail(level), 1 - tail(level)], axis=0, method="weibull")

    @documented()
    def interval(self, level: float = 0.95) -> np.ndarray:
        """A lower and an upper limit for each true coefficient, along the first axis.

        After a permutation they bound what chance alone gives.
        """
        if self._limits.refusal:
            raise ValueError(self._limits.refusal)
        if self._limits.errors is None:
            return self._percentiles(level)[:, 1:]
        columns, shape = self._errors(level), self.model.theta.T.shape
        return np.array([columns[side].reshape(shape).T[1:] for side in ("lower", "upper")])

    def _errors(self, level: float) -> Table:
        """The columns of `table` that say how sure each coefficient is."""
        coef = self.model.theta.T.flatten()
        if self._limits.refusal:
            warn(f"se, lower and upper are NaN. {self._limits.refusal}", UserWarning)
            return {name: coef * np.nan for name in ("se", "lower", "upper")}
        if self._limits.errors is not None:
            columns = wald_columns(coef, self._limits.errors, level)
            return {name: values for name, values in columns.items() if name not in ("z", "p")}
        sound, (lower, upper) = self._sound, self._percentiles(level)
        se = np.nanstd(sound, 0, ddof=1) if len(sound) > 1 else lower * np.nan
        return {"se": se.T.flatten(), "lower": lower.T.flatten(), "upper": upper.T.flatten()}

    @documented(draw="The draw's place in `coef`.")
    def rows(self, draw: int) -> np.ndarray:
        """The numbers of a draw's rows, with repeats. After a permutation, the order of y.

        Rows of weight 0 are in no draw.
        """
        if not -len(self) <= draw < len(self):
            raise IndexError(f"There is no draw {draw}; they go from 0 to {len(self) - 1}.")
        return self._scheme.rows(draw % len(self))

    @documented()
    def table(self, level: float = 0.95) -> Table:
        """Columns for `pandas.DataFrame`, with the intercept first.

        They are name, the full fit's coef, and selected; then p for a permutation test, and else
        se, lower and upper. Under a penalty these are of the column unpenalized.
        """
        table, p = named_rows(self.model._context, self.model.theta), self.p
        everywhere = np.full(self.model.theta.shape, np.nan)
        selected = everywhere if self.failed == len(self) else (self._sound != 0).mean(0)
        table["selected"] = selected.T.flatten()
        if self._limits.errors is not None:
            found = Coefficients(self.model._context, self.model.theta, self._limits.errors)
            return table | {k: v for k, v in found.table(level).items() if k not in ("z", "p")}
        if p is None:
            return table | self._errors(level)
        return table | {"p": np.insert(p, 0, np.nan, axis=0).T.flatten()}

    @documented(top="How many features to show. None shows them all.")
    def plot(
        self, ax: "Axes | None" = None, *, level: float = 0.95, top: int | None = 20
    ) -> "Axes":
        """Draw the leading features, and return the axes.

        Subsamples show how often each is selected. The others show its standardized effect,
        coef x sd, with the range that holds `level` of the draws.
        """
        context, theta = self.model._context, self.model.theta
        if self.method == "subsample":
            return plots.selection_shares(self._shares_to_draw(), top, ax)
        table, (lower, upper) = named_rows(context, theta), self._percentiles(level)
        names = [
            name
            + "".join(f" ({key} {table[key][at]})" for key in ("class", "target") if key in table)
            for at, name in enumerate(table["name"])
        ]
        sd = np.tile(np.append(0, context.sd), theta[0].size)  # 0 leaves out the intercept
        effects = np.array([a.T.flatten() * sd for a in (lower, theta, upper)])
        band = f"{level:.0%} of " + ("permutations" if self.method == "permute" else "draws")
        return plots.effect_intervals(names, effects, band, top, ax)

    def _shares_to_draw(self) -> dict[str, float]:
        sound = self._sound[:, 1:]
        return {
            name: float(sound[:, features].reshape(len(sound), -1).any(1).mean())
            for name, features in self._units.items()
        }

    def __len__(self) -> int:
        return len(self.status)

    def __repr__(self) -> str:
        return f"<Resamples: {self.method}, {len(self):,} draws, {self.failed:,} failed>"
