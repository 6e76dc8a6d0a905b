"""What solvers return."""

from typing import NamedTuple

import jax

from jaxreg.objective.status import Status

__all__ = ["Descent", "Scores", "Solution", "Status"]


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


class Scores(NamedTuple):
    """For each lam: the held-out score, its standard error, and the worst status of its fits."""

    mean: jax.Array
    se: jax.Array
    status: jax.Array
