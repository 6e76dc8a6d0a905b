"""The optimal slopes for some sums, by the solvers of `solve`. Shapes are as in `squares.py`."""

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
from jaxreg.running.sensitivity import Inputs, cancellation, solve_error
from jaxreg.running.squares import Squares
from jaxreg.solvers.solve import solutions
from jaxreg.solvers.unpenalized import Unpenalized

# Each sum is wrong by a few eps, and the estimate of what that does is itself a random one.
_MARGIN = 2


class Optima(NamedTuple):
    """All but the slopes have one entry for each lam, which is the worst of its targets."""

    slopes: Array
    residual: Array
    steps: Array
    status: Array


def _scaled_data(inputs: Inputs, limits: Tolerances) -> ScaledData:
    """The sums are centred already, so there is no intercept. Rows are made only if needed."""
    squares: Squares = inputs.squares
    weight = squares.weight
    x = Spread(mean=jnp.zeros_like(squares.diagonal), variance=squares.diagonal / weight)
    y = Spread(mean=jnp.zeros_like(squares.yy), variance=squares.yy.clip(0) / weight)
    scaling = Standardization.from_spreads(x, y, weight, intercept=False, centre_y=False)
    inv_scale = scaling.inv_scale
    gram = Gram(
        zz=jnp.pad(squares.xx / weight, (1, 0)) * inv_scale * inv_scale[:, None],
        zy=jnp.pad(squares.xy / weight, ((0, 0), (1, 0))) * inv_scale,
        yy=y.variance,
    )
    return ScaledData(
        read=lambda: ScaledRows(squares.as_rows(), scaling),
        gram=gram,
        scaling=scaling,
        family=Gaussian(),
        penalty=least_norm(inputs.penalty),
        null_intercept=y.mean,
        rows=len(squares.xx),
        eps=epsilon(weight),
        tolerances=limits,
    )


def _ridge(inputs: Inputs, limits: Tolerances) -> Optima:
    data = _scaled_data(inputs, limits)
    lam = jnp.where(inputs.penalty.penalized.any(), inputs.lam, 0)
    fits = ridge.solve(data, lam / data.scaling.weight, goal=limits.tol)
    return Optima(
        slopes=(fits.theta * data.scaling.inv_scale)[..., 1:] + 0.0,  # no negative zeros
        residual=fits.residual.max((1, 2)),
        steps=fits.steps.max((1, 2)),
        status=optima.final_code(fits.code, fits.singular).max((1, 2)),
    )


def _iterated(inputs: Inputs, limits: Tolerances, unpenalized: Unpenalized) -> Optima:
    rows = inputs.squares.as_rows()
    # In float32 the solver doubts a lasso that uses over half as many columns as there are rows.
    # These rows are not those of the data, so zeros double them. `optimum` makes its own estimate.
    padded = rows.pick(lambda a: jnp.concatenate([a, jnp.zeros_like(a)]))
    problem = Problem(
        rows=padded,
        family=Gaussian(),
        penalty=inputs.penalty,
        bands=None,
        groups=1,
        intercept=False,
        output_shape=inputs.squares.yy.shape,
        weighted=False,
        standardize=False,
    )
    fits = solutions(problem, inputs.lam.mT, limits, unpenalized)
    return Optima(fits.theta[:, 1:].mT, fits.residual, fits.steps, fits.status)


def _ridge_errors(inputs: Inputs, found: Optima, allowed: Array) -> Array:
    """For each lam of a ridge, its `solve_error`, or a bound on that which is `allowed`."""
    if inputs.lam.size == 1:
        # The solver has made the same estimate, unless it went on to rows made from the sums.
        return when(found.steps > 1, lambda: solve_error(inputs, found.slopes), found.residual)
    least_lams = inputs.lam.min((1, 2))

    # The error falls as lam grows, so that of the least lam serves all whose allowance it meets.
    def bound_more(errors: Array) -> Array:
        is_open = errors < 0
        place = jnp.where(is_open, least_lams, jnp.inf).argmin()
        lam = least_lams[place].reshape(1, 1, 1)
        [error] = solve_error(inputs._replace(lam=lam), found.slopes[:1])
        is_served = (least_lams == least_lams[place]) | (error <= allowed)
        return jnp.where(is_open & is_served, error, errors)

    # A negative error marks a lam that has none yet.
    unknown: Array = -jnp.ones_like(found.residual)
    return repeat(lambda errors: errors < 0, bound_more, unknown)


def optimum(inputs: Inputs, unpenalized: Unpenalized) -> Optima:
    """For valid inputs. The residual and the status count the rounding of the sums."""
    inputs = jax.lax.stop_gradient(inputs)
    limits = Tolerances.of(inputs.lam.dtype, path=len(inputs.lam) > 1)
    is_ridge = inputs.penalty.traits.ridge
    found = _ridge(inputs, limits) if is_ridge else _iterated(inputs, limits, unpenalized)
    growth = _MARGIN * cancellation(inputs, found.slopes)
    if is_ridge:
        error = growth * _ridge_errors(inputs, found, allowed=limits.tol / growth)
    else:
        error = growth * solve_error(inputs, found.slopes)
    # A fit that is one of many has a singular Hessian, and has said so.
    is_unique = found.status != Status.ILL_POSED
    residual = jnp.where(is_unique, jnp.maximum(found.residual, error), found.residual)
    is_rough = ~(residual <= limits.tol)
    status = jnp.maximum(found.status, is_rough * int(Status.MAX_STEPS))
    return found._replace(residual=residual, status=status.astype(jnp.int32))
