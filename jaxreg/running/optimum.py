"""The optimal slopes of a `CentredProblem`, found by the same solvers as `jaxreg.solve` uses.

A ridge is solved in closed form from X'X. A lasso, or a penalty with bounds, goes to the iterative
solver, which is given artificial rows with the same X'X and X'y. Neither solver can see the
rounding in the sums themselves, so a fit's residual is the larger of the solver's own and an
estimate of that rounding's effect (`sensitivity.py`). `fitting.py` calls `optimum`, and the shapes
are those of `cross_products.py`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.design.standardization import Gram, Spread, Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.loops import repeat, when
from jaxreg.newton import optima, ridge
from jaxreg.newton.problem import ScaledData
from jaxreg.objective.families import Gaussian
from jaxreg.objective.penalties.elastic import least_norm
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.running.cross_products import CentredProblem
from jaxreg.running.sensitivity import cancellation, solve_error
from jaxreg.solvers.solve import solutions
from jaxreg.solvers.unpenalized import Unpenalized

# The error estimate is multiplied by this. It assumes an error of one eps where a sum may have a
# few, and it comes from random probes. The exact value is a tuning choice.
_SAFETY_FACTOR = 2


class SlopeFits(NamedTuple):
    """The slopes for each lam, with the solver's report on the worst of that lam's targets."""

    slopes: Array  # (lams, targets, n)
    residual: Array  # (lams,), the estimated relative error of the slopes
    steps: Array  # (lams,)
    status: Array  # (lams,)


def optimum(problem: CentredProblem, unpenalized: Unpenalized) -> SlopeFits:
    """Solve a problem whose inputs are valid. The result is a constant to autodiff.

    A fit that the rounding of the sums may have moved by more than the tolerance gets the status
    MAX_STEPS, even if its solver converged.
    """
    problem = jax.lax.stop_gradient(problem)
    tolerances = Tolerances.of(problem.lam.dtype, path=len(problem.lam) > 1)
    if problem.penalty.traits.ridge:
        fits = _solve_ridge(problem, tolerances)
    else:
        fits = _solve_iteratively(problem, tolerances, unpenalized)

    # An ill-posed fit has a singular Hessian, so the estimate means nothing, and its status
    # already warns the user.
    error = _error_from_rounding(problem, fits, tolerances.tol)
    is_unique = fits.status != Status.ILL_POSED
    residual = jnp.where(is_unique, jnp.maximum(fits.residual, error), fits.residual)

    # A larger status is a worse one, so `maximum` only ever downgrades CONVERGED.
    misses_tolerance = ~(residual <= tolerances.tol)  # true for NaN too
    status = jnp.maximum(fits.status, misses_tolerance * int(Status.MAX_STEPS))
    return fits._replace(residual=residual, status=status.astype(jnp.int32))


def _solve_ridge(problem: CentredProblem, tolerances: Tolerances) -> SlopeFits:
    """Solve a ridge in closed form, on standardized columns, and return slopes in X's units."""
    data = _standardized_data(problem, tolerances)
    # If all the penalty's factors are 0, `data` has factors of 1 instead, so lam must be 0.
    lam = jnp.where(problem.penalty.penalized.any(), problem.lam, 0)
    fits = ridge.solve(data, lam / data.scaling.weight, goal=tolerances.tol)

    theta = fits.theta * data.scaling.inv_scale
    return SlopeFits(
        slopes=theta[..., 1:] + 0.0,  # Adding 0 turns -0.0 into 0.0.
        residual=fits.residual.max((1, 2)),
        steps=fits.steps.max((1, 2)),
        status=optima.final_code(fits.code, fits.singular).max((1, 2)),
    )


