"""Many fits to one X, each with its own row weights, solved as one batch.

A fold of cross-validation gives its held-out rows a weight of 0, and a bootstrap draw weights each
row by how often it was drawn. As a batch, such fits share Python's overhead, which is most of the
time on a small table. On a larger table they share each pass over the rows. If they are given the
*full fit*, which is the fit to all the rows, they then *borrow* its Hessian too.

Every fit uses the full fit's standardized columns Z. But a fit that standardizes its features must
do so by their sds in its own rows. So each fit has a `scale` for each column, which gives the
column the sd that it has in all the rows. In those coordinates, all the fits have the same penalty.

A batch cannot do all that a single fit does about collinear columns and outliers. It only detects
when they may matter. The callers (`workflows/holdout/folds.py`, `workflows/resampling/`) must solve
alone any fit whose code is not CONVERGED.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.protocol import Design
from jaxreg.linalg.arrays import Array, absolute, any_in_row, dot, scattered
from jaxreg.linalg.dense import inverse_root
from jaxreg.linalg.products import matmul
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

# A batch works with a dense Hessian of all the coefficients, so their number is limited. Single
# fits to a sparse X are cheap, so its limit is lower. The exact values are tuning choices.
_MAX_COEFFICIENTS = 1024
_MAX_SPARSE_COEFFICIENTS = 256

# With no more rows for each column than this, the fits' Hessians differ too much to borrow one.
_MIN_ROWS_PER_COLUMN = 3

# A fit that needs more steps than this is quicker alone.
_MAX_STEPS = 40

# A step from a borrowed Hessian may be only this fraction of the true error. So the tolerance on
# the step is multiplied by it.
_BORROWED_STEP_FRACTION = 0.1

# A row's curvature can fall by a factor of e for each unit that its eta moves. So after a move of
# more than this, the row may have kept less than `_BORROWED_STEP_FRACTION` of its curvature.
_MAX_ETA_MOVE = 3

# A variance is a difference of two sums. It is trusted if it is above their size times eps to this
# power, so that it has kept half of its digits.
_MIN_VARIANCE_POWER = 0.5

# A coefficient whose critical lam is within this fraction of lam could as well be in the support.
_TIE_FRACTION = 1e-5

# The test for collinearity starts from a random probe with a length of about 1 in each direction.
# A fit passes if conjugate gradients recover all but this length of it, within this many steps.
_MAX_UNRECOVERED = 1e-3
_MAX_PROBE_STEPS = 40

# The goal of those conjugate gradients for their squared residual. A residual can understate the
# error, so they aim for a tenth of `_MAX_UNRECOVERED`.
_PROBE_GOAL = _MAX_UNRECOVERED**2 / 100

# This is added to the diagonal of their preconditioner, so that even a singular one has an inverse.
_PROBE_JITTER = 1e-8


# The next three functions sum over a block of rows, whose weights have shape (rows, fits).


def _column_sums(block: Block) -> tuple[Array, ...]:
    """Return each fit's total weight, and its weighted sums of each column and of its squares."""
    weights = block.weights
    return weights.sum(0), block.X.rmatvec(weights), block.X.gram_diagonal(weights)


def _weight_of_far_rows(block: Block, moves: Array, fit_of_move: Array) -> tuple[Array]:
    """Return, for each change in coefficients, the weight of the rows whose eta it moves far."""
    moved_far = absolute(block.X.matvec(moves)) > _MAX_ETA_MOVE
    return ((block.weights[:, fit_of_move] * moved_far).sum(0),)


def _gram_products(block: Block, v: Array) -> tuple[Array]:
    """Return Z'WZ v for each fit, with its own weights W and its own row of v."""
    return (block.X.rmatvec(block.weights * block.X.matvec(v)),)


class _Weightings(NamedTuple):
    """The rows under each fit's weights, and what those do to the columns."""

    rows: Design
    total: np.ndarray  # (fits,), each fit's total weight over that of the full fit
    scale: np.ndarray  # (fits, n + 1), multiplies each column, and is 0 if that is constant
    in_doubt: Array  # (fits, 1), whether a column that seems constant may not be


