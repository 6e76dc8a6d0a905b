"""The step of gradient descent, under any penalty."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel
from jaxreg.objective import textbook
from jaxreg.objective.cost import evaluate, for_evaluation, nan_if_invalid
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm
from jaxreg.objective.problem import Problem, as_scalar, make_problem
from jaxreg.parameters import documented


class SplitCost(NamedTuple):
    """J as a smooth function, plus L1 terms and bounds that a proximal step deals with."""

    smooth: Callable[[Array], Array]
    kinks: PenaltyTerm  # on all n + 1 coefficients
    lam: Array  # over the total weight

    @classmethod
    def of(cls, problem: Problem, lam: Array, m: Array) -> "SplitCost":
        """From the rows, whose weights add up to about m."""
        smooth = replace(problem, penalty=problem.penalty.split()[0])
        return cls(
            smooth=partial(evaluate, textbook.cost, problem=smooth, lam=lam, m=m),
            kinks=problem.masked_penalty.split()[1],
            lam=lam / m,
        )

    def rest(self, theta: Array) -> Array | float:
        """J less its smooth part."""
        return self.kinks.value(theta, self.lam).sum() if self.kinks.traits.kinked else 0.0

    def value(self, theta: Array) -> Array:
        return self.smooth(theta) + self.rest(theta)

    def step(self, theta: Array, rate: Array) -> tuple[Array, Array]:
        """The next theta, and J at this one."""
        moved, value = textbook.step(theta, rate, self.smooth)
        return self.kinks.prox(moved, rate * self.lam), value + self.rest(theta)


@kernel()
def _step(theta: Array, problem: Problem, lam: Array, rate: Array) -> jax.Array:
    problem = for_evaluation(problem)
    theta, _ = SplitCost.of(problem, lam, problem.rows.weights.sum()).step(theta, rate)
    return problem.to_user_layout(nan_if_invalid(problem.hold_intercept(theta), problem, lam))


@documented()
@in_standard_modes
def gradient_step(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    learning_rate: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """theta_j (1 - a lam / m) - (a / m) sum_i (h_i - y_i) x_ij, with theta_0 not shrunk.

    Under L1 or bounds this is a proximal step: the result is soft-thresholded, then clipped.
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    rate = as_scalar("learning_rate", learning_rate, problem.dtype)
    return _step(theta, *problem.at(problem.as_lam(lam)), rate)
