"""`Spec`: the model to be fitted, apart from the rows and from lam.

A spec and a `Dataset` together make a `Regression`, which the solvers in `paths/` take. One spec
serves all the rows and each fold or draw of them.

The lams of these methods have the shape (count, 1 or targets), where 1 means that all the targets
share each lam. theta has the shape (count, targets or classes, n + 1), with the intercept first.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.inference.freedom import degrees_of_freedom
from jaxreg.inference.separation import separating_columns
from jaxreg.model.summary import penalty_in_words
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.base import Estimation
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm
from jaxreg.objective.penalties.elastic import unbounded
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.objective.status import Tolerances
from jaxreg.paths.fits import Fits
from jaxreg.paths.optimum import optimum
from jaxreg.paths.plan import make_plan
from jaxreg.paths.regression import Regression
from jaxreg.workflows import statuses

# A fit that is only scored may stop at a tolerance this many times looser. The last step of
# Newton's method then removes most of the error that is left.
_SCORE_SLACK = 150.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Spec:
    """A family, a penalty on the n slopes, and how accurately to solve."""

    family: BaseFamily
    parameter_is_estimated: bool  # The user left the family's parameter to be estimated.
    given_penalty: BasePenalty
    penalty: PenaltyTerm  # `given_penalty` on these features, before any standardizing.
    excluded: np.ndarray  # For each feature, whether an infinite factor holds it at 0.
    lam_groups: Grouping | None  # The groups of features, if each is to have a lam of its own.
    standardize: bool | None  # None scales the features that are not indicators.
    tol: float | None
    max_steps: int | None
    scored_only: bool = False  # The fits give a held-out score, and are not returned.

    @property
    def estimates_at_each_lam(self) -> bool:
        """Whether the family's parameter is estimated together with the coefficients."""
        return self.parameter_is_estimated and self.family.estimation is Estimation.AT_EACH_LAM

    @property
    def estimates_once(self) -> bool:
        """Whether the family's parameter comes from a pilot fit, and is the same at every lam."""
        return self.parameter_is_estimated and self.family.estimation is Estimation.ONCE

    def with_family(self, family: BaseFamily) -> Self:
        return replace(self, family=family)

    def with_parameter(self, value: float) -> Self:
        return self.with_family(self.family.with_parameter(value))

    def for_scoring(self) -> Self:
        """Return the spec for a fold, whose fits need fewer digits."""
        return replace(self, scored_only=True)

    # From the spec and the rows to the solvers' problem.

    def standardized(self, data: Dataset) -> np.ndarray:
        """Return for each feature whether it is penalized as if it had unit sd."""
        if self.standardize is None:
            return ~data.indicators
        return np.full(data.features, self.standardize)

    def tolerances(self, data: Dataset, path: bool) -> Tolerances:
        return Tolerances.of(data.encoding.dtype, path, self.tol, self.max_steps)

    def slack(self, data: Dataset) -> float:
        """Return what multiplies the tolerances. Those of float32 are already loose enough."""
        return _SCORE_SLACK if self.scored_only and data.encoding.dtype == np.float64 else 1.0

    def _held_at_zero(self, data: Dataset, unpenalized: bool) -> np.ndarray:
        """Return the numbers of the features whose coefficients stay at 0.

        Without a penalty on them, the levels of a category are collinear with the intercept. So
        one level of each such category is held, as are the features that are excluded.
        """
        held = self.excluded | data.constant_in_risk_sets
        schema = data.encoding.schema
        if schema is not None:
            is_free = unbounded(self.penalty) & (unpenalized | ~self.penalty.penalized)
            # An excluded level is the base already, so its category has none to spare.
            is_free = np.asarray(is_free & ~self.excluded)
            is_present = (data.sd > 0) & np.logical_not(data.constant_in_risk_sets)
            held[schema.redundant_features(is_free, is_present, data.intercept)] = True
        return np.flatnonzero(held)

    def _standardized_penalty(self, data: Dataset) -> PenaltyTerm:
        """Return the penalty on sd * theta, which is the same as standardizing the features."""
        if self.standardize is False:
            return self.penalty
        has_scale = data.sd > 0
        if not data.intercept:
            # A constant column then acts as the intercept, and its sd of 0 leaves it unpenalized.
            has_scale = has_scale | (data.x_mean != 0)
        is_scaled = self.standardized(data) & has_scale
        return self.penalty.reweighted(np.where(is_scaled, data.sd, 1))

    def regression(
        self, data: Dataset, path: bool = False, unpenalized: bool = False
    ) -> Regression:
        """Return the solvers' problem.

        `path` says that it will be solved at many lams, and `unpenalized` only at lam 0.
        """
        return Regression(
            design=lambda: data.design,
            explicit=data.explicit_rows,
            moments=data.moments,
            family=data.family_on_rows(self.family),
            penalty=self._standardized_penalty(data),
            intercept=data.intercept and self.family.has_intercept,
            held=self._held_at_zero(data, unpenalized),
            eps=data.eps,
            tolerances=self.tolerances(data, path),
            slack=self.slack(data),
            plan=data.plan,
        )

    # Fitting.

    def optima(
        self,
        data: Dataset,
        lams: np.ndarray,
        path: bool = False,
        warm_start: np.ndarray | None = None,
        regression: Regression | None = None,
    ) -> Fits:
        """Return the fit at each lam. Nothing is said of those that did not converge.

        A caller that goes on to use the `regression` passes it, and keeps what is computed on it.
        """
        data.check_room(len(lams))
        regression = regression or self.regression(data, path or len(lams) > 1)
        held_at_lam_0 = None if lams.all() else self._held_at_zero(data, unpenalized=True)
        return optimum(regression, lams, warm_start, held_at_lam_0)

    def report(self, data: Dataset, fits: Fits, lams: np.ndarray, where: str = "") -> None:
        """Raise or warn for each fit that did not converge. `where` follows the lam in the text."""
        if not fits.code.any():
            return
        regression = self.regression(data, unpenalized=not lams.all())
        separating = [data.encoding.names[j] for j in separating_columns(regression, fits, lams)]
        advice = self.penalty.traits.advice
        statuses.report(fits, lams, data.encoding.dtype, where, separating, advice)

    def solve(self, data: Dataset, lams: np.ndarray, path: bool = False, where: str = "") -> Fits:
        """Return the fit at each lam, after a report of those that did not converge."""
        fits = self.optima(data, lams, path)
        self.report(data, fits, lams, where)
        return fits

    # `banded.spec.BandedSpec` answers these in its own way.

    @property
    def differs_by_target(self) -> bool:
        """Whether the targets have different penalties, which `penalty` then cannot hold."""
        return False

    @property
    def group_names(self) -> list[str] | None:
        """The names of the groups of features that have been given a lam each."""
        return None

    @property
    def penalty_in_words(self) -> str:
        return penalty_in_words(self.penalty)

    def for_targets(self, part: slice) -> Self:
        """Return the spec that goes with `Dataset.for_targets`."""
        return self

    def lam_of_model(self, lam: np.ndarray) -> float | np.ndarray:
        """Return what `Model.lam` shows for a fit at a lam of shape (1,) or (1, targets)."""
        return float(lam[0]) if lam.ndim == 1 else lam[0].copy()

    def degrees_of_freedom(
        self,
        regression: Regression,
        theta: np.ndarray,
        lams: np.ndarray,
        unique: bool,
        insist: bool,
    ) -> np.ndarray | None:
        """Return `inference.freedom.degrees_of_freedom` for one fit, with a lam for each target."""
        return degrees_of_freedom(regression, theta, lams, None, unique=unique, insist=insist)


def without_penalty(data: Dataset, spec: Spec) -> tuple[Dataset, Spec]:
    """Return the same model with no bounds and a plain ridge, to be fitted at lam 0."""
    ridge = PenaltyTerm(l2=np.ones(data.features))
    plain = Spec(
        family=spec.family,
        parameter_is_estimated=spec.parameter_is_estimated,
        given_penalty=spec.given_penalty,
        penalty=ridge,
        excluded=spec.excluded,
        lam_groups=None,
        standardize=spec.standardize,
        tol=spec.tol,
        max_steps=spec.max_steps,
    )
    # The moments are shared, so the new plan can use X'X only if the old one did.
    plan = replace(make_plan(data.plan.shape.under(ridge)), gram=data.plan.gram)
    return data.with_shortcuts(plan), plain