class Reweighted:
    """Solves a regression at falling `lams`, under many weightings of its rows at once.

    `standardized` marks the features whose penalty follows their sd in each fit's own rows. Check
    `is_applicable` before calling `fits`.
    """

    def __init__(self, regression: Regression, standardized: np.ndarray, lams: np.ndarray) -> None:
        self.regression = regression
        self.standardized = standardized & lams.all()  # At lam 0 the scales do not matter.
        self.lams = lams

        # This asks for the setting of several penalized fits. The lams' values are not used.
        self.setting = regression.setting(np.ones(2), from_rows=True)

    @cached_property
    def problem(self) -> ScaledProblem:
        """The full fit's problem. It reads the rows, since Z'Z holds for only one weighting."""
        whole = self.regression.scaled(from_rows=True)
        return whole.restricted(self.regression.fitted_entries(self.lams))

    @property
    def is_applicable(self) -> bool:
        """Whether a batch can solve this regression, and is likely to be quicker."""
        return self._model_allows_batch() and self._size_suits_batch()

    def _model_allows_batch(self) -> bool:
        """Return whether the fits can differ in their weights and their scales alone."""
        regression = self.regression
        traits = regression.penalty.traits
        family = regression.family

        # Bounds would differ between the fits' scales. So would the centres, with no intercept.
        if traits.bounded or (self.standardized.any() and not regression.intercept):
            return False

        simple_penalty = traits.convex and not traits.known_by_prox
        simple_loss = not (family.needs_damping or family.couples_rows)
        return simple_penalty and simple_loss and regression.targets == 1

    def _size_suits_batch(self) -> bool:
        """Return whether the rows are at hand, and the fits can afford or borrow a Hessian."""
        plan = self.regression.plan
        if plan.place == "mesh" or plan.streamed:
            return False

        limit = _MAX_SPARSE_COEFFICIENTS if self.setting.sparse else _MAX_COEFFICIENTS
        if plan.shape.coefficients > limit or not self.regression.scaling.live.any():
            return False

        can_borrow = self.setting.rows > _MIN_ROWS_PER_COLUMN * self.problem.width
        return can_borrow or self.setting.has_hessian_per_fit(self.problem)

    def fits(
        self, factors: np.ndarray, slack: np.ndarray, full: np.ndarray | None = None
    ) -> list[Fits]:
        """Return a path of fits for each row of `factors`, which multiplies the rows' weights.

        `factors` has shape (fits, m), and `slack` multiplies each fit's tolerance. If there is only
        one lam, `full` may give the full fit's theta, at which all the fits then start.
        """
        regression = self.regression
        classes = self.problem.loss.classes

        weightings = self._weightings(factors)
        entry_scale = np.tile(weightings.scale, classes)[:, self.problem.entries]
        problem = self._batch(factors / weightings.total[:, None], entry_scale, slack)
        lams = self.lams[:, None] / (weightings.total * regression.moments.weight)

        warm_start = None
        borrowing_solver = None
        if full is not None:
            scaled_full = np.asarray(regression.scaling.to_scaled(full))
            warm_start = scaled_full.reshape(1, -1)[:, problem.entries]
            if not self.setting.has_hessian_per_fit(problem):
                problem = replace(problem, slack=_BORROWED_STEP_FRACTION * problem.slack)
                borrowing_solver = self._solver_with_hessian_at(warm_start)

        solved = solve_path(problem, self.setting, lams, warm_start, borrowing_solver)
        all_entries = classes * problem.width
        theta = np.asarray(scattered(solved.theta * entry_scale, problem.entries, all_entries))

        # A fit that the batch cannot vouch for gets a code other than CONVERGED.
        in_use = self._columns_in_use(problem.at(lams[-1]), solved.theta)
        in_doubt = self._may_be_collinear(weightings, in_use, lams.min())
        if borrowing_solver is not None and not regression.family.quadratic:
            in_doubt |= self._have_moved_far(weightings.rows, theta[0], scaled_full)
        in_doubt = in_doubt | weightings.in_doubt
        code = np.asarray(final_code(solved.code, solved.singular | in_doubt))

        theta = restored_in_place(regression, theta.reshape(lams.size, classes, -1))
        theta = theta.reshape(*lams.shape, classes, -1)
        return [
            Fits(theta=theta[:, fit], residual=solved.residual[:, fit], code=code[:, fit])
            for fit in range(len(factors))
        ]

    # Setting up the batch.

    def _weightings(self, factors: np.ndarray) -> _Weightings:
        """Find each fit's total weight and column scales, in one pass over the rows."""
        regression = self.regression
        n = regression.penalty.size
        rows = regression.scaled_design.for_fits(factors)

        total, sums, sums_of_squares = rows.sum(_column_sums, outputs=len(factors))
        mean = sums[:, 1:] / total[:, None]
        mean_square = sums_of_squares[:, 1:] / total[:, None]

        # With no intercept, only a column of zeros counts as constant.
        variance = mean_square - mean**2 if regression.intercept else mean_square
        varies = variance > regression.eps**_MIN_VARIANCE_POWER * mean_square

        full_variance = regression.moments.variance[:n] * regression.scaling.inv_scale[1:] ** 2
        scale = np.where(self.standardized & varies, full_variance / variance, 1) ** 0.5
        is_fitted = varies | regression.penalty.traits.moves_constant_columns
        scale *= is_fitted

        # Without its outlier, a column may vary by less than these sums can show. A column of
        # zeros and ones cannot.
        indicators = regression.moments.are_indicators(n, regression.eps)
        may_vary_unseen = ~varies & (full_variance > 0) & ~indicators

        intercept_scale = np.ones(len(total))
        return _Weightings(
            rows=rows,
            total=np.asarray(total),
            scale=np.c_[intercept_scale, scale],
            in_doubt=any_in_row(may_vary_unseen),
        )

    def _batch(self, factors: np.ndarray, scale: np.ndarray, slack: np.ndarray) -> ScaledProblem:
        """Return the problem with a fit for each row of the arguments."""
        full_loss = cast(RowLoss, self.problem.loss)
        loss = replace(
            full_loss,
            rows=cast(Design, full_loss.rows).for_fits(factors),
            response=full_loss.response._replace(weighting=np.arange(len(factors))),
            scale=scale,
        )

        tolerances = self.problem.tolerances
        tolerances = tolerances.with_steps(min(tolerances.max_steps, _MAX_STEPS))
        return replace(
            self.problem, loss=loss, live=scale > 0, slack=slack[:, None], tolerances=tolerances
        )

    def _solver_with_hessian_at(self, full: Array) -> Solver:
        """Return a solver that borrows the full fit's Hessian, with Anderson acceleration."""
        problem = self.problem.at(self.lams / self.regression.moments.weight)

        # A new Hessian would help only the fit that it is built at, so its price is infinite.
        method = factored(problem, batch=1)._replace(price=np.inf, constant=False, accelerated=True)

        # Building a Hessian reads only theta and the damping. The rest are placeholders.
        zero = 0 * problem.lam
        point = Point(theta=full, cost=zero, gradient=full, damping=zero)
        return Solver([method], Shared.of(problem, point, method.build))

    # Finding the fits that must be solved alone.

    def _columns_in_use(self, problem: ScaledProblem, theta: Array) -> np.ndarray:
        """Mark the columns of Z that some fit uses, or nearly does. `problem` is at the last lam.

        A kink holds the others at 0, so it does not matter if those are collinear.
        """
        used = problem.penalty.active(theta, problem.lam).any(0)
        if problem.penalty.traits.selects:
            # Passing a damping asks for the Hessians too. Where they are cheap, that lets a device
            # reuse the program that it compiled for the solver.
            damping = 0 * problem.lam if self.setting.has_hessian_per_fit(problem) else None
            gradient = problem.loss.evaluate(theta[-1], damping).gradient
            critical = problem.penalty.critical_lams(theta[-1], gradient)
            used |= critical > problem.lam * (1 - _TIE_FRACTION)

        columns = problem.entries[used.any(0)] % problem.width
        return np.isin(np.arange(problem.width), columns)

    def _have_moved_far(self, rows: Design, theta: Array, full: Array) -> Array:
        """Mark the fits in which some row's eta is far from its value in the full fit.

        The borrowed Hessian may then have far too much curvature, as it has for rows that a fit
        separates. Its steps are then short, and give a false sign of convergence.
        """
        fit_count = len(theta)
        moves = (theta - full.ravel()).reshape(-1, self.problem.width)
        classes = len(moves) // fit_count
        fit_of_move = np.arange(fit_count).repeat(classes)

        [weight] = rows.sum(_weight_of_far_rows, moves, fit_of_move, outputs=len(moves))
        return any_in_row(weight.reshape(fit_count, -1) > 0)

    @cached_property
    def _full_gram(self) -> Array:
        """Z'Z under the full fit's weights."""
        return self.regression.squares.loss.hessian(np.zeros(self.problem.width))

    def _may_be_collinear(self, weightings: _Weightings, in_use: np.ndarray, lam: float) -> Array:
        """Mark the fits in whose rows alone the columns `in_use` may be collinear.

        That happens when a fold lacks the base level of a category. A borrowed Hessian would not
        show it. So this seeks a null direction of each fit's Z'Z + ridge by conjugate gradients,
        which are preconditioned by the same matrix of the full fit.
        """
        free = (weightings.scale > 0) & in_use
        fit_count, width = free.shape
        columns = np.flatnonzero(free.any(0))

        ridge = lam * self.regression.scaled_penalty.l2
        full_matrix = self._full_gram[np.ix_(columns, columns)] + np.diag(ridge[columns])

        # root root' is the inverse of the full matrix, with zeros for the other columns.
        root = np.zeros((width, len(columns)))
        root[columns] = inverse_root(full_matrix + _PROBE_JITTER * np.eye(len(columns)))

        def times(v: Array) -> Array:
            [product] = weightings.rows.sum(_gram_products, v, outputs=len(v))
            return free * (product / weightings.total[:, None] + ridge * v)

        def precondition(residual: Array) -> Array:
            return free * matmul(matmul(residual, root), root.T)

        noise = np.random.default_rng(0).normal(size=(fit_count, len(columns)))
        probe = free * matmul(noise, root.T)
        unrecovered = ties.null_space_part(
            times, precondition, probe, _PROBE_GOAL, _MAX_PROBE_STEPS
        )

        # In the full fit's norm, a direction that is null in all the rows too has no length.
        unrecovered = unrecovered[:, columns]
        squared_length = dot(unrecovered, matmul(unrecovered, full_matrix))
        recovered = squared_length <= _MAX_UNRECOVERED**2  # False for NaN too
        return ~recovered
