"""Many fits of one X, each with its own row weights, as one batch. Folds and draws are such fits.

They share the columns of the fit to all the rows. Each has its own scale for them, in which they
all have the same penalty. One that ends with a code other than 0 is to be fitted on its own.

On small tables they share Python's time, and on tall ones each pass and one Hessian.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.protocol import Design
from jaxreg.linalg.arrays import Array, absolute, any_in_row, dot
from jaxreg.linalg.dense import inverse_root
from jaxreg.linalg.products import matmul
from jaxreg.linalg.segments import scattered
from jaxreg.newton.losses import RowLoss
from jaxreg.newton.methods import factored
from jaxreg.newton.optima import final_code
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared
from jaxreg.newton.state import Point
from jaxreg.paths import ties
from jaxreg.paths.driver import solve_path
from jaxreg.paths.fits import Fits
from jaxreg.paths.optimum import restored_in_place
from jaxreg.paths.regression import Regression
from jaxreg.paths.solver import Solver

_MOST_COEFFICIENTS, _MOST_SPARSE = 1024, 256
_ROWS_A_COLUMN = 3  # with fewer, the fits' Hessians differ too much to borrow one
_MOST_STEPS = 40  # a fit that needs more is quicker on its own
_BORROWED = 0.1  # a step from the full fit's Hessian may be only this share of the error
_FAR = 3  # a row whose eta has moved further may have kept less than that share of its curvature
_TIED = 1e-5  # a coefficient whose critical lam is within this share of lam could as well be in use
# A probe has about 1 in each direction. Conjugate gradients get so many steps to leave so little.
_PROBE_STEPS, _PROBE_LEFT, _PROBE_JITTER = 40, 1e-3, 1e-8


def _column_sums(block: Block) -> tuple[Array, ...]:
    w = block.weights
    return w.sum(0), block.X.rmatvec(w), block.X.gram_diagonal(w)


def _far_weight(block: Block, moves: Array, fits: Array) -> tuple[Array]:
    far = absolute(block.X.matvec(moves)) > _FAR
    return ((block.weights[:, fits] * far).sum(0),)


def _gram_products(block: Block, v: Array) -> tuple[Array]:
    return (block.X.rmatvec(block.weights * block.X.matvec(v)),)


class _Weighted(NamedTuple):
    """The rows under each fit's weights. The arrays have a row for each fit."""

    rows: Design
    scale: np.ndarray  # of each column, or 0 if that is constant
    total: np.ndarray  # of the weights
    unsure: Array  # whether a column that seems constant may not be


