"""The lam with the best held-out score, and the fit to all the rows at that lam.

`cross_validate` calls this for `refit=True`. It has already fitted all the rows at every lam, so
nothing is solved here: the best fit is picked from those.

`lams` has shape (lams, 1 or groups, 1 or targets). With `per_target`, the scores have a last axis
of targets. The index of the best lam then has shape (targets,), and otherwise it is a scalar.
"""

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import kernel
from jaxreg.objective.column_scales import with_scaled_penalty
from jaxreg.objective.cost import checked_cost
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status
from jaxreg.solvers.results import Scores, Solution


@kernel("larger_is_better")
def best_lam_and_fit(
    problem: Problem, lams: Array, scores: Scores, fits: Solution, larger_is_better: bool
) -> tuple[jax.Array, Solution]:
    """Return the best lam, of shape (1 or groups, 1 or targets), and the fit there.

    Both lam and theta are NaN if the input was invalid.
    """
    index = _index_of_best(scores, lams, larger_is_better)
    lam = _lam_at(problem, lams, index)
    fit = _fit_at(problem, fits, scores, lam, index)
    return jnp.where(fit.status == Status.INVALID_INPUT, jnp.nan, lam), fit


def user_shape_of_lam(
    problem: Problem, given_shape: tuple[int, ...], per_target: bool
) -> tuple[int, ...]:
    """Return the shape in which the best lam can be passed to `solve`.

    `given_shape` is that of each of the user's lams.
    """
    if not per_target:
        return given_shape
    group_axis = () if problem.bands is None else (problem.groups,)
    return (*group_axis, *problem.output_shape)


def _index_of_best(scores: Scores, lams: Array, larger_is_better: bool) -> jax.Array:
    """Return the index of the best score. A tie goes to the largest lam, as in `fit_cv`."""
    loss = -scores.mean if larger_is_better else scores.mean
    loss = jnp.where(jnp.isnan(loss), jnp.inf, loss)

    # A lam that has a value for each group or target is ranked by the sum of its values.
    target_axis = (1,) * (loss.ndim - 1)
    lam_sizes = lams.sum((1, 2)).reshape(-1, *target_axis)

    is_best = loss == loss.min(0)
    return jnp.where(is_best, lam_sizes, -jnp.inf).argmax(0)


def _lam_at(problem: Problem, lams: Array, index: Array) -> jax.Array:
    """Return the lam at this index. Given an index for each target, each takes its own lam."""
    if index.ndim == 0:
        return jnp.asarray(lams)[index]

    groups = 1 if problem.bands is None else problem.groups
    lams = jnp.broadcast_to(lams, (len(lams), groups, len(index)))
    return jnp.take_along_axis(lams, index[None, None], axis=0)[0]


def _fit_at(problem: Problem, fits: Solution, scores: Scores, lam: Array, index: Array) -> Solution:
    """Return the fit at the best lam. Its status is the worse of its own and that of its score."""
    # ILL_POSED folds count as CONVERGED, which is 0. A fold whose optimum is not unique has still
    # been scored at an optimum.
    score_status = jnp.where(scores.status == Status.ILL_POSED, 0, scores.status)
    fits = fits._replace(status=jnp.maximum(fits.status, score_status))
    best = jax.tree.map(lambda field: field[index], fits)

    if index.ndim > 0:
        # Each target takes its column of theta from the fit at its own lam.
        theta = jnp.take_along_axis(fits.theta, index[None, None], axis=0)[0]
        best = Solution(
            theta=theta,
            cost=_total_cost(problem, lam, theta),
            residual=best.residual.max(),
            steps=best.steps.max(),
            status=best.status.max(),
        )

    is_valid = best.status != Status.INVALID_INPUT
    return best._replace(theta=jnp.where(is_valid, best.theta, jnp.nan))


def _total_cost(problem: Problem, lam: Array, theta: Array) -> jax.Array:
    """Return the sum of the targets' costs, each at its own lam.

    They must be evaluated again, because a `Solution` keeps only the sum at each lam.
    """

    def cost_of(target: Array, target_lam: Array, target_theta: Array) -> jax.Array:
        target_problem, target_lam = problem.for_target(target).at(target_lam[:, None])
        return checked_cost(target_theta[None], with_scaled_penalty(target_problem), target_lam)

    targets = jnp.arange(lam.shape[1])
    return jax.vmap(cost_of, in_axes=(0, 1, 1))(targets, lam, theta).sum()
