"""Factored Hessians, which turn gradients into Newton steps.

One is built at a single lane, the anchor. It serves the neighbouring lams too, for as long as
their steps shrink quickly.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.linalg import pencil
from jaxreg.linalg.pencil import Pencil, Whitening
from jaxreg.linalg.products import matmul
from jaxreg.linalg.support import SupportSolver
from jaxreg.paths import subproblem
from jaxreg.paths.problem import ScaledProblem
from jaxreg.paths.subproblem import Lanes

# Standardized coefficients that have moved less than this leave the Hessian much as it was.
_SMALL_DRIFT = 0.01
_LENT = 1e4  # how many times its own curvature a badly fitted row may be lent


class Step(NamedTuple):
    step: np.ndarray
    doubt: np.ndarray | float = 1.0  # how many times larger than the step the error may be
    floor: np.ndarray | float = 0.0  # a relative error that the step cannot show
    rate: np.ndarray | float = 1.0  # the share of the error that the step leaves, if that is known
    singular: bool = False  # whether the Hessian is
    inadequate: bool = False  # whether a shared factorization would do better


class Curvature(Protocol):
    exact: bool  # whether building it again could bring nothing

    def step(self, lanes: Lanes, damping: np.ndarray) -> Step: ...


def damping_doubt(problem: ScaledProblem, damping: np.ndarray | float) -> np.ndarray | float:
    """Curvature that was lent after a rejected step may hide an error, so it certifies nothing."""
    return 1.0 if problem.family.needs_damping else 1 + _LENT * damping


class Anchor(NamedTuple):
    lam: float
    theta: np.ndarray
    damping: float
    hessian: np.ndarray  # of the loss

    def staleness(self, problem: ScaledProblem, lanes: Lanes) -> np.ndarray:
        """How many times too steep the loss's Hessian may be at each lane.

        Curvature fades fastest where rows are nearly separated, and there in proportion to lam.
        """
        if problem.family.quadratic:
            return np.ones(len(lanes.lam))
        drift = abs(lanes.theta - self.theta).max(1) / (_SMALL_DRIFT * problem.unit)
        return np.fmin(self.lam_ratio(lanes), 1 + drift**2) * damping_doubt(problem, self.damping)

    def lam_ratio(self, lanes: Lanes) -> np.ndarray:
        return np.fmax(self.lam / lanes.lam[:, 0], 1)


def whiten(problem: ScaledProblem, anchor: Anchor) -> Whitening:
    """A basis in which the Hessian of loss and penalty is the identity."""
    pin = anchor.hessian.trace() / problem.size
    system = problem.with_penalty(anchor.hessian, anchor.lam, pin)
    basis, growth = pencil.cholesky_whitening(system)
    if growth * problem.eps < pencil.SOUND:
        return Whitening(basis=basis, projector=np.zeros(0), singular=False)
    rough = np.asarray(pencil.rough_whitening(system, problem.eps))
    whitened = problem.loss.whitened_hessian(anchor.theta, anchor.damping, rough)
    whitened += problem.penalty_in_basis(rough, anchor.lam, pin)
    ridge = problem.penalty.curvature(1.0)
    norm = np.where(ridge > 0, ridge, problem.inv_scale**2)
    return pencil.refined_whitening(rough, whitened, norm, problem.eps)


class PencilCurvature:
    """For a smooth penalty: a step is two matrix products."""

    def __init__(self, problem: ScaledProblem, anchor: Anchor, rotate: bool) -> None:
        self.problem, self.anchor, self.rotated = problem, anchor, rotate
        self.whitening, self.exact = whiten(problem, anchor), False
        self.pencil = Pencil.of(
            self.whitening.basis, problem.penalty.curvature(1.0), anchor.lam, rotate
        )

    def step(self, lanes: Lanes, damping: np.ndarray) -> Step:
        problem, singular = self.problem, bool(self.whitening.singular)
        gradient = lanes.gradient + problem.penalty.gradient(lanes.theta, lanes.lam)
        step = -np.asarray(self.pencil.solve(gradient, self.pencil.divisors(lanes.lam)))
        if singular:
            step += matmul(lanes.theta, self.whitening.projector.T) - lanes.theta
        ratio = self.anchor.lam_ratio(lanes)
        # Far below its own lam, a pencil's divisors are lost to rounding.
        rounding = np.maximum(ratio * problem.eps**0.25, 1)
        doubt = self.anchor.staleness(problem, lanes) * rounding
        doubt = doubt if self.rotated else np.maximum(doubt, ratio)
        return Step(step=step, doubt=doubt, singular=singular)


class SupportCurvature:
    """For a penalty with kinks or bounds: the Hessian, factored on each lane's support."""

    def __init__(self, problem: ScaledProblem, anchor: Anchor) -> None:
        self.problem, self.anchor = problem, anchor
        self.ridge = np.asarray(problem.penalty.curvature(1.0))
        self.has_ridge = bool(self.ridge.any())
        self.exact = problem.family.quadratic and not self.has_ridge
        pin = anchor.hessian.trace() / problem.size
        self.level = pin**0.5  # the gradient's rounding error grows with the curvature
        self.solver = SupportSolver(
            problem.with_penalty(anchor.hessian, anchor.lam, pin), pin, problem.eps
        )

    def step(self, lanes: Lanes, damping: np.ndarray) -> Step:
        problem, self._pivots = self.problem, np.ones(len(lanes.lam))
        lanes = lanes._replace(noise=lanes.noise * self.level)
        end, reached = subproblem.minimize(self, problem.penalty, lanes, 100 + 4 * problem.size)
        anchor = self.anchor
        doubt = np.maximum(
            anchor.staleness(problem, lanes), anchor.lam_ratio(lanes) * self.has_ridge
        )
        floor = np.where(reached, problem.eps / self._pivots, 1)
        return Step(step=end - lanes.theta, doubt=doubt, floor=floor)

    def times(self, lanes: Lanes, v: np.ndarray) -> np.ndarray:
        product = matmul(v, self.anchor.hessian)
        if self.has_ridge:  # the factor holds the anchor's ridge, so the model must too
            product += (self.anchor.lam - lanes.lam) * self.ridge * v
        return product

    def solve(self, lanes: Lanes, face: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        step, self._pivots[lanes.place] = self.solver.solve(
            face, rhs, lanes.theta, 10 * lanes.noise
        )
        return step