def _standardized_data(problem: CentredProblem, tolerances: Tolerances) -> ScaledData:
    """Return the problem in the form that `newton/ridge.py` takes.

    That form has a first coefficient for the intercept. The products are centred already, so it is
    held at 0, and they are padded with zeros for it. Rows are only built if the solver reads them.
    """
    products = problem.products
    weight = products.weight
    x = Spread(mean=jnp.zeros_like(products.diagonal), variance=products.diagonal / weight)
    y = Spread(mean=jnp.zeros_like(products.yy), variance=products.yy.clip(0) / weight)
    scaling = Standardization.from_spreads(x, y, weight, intercept=False, centre_y=False)

    inv_scale = scaling.inv_scale
    padded_xx = jnp.pad(products.xx / weight, (1, 0))
    padded_xy = jnp.pad(products.xy / weight, ((0, 0), (1, 0)))
    gram = Gram(
        zz=padded_xx * inv_scale * inv_scale[:, None],
        zy=padded_xy * inv_scale,
        yy=y.variance,
    )
    return ScaledData(
        read=lambda: ScaledRows(products.as_rows(), scaling),
        gram=gram,
        scaling=scaling,
        family=Gaussian(),
        penalty=least_norm(problem.penalty),
        null_intercept=y.mean,
        rows=len(products.xx),
        eps=epsilon(weight),
        tolerances=tolerances,
    )


def _solve_iteratively(
    problem: CentredProblem, tolerances: Tolerances, unpenalized: Unpenalized
) -> SlopeFits:
    """Solve a penalty with kinks or bounds, as a regression on n artificial rows."""
    # In float32 the solver distrusts a lasso that uses more columns than half the number of rows
    # (`support_error` in `newton/stopping.py`). That test says nothing about artificial rows, and
    # `optimum` makes its own error estimate. So n rows of zeros are appended, which changes neither
    # X'X nor X'y.
    rows = problem.products.as_rows()
    padded_rows = rows.pick(lambda part: jnp.concatenate([part, jnp.zeros_like(part)]))

    regression = Problem(
        rows=padded_rows,
        family=Gaussian(),
        penalty=problem.penalty,
        bands=None,
        groups=1,
        intercept=False,
        output_shape=problem.products.yy.shape,
        weighted=False,
        standardize=False,
    )
    fits = solutions(regression, problem.lam.mT, tolerances, unpenalized)
    return SlopeFits(
        slopes=fits.theta[:, 1:].mT,
        residual=fits.residual,
        steps=fits.steps,
        status=fits.status,
    )


def _error_from_rounding(problem: CentredProblem, fits: SlopeFits, tol: float) -> Array:
    """Estimate, for each lam, the relative error that rounding in the sums causes in the slopes."""
    amplification = _SAFETY_FACTOR * cancellation(problem, fits.slopes)
    if problem.penalty.traits.ridge:
        return amplification * _ridge_solve_errors(problem, fits, allowed=tol / amplification)
    return amplification * solve_error(problem, fits.slopes)


def _ridge_solve_errors(problem: CentredProblem, fits: SlopeFits, allowed: Array) -> Array:
    """Return each lam's `solve_error`, or an upper bound on it that is no more than `allowed`.

    Each estimate costs a factorization. But a ridge's error falls as lam grows, so the error at a
    small lam is a bound for all larger ones. The loop works upwards from the smallest lam, and ends
    once every lam has its own estimate or a good enough bound.
    """
    if problem.lam.size == 1:
        # A solver that took one step has made the same estimate. One that took more has refined
        # its answer on artificial rows, and its residual says nothing about the sums.
        was_refined = fits.steps > 1
        return when(was_refined, lambda: solve_error(problem, fits.slopes), fits.residual)

    lams = problem.lam.min((1, 2))  # the smallest over the targets

    # A negative error marks a lam that has no estimate yet.
    def is_pending(errors: Array) -> Array:
        return errors < 0

    def estimate_smallest_pending(errors: Array) -> Array:
        pending = is_pending(errors)
        smallest = jnp.where(pending, lams, jnp.inf).argmin()
        at_smallest = problem._replace(lam=lams[smallest].reshape(1, 1, 1))
        # A ridge's Hessian does not depend on the slopes, so those of any lam will do.
        [error] = solve_error(at_smallest, fits.slopes[:1])

        is_settled = (lams == lams[smallest]) | (error <= allowed)
        return jnp.where(pending & is_settled, error, errors)

    all_pending: Array = -jnp.ones_like(fits.residual)
    return repeat(is_pending, estimate_smallest_pending, all_pending)
