"""What solvers return."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.objective.status import RUNNING, Status

__all__ = ["Descent", "Fits", "Solution", "Status"]


class Fits(NamedTuple):
    """Fits along leading axes. The last axis holds the coefficients, or has size 1."""

    theta: Array
    cost: Array
    residual: Array
    steps: Array
    code: Array  # a Status, RUNNING or SEPARABLE

    @classmethod
    def running(cls, theta: Array) -> "Fits":
        """Fits that have yet to start from theta."""
        shape = *theta.shape[:-1], 1
        unknown, count = jnp.full(shape, jnp.inf, theta.dtype), jnp.zeros(shape, jnp.int32)
        return cls(theta=theta, cost=unknown, residual=unknown, steps=count, code=count + RUNNING)


class Solution(NamedTuple):
    """The optimum. `residual` estimates the relative error left in the standardized slopes.

    With many targets, `cost` is their sum, and `residual`, `steps` and `status` are their worst.
    """

    theta: jax.Array
    cost: jax.Array
    residual: jax.Array
    steps: jax.Array
    status: jax.Array

    @property
    def converged(self) -> jax.Array:
        return self.status == Status.CONVERGED


class Descent(NamedTuple):
    """The last theta, and J after each step."""

    theta: jax.Array
    history: jax.Array
    status: jax.Array
