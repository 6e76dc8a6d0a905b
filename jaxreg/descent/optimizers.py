"""A step of descent by an optax optimizer, in place of the proximal gradient step of `steps.py`.

An optimizer expects a smooth function. Under an L1 penalty or bounds, this module follows OWL-QN
(Andrew and Gao, 2007). The optimizer is given the subgradient of least norm in place of the
gradient, and its step is then projected, so that a coefficient stops at 0 or at its bound.

optax is imported only when an optimizer is used.
"""

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxreg.descent.steps import SplitCost
from jaxreg.linalg.arrays import Array, is_traced

if TYPE_CHECKING:
    import optax


def optimizer_step(
    cost: SplitCost,
    theta: Array,
    optimizer: "optax.GradientTransformation",
    state: "optax.OptState",
) -> tuple[Array, Array, "optax.OptState"]:
    """Return theta after one step, J before that step, and the optimizer's new state."""
    value, subgradient = _value_and_subgradient(cost, theta)

    # Adam and its kin take the root of a squared gradient, whose derivative at 0 is NaN. So the
    # entries that are exactly 0 are made constants to autodiff.
    subgradient = jnp.where(subgradient == 0, jax.lax.stop_gradient(subgradient), subgradient)

    project = partial(_project, cost, theta, subgradient)

    # An optimizer with a line search, such as L-BFGS, evaluates this at its trial points.
    @jax.custom_jvp
    def projected_cost(trial: Array) -> Array:
        return cost.value(project(trial))

    @projected_cost.defjvp
    def projected_cost_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        [trial] = primals
        [tangent] = tangents
        projected = project(trial)
        trial_value, trial_subgradient = _value_and_subgradient(cost, projected)

        # The cost does not change along a coefficient that the projection has stopped.
        is_free = projected == trial
        return trial_value, (trial_subgradient * is_free * tangent).sum()

    update, state = _update(optimizer, state, theta, subgradient, value, projected_cost)
    return project(theta + update), value, state


def _value_and_subgradient(cost: SplitCost, theta: Array) -> tuple[Array, Array]:
    """Return J and its subgradient of least norm, which is the gradient wherever J is smooth."""
    smooth_value, gradient = jax.value_and_grad(cost.smooth)(theta)
    value = smooth_value + cost.nonsmooth_value(theta)
    return value, cost.nonsmooth.violation(theta, gradient, cost.lam)


def _project(cost: SplitCost, theta: Array, subgradient: Array, trial: Array) -> Array:
    """Return the trial point, with no coefficient past a 0 or a bound on its way from theta."""
    penalty = cost.nonsmooth
    if not penalty.traits.kinked:
        return trial

    # A coefficient that rests at 0 or at a bound may only leave it downhill.
    is_active = penalty.active(theta, cost.lam)
    goes_downhill = (trial - theta) * subgradient < 0
    may_move = is_active | goes_downhill

    share_of_step, breakpoint_value = penalty.breakpoints(theta, trial - theta, cost.lam)
    stopped = jnp.where(share_of_step <= 1, breakpoint_value, trial)
    return jnp.where(may_move, stopped, theta)


def _update(
    optimizer: "optax.GradientTransformation",
    state: "optax.OptState",
    theta: Array,
    gradient: Array,
    value: Array,
    value_fn: object,
) -> tuple[Array, "optax.OptState"]:
    """Return the optimizer's update and state. It is offered all that a line search needs."""
    import optax

    optimizer = optax.with_extra_args_support(optimizer)
    return optimizer.update(gradient, state, theta, value=value, grad=gradient, value_fn=value_fn)


def _dummy_update(optimizer: "optax.GradientTransformation", theta: Array) -> Array:
    """Return a first update on a made-up cost. It is only traced, to inspect the optimizer."""
    state = optimizer.init(theta)
    update, _ = _update(
        optimizer, state, theta, gradient=theta, value=theta.sum(), value_fn=jnp.sum
    )
    return update


def holds_tracers(optimizer: "optax.GradientTransformation", theta: Array) -> bool:
    """Return whether the optimizer closes over traced values.

    That happens when the caller maps or differentiates over the learning rate. The optimizer then
    cannot be a static argument of `jit`.
    """
    traced_update = jax.make_jaxpr(partial(_dummy_update, optimizer))(theta)
    return is_traced(traced_update.consts)


def check_optimizer(optimizer: "optax.GradientTransformation", theta: Array) -> None:
    """Raise a TypeError unless the optimizer can update theta. This runs on shapes alone."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.1); got {optimizer!r}.")

    def try_update(theta: Array) -> None:
        update = _dummy_update(optimizer, theta)
        if jnp.shape(update) != theta.shape:
            raise ValueError("its update does not have the shape of the gradient")

    try:
        jax.eval_shape(try_update, theta)
    except Exception as error:
        raise TypeError(
            f"gradient_descent cannot serve this optimizer ({error}). It gives an optimizer theta "
            "as one array, the cost, its gradient and `value_fn`. If yours needs more, as "
            "optax.lookahead does, write your own loop around jaxreg.gradient."
        ) from error
