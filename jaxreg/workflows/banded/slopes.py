"""A fold's held-out deviance, and its slope in the log of each group's lam.

Let H be the Hessian of the training objective at its optimum theta, and P_g the part of H that
group g's penalty adds. Then H dtheta = -P_g theta dlog(lam_g). So with the adjoint v, which solves
H v = the gradient of the held-out loss, every group's slope is -v' P_g theta. That takes one linear
solve for all the groups (Bengio, 2000, "Gradient-based optimization of hyperparameters").

theta is in the standardized coordinates of the training rows, with a row for each target or class.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Source
from jaxreg.design.block import Block
from jaxreg.design.moments import ColumnSums
from jaxreg.design.protocol import Design
from jaxreg.inference.at_fit import CurvatureAtFit
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, dot, namespace
from jaxreg.linalg.products import matmul
from jaxreg.newton.derivatives import Response, predictor
from jaxreg.newton.methods import inverse_hessian_by_products
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.paths.optimum import optimum
from jaxreg.paths.progress import listener
from jaxreg.paths.regression import Regression
from jaxreg.workflows.banded.least_squares import BandedSquares
from jaxreg.workflows.spec import Spec

# The relative error allowed in a fit of the search. The chosen lams are fitted again, fully.
_FIT_ACCURACY = 1e-4
# The relative error allowed in the adjoint. The search uses only the signs of the slopes.
_SLOPE_ACCURACY = 1e-2
# H is factored up to this many coefficients. Beyond, conjugate gradients find the adjoint sooner.
_MAX_FACTORED = 256


class HeldOut(NamedTuple):
    """Sums over the held-out rows."""

    deviance: np.ndarray  # (targets,)
    slopes: np.ndarray  # (targets, groups)


class _Term(NamedTuple):
    """One of the family's `held_out_terms`."""

    sign: int
    rows: Design
    family: BaseFamily


def _loss_and_gradient(block: Block, family: BaseFamily, theta: Array) -> tuple[Array, Array]:
    """Return a block's weighted loss for each target or class, and its gradient in theta."""
    eta = predictor(block, Response(family, target=None, spread=1.0), theta[None])[0]
    xp = namespace(eta)
    losses, slopes = family.loss_and_gradient(family.capped(eta), block.y)
    # A row of weight 0 may have a loss that is not finite.
    weights = block.weights[:, None]
    losses = xp.where(weights > 0, weights * losses, 0)
    slopes = xp.where(weights > 0, weights * slopes, 0)
    return losses.sum(0), block.X.rmatvec(slopes)


def _terms(
    data: Dataset, family: BaseFamily, regression: Regression, train: Source, test: Source
) -> list[_Term]:
    """Return the sets of rows whose losses make the held-out loss, in the training coordinates."""
    sources = [(1, test)]
    if family.couples_rows:  # Its rows are all in memory, so they can be given any weights.
        rows = train.resident
        assert isinstance(rows, Batch)
        signed = family.held_out_terms(train.weights, test.weights)
        sources = [(sign, Source.of(rows._replace(weights=weights))) for sign, weights in signed]
    terms = []
    for sign, source in sources:
        part = data.reweighted(source)
        terms.append(
            _Term(sign, part.design.standardized(regression.scaling), part.family_on_rows(family))
        )
    return terms


