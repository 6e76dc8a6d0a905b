"""What the pure functions return. Each result is a named tuple of arrays, and so a pytree."""

from typing import NamedTuple

import jax

from jaxreg.objective.status import Status
from jaxreg.solvers.predicting import Predicting

__all__ = ["Descent", "Scores", "ScoresAndBest", "Solution", "Status"]


class _SolutionFields(NamedTuple):
    theta: jax.Array
    cost: jax.Array
    residual: jax.Array
    steps: jax.Array
    status: jax.Array


class Solution(_SolutionFields, Predicting):
    """The optimum. `residual` estimates the relative error left in the standardized slopes.

    With many targets, `cost` is their sum, and `residual`, `steps` and `status` are their worst.
    Pickles name this class, so it must stay in this module.
    """

    __slots__ = ()

    @property
    def converged(self) -> jax.Array:
        return self.status == Status.CONVERGED


class _DescentFields(NamedTuple):
    theta: jax.Array
    history: jax.Array
    status: jax.Array


class Descent(_DescentFields, Predicting):
    """The last theta, and J after each step. Pickles name this class too."""

    __slots__ = ()


class Scores(NamedTuple):
    """For each lam: the held-out score, its standard error, and the worst status of its fits."""

    mean: jax.Array
    se: jax.Array
    status: jax.Array


class ScoresAndBest(NamedTuple):
    """`Scores`, then the lam with the best score and the fit to all the rows at that lam."""

    mean: jax.Array
    se: jax.Array
    status: jax.Array
    lam: jax.Array
    best: Solution
