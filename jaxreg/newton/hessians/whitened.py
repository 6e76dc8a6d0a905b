"""H + lam D for a ridge, factored as accurately as the rows allow. One factor serves many lams."""

from typing import NamedTuple

from jaxreg.linalg import dense, pencil
from jaxreg.linalg.arrays import Array, namespace, ratio
from jaxreg.linalg.loops import chosen_lazily, when
from jaxreg.linalg.pencil import Pencil, Whitening
from jaxreg.linalg.products import matmul
from jaxreg.newton.hessians.protocol import NewtonSystem, Step
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point


def whiten(problem: ScaledProblem, point: Point) -> Whitening:
    """A basis in which one fit's Hessian is I: by Cholesky, or if that is unsound, from rows."""
    assert point.hessians is not None
    xp, ridge, hessian = namespace(point.hessians), problem.penalty.l2, point.hessians[0]
    diagonal = problem.lam[0] * ridge + ~problem.live.any(0)
    system = problem.pinned(hessian) + xp.diag(diagonal)

    def from_rows() -> Whitening:
        rough = pencil.rough_whitening(system, problem.eps)
        whitened = problem.loss.hessian_in_basis(point.theta, point.damping, rough)
        # As squares, since the long vectors of a null space would magnify any rounding in a sum.
        whitened += matmul(rough.T * diagonal, rough)
        if problem.family.n_outputs > 1:
            shifts = rough.T - problem.centring()(rough.T)
            level = problem.shift_curvature(dense.diagonal_of(hessian))
            whitened += matmul(shifts * level, shifts.T)
        norm = xp.where(ridge > 0, ridge, problem.inv_scale**2 * problem.is_slope)
        return pencil.refined_whitening(rough, whitened, norm, problem.eps)

    basis, growth = pencil.cholesky_whitening(system)
    plain = Whitening(basis, excess=xp.zeros_like(basis), singular=xp.asarray(False))
    return when(~(growth * problem.eps < pencil.SOUND), from_rows, plain)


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

    def reaches(self, lam: Array, eps: float) -> Array:
        """Whether a step for this lam is worth taking."""
        own = self.pencil.lam
        return (lam == own) | ((lam >= own * eps**0.5) & (lam * eps**0.5 <= own) & ~self.singular)

    def step(self, theta: Array, rhs: Array, lam: Array) -> Array:
        """The Newton step, and along a null space the move to least norm."""
        step = self.pencil.solve(rhs, self.pencil.divisors(lam))
        return chosen_lazily(self.singular, lambda: step - matmul(theta, self.excess.T), step)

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
