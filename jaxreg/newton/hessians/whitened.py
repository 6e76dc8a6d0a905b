"""H + lam D for a ridge, factored as accurately as the rows allow. One factor serves many lams."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.linalg import dense, null_space, pencil
from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio
from jaxreg.linalg.loops import chosen_lazily, when
from jaxreg.linalg.pencil import Pencil, Whitening
from jaxreg.linalg.products import matmul
from jaxreg.newton.hessians.protocol import NewtonSystem, Step
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point


def whiten(
    problem: ScaledProblem, point: Point, magnifies: Callable[[Array, Array], Array] | None = None
) -> Whitening:
    """A basis in which one fit's Hessian is I: by Cholesky, or if that is unsound, from rows.

    From Cholesky's basis and growth, `magnifies` may give a greater growth for the caller's use.
    """
    assert point.hessians is not None
    xp = namespace(point.hessians)
    diagonal = problem.lam[0] * problem.penalty.l2 + ~problem.live.any(0)
    basis, growth = pencil.cholesky_whitening(problem.pinned(point.hessians[0]) + xp.diag(diagonal))
    plain = Whitening(basis, excess=xp.zeros_like(basis), singular=xp.asarray(False))
    if magnifies is not None:
        growth = xp.maximum(growth, magnifies(basis, growth))
    # Refinement would converge at `SOUND`, but only to the gradient's rounding times the growth.
    unsound = ~(growth * problem.eps < min(pencil.SOUND, problem.eps ** (1 / 3)))
    return when(unsound, lambda: _from_rows(problem, point, diagonal), plain)


def _from_rows(problem: ScaledProblem, point: Point, diagonal: Array) -> Whitening:
    """`diagonal` is what the penalty adds to the loss's Hessian."""
    assert point.hessians is not None
    xp = namespace(point.hessians)
    # A penalty that outweighs a column's own curvature is not lost to rounding beside it.
    strong = xp.where(diagonal > dense.diagonal_of(point.hessians[0]), diagonal, 0)
    directions = _directions(problem, point, strong)
    null = null_space.projector(directions)
    excess = null_space.excess(null, _norm(problem, null))
    basis = directions.basis * ~directions.null
    basis = basis - matmul(excess, basis)
    weak = diagonal - strong
    return Whitening(
        basis=chosen_lazily(weak.any(), lambda: null_space.with_penalty(basis, weak), basis),
        excess=excess,
        # The trace of a projector counts its directions. These lie wholly in unpenalized columns.
        singular=(dense.diagonal_of(excess) * (diagonal == 0)).sum() > 0.5,
    )


def _directions(problem: ScaledProblem, point: Point, diagonal: Array) -> null_space.Directions:
    """Those of the loss's Hessian plus a diagonal."""
    assert point.hessians is not None
    xp = namespace(point.hessians)
    hessian = point.hessians[0]
    own = dense.diagonal_of(hessian)

    def in_basis(basis: Array) -> Array:
        matrix = problem.loss.hessian_in_basis(point.theta, point.damping, basis)
        # As squares, since the long vectors of a null space would magnify any rounding in a sum.
        matrix += matmul(basis.T * diagonal, basis)
        if problem.family.n_outputs > 1:
            shifts = basis.T - problem.centring()(basis.T)
            matrix += matmul(shifts * problem.shift_curvature(own), shifts.T)
        return matrix

    whole = problem.pinned(hessian) + xp.diag(diagonal)
    strict = problem.lam[0, 0] > 0
    directions = null_space.principal_directions(whole, in_basis, problem.eps, strict)
    if problem.family.quadratic:
        return directions
    basis, null, _ = directions
    # Rows that are predicted very badly have a slope and no curvature. A step must follow that.
    slope = absolute(matmul(point.gradient, basis))
    rounding = problem.eps**0.5 * (largest(point.gradient) + problem.unit * own.mean())
    sloping = null & (slope > rounding * absolute(basis).sum(0))
    return directions._replace(null=null & ~sloping.any())


def _norm(problem: ScaledProblem, null: Array) -> Array:
    """The weight of each squared coefficient in the norm that chooses among equal losses."""
    xp = namespace(null)
    ridge = problem.penalty.l2
    in_units_of_x = problem.inv_scale**2 * problem.is_slope
    weights = xp.where((ridge > 0) | (problem.lam[0] > 0), ridge, in_units_of_x)
    # An unpenalized column must take all of an effect that it shares with penalized ones.
    negligible = problem.eps**0.75 * (null**2 * weights).sum(1)
    unpenalized = xp.where(negligible > 0, negligible, in_units_of_x)
    return xp.where(weights > 0, weights, unpenalized).clip(xp.finfo(ridge.dtype).tiny ** 0.9)


class Whitened(NamedTuple):
    """A step is two matrix products."""

    pencil: Pencil
    excess: Array  # see `Whitening`
    singular: Array
    rotated: Array  # see `Pencil.of`
    diagonal: Array

    @classmethod
    def of(cls, problem: ScaledProblem, point: Point, rotate: bool) -> "Whitened":
        basis, excess, singular = whiten(problem, point)
        factors = Pencil.of(basis, problem.penalty.l2, problem.lam[0, 0], rotate)
        assert point.hessians is not None
        return cls(
            pencil=factors,
            excess=excess,
            singular=singular,
            rotated=namespace(basis).asarray(rotate),
            diagonal=dense.diagonal_of(point.hessians),
        )

    @property
    def has_null_space(self) -> Array:
        return dense.diagonal_of(self.excess).sum() > 0.5

    def reaches(self, lam: Array, eps: float) -> Array:
        """Whether a step for this lam is worth taking."""
        own = self.pencil.lam
        return (lam == own) | ((lam >= own * eps**0.5) & (lam * eps**0.5 <= own) & ~self.singular)

    def step(self, theta: Array, rhs: Array, lam: Array) -> Array:
        """The Newton step, and along a null space the move to least norm."""
        step = self.pencil.solve(rhs, self.pencil.divisors(lam))
        if namespace(step) is np and not self.has_null_space:
            return step
        return step - matmul(theta, self.excess.T)

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        xp, lam = namespace(*system), problem.lam
        reaches, direction = (
            self.reaches(lam, problem.eps),
            self.step(system.theta, system.rhs, lam),
        )
        direction = problem.centring()(xp.where(reaches & system.free, direction, 0))
        # Below its own lam the factor is too steep, or its divisors are lost to rounding.
        steepness = ratio(self.pencil.lam, lam) * xp.where(self.rotated, problem.eps**0.25, 1)
        floor = xp.where(reaches, steepness * problem.relative(direction, system.theta), 1)
        return Step(direction, floor=floor, singular=self.singular & reaches)
