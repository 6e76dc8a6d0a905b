"""What `standardize=True` means in the pure functions: the penalty of sd * theta.

The sd of a column is weighted, with the total weight as its divisor. It is a differentiable
function of X and the weights, unlike the scales that the solvers use for their own accuracy.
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
    centre: Array  # each column's mean, or 0 if there is no intercept to take it up
    scale: Array  # its sd, or 1 if it is constant
    penalized: Array  # False for a constant column that stands in for the intercept

    @classmethod
    def of(cls, x: Spread, intercept: bool) -> Self:
        # Below this, squares underflow. Neural embeddings often have such dead columns.
        info = jnp.finfo(x.variance.dtype)
        varies = x.variance > info.tiny / info.eps
        return cls(
            centre=x.mean if intercept else jnp.zeros_like(x.mean),
            scale=jnp.sqrt(jnp.where(varies, x.variance, 1)),
            penalized=varies | intercept | (x.mean**2 <= info.tiny / info.eps),
        )

    @classmethod
    def of_rows(cls, problem: Problem) -> Self:
        return cls.of(column_spread(problem.folded().rows), problem.intercept)

    def on_raw_columns(self, penalty: PenaltyTerm) -> PenaltyTerm:
        """The penalty of the scaled columns' coefficients, as one of theta."""
        return penalty.reweighted(self.scale * self.penalized)

    def on_scaled_columns(self, penalty: PenaltyTerm) -> PenaltyTerm:
        """The same penalty for those coefficients themselves. Its bounds were given for theta."""
        penalty = penalty.reweighted(self.penalized.astype(self.scale.dtype))
        if penalty.bounds is None:
            return penalty
        # An infinite bound stays as it is, or its derivative in the scale would be NaN.
        lower, upper = (end * jnp.where(jnp.isinf(end), 1, self.scale) for end in penalty.bounds)
        return replace(penalty, bounds=(lower, upper))

    def to_scaled(self, theta: Array) -> jax.Array:
        """For theta of shape (targets or classes, n + 1)."""
        slopes = theta[:, 1:]
        return jnp.column_stack([theta[:, 0] + matmul(slopes, self.centre), slopes * self.scale])

    def to_raw(self, theta: Array, penalty: PenaltyTerm) -> jax.Array:
        """The inverse of `to_scaled`. Rounding must not take a slope past the penalty's bounds."""
        slopes = theta[:, 1:] / self.scale
        slopes += jax.lax.stop_gradient(penalty.clip(slopes) - slopes)
        return jnp.column_stack([theta[:, 0] - matmul(slopes, self.centre), slopes])


def with_scaled_penalty(problem: Problem) -> Problem:
    """A problem that is to be standardized, as one with the same optimum that is not."""
    if not problem.standardize:
        return problem
    penalty = ColumnScales.of_rows(problem).on_raw_columns(problem.penalty)
    return replace(problem, penalty=penalty, standardize=False)


def with_scaled_columns(problem: Problem) -> tuple[Problem, ColumnScales]:
    """The problem after the textbook's feature scaling, and the way back from its theta."""
    problem = problem.without_junk()
    scales = ColumnScales.of_rows(problem)
    rows = problem.rows._replace(x=(problem.rows.x - scales.centre) / scales.scale)
    penalty = scales.on_scaled_columns(problem.penalty)
    return replace(problem, rows=rows, penalty=penalty, standardize=False), scales
