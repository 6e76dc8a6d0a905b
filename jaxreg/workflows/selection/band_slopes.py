"""A fold's held-out deviance, and its slope in the log of each group's lam.

At the fit, H dtheta = -P_g theta dlog(lam_g), where P_g is that group's part of the penalty's
Hessian. So with H v = the held-out loss's gradient, one solve gives all the slopes, -v' P_g theta
(Bengio, 2000, "Gradient-based optimization of hyperparameters").
"""

from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.moments import Moments
from jaxreg.inference.at_fit import CurvatureAtFit
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, dot, namespace
from jaxreg.linalg.products import matmul
from jaxreg.newton.derivatives import Response, predictor
from jaxreg.newton.methods import hessian_by_products
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.paths.banded import BandedSquares
from jaxreg.paths.optimum import optimum
from jaxreg.paths.progress import listener
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import PreparedFit

# The relative error allowed in a fit of the search, and in v, of which only the signs are used.
_FIT_ACCURACY, _SLOPE_ACCURACY = 1e-4, 1e-2
_FACTORED = 256  # coefficients, past which conjugate gradients find v sooner


class HeldOut(NamedTuple):
    """Summed over the held-out rows, with a row for each target."""

    deviance: np.ndarray
    slopes: np.ndarray  # (targets, groups)


def _losses(block: Block, family: BaseFamily, theta: Array) -> tuple[Array, Array]:
    """The loss of each target or class, and its gradient."""
    eta = predictor(block, Response(family, target=None, spread=1.0), theta[None])[0]
    weights, xp = block.weights[:, None], namespace(eta)
    loss, slope = (
        xp.where(weights > 0, weights * part, 0)
        for part in family.loss_and_gradient(family.capped(eta), block.y)
    )
    return loss.sum(0), block.X.rmatvec(slope)


class BandedFold:
    """It keeps its last fit, from which the next one starts."""

    def __init__(
        self, job: PreparedFit, train: Source, test: Source, moments: tuple[Moments, Moments] | None
    ) -> None:
        """`moments` are those of the two sides, where least squares has them."""
        assert job.bands is not None
        self.bands, self.trained = job.bands, job.reweighted(train, moments and moments[0])
        self.regression = regression = self.trained.regression(path=True)
        self.gram = moments and regression.scaling.gram(moments[1])
        # Under Cox's loss, the held-out rows count for what they add to the training rows.
        sides = [(1, test)]
        if job.family.couples_rows:
            both = train.map(lambda batch: batch._replace(weights=batch.weights + test.weights))
            sides = [(1, both), (-1, train)]
        parts = [] if moments else [(sign, job.reweighted(side)) for sign, side in sides]
        self.sides = [
            (sign, part.design.standardized(regression.scaling), part.family_on_rows)
            for sign, part in parts
        ]
        self.share = float(moments[1].weight / regression.moments.weight) if moments else 1.0
        self.squares = (
            BandedSquares(regression, job.bands.member_of) if job.family.quadratic else None
        )
        self.last_fit: np.ndarray | None = None
        self.last_adjoint: np.ndarray | None = None

    def _held_out_loss(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With its gradient, both over the weight of the training rows."""
        if self.gram:
            gradient = matmul(theta, self.gram.zz) - self.gram.zy
            loss = (self.gram.yy + dot(theta, gradient - self.gram.zy)[:, 0]) / 2
            return self.share * np.asarray(loss), self.share * np.asarray(gradient)
        loss, gradient = np.zeros(len(theta)), np.zeros(theta.shape)
        for sign, rows, family in self.sides:
            own_loss, own_gradient = rows.sum(_losses, family, theta, outputs=len(theta))
            loss, gradient = loss + sign * own_loss, gradient + sign * own_gradient
        return loss, gradient

    def _by_squares(
        self, squares: BandedSquares, lams: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        axes = squares.axes
        self.last_fit = squares.solve(lams, axes.along(squares.zy), _FIT_ACCURACY, self.last_fit)
        loss, gradient = self._held_out_loss(axes.theta(self.last_fit))
        v = squares.solve(lams, axes.along(gradient), _SLOPE_ACCURACY, self.last_adjoint)
        self.last_adjoint, groups = v, Grouping(self.bands.names, axes.group)
        listener.get()(len(v))
        return loss, -groups.sums(v * squares.added(lams) * self.last_fit)

    def _by_newton(self, lams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For lams that all the targets share."""
        base, targets = self.regression, self.regression.targets
        regression = base.with_factors(lams[self.bands.member_of])
        self.last_fit = optimum(regression, np.ones((1, 1)), self.last_fit).theta
        theta, lam = np.asarray(base.scaling.to_scaled(self.last_fit[0])), 1 / base.moments.weight
        loss, gradient = self._held_out_loss(theta)
        v, fits = np.zeros((targets, theta.size // targets)), theta.reshape(targets, -1)
        for target, rhs in enumerate(gradient.reshape(v.shape)):
            problem = regression.scaled(target).at(np.array(lam))
            if problem.size <= (SQUARE_LIMIT if base.plan.streamed else _FACTORED):
                entries, _, _, basis = CurvatureAtFit.of(problem, fits[target], float(lam))
                v[target, entries] = matmul(basis, matmul(rhs[entries], basis))
            else:
                at = fits[target, None]
                _, inverse = hessian_by_products(problem, at, problem.live, _SLOPE_ACCURACY)
                v[target] = inverse(rhs[None])
        pulls = (v.reshape(theta.shape) * lam * regression.scaled_penalty.l2 * theta)[:, 1:]
        by_target = self.bands.sums(pulls).reshape(targets, -1, len(lams)).sum(1)
        return loss.reshape(targets, -1).sum(1), -by_target

    def held_out(self, lams: np.ndarray) -> HeldOut:
        """For lams of shape (1 or targets, groups). Only least squares takes many rows."""
        squares, twice = self.squares, 2 * float(self.regression.moments.weight)
        loss, slopes = (
            self._by_newton(lams[0]) if squares is None else self._by_squares(squares, lams)
        )
        return HeldOut(deviance=twice * loss, slopes=twice * slopes)
