"""The Hessian as a dense matrix, which each fit factors on its own free entries.

The free entries change from one round of `newton/subproblem.py` to the next, so each solve has a
new factorization. The numerical work is in `jittered_cholesky.py`. This module adds the penalty's
Hessian, and arranges the work so that it is quick and its memory is bounded: it decides how many
fits are factored at once, and leaves out the entries that no fit needs.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, Operator, namespace, scattered
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.cholesky import Factors, SharedFactors
from jaxreg.linalg.loops import when, zeros_like_result
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import on_cpu, room_for
from jaxreg.newton.hessians import jittered_cholesky
from jaxreg.newton.hessians.protocol import NewtonSystem, Step, positive_diagonal
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

# The host factors systems of this many numbers in all at once (1 MB), so that they stay in cache.
_NUMBERS_IN_CACHE = 2**17

# Systems that share part of their factor gain from larger groups, so they may have 64 MB.
_NUMBERS_WHEN_SHARING = 2**23

# Fits share part of a factor only if they have this many free entries in common. A smaller matrix
# is factored in less time than Python takes to arrange the sharing.
_MIN_COMMON_ENTRIES = 48

# A compiled CPU program factors a stack one matrix at a time in any case. Past this size it is
# quicker not to build the stack, and to skip the fits that are done.
_MAX_STACKED_SIZE = 64

# Past this size, if the penalty selects, a CPU program also holds a factorization of half the size.
# It is used when at most half of the entries are free, and takes an eighth of the work. That makes
# a sweep over a lasso's lams 2.9 times quicker on the Ames data, and 1.8 times on the digits data.
_MAX_UNHALVED_SIZE = 200

# A compiled solve is given room for this many matrices for each fit.
_MATRICES_PER_FIT = 3

# The LU solve raises each diagonal entry by a *jitter*, which is eps to this power times the larger
# of that entry and `_LU_LEAST_DIAGONAL`. The solve has no retries, so the jitter must be well above
# rounding. The exact values are tuning choices.
_LU_JITTER_POWER = 0.75
_LU_LEAST_DIAGONAL = 1e-3


class Matrices(NamedTuple):
    """The loss's Hessians as matrices: one for each fit, or one for all the fits."""

    stack: Array  # (fits or 1, entries, entries)
    diagonal: Array  # (fits or 1, entries), raised to be positive

    @classmethod
    def of(cls, problem: ScaledProblem, point: Point) -> "Matrices":
        """Take the Hessians that were evaluated at `point`."""
        assert point.hessians is not None
        stack = problem.with_shift_curvature(point.hessians)
        return cls(stack, diagonal=positive_diagonal(problem, dense.diagonal_of(stack)))

    @property
    def is_matrix(self) -> bool:
        return True

    def times(self, v: Array) -> Array:
        """Return H v for each fit's row of v."""
        if len(self.stack) == 1:
            return matmul(v, self.stack[0])
        return matmul(self.stack, v[..., None])[..., 0]

    def select(self, fits: Array) -> "Matrices":
        """Return the Hessians of the fits with these indices."""
        if len(self.stack) == 1:
            return self
        return Matrices(self.stack[fits], self.diagonal[fits])

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        """Solve each fit's system, in groups of fits that are small enough to factor together."""
        if namespace(*system) is np:
            return self._solve_on_host(problem, system)
        return self._solve_compiled(problem, system)

    def _solve_on_host(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        """Loop over the groups in Python, and leave out the fits that have no free entry."""
        fits, size = system.rhs.shape
        pending = np.flatnonzero(system.free.any(1))

        unshared = self._count_unshared_entries(problem, system.free[pending])
        if unshared is None:
            group_size = max(_NUMBERS_IN_CACHE // size**2, 1)
            if fits <= group_size:
                return self._solve_together(problem, problem.lam, system)
        else:
            group_size = _NUMBERS_WHEN_SHARING // unshared**2 + 1

        step = Step(
            direction=np.zeros((fits, size)),
            floor=np.zeros((fits, 1)),
            singular=np.zeros((fits, 1), bool),
        )
        for start in range(0, len(pending), group_size):
            group = pending[start : start + group_size]
            group_step = self._solve_group(problem, system, group)
            for whole, part in zip(step, group_step, strict=True):
                whole[group] = part
        return step

    def _solve_compiled(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        """Loop over the groups in JAX, and skip each group in which no fit has a free entry."""
        fits, size = system.rhs.shape
        if on_cpu() and size > _MAX_STACKED_SIZE:
            group_size = 1
        else:
            group_size = room_for(_MATRICES_PER_FIT * size**2, system.rhs.dtype)
        if fits <= group_size:
            return self._solve_together(problem, problem.lam, system)

        def solve_if_pending(fit: Array) -> Step:
            solve_fit = partial(self._solve_group, problem, system, fit[None])
            return when(system.free[fit], solve_fit, zeros_like_result(solve_fit))

        steps = map_in_chunks(solve_if_pending, jax.numpy.arange(fits), group_size)
        return Step._make(part[:, 0] for part in steps)

    def _solve_group(self, problem: ScaledProblem, system: NewtonSystem, fits: Array) -> Step:
        """Solve the systems of the fits with these indices."""
        lam = problem.lam if len(problem.lam) == 1 else problem.lam[fits]
        group_system = NewtonSystem._make(part[fits] for part in system)
        return self.select(fits)._solve_together(problem, lam, group_system)

    def _solve_together(self, problem: ScaledProblem, lam: Array, system: NewtonSystem) -> Step:
        """Add the penalty's Hessian at `lam`, and solve all of these systems at once."""
        curvature = problem.penalty.curvature(system.theta, system.gradient, lam)
        if curvature.jacobians is not None:
            return self._solve_by_lu(problem, curvature.jacobians, system)

        stack = self.stack
        penalty_diagonal = curvature.diagonal
        if curvature.matrices is not None:
            penalty_matrices = curvature.matrices()
            penalty_diagonal = dense.diagonal_of(penalty_matrices)
            stack = stack + penalty_matrices

        if self._count_unshared_entries(problem, system.free):
            return jittered_cholesky.solve(
                problem, SharedFactors.of, stack, self.diagonal, penalty_diagonal, system
            )
        return _solve_on_used_entries(problem, stack, self.diagonal, penalty_diagonal, system)

    def _solve_by_lu(
        self, problem: ScaledProblem, jacobians_of: Operator, system: NewtonSystem
    ) -> Step:
        """Solve for a penalty that is known only by its prox.

        Such a penalty has no Hessian to add. Newton's method is applied to its optimality
        conditions instead, and their Jacobian is not symmetric.
        """
        xp = namespace(*system)
        jitter = problem.eps**_LU_JITTER_POWER * self.diagonal.clip(_LU_LEAST_DIAGONAL)
        jacobians = jacobians_of(dense.masked(self.stack, system.free, self.diagonal + jitter))
        zero = xp.zeros_like(system.rhs[:, :1])
        return Step(dense.solve(jacobians, system.rhs), floor=zero, singular=zero > 0)

    def _count_unshared_entries(self, problem: ScaledProblem, free: Array) -> int | None:
        """Count the entries that are free in some fits but not all, or return None not to share.

        Neighbouring lams of a lasso have most of their support in common, and the host can factor
        that part once. This needs one Hessian for all the fits, to which the penalty adds nothing.
        """
        penalty = problem.penalty
        if namespace(free) is not np or len(self.stack) > 1 or len(free) < 2:
            return None
        if not penalty.traits.elastic or penalty.l2.any():
            return None

        common = int(free.all(0).sum())
        unshared = int(free.any(0).sum()) - common
        if common < _MIN_COMMON_ENTRIES or unshared == 0:
            return None
        return unshared


def _solve_on_used_entries(
    problem: ScaledProblem,
    stack: Array,
    loss_diagonal: Array,
    penalty_diagonal: Array,
    system: NewtonSystem,
) -> Step:
    """Solve by Cholesky, leaving out entries that are free in no fit where that is possible."""
    xp = namespace(*system)
    used = system.free.any(0)

    def solve_on_all() -> Step:
        return jittered_cholesky.solve(
            problem, Factors.of, stack, loss_diagonal, penalty_diagonal, system
        )

    def solve_on(entries: Array) -> Step:
        step = jittered_cholesky.solve(
            problem,
            Factors.of,
            matrices=stack.take(entries, 1).take(entries, 2),
            loss_diagonal=loss_diagonal[:, entries],
            penalty_diagonal=penalty_diagonal[:, entries],
            system=NewtonSystem._make(whole[:, entries] for whole in system),
        )
        return step._replace(direction=scattered(step.direction, entries, problem.size))

    if xp is np:
        if 0 < used.sum() < problem.size:
            return solve_on(np.flatnonzero(used))
        return solve_on_all()

    # A compiled program has fixed shapes, so it can only choose among sizes that it has prepared.
    worth_halving = (
        on_cpu() and problem.penalty.traits.selects and problem.size > _MAX_UNHALVED_SIZE
    )
    if not worth_halving:
        return solve_on_all()

    half = problem.size // 2
    half_is_enough = used.sum() <= half
    used_first = xp.argsort(~used)
    solve_on_half = partial(solve_on, used_first[:half])
    step = when(half_is_enough, solve_on_half, zeros_like_result(solve_on_half))
    return when(~half_is_enough, solve_on_all, step)
