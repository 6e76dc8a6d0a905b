"""A pure function's problem in standardized coordinates.

The solvers always work on Z = [1, (X - centre) * inv_scale], since that keeps the Hessian well
conditioned. Its columns have a scale near 1, and are centred if the model has an intercept. The
penalty is converted to match, so the optimum does not change. This has nothing to do with the
user's `standardize=True`, which changes the penalty (`objective/column_scales.py`).

Any centre and scale would give the same answer, so autodiff treats them as constants.
"""

from dataclasses import replace
from typing import cast

import jax

from jaxreg.design.device import DeviceRows
from jaxreg.design.device_moments import device_gram, device_magnitudes, summarize
from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.newton.problem import ScaledData
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Tolerances


def fitted_rows(problem: Problem) -> DeviceRows:
    """Return the rows, with any offset subtracted from y if the loss depends only on eta - y."""
    if problem.family.shift_invariant:
        return problem.rows.net_of_offset()
    return problem.rows


def scaled(
    problem: Problem, tolerances: Tolerances, keep_constant_columns: bool = False
) -> tuple[ScaledData, Array]:
    """Return the standardized problem, and whether X and y are finite.

    A column that equals its centre in every row normally gets an inverse scale of 0, which holds
    its coefficient at 0. With `keep_constant_columns` it gets 1 instead, which a derivative in X
    needs.
    """
    family = problem.family
    rows = fitted_rows(problem)

    summary = summarize(jax.lax.stop_gradient(rows))
    x_spread, y_spread, offset_summary, total_weight = summary
    scaling = Standardization.from_spreads(
        x_spread, y_spread, total_weight, problem.intercept, family.shift_invariant
    )

    if family.saturates:
        # Under such a loss an outlying row may lose all its curvature. So a heavy-tailed column is
        # centred among its typical values, and not at its mean.
        magnitudes = device_magnitudes(jax.lax.stop_gradient(rows))
        scaling = scaling.for_heavy_tails(magnitudes, x_spread)
    if keep_constant_columns or problem.penalty.traits.moves_constant_columns:
        scaling = scaling.with_constant_columns()

    null_intercept = family.null_intercept(y_spread.mean - scaling.y_centre, offset_summary)
    data = ScaledData(
        read=lambda: ScaledRows(rows, scaling),
        gram=None,
        scaling=scaling,
        family=family,
        penalty=problem.penalty,
        null_intercept=problem.intercept * null_intercept,
        rows=(rows.weights > 0).sum() if problem.weighted else rows.shape[0],
        eps=epsilon(rows.y),
        tolerances=tolerances,
    )
    return data, summary.finite()


def for_solving(data: ScaledData, with_gram: bool) -> ScaledData:
    """Return the data with a matrix stored in it that many iterations will reuse.

    With `with_gram` that is Z'Z, though in float32 Newton's method still takes its gradients from
    the rows. Otherwise it is Z itself, if there is room for a copy.
    """
    rows = cast(ScaledRows, data.read())
    if with_gram:
        return replace(data, gram=device_gram(rows))

    stored_rows = rows.held()
    return replace(data, read=lambda: stored_rows)
