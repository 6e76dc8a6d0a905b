"""The standard errors that a call is asked for: whether they have a meaning, and of which kind.

They are always those of the unpenalized fit. A penalty biases an estimate by an amount that its
spread does not show, so an interval around it would miss the true coefficient.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.inference import undecided
from jaxreg.inference.covariance import Covariance, Passes, Uncertainty
from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression
from jaxreg.tables.text import listing
from jaxreg.wording import option
from jaxreg.workflows import dispersion
from jaxreg.workflows.assessment import likelihood
from jaxreg.workflows.data import cluster, inputs, placement
from jaxreg.workflows.data.groups import Groups
from jaxreg.workflows.data.weighting import known
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.assessment import Assessment

KINDS = {"model": "model-based", "sandwich": "sandwich (HC3)", "hc0": "sandwich (HC0)"}
_AT_A_MINIMUM = (Status.CONVERGED, Status.ILL_POSED, SEPARABLE)  # in some directions at least
_ARRAYS_FOR_GROUPS = 10  # that conjugate gradients hold, with a row for each group


def refusal_for_gaps(job: PreparedFit) -> str:
    """Empty if the table has none."""
    columns = [] if job.encoding.schema is None else job.encoding.schema.columns
    if not (gappy := [column.name for column in columns if column.missing]):
        return ""
    return (
        f"The column(s) {listing(gappy, 8)} have gaps. A filled gap is no data, and errors that "
        "take it for data find effects where there are none. Fit the complete rows, as from "
        "dropna(), or drop those columns. If a missing category is a level, give it a name."
    )


class Errors(NamedTuple):
    """What was asked for."""

    kind: str
    groups: Groups | None

    def check(self, job: PreparedFit) -> None:
        """Refuse what would mislead, before any time is spent on the fit."""
        size, sandwich = job.plan.shape.coefficients, option("covariance", "sandwich")
        if self.kind not in list(KINDS):
            raise ValueError(
                f"{option('covariance')} must be 'model', 'sandwich' or 'hc0'; got {self.kind!r}."
            )
        if self.kind == "model" and self.groups is not None:
            raise ValueError(f"{option('covariance', 'model')} ignores groups. Use {sandwich}.")
        if self.kind == "model" and not job.family.has_likelihood:
            raise ValueError(f"The {job.family.name} loss is no model of y. Use {sandwich}.")
        if refusal := refusal_for_gaps(job):
            raise ValueError(refusal)
        if size > SQUARE_LIMIT:
            raise ValueError(
                f"A covariance serves up to {SQUARE_LIMIT:,} coefficients; this model has "
                f"{size:,}. Drop columns, or merge rare categories."
            )
        inputs.check_room((job.targets, size, size), 8, way_out="Fit fewer targets at a time.")
        if self.groups is not None:
            way_out = "Use larger groups, or fewer columns."
            inputs.check_room((self.groups.size, size), 8, _ARRAYS_FOR_GROUPS, way_out)
        if job.source.resident is not None:
            known(job.weighting)

    def of_fit(self, job: PreparedFit, fits: Fits, lams: np.ndarray) -> Assessment:
        """For the job's fit at these lams. Each figure has a first axis of targets."""
        if not (lams.any() or job.penalty.traits.bounded):
            return self._unpenalized(job, fits)
        if not has_spare_rows(job):
            size = job.plan.shape.coefficients
            return Assessment(
                covariance=np.full((job.targets, size, size), np.nan),
                errors="none. The penalty biases the estimate, and there are too few rows for a "
                "fit without it",
            )
        free = job.without_penalty()
        if dispersion.was_estimated(job):
            free, fits = dispersion.by_turns(free, 0.0)
        else:
            fits = free.optima(np.zeros((1, 1)))
        found, theta = self._unpenalized(free, fits), fits.theta[0].reshape(job.targets, -1)
        no_estimate = np.isnan(np.diagonal(np.asarray(found.covariance), axis1=1, axis2=2))
        return found.replace(unpenalized=np.where(no_estimate, np.nan, theta))

    def _unpenalized(self, job: PreparedFit, fits: Fits) -> Assessment:
        weighting, regression = known(job.weighting), job.regression(unpenalized=True)
        # No model of y says how the rows were sampled.
        kind = "sandwich" if self.kind == "model" and weighting.kind == "sampling" else self.kind
        scaled = np.asarray(regression.scaling.to_scaled(fits.theta[0])).reshape(job.targets, -1)
        passes = Passes(partial(self._blocks, job, regression), partial(cluster.total, job.mesh))
        free = dispersion.was_estimated(job) and not dispersion.is_at_limit(job)
        groups = 0 if self.groups is None else self.groups.size
        by_target = []
        ranks = []
        for target, (theta, code) in enumerate(zip(scaled, fits.code[0], strict=True)):
            covariance = Covariance(
                regression, target, theta, passes, with_dispersion=free, separable=code == SEPARABLE
            )
            if kind == "model":
                own = covariance.from_model()
            else:
                repeated = weighting.repeats_rows and not groups
                own = covariance.from_scores(groups, repeated, jackknife=kind != "hc0")
            if code not in _AT_A_MINIMUM:
                own = own._replace(matrix=own.matrix * np.nan)
            by_target.append(own)
            ranks.append(covariance.curvature.rank)
        df = np.array(ranks, float)
        matrix = np.array([own.matrix for own in by_target])
        if job.family.has_scale or kind != "model":
            _check_spare_rows(job, df)
        scale = None
        if kind == "model" and job.family.has_scale:
            scale = likelihood.scale(job, likelihood.misfit(job, fits.theta[0]), df)
            matrix *= scale[:, None, None]
        dof = self._student(job, kind, df)
        alike = weighting.repeats_rows or weighting.sums.squares == weighting.sums.total
        found = Assessment(
            covariance=matrix,
            dof=dof,
            scale=scale if job.family.quadratic and alike else None,
            errors=self._describe(job, kind, dof),
        )
        return _with_undecided(found, job, fits, by_target)

    def _student(self, job: PreparedFit, kind: str, df: np.ndarray) -> np.ndarray | None:
        """The degrees of freedom of Student's t, or None for the normal distribution."""
        if kind == "hc0":
            return None
        if self.groups is not None:
            return np.full_like(df, self.groups.size - 1)
        estimates_scale = job.family.has_scale or not job.family.has_likelihood
        return known(job.weighting).observations - df if estimates_scale else None

    def _describe(self, job: PreparedFit, kind: str, dof: np.ndarray | None) -> str:
        if self.groups is None:
            text = KINDS[kind]
        else:
            method = KINDS[kind] if kind == "hc0" else "jackknife"
            text = f"{method}, clustered in {self.groups.size:,} groups"
        student = "" if dof is None else f"; Student's t with {dof.min():,.6g} degrees of freedom"
        return text + known(job.weighting).describe() + student

    def _blocks(
        self, job: PreparedFit, regression: Regression, numbers: int
    ) -> Iterator[tuple[Block, np.ndarray | None]]:
        rows, whole = placement.block_rows(numbers, job.source), job.family.couples_rows
        for batch in job.source.batches() if whole else placement.blocks(job.source, rows):
            block = placement.standardized_block(batch, job.family, regression.scaling)
            yield block, None if self.groups is None else self.groups.of(batch)