class BandedFold:
    """One fold of the search. It keeps its last fit and adjoint, from which the next ones start."""

    def __init__(
        self,
        data: Dataset,
        spec: Spec,
        train: Source,
        test: Source,
        moments: tuple[ColumnSums, ColumnSums] | None,
    ) -> None:
        """`moments` are those of the training and the held-out rows, if least squares has them."""
        assert spec.lam_groups is not None
        self.groups = spec.lam_groups
        self.training = data.reweighted(train, None if moments is None else moments[0])
        self.regression = spec.for_scoring().regression(self.training, path=True)

        self.held_out_moments = None if moments is None else moments[1]
        self.held_out_gram = None
        self.terms = []
        if moments is None:
            self.terms = _terms(data, spec.family, self.regression, train, test)
        else:
            self.held_out_gram = self.regression.scaling.gram(moments[1])

        self.squares = None
        if spec.family.quadratic:
            self.squares = BandedSquares(self.regression, self.groups.member_of)
        self.last_fit: np.ndarray | None = None
        self.last_adjoint: np.ndarray | None = None

    def held_out(self, lams: np.ndarray) -> HeldOut:
        """Fit and score at lams of shape (1, groups), or for least squares (targets, groups)."""
        if self.squares is None:
            loss, slopes = self._by_newton(lams[0])
        else:
            loss, slopes = self._by_least_squares(self.squares, lams)
        to_deviance = 2 * float(self.regression.moments.weight)
        return HeldOut(deviance=to_deviance * loss, slopes=to_deviance * slopes)

    def _held_out_loss(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss and its gradient, both divided by the weight of the training rows."""
        gram = self.held_out_gram
        if gram is not None and self.held_out_moments is not None:
            share = float(self.held_out_moments.weight / self.regression.moments.weight)
            gram_gradient = matmul(theta, gram.zz) - gram.zy
            gram_loss = (gram.yy + dot(theta, gram_gradient - gram.zy)[:, 0]) / 2
            return share * np.asarray(gram_loss), share * np.asarray(gram_gradient)

        loss = np.zeros(len(theta))
        gradient = np.zeros(theta.shape)
        for sign, rows, family in self.terms:
            sums = rows.sum(_loss_and_gradient, family, theta, outputs=len(theta))
            loss = loss + sign * sums[0]
            gradient = gradient + sign * sums[1]
        return loss, gradient

    def _by_least_squares(
        self, squares: BandedSquares, lams: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The fit and the adjoint are two solves with one H, on each group's principal axes."""
        axes = squares.axes
        fit = squares.solve(lams, axes.to_rotated(squares.zy), _FIT_ACCURACY, self.last_fit)
        loss, gradient = self._held_out_loss(axes.theta(fit))
        adjoint = squares.solve(lams, axes.to_rotated(gradient), _SLOPE_ACCURACY, self.last_adjoint)
        self.last_fit = fit
        self.last_adjoint = adjoint
        listener.get()(len(adjoint))

        groups_of_axes = Grouping(self.groups.names, axes.group)
        return loss, -groups_of_axes.sums(adjoint * squares.penalty_diagonal(lams) * fit)

    def _by_newton(self, lams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss and its slopes at lams of shape (groups,), which the targets share."""
        targets = self.regression.targets
        regression = self.regression.with_factors(lams[self.groups.member_of])
        self.last_fit = optimum(regression, np.ones((1, 1)), self.last_fit).theta
        theta = np.asarray(self.regression.scaling.to_scaled(self.last_fit[0]))
        loss, gradient = self._held_out_loss(theta)

        # The groups' lams are the ridge's factors. The solver's objective is a mean over the rows.
        lam = 1 / self.regression.moments.weight
        by_target = zip(theta.reshape(targets, -1), gradient.reshape(targets, -1), strict=True)
        adjoint = np.array(
            [_adjoint(regression, target, lam, *pair) for target, pair in enumerate(by_target)]
        )
        products = adjoint.reshape(theta.shape) * lam * regression.scaled_penalty.l2 * theta
        by_class = self.groups.sums(products[:, 1:]).reshape(targets, -1, len(lams))
        return loss.reshape(targets, -1).sum(1), -by_class.sum(1)


def _adjoint(
    regression: Regression, target: int, lam: Array, theta: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Solve H v = gradient for one target, whose classes are laid end to end."""
    problem = regression.scaled(target).at(np.array(lam))
    # Each product of conjugate gradients would be a pass over a stream.
    most_factored = SQUARE_LIMIT if regression.plan.streamed else _MAX_FACTORED
    adjoint = np.zeros(len(theta))
    if problem.size <= most_factored:
        curvature = CurvatureAtFit.of(problem, theta, float(lam))
        rotated = matmul(gradient[curvature.entries], curvature.basis)
        adjoint[curvature.entries] = matmul(curvature.basis, rotated)
    else:
        inverse = inverse_hessian_by_products(problem, theta[None], problem.live, _SLOPE_ACCURACY)
        adjoint[:] = inverse(gradient[None])[0]
    return adjoint
