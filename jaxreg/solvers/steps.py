"""One step of descent: the textbook's, or an optax optimizer's."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import kernel
from jaxreg.objective.cost import nan_if_invalid, objective
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BoundPenalty, Penalty
from jaxreg.objective.problem import Problem, as_scalar, make_problem

if TYPE_CHECKING:
    import optax


class Iterate(NamedTuple):
    theta: Array
    cost: Array
    gradient: Array  # of the loss alone


@kernel()
def _step(theta: Array, problem: Problem, lam: Array, rate: Array) -> jax.Array:
    smooth = replace(problem, penalty=problem.penalty.smooth_part())
    theta = theta - rate * jax.grad(objective)(theta, smooth, lam)
    theta = problem.masked_penalty.prox(theta, rate * lam / problem.rows.weights.sum())
    return problem.to_user_layout(nan_if_invalid(problem.hold_intercept(theta), problem, lam))


def gradient_step(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    learning_rate: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """theta_j (1 - a lam / m) - (a / m) sum_i (h_i - y_i) x_ij, with theta_0 not shrunk.

    Under L1 or bounds this is a proximal step: the result is soft-thresholded, then clipped.
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    lam = as_scalar("lam", lam, problem.dtype)
    return _step(theta, problem, lam, as_scalar("learning_rate", learning_rate, problem.dtype))


def plain_step(at: Iterate, penalty: BoundPenalty, lam: Array, rate: Array) -> Array:
    """`gradient_step`, from a gradient that `jax.grad` has already made."""
    gradient = at.gradient + penalty.smooth_part().gradient(at.theta, lam)
    return penalty.prox(at.theta - rate * gradient, rate * lam)


def optimizer_step(
    at: Iterate,
    penalty: BoundPenalty,
    lam: Array,
    optimizer: "optax.GradientTransformation",
    memory: "optax.OptState",
    evaluate: Callable[[Array], Iterate],
) -> tuple[Array, "optax.OptState"]:
    """An optax update. Under L1 a coefficient stops at 0, as in Andrew and Gao's OWL-QN (2007)."""
    import optax

    slope = penalty.violation(at.theta, at.gradient, lam)

    @jax.custom_jvp
    def projected_cost(theta: Array) -> Array:
        return evaluate(penalty.project(theta, at.theta, slope, lam)).cost

    @projected_cost.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        new = evaluate(penalty.project(primals[0], at.theta, slope, lam))
        gradient = penalty.violation(new.theta, new.gradient, lam) * (new.theta == primals[0])
        return new.cost, (gradient * tangents[0]).sum()

    updates, memory = optax.with_extra_args_support(optimizer).update(
        slope, memory, at.theta, value=at.cost, grad=slope, value_fn=projected_cost
    )
    return penalty.project(at.theta + updates, at.theta, slope, lam), memory
