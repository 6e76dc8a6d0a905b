"""Loops and branches, run by Python on NumPy arrays and compiled on JAX's."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxreg.linalg.arrays import Array, namespace

T = TypeVar("T")


def choose(condition: Array, new: T, old: T) -> T:
    """`where` on each array of two records. The condition lies along their leading axes."""
    xp = namespace(condition)
    if xp is not jnp and condition.all():
        return new

    def pick(a: Array, b: Array) -> Array:
        return xp.where(condition[(..., *[None] * (a.ndim - condition.ndim))], a, b)

    return jax.tree.map(pick, new, old)


def repeat(going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """Apply `body` for as long as any flag of `going(state)` is set."""
    if namespace(going(state)) is jnp:
        return jax.lax.while_loop(lambda state: going(state).any(), body, state)
    while going(state).any():
        state = body(state)
    return state


@custom_vmap
def _anywhere(flag: Array) -> Array:
    """The flag, or under `vmap` one flag for the whole batch."""
    return flag


@_anywhere.def_vmap
def _anywhere_in_batch(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _anywhere(flags.any()), False


def when(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if any flag is set.

    Under `vmap` a plain `cond` runs both branches, and XLA lifts the work out of a one-turn loop.
    """
    if namespace(needed) is not jnp:
        return compute() if needed.any() else otherwise
    flag = jnp.any(needed)
    return jax.lax.cond(
        _anywhere(flag), lambda: choose(flag, compute(), otherwise), lambda: otherwise
    )


def chosen_lazily(condition: Array, compute: Callable[[], T], old: T) -> T:
    """`choose`, for work that Python may skip but that is too cheap to compile a branch for."""
    if namespace(condition) is not jnp and not condition.any():
        return old
    return choose(condition, compute(), old)


def zeros_like_result(compute: Callable[[], T]) -> T:
    """What a compiled loop carries until it first computes the real thing."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(compute))
