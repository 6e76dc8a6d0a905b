"""The standard errors that a call asks for: whether they have a meaning, and of which kind.

They are always those of the unpenalized fit. A penalty biases an estimate by an amount that its
spread does not show, so an interval around it would miss the true coefficient.

The formulas are in `inference/covariance.py`. This module gives them the rows, and chooses among
them by the family, the weights and the groups. Each figure has a first axis of targets.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.data import inputs, placement
from jaxreg.data.dataset import Dataset
from jaxreg.data.groups import Groups
from jaxreg.data.weighting import require_kind
from jaxreg.design.block import Block
from jaxreg.inference import undecided
from jaxreg.inference.covariance import Covariance, Uncertainty
from jaxreg.inference.information import Passes
from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.model.assessment import Assessment
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression
from jaxreg.tables.text import listing
from jaxreg.wording import option
from jaxreg.workflows import family_parameter
from jaxreg.workflows.assessment import likelihood
from jaxreg.workflows.spec import Spec, without_penalty

# The values of `covariance=`, and how `summary()` names them.
KINDS = {"model": "model-based", "sandwich": "sandwich (HC3)", "hc0": "sandwich (HC0)"}
# After these statuses the fit is at a minimum, in some directions at least.
_AT_A_MINIMUM = (Status.CONVERGED, Status.ILL_POSED, SEPARABLE)
# The jackknife's conjugate gradients hold about this many arrays with a row for each group.
_ARRAYS_FOR_GROUPS = 10


def refusal_for_gaps(data: Dataset) -> str:
    """Return why a table with missing values has no standard errors, or "" if it has no gaps."""
    schema = data.encoding.schema
    names = [] if schema is None else [column.name for column in schema.columns if column.missing]
    if not names:
        return ""
    return (
        f"The column(s) {listing(names, 8)} have gaps (missing values). Standard errors would "
        "treat the filled-in values as observed, and could show effects that are not there. Fit "
        "the complete rows, as from dropna(), or drop those columns. If a missing category is a "
        "real level, give it a label."
    )


def has_spare_rows(data: Dataset, spec: Spec) -> bool:
    """Whether an unpenalized fit has more observations than unknowns."""
    data, spec = without_penalty(data, spec)
    unknowns = np.count_nonzero(spec.regression(data, unpenalized=True).scaling.live)
    return bool(
        unknowns < require_kind(data.weighting).observations and unknowns <= data.moments.n_rows
    )


class Errors(NamedTuple):
    """The standard errors that were asked for."""

    kind: str  # A key of KINDS.
    groups: Groups | None  # The clusters of a sandwich.

    @classmethod
    def asked(cls, covariance: str | None, data: Dataset, spec: Spec) -> "Errors | None":
        """Return the request, or refuse one that would mislead, before any fit is made."""
        if covariance is None:
            return None
        errors = cls(covariance, data.groups)
        errors._check_kind(spec.family)
        refusal = refusal_for_gaps(data)
        if refusal:
            raise ValueError(refusal)
        errors._check_size(data)
        if data.source.resident is not None:  # A stream's weights are known only after a pass.
            require_kind(data.weighting)
        return errors

    def _check_kind(self, family: BaseFamily) -> None:
        sandwich = option("covariance", "sandwich")
        if self.kind not in list(KINDS):
            raise ValueError(
                f"{option('covariance')} must be 'model', 'sandwich' or 'hc0'; got {self.kind!r}. "
                "'sandwich' is HC3."
            )
        if self.kind == "model" and self.groups is not None:
            raise ValueError(f"{option('covariance', 'model')} ignores groups. Use {sandwich}.")
        if self.kind == "model" and not family.has_likelihood:
            raise ValueError(f"The {family.name} loss is no model of y. Use {sandwich}.")

    def _check_size(self, data: Dataset) -> None:
        """Refuse a covariance that would not fit in memory, or take too long to invert."""
        size = data.plan.shape.coefficients
        if size > SQUARE_LIMIT:
            raise ValueError(
                f"A covariance serves up to {SQUARE_LIMIT:,} coefficients; this model has "
                f"{size:,}. Drop columns, or merge rare categories."
            )
        inputs.check_room(
            (data.targets, size, size), itemsize=8, way_out="Fit fewer targets at a time."
        )
        if self.groups is not None:
            way_out = "Use larger groups, or fewer columns."
            inputs.check_room(
                (self.groups.size, size), itemsize=8, copies=_ARRAYS_FOR_GROUPS, way_out=way_out
            )

    def of_fit(self, data: Dataset, spec: Spec, fits: Fits, lams: np.ndarray) -> Assessment:
        """Return the errors that go with a fit at these lams. A penalized model is refitted."""
        if not (lams.any() or spec.penalty.traits.bounded):
            return self._of_unpenalized(data, spec, fits)
        if not has_spare_rows(data, spec):
            size = data.plan.shape.coefficients
            return Assessment(
                covariance=np.full((data.targets, size, size), np.nan),
                errors="none. The penalty biases the estimate, and there are too few rows for a "
                "fit without it",
            )

        data, spec = without_penalty(data, spec)
        if spec.estimates_at_each_lam:
            spec, fits = family_parameter.alternate(data, spec, 0.0)
        else:
            fits = spec.optima(data, np.zeros((1, 1)))
        assessment = self._of_unpenalized(data, spec, fits)
        variances = np.diagonal(np.asarray(assessment.covariance), axis1=1, axis2=2)
        theta = fits.theta[0].reshape(data.targets, -1)
        return assessment.replace(unpenalized=np.where(np.isnan(variances), np.nan, theta))

    def _of_unpenalized(self, data: Dataset, spec: Spec, fits: Fits) -> Assessment:
        """Return the errors of fits that have no penalty and no bounds."""
        family = spec.family
        weighting = require_kind(data.weighting)
        # No model of y says how the rows were sampled, so sampling weights need a sandwich.
        if self.kind == "model" and weighting.kind == "sampling":
            return self._replace(kind="sandwich")._of_unpenalized(data, spec, fits)

        by_target, df = self._by_target(data, spec, fits)
        covariance = np.array([uncertainty.matrix for uncertainty in by_target])
        if family.has_scale or self.kind != "model":
            _check_residual_df(data, df)
        scale = None
        if self.kind == "model" and family.has_scale:
            scale = likelihood.scale(data, likelihood.misfit(data, family, fits.theta[0]), df)
            covariance *= scale[:, None, None]

        # The scale is the variance of a new y only for least squares on rows of one variance.
        rows_are_alike = weighting.repeats_rows or weighting.sums.are_all_one
        dof = self._student_dof(data, df)
        assessment = Assessment(
            covariance=covariance,
            dof=dof,
            scale=scale if family.quadratic and rows_are_alike else None,
            errors=self._describe(data, dof),
        )
        return _with_undecided(assessment, data, fits, by_target)

    def _by_target(
        self, data: Dataset, spec: Spec, fits: Fits
    ) -> tuple[list[Uncertainty], np.ndarray]:
        """Return each target's covariance before any scale, and the rank of its Hessian."""
        regression = spec.regression(data, unpenalized=True)
        scaled = np.asarray(regression.scaling.to_scaled(fits.theta[0])).reshape(data.targets, -1)
        passes = Passes(partial(self._blocks, data, regression), data.sum_over_processes)
        # An estimated parameter is one more unknown, unless it is at the edge of its range.
        y_mean = float(data.moments.mean[-1])
        with_parameter = spec.estimates_at_each_lam
        with_parameter &= not spec.family.parameter_is_at_limit(y_mean)

        by_target = []
        ranks = []
        for target, (theta, code) in enumerate(zip(scaled, fits.code[0], strict=True)):
            covariance = Covariance(
                regression,
                target,
                theta,
                passes,
                with_parameter=with_parameter,
                separable=code == SEPARABLE,
            )
            uncertainty = self._of_this_kind(data, covariance)
            if code not in _AT_A_MINIMUM:
                uncertainty = uncertainty._replace(matrix=uncertainty.matrix * np.nan)
            by_target.append(uncertainty)
            ranks.append(covariance.curvature.rank)
        return by_target, np.array(ranks, float)

    def _of_this_kind(self, data: Dataset, covariance: Covariance) -> Uncertainty:
        if self.kind == "model":
            return covariance.from_model()
        groups = 0 if self.groups is None else self.groups.size
        rows_are_repeated = require_kind(data.weighting).repeats_rows and not groups
        return covariance.from_scores(groups, rows_are_repeated, jackknife=self.kind != "hc0")

    def _student_dof(self, data: Dataset, df: np.ndarray) -> np.ndarray | None:
        """Return the degrees of freedom of Student's t, or None for the normal distribution."""
        if self.kind == "hc0":
            return None
        if self.groups is not None:
            return np.full_like(df, self.groups.size - 1)
        if data.family.has_scale or not data.family.has_likelihood:
            return require_kind(data.weighting).observations - df
        return None

    def _describe(self, data: Dataset, dof: np.ndarray | None) -> str:
        text = KINDS[self.kind]
        if self.groups is not None:
            method = text if self.kind == "hc0" else "jackknife"
            text = f"{method}, clustered in {self.groups.size:,} groups"
        text += require_kind(data.weighting).describe()
        if dof is not None:
            text += f"; Student's t with {dof.min():,.6g} degrees of freedom"
        return text

    def _blocks(
        self, data: Dataset, regression: Regression, numbers_a_row: int
    ) -> Iterator[tuple[Block, np.ndarray | None]]:
        """Yield standardized blocks of rows, each with its rows' group numbers, or None."""
        if data.family.couples_rows:
            batches = data.batches()
        else:
            size = placement.block_rows(numbers_a_row, data.source)
            batches = placement.blocks(data.source, size)
        for batch in batches:
            block = placement.standardized_block(batch, data.family, regression.scaling)
            yield block, None if self.groups is None else self.groups.of(batch)


