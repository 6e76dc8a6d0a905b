"""The covariance of one target's coefficients: A^-1 M A^-1, where A is the objective's Hessian.

M is the variance of the loss's gradient: Fisher's information if the model is trusted, and else
the sum of the squared scores of rows or groups (Huber, 1967; Liang and Zeger, 1986). The sums are
taken in a basis in which A is the identity, which keeps the digits of nearly collinear columns.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array

from jaxreg.design.block import Block
from jaxreg.inference.at_fit import CurvatureAtFit
from jaxreg.linalg.products import crossproduct, matmul
from jaxreg.objective.families import NegativeBinomial
from jaxreg.paths import block_sums
from jaxreg.paths.block_sums import Response
from jaxreg.paths.regression import Regression

_INVOLVED = 1e-6  # a coefficient's least share in a flat direction, above rounding


class _Rows(NamedTuple):
    eta: np.ndarray  # (rows, classes)
    y: np.ndarray
    weights: np.ndarray  # (rows, 1), over their total
    changes: np.ndarray  # (directions, rows, classes) in eta, along each vector of the basis


class Covariance:
    """`with_dispersion` makes a negative binomial's dispersion one more unknown, the last."""

    def __init__(
        self, regression: Regression, target: int, theta: np.ndarray, lam: float, *,
        with_dispersion: bool,
    ) -> None:  # fmt: skip
        self.regression, self.family = regression, regression.family
        self.response = Response(self.family, target, float(regression.scaling.y_spread[target]))
        self.theta, self.with_dispersion = theta.reshape(self.family.n_outputs, -1), with_dispersion
        self.weight = float(regression.moments.weight)
        self.curvature = CurvatureAtFit.of(regression.scaled(target), theta, lam / self.weight)
        self.directions = self._on_all_entries(self.curvature.basis.T)
        self.size = len(self.directions) + with_dispersion

    def _on_all_entries(self, rows: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(rows), self.theta.size))
        whole[:, self.curvature.entries] = rows
        return whole.reshape(len(rows), *self.theta.shape)

    def _rows(self, block: Block) -> _Rows:
        parts = (
            block_sums.predictor(block, self.response, self.theta[None].astype(block.y.dtype))[0],
            self.response.column(block.y),
            block.weights[:, None],
            block_sums.times(block, self.directions.astype(block.y.dtype)),
        )
        return _Rows._make(np.asarray(part, float) for part in jax.device_get(parts))

    def _information(self, rows: _Rows, expected: bool) -> np.ndarray:
        eta, y, weights, changes = rows
        bent = self.family.hvp(eta, self.family.expected_y(eta, y) if expected else y, changes)
        flat = changes.reshape(len(changes), -1)
        information = matmul(np.asarray(weights * bent).reshape(flat.shape), flat.T)
        if not self.with_dispersion:
            return information
        assert isinstance(self.family, NegativeBinomial)
        _, second, mixed = (weights * part for part in self.family.in_size(eta, y))
        edge = matmul(flat, mixed)
        return np.block([[information, edge], [edge.T, second.sum()]])

    def _scores(self, rows: _Rows) -> np.ndarray:
        """(rows, unknowns)."""
        scores = self.family.row_scores(rows.eta, rows.y, rows.changes).T
        if not self.with_dispersion:
            return scores
        assert isinstance(self.family, NegativeBinomial)
        return np.c_[scores, self.family.in_size(rows.eta, rows.y)[0]]

    def model_sums(self, blocks: Iterable[Block]) -> np.ndarray:
        """The loss's Hessian and M, at a scale of 1. Both add up over rows."""
        information = np.zeros((self.size, self.size))
        for block in blocks:
            information += self._information(self._rows(block), expected=not self.with_dispersion)
        return np.array([information, information / self.weight])

    def sandwich_sums(
        self, blocks: Iterable[tuple[Block, np.ndarray | None]], groups: int, repeated: bool
    ) -> np.ndarray:
        """Each block comes with its rows' groups, if there are any.

        If not, a weight counts independent rows where they are `repeated`, and else scales one.
        """
        (hessian, meat), totals = np.zeros((2, self.size, self.size)), np.zeros((groups, self.size))
        for block, group in blocks:
            rows = self._rows(block)
            hessian += self._information(rows, expected=False)
            scores, weights = self._scores(rows), rows.weights
            if group is None:
                meat += crossproduct(
                    scores * ((weights / self.weight) ** 0.5 if repeated else weights)
                )
            else:
                found, index = np.unique(group, return_inverse=True)
                totals[found] += csr_array((weights[:, 0], (index, np.arange(len(index))))) @ scores
        return np.array([hessian, meat + totals.T @ totals])

    def matrix(self, sums: np.ndarray) -> np.ndarray:
        """In the units of X, class by class. It is NaN for coefficients that are not unique."""
        (hessian, meat), basis, n = sums, self.curvature.basis, len(self.directions)
        hessian[:n, :n] += matmul(basis.T, matmul(self.curvature.added, basis))
        hessian[:n, :n] += np.diag(~basis.any(0))
        reach = np.linalg.solve(hessian, np.eye(self.size, n)) @ self._unscaled(self.directions)
        covariance = matmul(reach.T, matmul(meat, reach))
        loose = self._not_unique()
        covariance[loose] = covariance[:, loose] = np.nan
        return (covariance + covariance.T) / 2

    def _unscaled(self, directions: np.ndarray) -> np.ndarray:
        scaling = self.regression.scaling._replace(y_centre=np.zeros(1))
        unscaled = np.asarray(scaling.to_original(directions))
        unscaled[..., 0] *= self.regression.intercept
        return unscaled.reshape(-1, self.theta.size)

    def _not_unique(self) -> np.ndarray:
        scaling = self.regression.scaling
        moves = abs(self._unscaled(self._on_all_entries(self.curvature.flat_directions())))
        unit = np.append(1 + np.abs(scaling.centre) @ scaling.inv_scale[1:], scaling.inv_scale[1:])
        return moves.max(0, initial=0) > _INVOLVED * np.tile(unit, len(self.theta))