def _with_undecided(
    found: Assessment, job: PreparedFit, fits: Fits, by_target: list[Uncertainty]
) -> Assessment:
    """With NaN for the coefficients that have no estimate, and all that their contrasts need."""
    assert found.covariance is not None

    def of_columns(marked: np.ndarray) -> np.ndarray:
        return undecided.of_coefficients(np.tile(np.append(False, marked), job.family.n_outputs))

    never_compared = of_columns(job.never_compared & (job.sd > 0))
    spoiling = np.array([np.r_[own.flat + never_compared, own.lost] for own in by_target])
    # A column of zeros, such as an empty cell of an interaction, is held at 0 with no variance.
    is_empty = (job.sd == 0) & (np.asarray(job.moments.mean[: len(job.sd)]) == 0)
    mixtures = spoiling + np.tile(of_columns(is_empty), (2, 1))
    if not mixtures.any():
        return found
    no_estimate = np.asarray(spoiling.any(1))
    blank = no_estimate[:, :, None] | no_estimate[:, None, :]
    return found.replace(
        covariance=np.where(blank, np.nan, found.covariance),
        solution=np.array(fits.theta[0], float).reshape(job.targets, -1),
        solution_covariance=found.covariance,
        undecided=mixtures,
        undecided_tolerance=np.full(job.targets, undecided.tolerance(job.eps)),
    )


def has_spare_rows(job: PreparedFit) -> bool:
    """Whether an unpenalized fit has more observations than unknowns."""
    unknowns = np.count_nonzero(job.without_penalty().regression(unpenalized=True).scaling.live)
    return bool(unknowns < known(job.weighting).observations and unknowns <= job.moments.n_rows)


def _check_spare_rows(job: PreparedFit, df: np.ndarray) -> None:
    observations = known(job.weighting).observations
    if observations * job.family.n_outputs <= df.max():
        raise ValueError(
            f"The fit uses {df.max():.4g} degrees of freedom for {observations:,.4g} observations, "
            "which leaves none to judge its errors by. Drop columns, or fit more rows."
        )
