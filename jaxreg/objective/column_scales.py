"""`standardize=True` for the pure functions: the penalty applies to sd_j * theta_j.

There are two equivalent ways to do that. The solvers leave X as it is and scale the penalty's
factors (`with_scaled_penalty`). First-order descent, whose steps depend on the units of the
columns, scales X itself (`with_scaled_columns`).

A column's sd is weighted, with the total weight as its divisor. It is part of the objective, so it
is a differentiable function of X and the weights. That sets it apart from the scales in
`design/standardization.py`, which solvers use for accuracy and which do not change the optimum.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxreg.design.device_moments import column_spread
from jaxreg.design.standardization import Spread
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.problem import Problem


class ColumnScales(NamedTuple):
    """The map from raw columns x to scaled ones, (x - centre) / scale. Each field is (n,)."""

    centre: Array  # the mean, or 0 if there is no intercept to absorb a shift
    scale: Array  # the sd, or 1 for a constant column
    penalized: Array  # False for a nonzero constant column that serves as the only intercept

    @classmethod
    def of(cls, x: Spread, intercept: bool) -> Self:
        """Return the scales of columns with these means and variances."""
        # A variance or squared mean up to `negligible` may have lost digits to underflow, and
        # counts as 0. Neural embeddings often have such dead columns.
        info = jnp.finfo(x.variance.dtype)
        negligible = info.tiny / info.eps
        varies = x.variance > negligible
        return cls(
            centre=x.mean if intercept else jnp.zeros_like(x.mean),
            scale=jnp.sqrt(jnp.where(varies, x.variance, 1)),
            penalized=varies | intercept | (x.mean**2 <= negligible),
        )

    @classmethod
    def of_problem(cls, problem: Problem) -> Self:
        return cls.of(column_spread(problem.with_constant_weights().rows), problem.intercept)

    def on_raw_columns(self, penalty: PenaltyTerm) -> PenaltyTerm:
        """Return the standardized penalty as a function of the raw columns' coefficients."""
        return penalty.reweighted(self.scale * self.penalized)

    def on_scaled_columns(self, penalty: PenaltyTerm) -> PenaltyTerm:
        """Return the standardized penalty as a function of the scaled columns' coefficients.

        The user gave the bounds for the raw coefficients, so it is they that must be converted.
        """
        penalty = penalty.reweighted(self.penalized.astype(self.scale.dtype))
        if penalty.bounds is None:
            return penalty

        def scaled(bound: Array) -> Array:
            # An infinite bound is left alone, or its derivative in the scale would be NaN.
            return bound * jnp.where(jnp.isinf(bound), 1, self.scale)

        lower, upper = penalty.bounds
        return replace(penalty, bounds=(scaled(lower), scaled(upper)))

    def to_scaled(self, theta: Array) -> jax.Array:
        """Convert theta, of shape (targets or classes, n + 1), from raw columns to scaled ones."""
        slopes = theta[:, 1:]
        intercept = theta[:, 0] + matmul(slopes, self.centre)
        return jnp.column_stack([intercept, slopes * self.scale])

    def to_raw(self, theta: Array, penalty: PenaltyTerm) -> jax.Array:
        """Undo `to_scaled`. `penalty` has the bounds on the raw coefficients."""
        slopes = theta[:, 1:] / self.scale
        # Rounding may take a slope just past a bound. Put it back, but keep its derivative.
        slopes += jax.lax.stop_gradient(penalty.clip(slopes) - slopes)
        intercept = theta[:, 0] - matmul(slopes, self.centre)
        return jnp.column_stack([intercept, slopes])


def with_scaled_penalty(problem: Problem) -> Problem:
    """Return the problem with any standardizing that it asks for absorbed into its penalty."""
    if not problem.standardize:
        return problem
    penalty = ColumnScales.of_problem(problem).on_raw_columns(problem.penalty)
    return replace(problem, penalty=penalty, standardize=False)


def with_scaled_columns(problem: Problem) -> tuple[Problem, ColumnScales]:
    """Return the problem on standardized columns, and the scales that convert its theta back."""
    problem = problem.without_junk()
    scales = ColumnScales.of_problem(problem)
    scaled_x = (problem.rows.x - scales.centre) / scales.scale
    scaled_problem = replace(
        problem,
        rows=problem.rows._replace(x=scaled_x),
        penalty=scales.on_scaled_columns(problem.penalty),
        standardize=False,
    )
    return scaled_problem, scales
