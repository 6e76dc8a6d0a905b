"""A pure function's problem in standardized coordinates, which are constants to autodiff."""

from dataclasses import replace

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
    return problem.rows.net_of_offset() if problem.family.shift_invariant else problem.rows


def scaled(problem: Problem, limits: Tolerances, revive: bool = False) -> tuple[ScaledData, Array]:
    """From one pass over the rows, which also shows whether X and y are finite.

    With `revive`, constant columns may have coefficients too.
    """
    family, rows = problem.family, fitted_rows(problem)
    x, y, offset, weight = summary = summarize(jax.lax.stop_gradient(rows))
    scaling = Standardization.from_spreads(x, y, weight, problem.intercept, family.shift_invariant)
    if family.saturates:
        magnitudes = device_magnitudes(jax.lax.stop_gradient(rows))
        scaling = scaling.for_heavy_tails(magnitudes, x)
    if revive or problem.penalty.traits.moves_constant_columns:
        scaling = scaling.revived()
    data = ScaledData(
        read=lambda: ScaledRows(rows, scaling),
        gram=None,
        scaling=scaling,
        family=family,
        penalty=problem.penalty,
        null_intercept=problem.intercept * family.null_intercept(y.mean - scaling.y_centre, offset),
        rows=(rows.weights > 0).sum() if problem.weighted else rows.shape[0],
        eps=epsilon(rows.y),
        tolerances=limits,
    )
    return data, summary.finite()


def for_solving(data: ScaledData, with_gram: bool) -> ScaledData:
    """With Z'Z, after which the rows are seldom read, or else with Z itself."""
    source: ScaledRows = data.read()  # type: ignore[assignment]
    if with_gram:
        return replace(data, gram=device_gram(source))
    held = source.held()
    return replace(data, read=lambda: held)
