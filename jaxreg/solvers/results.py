"""What the pure functions return.

Each result is a named tuple of arrays, and so a pytree that passes through `jit` and `vmap`. A
`NamedTuple` can have no other base class, so `Solution` and `Descent` declare their fields in one
class and add `Predicting` in a subclass.

Pickles name these classes, so they must stay in this module and keep their fields.
"""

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
    """The optimum that `solve` or `sweep` has found.

    - `theta` holds the intercept and then the coefficients, with a column for each target or class.
      `intercept` and `coef` give the two parts.
    - `cost` is J at theta.
    - `residual` estimates the relative error that is left in the standardized coefficients.
    - `steps` is the number of iterations that the solver took.
    - `status` is the value of a `Status`.

    With many targets, `cost` is their sum, and `residual`, `steps` and `status` are the worst among
    them. After `sweep`, each field has a first axis of lams.
    """

    __slots__ = ()

    @property
    def converged(self) -> jax.Array:
        """Whether the status is `Status.CONVERGED`."""
        return self.status == Status.CONVERGED


class _DescentFields(NamedTuple):
    theta: jax.Array
    history: jax.Array
    status: jax.Array


class Descent(_DescentFields, Predicting):
    """The end of a run of `gradient_descent`.

    - `theta` holds the intercept and then the coefficients, after the last step.
    - `history` holds J after each step. It is empty if the run had `history=False`.
    - `status` is the value of a `Status`.
    """

    __slots__ = ()


class Scores(NamedTuple):
    """The result of `cross_validate`. Each field has a first axis of lams.

    - `mean` is the held-out score.
    - `se` is the standard error of that score.
    - `status` is the worst `Status` among the fits that were scored. It is also MAX_STEPS if the
      approximation of `cv="loo"` cannot be trusted, and INVALID_INPUT if the score is NaN.
    """

    mean: jax.Array
    se: jax.Array
    status: jax.Array


class ScoresAndBest(NamedTuple):
    """The result of `cross_validate` with `refit=True`: the fields of `Scores`, and two more.

    - `lam` is the lam with the best score.
    - `best` is the fit to all the rows at that lam.
    """

    mean: jax.Array
    se: jax.Array
    status: jax.Array
    lam: jax.Array
    best: Solution
