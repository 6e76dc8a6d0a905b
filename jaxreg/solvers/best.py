"""The lam with the best held-out score, and the fit to all the rows there."""

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import kernel
from jaxreg.objective.column_scales import with_scaled_penalty
from jaxreg.objective.cost import checked_cost
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status
from jaxreg.solvers.results import Scores, Solution


def _place_of_best(scores: Scores, lams: Array, larger_is_better: bool) -> jax.Array:
    """For all the targets, or for each. A tie goes to the largest lam, as in `fit_cv`."""
    loss = -scores.mean if larger_is_better else scores.mean
    loss = jnp.where(jnp.isnan(loss), jnp.inf, loss)
    strength = lams.sum((1, 2)).reshape(-1, *[1] * (loss.ndim - 1))
    return jnp.where(loss == loss.min(0), strength, -jnp.inf).argmax(0)


def _lam_at(problem: Problem, lams: Array, place: Array) -> jax.Array:
    """From `Problem.as_lams`, the chosen lam with the axes (1 or groups, 1 or targets)."""
    if not place.ndim:
        return jnp.asarray(lams)[place]
    groups = 1 if problem.bands is None else problem.groups
    lams = jnp.broadcast_to(lams, (len(lams), groups, len(place)))
    return jnp.take_along_axis(lams, place[None, None], 0)[0]


def _cost_by_target(problem: Problem, lam: Array, theta: Array) -> jax.Array:
    """A sweep has summed its costs over the targets, so those at their own lams are found again."""

    def one(target: Array, lam: Array, theta: Array) -> jax.Array:
        own, lam = problem.for_target(target).at(lam[:, None])
        return checked_cost(theta[None], with_scaled_penalty(own), lam)

    return jax.vmap(one, (0, 1, 1))(jnp.arange(lam.shape[1]), lam, theta).sum()


def _fit_at(problem: Problem, fits: Solution, scores: Scores, lam: Array, place: Array) -> Solution:
    """From the fits at all the lams. Its status also tells of a score that cannot be trusted."""
    # A fold whose optimum is not unique has still been scored at an optimum.
    doubt = jnp.where(scores.status == Status.ILL_POSED, 0, scores.status)
    best = jax.tree.map(lambda a: a[place], fits._replace(status=jnp.maximum(fits.status, doubt)))
    if place.ndim:
        theta = jnp.take_along_axis(fits.theta, place[None, None], 0)[0]
        best = Solution(
            theta=theta,
            cost=_cost_by_target(problem, lam, theta),
            residual=best.residual.max(),
            steps=best.steps.max(),
            status=best.status.max(),
        )
    is_valid = best.status != Status.INVALID_INPUT
    return best._replace(theta=jnp.where(is_valid, best.theta, jnp.nan))


@kernel("larger_is_better")
def chosen(
    problem: Problem, lams: Array, scores: Scores, fits: Solution, larger_is_better: bool
) -> tuple[jax.Array, Solution]:
    """The best lam and its fit. Scores with an axis of targets choose for each of them."""
    place = _place_of_best(scores, lams, larger_is_better)
    lam = _lam_at(problem, lams, place)
    fit = _fit_at(problem, fits, scores, lam, place)
    return jnp.where(fit.status == Status.INVALID_INPUT, jnp.nan, lam), fit


def shape_of_lam(problem: Problem, given: tuple[int, ...], per_target: bool) -> tuple[int, ...]:
    """That in which `solve` takes the chosen lam, where each of the lams had the `given` shape."""
    if not per_target:
        return given
    groups = () if problem.bands is None else (problem.groups,)
    return (*groups, *problem.output_shape)
