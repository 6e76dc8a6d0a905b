"""The Hessian as a matrix, which each fit factors on its own free entries."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, any_in_row, epsilon, largest, namespace, ratio
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.cholesky import Factors
from jaxreg.linalg.loops import repeat, when, zeros_like_result
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import on_cpu, room_for
from jaxreg.linalg.segments import scattered
from jaxreg.linalg.shared_cholesky import SharedFactors
from jaxreg.newton.hessians.protocol import NewtonSystem, Step, above_zero
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

_IN_CACHE = 2**17  # numbers, in the systems that the host factors at once
_SHARING_ROOM = 2**23  # and in those that share a part of their factor (64 MB)
_WORTH_SHARING = 48  # common entries; a smaller matrix is factored in less time than Python takes
# A compiled CPU program factors a stack one matrix at a time in any case. Past this size it is
# quicker not to build the stack, and to skip the fits that are done.
_FACTORED_ALONE = 64
# Past this size it also compiles the factorization of half the entries, for supports that fit in
# that. It takes an eighth of the work, and a lasso sweep gains 2.9x on ames and 1.8x on digits.
_HALVED = 200
_TRIES, _MORE_JITTER = 4, 100  # for a factorization that rounding has spoiled
# A flat direction gathers the jitter of all its columns in the pivot of the last. If that column
# has a small part in it, as a rare level does, the pivot can pass for a true one. So a pivot
# that is this many times below its diagonal is tested.
_DOUBTFUL_GROWTH = 1e8
_GATHERED = 10  # a flat direction's pivot seldom gathers the jitter of more columns than this


class _Attempt(NamedTuple):
    step: Step
    again: Array
    failures: Array  # of the factorization, so far
    compared: Array  # whether the jitter is raised, to see which pivots grow with it
    pivots: Array  # before it was raised


class Matrices(NamedTuple):
    """One for each fit, or one for them all."""

    stack: Array
    diagonal: Array

    @classmethod
    def of(cls, problem: ScaledProblem, point: Point) -> "Matrices":
        assert point.hessians is not None
        stack = problem.pinned(point.hessians)
        return cls(stack, diagonal=above_zero(problem, dense.diagonal_of(stack)))

    @property
    def cheap(self) -> bool:
        return True

    def times(self, v: Array) -> Array:
        if len(self.stack) == 1:
            return matmul(v, self.stack[0])
        return matmul(self.stack, v[..., None])[..., 0]

    def select(self, fits: Array) -> "Matrices":
        return self if len(self.stack) == 1 else Matrices(self.stack[fits], self.diagonal[fits])

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        """A few fits at a time. Those that have nothing to solve are left out where they can be."""
        fits, size = system.rhs.shape

        def some(rows: Array) -> Step:
            lam = problem.lam if len(problem.lam) == 1 else problem.lam[rows]
            return self.select(rows)._solve(
                problem, lam, NewtonSystem._make(part[rows] for part in system)
            )

        def if_pending(row: Array) -> Step:
            compute = partial(some, row[None])
            return when(system.free[row], compute, zeros_like_result(compute))

        if namespace(*system) is not np:
            alone = on_cpu() and size > _FACTORED_ALONE
            width = 1 if alone else room_for(3 * size**2, system.rhs.dtype)
            if fits <= width:
                return self._solve(problem, problem.lam, system)
            found = map_in_chunks(if_pending, jax.numpy.arange(fits), width)
            return Step._make(part[:, 0] for part in found)
        pending = np.flatnonzero(system.free.any(1))
        own = self._own_entries(problem, system.free[pending])
        width = max(_IN_CACHE // size**2, 1) if own is None else _SHARING_ROOM // own**2 + 1
        if own is None and fits <= width:
            return self._solve(problem, problem.lam, system)
        step = Step(np.zeros((fits, size)), np.zeros((fits, 1)), np.zeros((fits, 1), bool))
        for start in range(0, len(pending), width):
            for whole, part in zip(step, some(rows := pending[start : start + width]), strict=True):
                whole[rows] = part
        return step

    def _own_entries(self, problem: ScaledProblem, free: Array) -> int | None:
        """How many entries each fit must factor for itself, if the fits can share the others.

        They can where they have one Hessian, and the penalty adds no curvature to it.
        """
        penalty = problem.penalty
        if namespace(free) is not np or len(self.stack) > 1 or len(free) < 2:
            return None
        if not penalty.traits.elastic or penalty.l2.any():
            return None
        common = int(free.all(0).sum())
        own = int(free.any(0).sum()) - common
        return own if common >= _WORTH_SHARING and own else None

    def _solve(self, problem: ScaledProblem, lam: Array, system: NewtonSystem) -> Step:
        xp, free = namespace(*system), system.free
        curvature = problem.penalty.curvature(system.theta, system.gradient, lam)
        if curvature.jacobians is not None:
            raised = self.diagonal + problem.eps**0.75 * self.diagonal.clip(1e-3)
            jacobians = curvature.jacobians(dense.masked(self.stack, free, raised))
            zero = xp.zeros_like(system.rhs[:, :1])
            return Step(dense.solve(jacobians, system.rhs), floor=zero, singular=zero > 0)
        stack, bend = self.stack, curvature.diagonal
        if curvature.matrices is not None:
            bend = dense.diagonal_of(matrices := curvature.matrices())
            stack = stack + matrices
        if self._own_entries(problem, free):
            return _by_cholesky(problem, SharedFactors.of, stack, self.diagonal, bend, system)

        def among(entries: Array | None) -> Step:
            """By factors of these entries alone, which hold the free ones. None is all."""
            if entries is None:
                return _by_cholesky(problem, Factors.of, stack, self.diagonal, bend, system)
            part = NewtonSystem._make(whole[:, entries] for whole in system)
            matrices = stack.take(entries, 1).take(entries, 2)
            diagonals = self.diagonal[:, entries], bend[:, entries]
            step = _by_cholesky(problem, Factors.of, matrices, *diagonals, part)
            return step._replace(direction=scattered(step.direction, entries, problem.size))

        used = free.any(0)
        if xp is np:
            return among(np.flatnonzero(used) if 0 < used.sum() < problem.size else None)
        if not (on_cpu() and problem.penalty.traits.selects and problem.size > _HALVED):
            return among(None)
        half = problem.size // 2
        few = used.sum() <= half
        in_half = partial(among, xp.argsort(~used)[:half])
        step = when(few, in_half, zeros_like_result(in_half))
        return when(~few, partial(among, None), step)


def _shortfall(factors: Factors | SharedFactors, jitter: Array, ridge: Array) -> Array:
    """By how many times a step falls short where the jitter outweighs an L2 term, and else 0."""
    xp = namespace(jitter, ridge)
    curvature = xp.maximum(ridge, factors.pivots - _GATHERED * jitter)
    return largest(ratio(jitter, curvature * ((ridge > 0) & (curvature < jitter))))


def _by_cholesky(
    problem: ScaledProblem,
    factor: Callable[[Array, Array, Array, Array], Factors | SharedFactors],
    stack: Array,
    diagonal: Array,
    bend: Array,
    system: NewtonSystem,
) -> Step:
    """`diagonal` is the loss's, and `bend` the penalty's."""
    xp, (theta, _, free, rhs, noise) = namespace(*system), system
    traits = problem.penalty.traits
    least_jitter = 20 * problem.eps + 2 * free.shape[1] * epsilon(rhs)

    def attempt(last: _Attempt) -> _Attempt:
        # Where the model curves down, the next try takes the penalty to be linear.
        total = diagonal + xp.where(last.failures > 0, bend.clip(0), bend)
        raises = (last.failures - (not traits.convex)).clip(0) + last.compared
        jitter = least_jitter * _MORE_JITTER**raises
        factors = factor(stack, total, free, jitter)
        # A pivot that has grown with the jitter was little else.
        grown = last.compared & (factors.pivots > 2 * last.pivots)
        factors = factors._replace(flat=factors.flat | grown)
        growth = xp.where(free & ~factors.flat, diagonal / factors.pivots, 0).max(1, keepdims=True)
        flat = any_in_row(factors.flat & free)
        doubtful = (growth > _DOUBTFUL_GROWTH) & ~last.compared
        # A ridge gives up there. Its whitened Hessian can tell a small eigenvalue from 0.
        floor = xp.where((flat | doubtful) & traits.ridge, np.nan, problem.eps * growth)
        direction = factors.solve(rhs, 10 * noise)
        if traits.elastic and not traits.ridge and (xp is not np or bend.any()):
            size = ratio(largest(direction), largest(theta) + problem.eps**0.25 * problem.unit)
            # The gradient's rounding alone makes steps of this size, though one may miss it.
            size = xp.maximum(size, problem.eps / (jitter * problem.rows**0.5))
            floor = xp.maximum(floor, size * _shortfall(factors, jitter * total, bend * free))
        doubtful &= not traits.ridge
        failed = xp.isnan(growth)
        return _Attempt(
            step=Step(direction=direction, floor=floor, singular=flat),
            again=(failed & (last.failures + 1 < _TRIES)) | doubtful,
            failures=last.failures + failed,
            compared=last.compared | doubtful,
            pivots=xp.where(last.compared, last.pivots, factors.pivots),
        )

    zero = xp.zeros_like(rhs[:, :1])
    no_step = Step(direction=xp.zeros_like(rhs), floor=zero, singular=zero > 0)
    start = _Attempt(no_step, zero == 0, failures=zero, compared=zero > 0, pivots=no_step.direction)
    return repeat(lambda last: last.again, attempt, start).step
