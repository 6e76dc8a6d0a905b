"""The optimal slopes for some sums, by the solvers of `solve`. Shapes are as in `squares.py`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.design.standardization import Gram, Spread, Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.loops import when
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


def _ridge(inputs: Inputs, limits: Tolerances) -> tuple[Optima, Array]:
    """The optima, and whether each one's residual bounds the `solve_error` of the sums."""
    data = _scaled_data(inputs, limits)
    lam = jnp.where(inputs.penalty.penalized.any(), inputs.lam, 0)
    fits = ridge.solve(data, lam / data.scaling.weight, goal=limits.tol)
    found = Optima(
        slopes=(fits.theta * data.scaling.inv_scale)[..., 1:] + 0.0,  # no negative zeros
        residual=fits.residual.max((1, 2)),
        steps=fits.steps.max((1, 2)),
        status=optima.final_code(fits.code, fits.singular).max((1, 2)),
    )
    # A further step was taken on rows that were made from the sums, and cannot see their error.
    return found, found.steps == 1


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


def optimum(inputs: Inputs, unpenalized: Unpenalized) -> Optima:
    """For valid inputs. The residual and the status count the rounding of the sums."""
    inputs = jax.lax.stop_gradient(inputs)
    limits = Tolerances.of(inputs.lam.dtype, path=len(inputs.lam) > 1)
    if inputs.penalty.traits.ridge:
        found, is_counted = _ridge(inputs, limits)
    else:
        found = _iterated(inputs, limits, unpenalized)
        is_counted = jnp.zeros(len(inputs.lam), bool)
    # A fit that is one of many has a singular Hessian, and has said so.
    is_unique = found.status != Status.ILL_POSED
    growth = _MARGIN * cancellation(inputs, found.slopes)
    # One factorization for many lams gives only a bound. A fit that it fails is looked at alone.
    wanted = is_unique & ~(is_counted & (growth * found.residual <= limits.tol))
    error = when(wanted, lambda: solve_error(inputs, found.slopes), found.residual)
    error = growth * jnp.where(wanted, error, found.residual)
    residual = jnp.maximum(found.residual, is_unique * error)
    is_rough = residual > limits.tol
    status = jnp.maximum(found.status, is_rough * int(Status.MAX_STEPS))
    return found._replace(residual=residual, status=status.astype(jnp.int32))