class Reweighted:
    """At falling lams. A column is `standardized` if its penalty follows its sd in a fit's rows."""

    def __init__(self, regression: Regression, standardized: np.ndarray, lams: np.ndarray) -> None:
        self.regression, self.standardized, self.lams = regression, standardized & lams.all(), lams
        self.setting = regression.setting(np.ones(2), from_rows=True)

    @cached_property
    def problem(self) -> ScaledProblem:
        whole = self.regression.scaled(from_rows=True)
        return whole.restricted(self.regression.free_entries(self.lams))

    @property
    def can_serve(self) -> bool:
        """Bounds would differ between the fits' scales. So would the centres, with no intercept."""
        regression = self.regression
        traits, family = regression.penalty.traits, regression.family
        plain = traits.convex and not (traits.bounded or traits.known_by_prox)
        plain &= not (family.needs_damping or family.couples_rows) and regression.targets == 1
        at_hand = regression.plan.place != "mesh" and not regression.plan.streamed
        centred = regression.intercept or not self.standardized.any()
        most = _MOST_SPARSE if self.setting.sparse else _MOST_COEFFICIENTS
        small = regression.plan.shape.coefficients <= most and regression.scaling.live.any()
        if not (plain and at_hand and centred and small):
            return False
        tall = self.setting.rows > _ROWS_A_COLUMN * self.problem.width
        return tall or self.setting.has_own_hessians(self.problem)

    def fits(
        self, factors: np.ndarray, slack: np.ndarray, full: np.ndarray | None = None
    ) -> list[Fits]:
        """For each row of `factors`, which multiplies the weights. They may start at `full`."""
        regression, classes = self.regression, self.problem.loss.classes
        rows, own, total, unsure = self._weighted(factors)
        scale = np.tile(own, classes)[:, self.problem.entries]
        problem = self._batch(factors / total[:, None], scale, slack)
        lams = self.lams[:, None] / (total * regression.moments.weight)

        start = None if full is None else np.asarray(regression.scaling.to_scaled(full))
        warm_start = None if start is None else start.reshape(1, -1)[:, problem.entries]
        solver = None
        if warm_start is not None and not self.setting.has_own_hessians(problem):
            problem = replace(problem, slack=_BORROWED * problem.slack)
            solver = self._borrowing(warm_start)
        found = solve_path(problem, self.setting, lams, warm_start, solver)
        theta = np.asarray(scattered(found.theta * scale, problem.entries, classes * problem.width))

        in_play = self._in_play(problem.at(lams[-1]), found.theta)
        lost = self._have_lost_a_direction(rows, total, (own > 0) & in_play, lams.min())
        if start is not None and solver is not None and not regression.family.quadratic:
            lost |= self._have_moved_far(rows, theta[0], start)
        code = np.asarray(final_code(found.code, found.singular | lost | unsure))
        theta = restored_in_place(regression, theta.reshape(lams.size, classes, -1))
        theta = theta.reshape(*lams.shape, classes, -1)
        return [
            Fits(theta=theta[:, at], residual=found.residual[:, at], code=code[:, at])
            for at in range(len(factors))
        ]

    def _batch(self, factors: np.ndarray, scale: np.ndarray, slack: np.ndarray) -> ScaledProblem:
        """The problem with a fit for each row of the arguments."""
        loss, limits = cast(RowLoss, self.problem.loss), self.problem.tolerances
        loss = replace(
            loss,
            rows=cast(Design, loss.rows).for_fits(factors),
            response=loss.response._replace(weighting=np.arange(len(factors))),
            scale=scale,
        )
        limits = limits.with_steps(min(limits.max_steps, _MOST_STEPS))
        return replace(
            self.problem, loss=loss, live=scale > 0, slack=slack[:, None], tolerances=limits
        )

    def _weighted(self, factors: np.ndarray) -> _Weighted:
        regression, inv_scale = self.regression, self.regression.scaling.inv_scale
        rows = regression.scaled_design.for_fits(factors)
        total, first, second = rows.sum(_column_sums, outputs=len(factors))
        mean, square = first[:, 1:] / total[:, None], second[:, 1:] / total[:, None]
        variance = square - regression.intercept * mean**2
        whole = regression.moments.variance[: len(inv_scale) - 1] * inv_scale[1:] ** 2
        varies = variance > regression.eps**0.5 * square
        scale = np.where(self.standardized & varies, whole / variance, 1) ** 0.5
        scale *= varies | regression.penalty.traits.moves_constant_columns
        # Without its wild cell, a column may vary by less than these sums can show.
        indicators = regression.moments.are_indicators(len(whole), regression.eps)
        hidden = ~varies & (whole > 0) & ~indicators
        return _Weighted(
            rows=rows,
            scale=np.c_[np.ones(len(total)), scale],
            total=np.asarray(total),
            unsure=any_in_row(hidden),
        )

    def _borrowing(self, full: Array) -> Solver:
        """With the full fit's Hessian. A new one would help only the fit that it is built at."""
        problem = self.problem.at(self.lams / self.regression.moments.weight)
        method = factored(problem, 1)._replace(price=np.inf, constant=False, accelerated=True)
        zero = 0 * problem.lam
        return Solver([method], Shared.of(problem, Point(full, zero, full, zero), method.build))

    def _in_play(self, problem: ScaledProblem, theta: Array) -> np.ndarray:
        """The columns that some fit uses, or nearly so. A kink holds the rest at any curvature."""
        used = problem.penalty.active(theta, problem.lam).any(0)
        if problem.penalty.traits.selects:
            # Where Hessians are cheap, a device finds them too, by the solver's own program.
            damping = 0 * problem.lam if self.setting.has_own_hessians(problem) else None
            gradient = problem.loss.evaluate(theta[-1], damping).gradient
            critical = problem.penalty.critical_lams(theta[-1], gradient)
            used |= critical > problem.lam * (1 - _TIED)
        return np.isin(np.arange(problem.width), problem.entries[used.any(0)] % problem.width)

    def _have_moved_far(self, rows: Design, theta: Array, full: Array) -> Array:
        """Whether the full fit's Hessian may be far too steep, as for rows that a fit separates."""
        moves = (theta - full.ravel()).reshape(-1, self.problem.width)
        fits = np.arange(len(theta)).repeat(len(moves) // len(theta))
        [weight] = rows.sum(_far_weight, moves, fits, outputs=len(moves))
        return any_in_row(weight.reshape(len(theta), -1) > 0)

    @cached_property
    def _gram(self) -> Array:
        return self.regression.squares.loss.hessian(np.zeros(self.problem.width))

    def _have_lost_a_direction(
        self, rows: Design, total: Array, free: np.ndarray, lam: float
    ) -> Array:
        """Whether columns are collinear in a fit's rows alone, as when it lacks a base level.

        A borrowed Hessian would not show that, and ties are for the single fit to decide.
        """
        used, ridge = np.flatnonzero(free.any(0)), lam * self.regression.scaled_penalty.l2
        whole = self._gram[np.ix_(used, used)] + np.diag(ridge[used])
        root = np.zeros((free.shape[1], len(used)))
        root[used] = inverse_root(whole + _PROBE_JITTER * np.eye(len(used)))

        def times(v: Array) -> Array:
            [product] = rows.sum(_gram_products, v, outputs=len(v))
            return free * (product / total[:, None] + ridge * v)

        def precondition(r: Array) -> Array:
            return free * matmul(matmul(r, root), root.T)

        probe = free * matmul(np.random.default_rng(0).normal(size=(len(free), len(used))), root.T)
        left = ties.unrecovered(times, precondition, probe, _PROBE_LEFT**2 / 100, _PROBE_STEPS)[
            :, used
        ]
        return ~(dot(left, matmul(left, whole)) <= _PROBE_LEFT**2)
