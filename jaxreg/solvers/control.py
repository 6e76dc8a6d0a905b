"""Branches in traced code."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array

T = TypeVar("T")


def choose(condition: Array, new: T, old: T) -> T:
    """`jnp.where` on each array of two records."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def lazy_cond(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if needed. Under vmap a `cond` runs both branches, but a loop can be skipped."""
    return jax.lax.while_loop(
        lambda state: state[0], lambda _: (jnp.array(False), compute()), (needed, otherwise)
    )[1]
