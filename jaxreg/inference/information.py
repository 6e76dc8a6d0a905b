"""The scores and the information matrix of an unpenalized fit, from passes over the rows.

A row's *score* is the gradient of its loss in the unknowns, and the *information* is the Hessian of
the mean loss. `covariance.py` turns these into covariances.

The unknowns are not the coefficients themselves, but coordinates along the columns of
`CurvatureAtFit.basis`, which are called *directions* here. The information is close to the identity
in that basis. Summing it there keeps the digits of nearly collinear columns, which Z'WZ would lose.
A family's estimated parameter may follow the directions as one more unknown.

Rows are standardized (`design/standardization.py`), and their weights sum to 1. In Z'WZ, the
diagonal matrix W holds each row's weight times the curvature of its loss.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.design.block import Block
from jaxreg.inference.at_fit import CurvatureAtFit
from jaxreg.linalg.products import crossproduct, matmul
from jaxreg.newton import derivatives
from jaxreg.newton.derivatives import Response
from jaxreg.paths.regression import Regression

# Sums over a sparse X are used only if rounding in Z'WZ leaves a smaller relative error than this
# in the covariance. That is far below any digit of a standard error that is printed.
_MAX_GRAM_ERROR = 1e-10
# Those sums hold about this many numbers for each row and class, which sets the size of a block.
SPARSE_NUMBERS_PER_ROW = 32
# The dense sums hold about this many arrays of the size of `RowsInBasis.changes`.
_DENSE_COPIES = 3
# Up to this many numbers (128 MB) are kept from one pass over the rows to the next.
_MAX_KEPT_NUMBERS = 2**24


class Passes(NamedTuple):
    """How to read the training rows, which may be streamed, or spread over several processes."""

    # Given how many numbers the work holds for each row, this yields blocks that fit in memory.
    # With each block comes the group of each of its rows, or None if there are no groups.
    blocks: Callable[[int], Iterable[tuple[Block, np.ndarray | None]]]
    # This adds up an array over the processes.
    total: Callable[[np.ndarray], np.ndarray]


class RowsInBasis(NamedTuple):
    """A block of rows at the fit, on the host and in float64."""

    eta: np.ndarray  # (rows, classes)
    y: np.ndarray
    weights: np.ndarray  # (rows, 1)
    changes: np.ndarray  # (directions, rows, classes), the change in eta along each direction
    group: np.ndarray | None  # (rows,)


class LossInBasis:
    """The derivatives of one target's loss at the fit theta, along the directions of `curvature`.

    theta is a flat vector in standardized coordinates. `with_parameter` and `separable` are as in
    `covariance.Covariance`.
    """

    def __init__(
        self,
        regression: Regression,
        target: int,
        theta: np.ndarray,
        curvature: CurvatureAtFit,
        passes: Passes,
        *,
        with_parameter: bool,
        separable: bool,
    ) -> None:
        self.regression = regression
        self.family = regression.family
        self.response = Response(self.family, target, float(regression.scaling.y_spread[target]))
        self.theta = theta.reshape(self.family.n_outputs, -1)
        self.curvature = curvature
        self.passes = passes
        self.with_parameter = with_parameter
        self.separable = separable
        self.directions = self.shaped_as_theta(curvature.basis.T)
        self._kept_rows: list[RowsInBasis] | None = None

    def shaped_as_theta(self, vectors: np.ndarray) -> np.ndarray:
        """Pad vectors of the active entries with zeros, to the shape (vectors, classes, n + 1)."""
        whole = np.zeros((len(vectors), self.theta.size))
        whole[:, self.curvature.entries] = vectors
        return whole.reshape(len(vectors), *self.theta.shape)

    # Reading the rows.

    @property
    def fits_in_memory(self) -> bool:
        """Whether the `changes` of all the rows are few enough to keep between passes."""
        numbers = self.regression.moments.n_rows * self.family.n_outputs * len(self.directions)
        return bool(numbers <= _MAX_KEPT_NUMBERS)

    @cached_property
    def suits_sparse_sums(self) -> bool:
        """Whether to sum over the sparse Z, and change the basis of the total afterwards.

        That is much quicker for columns of indicators, but loses digits to near collinearity.
        """
        is_sparse = self.regression.plan.shape.stored is not None
        if not is_sparse or self.with_parameter or self.family.couples_rows or self.separable:
            return False

        # The change of basis magnifies the rounding of Z'WZ by this factor in each direction.
        diagonal = self.curvature.hessian.diagonal()
        error_growth = (diagonal[:, None] * self.curvature.basis**2).sum(0)
        return bool(self.regression.eps * error_growth.max(initial=0) < _MAX_GRAM_ERROR)

    def rows(self) -> Iterable[RowsInBasis]:
        """Return one pass over this process's rows, a block at a time."""
        if self._kept_rows is not None:
            return self._kept_rows

        blocks = self.passes.blocks(_DENSE_COPIES * self.theta.size * self.family.n_outputs)
        one_pass = (self._read(block, group) for block, group in blocks)
        if not self.fits_in_memory:
            return one_pass
        self._kept_rows = list(one_pass)
        return self._kept_rows

    def eta_y_and_weights(self, block: Block) -> list[np.ndarray]:
        """Return a block's eta, y and weights, shaped as in `RowsInBasis`."""
        theta = self.theta[None].astype(block.y.dtype)
        eta = derivatives.predictor(block, self.response, theta)[0]
        parts = (eta, self.response.column(block.y), block.weights[:, None])
        return [np.array(part, float) for part in jax.device_get(parts)]

    def _read(self, block: Block, group: np.ndarray | None) -> RowsInBasis:
        eta, y, weights = self.eta_y_and_weights(block)
        changes = derivatives.times(block, self.directions.astype(block.y.dtype))
        return RowsInBasis(eta, y, weights, np.asarray(changes, float), group)

    def _sum(self, of_block: Callable[[RowsInBasis], np.ndarray]) -> np.ndarray:
        """Add up a function of a block over all the blocks of all the processes."""
        in_this_process = sum(map(of_block, self.rows()))
        return self.passes.total(np.asarray(in_this_process))

    # The information of all the rows together.

    def information(self, expected: bool) -> np.ndarray:
        """Return the information matrix, of shape (unknowns, unknowns).

        This is Fisher's information if `expected`, and otherwise the observed information.
        """
        if self.suits_sparse_sums:
            blocks = self.passes.blocks(SPARSE_NUMBERS_PER_ROW * self.family.n_outputs)
            gram = sum(self._weighted_gram(block, expected) for block, _ in blocks)
            gram = self.passes.total(np.asarray(gram))

            # A row of negative curvature makes that sum NaN. The dense sum can take such a row.
            if np.isfinite(gram).all():
                basis = self.curvature.basis
                return matmul(basis.T, matmul(gram, basis))

        return self._sum(lambda rows: self._information_in_basis(rows, expected))

    def _weighted_gram(self, block: Block, expected: bool) -> np.ndarray:
        """Return a block's information among the active coefficients themselves, Z'WZ."""
        eta, y, weights = self.eta_y_and_weights(block)
        if expected:
            y = self.family.expected_y(eta, y)

        probabilities = self.family.coupling(eta)  # None unless there are several classes
        coupling = None if probabilities is None else probabilities * weights**0.5
        curvatures = weights * self.family.hessian_diagonal(eta, y)
        return np.asarray(block.X.class_gram(curvatures, coupling, self.curvature.entries), float)

    def _information_in_basis(self, rows: RowsInBasis, expected: bool) -> np.ndarray:
        """Return a block's information among the unknowns."""
        eta, y, weights, changes, _ = rows
        y_for_hessian = self.family.expected_y(eta, y) if expected else y
        gradient_changes = np.asarray(weights * self.family.hvp(eta, y_for_hessian, changes))

        flat_changes = changes.reshape(len(changes), eta.size)
        information = matmul(gradient_changes.reshape(flat_changes.shape), flat_changes.T)
        if not self.with_parameter:
            return information

        _, second_derivative, mixed_derivative = self.family.parameter_derivatives(eta, y)
        border = matmul(flat_changes, weights * mixed_derivative)
        corner = (weights * second_derivative).sum()
        return np.block([[information, border], [border.T, corner]])

    # What each row contributes, before its weight.

    def scores(self, rows: RowsInBasis) -> np.ndarray:
        """Return each row's score, of shape (rows, unknowns)."""
        scores = self.family.row_scores(rows.eta, rows.y, rows.changes).T
        if not self.with_parameter:
            return scores

        parameter_scores, _, _ = self.family.parameter_derivatives(rows.eta, rows.y)
        return np.c_[scores, parameter_scores]

    def information_roots(self, rows: RowsInBasis) -> np.ndarray:
        """Return R, of shape (rows, classes, directions), such that a row's information is R'R.

        Cox's information is not a sum over rows. That of the Poisson model with the same hazard
        stands in for it, with one more direction at the end for that model's intercept.
        """
        eta, y, weights, changes, _ = rows
        curvatures = self.family.hessian_diagonal(eta, y)
        probabilities = self.family.coupling(eta)

        if self.family.couples_rows:
            # Centring makes the other directions orthogonal to the intercept's.
            means = (weights * curvatures * changes).sum(1) / (weights * curvatures).sum()
            intercept = np.ones((1, *eta.shape))
            changes = np.concatenate([changes - means[..., None], intercept])
        elif probabilities is not None:
            # The multinomial Hessian diag(p) - p p' is a covariance under the probabilities p.
            changes = changes - (probabilities * changes).sum(-1, keepdims=True)
            curvatures = probabilities

        roots = np.sqrt(np.clip(curvatures, 0, None)) * changes
        return np.moveaxis(roots, 0, -1)

    def poisson_information(self) -> np.ndarray:
        """Return the information of the Poisson model that stands in for Cox's."""

        def of_block(rows: RowsInBasis) -> np.ndarray:
            return crossproduct(rows.weights**0.5 * self.information_roots(rows)[:, 0])

        return self._sum(of_block)