def _with_undecided(
    assessment: Assessment, data: Dataset, fits: Fits, by_target: list[Uncertainty]
) -> Assessment:
    """Give NaN errors to the coefficients that the data do not decide.

    A contrast of such coefficients may still be estimable. So the assessment also keeps one of the
    many solutions, its covariance, and the directions that `inference/undecided.py` describes.
    """
    assert assessment.covariance is not None

    def directions_of(columns: np.ndarray) -> np.ndarray:
        marked = np.tile(np.append(False, columns), data.family.n_outputs)
        return undecided.of_coefficients(marked)

    constant_in_risk_sets = directions_of(data.constant_in_risk_sets & (data.sd > 0))
    without_estimate = np.array(
        [np.r_[each.flat + constant_in_risk_sets, each.lost] for each in by_target]
    )
    # A column of zeros, such as an empty cell of an interaction, is held at 0 with no variance. It
    # spoils the contrasts that use it, and not the errors of the other coefficients.
    is_empty = (data.sd == 0) & (data.x_mean == 0)
    directions = without_estimate + np.tile(directions_of(is_empty), (2, 1))
    if not directions.any():
        return assessment

    has_no_estimate = np.asarray(without_estimate.any(1))
    is_blank = has_no_estimate[:, :, None] | has_no_estimate[:, None, :]
    return assessment.replace(
        covariance=np.where(is_blank, np.nan, assessment.covariance),
        solution=np.array(fits.theta[0], float).reshape(data.targets, -1),
        solution_covariance=assessment.covariance,
        undecided=directions,
        undecided_tolerance=np.full(data.targets, undecided.tolerance(data.eps)),
    )


def _check_residual_df(data: Dataset, df: np.ndarray) -> None:
    observations = require_kind(data.weighting).observations
    if observations * data.family.n_outputs <= df.max():
        raise ValueError(
            f"The fit uses {df.max():.4g} degrees of freedom for {observations:,.4g} observations, "
            "which leaves none to judge its errors by. Drop columns, or fit more rows."
        )
