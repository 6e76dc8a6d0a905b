"""The public `gradient_descent`, which checks its arguments and picks the method.

A learning rate, an optimizer or minibatches send the call to `first_order.py`. With none of them it
goes to `newton_steps.py`.
"""

import operator
from typing import TYPE_CHECKING

import jax
from jax.typing import ArrayLike

from jaxreg.descent import first_order, newton_steps
from jaxreg.descent.optimizers import check_optimizer
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.objective.arguments import as_scalar
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, given_family, make_problem
from jaxreg.parameters import documented
from jaxreg.solvers.results import Descent
from jaxreg.solvers.unpenalized import needs_fallback

if TYPE_CHECKING:
    import optax

# This is also the default limit of `solve`. Newton's method is expected to converge within it, so
# that its answer does not depend on its start.
_DEFAULT_STEPS = 1000


@documented(
    learning_rate="The length of a step, as a multiple of the gradient. If it is None, and there "
    "is no optimizer and no batch_size, the steps are Newton's.",
    steps="The number of steps to take. Newton's steps stop sooner if they converge.",
    theta="The coefficients to start from. None starts from zeros. Newton's steps start from the "
    "intercept-only model instead, if that has the lower cost.",
    optimizer="An optax optimizer, such as `optax.adam(0.1)`, that takes the steps.",
    batch_size="The number of rows in each minibatch. None uses all the rows at each step.",
    key="A `jax.random` key, which minibatches need to shuffle the rows for each epoch.",
    history="Whether to record the cost after each step. That reads every row, so False makes "
    "minibatches quicker.",
    standardize="Take the steps on columns that are centred and scaled to unit sd, and penalize "
    "the coefficients of those. `theta` is still given and returned in the units of X.",
)
@in_standard_modes
def gradient_descent(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    learning_rate: ArrayLike | None = None,
    steps: int = _DEFAULT_STEPS,
    theta: ArrayLike | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    batch_size: int | None = None,
    key: jax.Array | None = None,
    history: bool = True,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Descent:
    """Minimize `cost` step by step, and return a `Descent`.

    The result holds the last `theta`, the `history` of the cost after each step, and a `status`.
    The arguments decide what a step is:

    - With `learning_rate`, it is the textbook's step, which is `gradient_step`.
    - With `optimizer`, it is that optax optimizer's step.
    - With `batch_size` and `key`, it uses one minibatch of rows. If there is neither a rate nor an
      optimizer, a safe rate is chosen for each column.
    - With none of these, it is a Newton step with a line search, as in `solve`. The columns then
      need no scaling. The run stops once it has converged, and `history` repeats its last cost.

    In the first three cases, JAX differentiates through the steps. With Newton steps it gives the
    derivatives of the optimum, or NaN if `steps` ran out before the optimum was reached.

    >>> X, y = jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0])
    >>> run = gradient_descent(X, y, lam=2.0, learning_rate=0.25, steps=200)
    >>> run.theta.round(3).tolist(), run.history.shape
    ([1.0, 1.0], (200,))
    >>> from jaxreg import Status
    >>> Status(int(run.status)).name
    'CONVERGED'
    """
    problem, start = make_problem(
        X, y, family, penalty, weights, offset, intercept, theta, standardize
    )
    family = given_family(family, problem)

    # This looks at lam as the user gave it. Under `jit`, the converted array would be traced.
    fallback = needs_fallback(problem, lam)
    problem, lam = problem.at(problem.as_lam(lam))

    if operator.index(steps) < 0:
        raise ValueError(f"steps must be 0 or more; got {steps}.")
    if batch_size is not None:
        _check_minibatches(problem, batch_size, key)
    if optimizer is not None:
        _check_optimizer_arguments(problem, optimizer, learning_rate, start)

    wants_newton = learning_rate is None and optimizer is None and batch_size is None
    if wants_newton and steps > 0:
        if steps < _DEFAULT_STEPS:
            # A short run may end where its start matters, but Newton steps are not differentiated.
            start = newton_steps.refusing_derivative(start)
        run = newton_steps.descend(problem, lam, start, int(steps), bool(history), fallback)
        return run._with_link_of(family)

    rate = None
    if learning_rate is not None:
        rate = as_scalar("learning_rate", learning_rate, problem.dtype)
    if batch_size is not None:
        batch_size = min(operator.index(batch_size), problem.rows.shape[0])

    inputs = first_order.Inputs(problem=problem, lam=lam, start=start, rate=rate, key=key)
    options = first_order.Options(
        steps=int(steps), optimizer=optimizer, batch_size=batch_size, history=bool(history)
    )
    return first_order.descend(inputs, options)._with_link_of(family)


def _check_minibatches(problem: Problem, batch_size: int, key: jax.Array | None) -> None:
    if problem.family.couples_rows:
        raise ValueError(
            f"The {problem.family.name} family's loss is not a sum over rows, so a minibatch "
            "cannot estimate it. Leave out batch_size."
        )
    if key is None or operator.index(batch_size) < 1:
        raise ValueError("Minibatches need a batch_size of 1 or more and key=jax.random.key(seed).")


def _check_optimizer_arguments(
    problem: Problem,
    optimizer: "optax.GradientTransformation",
    learning_rate: ArrayLike | None,
    start: Array,
) -> None:
    """Raise if the optimizer is unusable, or conflicts with another argument."""
    if problem.penalty.traits.known_by_prox:
        raise ValueError(
            "A Penalty with a prox needs the plain step, since an optimizer does not apply the "
            "prox. Leave out optimizer."
        )

    check_optimizer(optimizer, start)

    if learning_rate is not None:
        raise ValueError(
            "An optimizer has its own rate. Leave out learning_rate, and give it to the optimizer "
            "itself, as in optax.adam(0.1)."
        )
