"""The coefficients that a penalty with kinks, bounds or groups leaves free.

A compiled program must be ready for them, unless the caller's lams and factors show that there
are none.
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

# Where it is not known how many columns are free, so many are searched for collinear ones. A
# program reserves the memory of their matrices whether it needs them or not.
_MOST_UNKNOWN_COLUMNS = 1024
# Past so many coefficients, the matrices of a factorization dwarf the data of many classes.
_COSTLY_FACTOR = 1024


def needs_fallback(problem: Problem, lams: ArrayLike) -> bool:
    """Whether to compile a factorization behind conjugate gradients.

    A large model of many classes does without, if a ridge surely holds every slope. Its optimum is
    then unique, and conjugate gradients bound their error by that ridge.
    """
    penalty = problem.penalty
    classes = problem.family.n_outputs
    large = classes > 1 and classes * (penalty.size + 1) > _COSTLY_FACTOR
    if not (large and penalty.traits.ridge) or is_traced((lams, penalty)):
        return True
    return not (np.all(np.asarray(lams)) and jax.device_get(penalty).penalized.all())


class Unpenalized(NamedTuple):
    """What a program must be ready for. It is a static argument."""

    all_columns: bool = False  # at a lam of 0, which a ridge's solver then serves
    some_columns: int = 0  # room for so many that may be collinear, with the intercept
    fallback: bool = True  # a factorization, behind conjugate gradients

    @classmethod
    def of(cls, problem: Problem, lams: ArrayLike) -> "Unpenalized":
        if problem.penalty.traits.ridge:
            return cls(fallback=needs_fallback(problem, lams))
        return cls.of_penalty(problem.penalty, lams)

    @classmethod
    def of_penalty(cls, penalty: PenaltyTerm, lams: ArrayLike) -> "Unpenalized":
        """For any family. A ridge's solver deals with its free columns by itself."""
        if penalty.traits.ridge:
            return cls()
        may_be_zero = is_traced(lams) or not np.all(np.asarray(lams))
        if is_traced(penalty) or (may_be_zero and penalty.traits.bounded):
            room = min(penalty.size + 1, _MOST_UNKNOWN_COLUMNS)
            return cls(all_columns=not penalty.traits.bounded, some_columns=room)
        free = int(np.count_nonzero(~jax.device_get(penalty).penalized))
        room = min(power_of_two(free + 1), penalty.size + 1, SQUARE_LIMIT) if free > 1 else 0
        vanishes = (may_be_zero or free == penalty.size) and not penalty.traits.bounded
        return cls(all_columns=vanishes, some_columns=room)


def _whitening(squares: ScaledProblem, free: Array, room: int) -> tuple[Array, Whitening]:
    """Of so many columns, the free ones first. Those that only fill the room have a ridge."""
    chosen = jnp.sort(jnp.argsort(~free)[:room])
    part = replace(squares.restricted(chosen), live=free[None, chosen])
    return chosen, collinear.whitening(part)


def _moved(problem: ScaledProblem, fit: Outcome, chosen: Array, columns: Whitening) -> Outcome:
    theta = collinear.of_least_norm(problem, fit.theta, chosen, columns.excess)
    tied = columns.singular & (fit.code[0] == Status.CONVERGED)
    return choose(tied, fit._replace(theta=theta, singular=fit.singular | True), fit)


def with_least_norm(
    data: ScaledData, problem: ScaledProblem, lams: Array, found: Outcome, room: int
) -> Outcome:
    """One target's fits. Those with collinear free columns become `singular`, at least norm."""
    squares = data.squares()

    def within_bounds(fit: tuple[Array, Outcome]) -> Outcome:
        lam, outcome = fit
        free = collinear.free_columns(problem, lam > 0)
        free &= collinear.movable_columns(problem, outcome.theta)
        return when(
            free[1:].sum() > 1,
            lambda: _moved(problem, outcome, *_whitening(squares, free, room)),
            outcome,
        )

    if problem.penalty.traits.bounded:  # each fit has its own free columns
        return jax.lax.map(within_bounds, (lams, found))
    free = jnp.asarray(collinear.free_columns(problem, in_force=True))

    def all_at_once() -> Outcome:
        chosen, columns = _whitening(squares, free, room)
        residual, code = collinear.with_hidden_error(problem, columns, found.residual, found.code)
        fits = found._replace(residual=residual, code=code)
        return jax.vmap(lambda fit: _moved(problem, fit, chosen, columns))(fits)

    return when(free[1:].sum() > 1, all_at_once, found)
