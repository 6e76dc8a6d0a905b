"""An optax optimizer in place of the plain step."""

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxreg.descent.steps import SplitCost
from jaxreg.linalg.arrays import Array, is_traced

if TYPE_CHECKING:
    import optax


def _update(
    optimizer: "optax.GradientTransformation",
    memory: "optax.OptState",
    theta: Array,
    gradient: Array,
    value: Array,
    value_fn: object,
) -> tuple[Array, "optax.OptState"]:
    import optax

    return optax.with_extra_args_support(optimizer).update(
        gradient, memory, theta, value=value, grad=gradient, value_fn=value_fn
    )


def _first_update(optimizer: "optax.GradientTransformation", theta: Array) -> Array:
    return _update(optimizer, optimizer.init(theta), theta, theta, theta.sum(), jnp.sum)[0]


def holds_tracers(optimizer: "optax.GradientTransformation", theta: Array) -> bool:
    """As when its rate is mapped or differentiated. It cannot then be a constant of a program."""
    return is_traced(jax.make_jaxpr(partial(_first_update, optimizer))(theta).consts)


def check_optimizer(optimizer: "optax.GradientTransformation", theta: Array) -> None:
    """Try one update, on shapes alone."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.1); got {optimizer!r}.")

    def attempt(theta: Array) -> None:
        if jnp.shape(_first_update(optimizer, theta)) != theta.shape:
            raise ValueError("its update does not have the shape of the gradient")

    try:
        jax.eval_shape(attempt, theta)
    except Exception as error:
        raise TypeError(
            f"gradient_descent cannot serve this optimizer ({error}). It passes theta as one "
            "array, with J, its mean gradient and `value_fn`. For one that needs more, such as "
            "optax.lookahead, write your own loop around jaxreg.gradient."
        ) from error


def optimizer_step(
    cost: SplitCost,
    theta: Array,
    optimizer: "optax.GradientTransformation",
    memory: "optax.OptState",
) -> tuple[Array, Array, "optax.OptState"]:
    """The next theta, J at this one, and the optimizer's state.

    Under L1 a coefficient stops at 0, as in Andrew and Gao's OWL-QN (2007).
    """

    def value_and_slope(point: Array) -> tuple[Array, Array]:
        smooth, gradient = jax.value_and_grad(cost.smooth)(point)
        return smooth + cost.rest(point), cost.kinks.violation(point, gradient, cost.lam)

    value, slope = value_and_slope(theta)

    def project(point: Array) -> Array:
        if not cost.kinks.traits.kinked:
            return point
        leaves = cost.kinks.active(theta, cost.lam) | ((point - theta) * slope < 0)
        reach, stop = cost.kinks.breakpoints(theta, point - theta, cost.lam)
        return jnp.where(leaves, jnp.where(reach <= 1, stop, point), theta)

    @jax.custom_jvp
    def projected_cost(point: Array) -> Array:
        return cost.value(project(point))

    @projected_cost.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        point = project(primals[0])
        value, slope = value_and_slope(point)
        return value, (slope * (point == primals[0]) * tangents[0]).sum()

    # Where the slope is held at 0, a root of its square, as in Adam, would make derivatives NaN.
    slope = jnp.where(slope == 0, jax.lax.stop_gradient(slope), slope)
    update, memory = _update(optimizer, memory, theta, slope, value, projected_cost)
    return project(theta + update), value, memory
