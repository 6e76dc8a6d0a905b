"""Coefficients that the penalty leaves free, because lam is 0 or their factors are.

In this module "free" means unpenalized, which is not its meaning in `newton/__init__.py`.

Free columns may be collinear, and the optimum is then one of many. The solvers report that, and
return the optimum of least norm. A ridge's factorization does so by itself, and `routes.py` solves
any penalty that vanishes altogether as a ridge. Other cases need the step in `with_least_norm`.

Code for such cases takes time to compile and memory to reserve, even if it never runs. So before
tracing, `Unpenalized.of` looks at the lams and factors that the caller gave, and records which
cases can arise. Values that are traced cannot be looked at, and must be provided for in full.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg.design.on_device import power_of_two
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, is_traced
from jaxreg.linalg.loops import choose, when
from jaxreg.linalg.pencil import Whitening
from jaxreg.newton import collinear
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.newton.state import Outcome
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status

# Where the number of free columns is unknown, at most this many are searched for collinearity. The
# program reserves the memory of their matrices whether it needs them or not.
_MAX_UNKNOWN_FREE_COLUMNS = 1024

# In a multinomial model with more coefficients than this, the matrices of a factorization take far
# more memory than the data. So a ridge, and its derivative, are left to conjugate gradients. The
# exact value is a tuning choice.
MAX_FACTORED_CLASS_SIZE = 1024


class Unpenalized(NamedTuple):
    """The cases of free coefficients that a program provides for. It is a static argument."""

    # Whether a penalty that is not a ridge may vanish altogether, as it does at lam = 0.
    lam_may_be_zero: bool = False
    # How many columns, with the intercept, `with_least_norm` can search. 0 skips that step.
    max_free_columns: int = 0
    # Whether conjugate gradients have a factorization to fall back on. See `needs_fallback`.
    fallback: bool = True

    @classmethod
    def of(cls, problem: Problem, lams: ArrayLike) -> "Unpenalized":
        """Return the cases that can arise, for lams as the caller gave them."""
        if problem.penalty.traits.ridge:
            return cls(fallback=needs_fallback(problem, lams))
        return cls.of_penalty(problem.penalty, lams)

    @classmethod
    def of_penalty(cls, penalty: PenaltyTerm, lams: ArrayLike) -> "Unpenalized":
        """Return the cases that can arise under any family. This always keeps the fallback."""
        if penalty.traits.ridge:
            return cls()

        # Bounds still apply at lam = 0, so a bounded penalty never vanishes altogether. Which of
        # its columns are then free depends on the answer.
        bounded = penalty.traits.bounded
        all_columns = penalty.size + 1
        has_zero_lam = is_traced(lams) or not np.all(np.asarray(lams))

        if is_traced(penalty) or (has_zero_lam and bounded):
            max_free_columns = min(all_columns, _MAX_UNKNOWN_FREE_COLUMNS)
            return cls(lam_may_be_zero=not bounded, max_free_columns=max_free_columns)

        is_penalized = jax.device_get(penalty).penalized
        free_slopes = int(np.count_nonzero(~is_penalized))
        max_free_columns = 0
        if free_slopes > 1:
            # Rounding up lets similar penalties share one compiled program.
            max_free_columns = min(power_of_two(free_slopes + 1), all_columns, SQUARE_LIMIT)

        may_vanish = has_zero_lam or free_slopes == penalty.size
        return cls(lam_may_be_zero=may_vanish and not bounded, max_free_columns=max_free_columns)


def needs_fallback(problem: Problem, lams: ArrayLike) -> bool:
    """Return whether to compile a factorization for the fits on which conjugate gradients fail.

    Only a large multinomial model does without, and only if a ridge is known to penalize every
    slope. Its optimum is then unique, and the ridge bounds the error of conjugate gradients.
    """
    penalty = problem.penalty
    classes = problem.family.n_outputs
    is_costly = classes > 1 and classes * (penalty.size + 1) > MAX_FACTORED_CLASS_SIZE
    if not (is_costly and penalty.traits.ridge):
        return True

    if is_traced((lams, penalty)):
        return True
    has_zero_lam = not np.all(np.asarray(lams))
    return has_zero_lam or not jax.device_get(penalty).penalized.all()


def with_least_norm(
    data: ScaledData, problem: ScaledProblem, lams: Array, fits: Outcome, max_columns: int
) -> Outcome:
    """Return one target's fits, each moved to least norm if its free columns are collinear.

    The fits that are moved are marked as `singular`. At most `max_columns` are searched.
    """
    least_squares = data.squares()
    if problem.penalty.traits.bounded:
        return _least_norm_within_bounds(problem, least_squares, lams, fits, max_columns)

    # Without bounds, all the fits have the same free columns, and share one search.
    free = jnp.asarray(collinear.free_columns(problem, in_force=True))

    def move_all() -> Outcome:
        columns, whitening = _search_free_columns(least_squares, free, max_columns)

        # Columns that are only nearly collinear leave an error that the solver could not see.
        residual, code = collinear.with_hidden_error(problem, whitening, fits.residual, fits.code)
        checked = fits._replace(residual=residual, code=code)
        return jax.vmap(lambda fit: _move_to_least_norm(problem, fit, columns, whitening))(checked)

    return when(_may_be_collinear(free), move_all, fits)


def _least_norm_within_bounds(
    problem: ScaledProblem,
    least_squares: ScaledProblem,
    lams: Array,
    fits: Outcome,
    max_columns: int,
) -> Outcome:
    """Search each fit separately, since a column is not free in a fit where a bound holds it."""

    def move_one(lam_and_fit: tuple[Array, Outcome]) -> Outcome:
        lam, fit = lam_and_fit
        free = collinear.free_columns(problem, lam > 0)
        free &= collinear.movable_columns(problem, fit.theta)

        def move() -> Outcome:
            columns, whitening = _search_free_columns(least_squares, free, max_columns)
            return _move_to_least_norm(problem, fit, columns, whitening)

        return when(_may_be_collinear(free), move, fit)

    return jax.lax.map(move_one, (lams, fits))


def _may_be_collinear(free: Array) -> Array:
    """Return whether at least two slopes are free.

    A single standardized column cannot be collinear with the intercept.
    """
    return free[1:].sum() > 1


def _search_free_columns(
    least_squares: ScaledProblem, free: Array, max_columns: int
) -> tuple[Array, Whitening]:
    """Return the indices of `max_columns` columns, and the null space of the free ones among them.

    Shapes are fixed, so other columns pad the list. They are held at 0 and take no part.
    """
    free_first = jnp.argsort(~free)
    columns = jnp.sort(free_first[:max_columns])
    on_free_columns = replace(least_squares.restricted(columns), live=free[None, columns])
    return columns, collinear.whitening(on_free_columns)


def _move_to_least_norm(
    problem: ScaledProblem, fit: Outcome, columns: Array, whitening: Whitening
) -> Outcome:
    """Return a converged fit without its component in the null space, and any other unchanged."""
    theta = collinear.of_least_norm(problem, fit.theta, columns, whitening.excess)
    is_one_of_many = whitening.singular & (fit.code[0] == Status.CONVERGED)
    moved = fit._replace(theta=theta, singular=fit.singular | True)
    return choose(is_one_of_many, moved, fit)
