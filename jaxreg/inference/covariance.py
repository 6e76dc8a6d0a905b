"""The covariance of one target's unpenalized coefficients, from passes over the rows.

Sums are taken in a basis in which the Hessian is about the identity, which keeps the digits of
nearly collinear columns. Weights are over their total.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.views import SparseMatrix
from jaxreg.inference import sparse_jackknife, undecided
from jaxreg.inference.at_fit import CurvatureAtFit
from jaxreg.inference.jackknife import Influences, by_groups, by_rows
from jaxreg.inference.sparse_jackknife import SparseInfluences
from jaxreg.linalg.arrays import ratio
from jaxreg.linalg.dense import eigh
from jaxreg.linalg.products import crossproduct, matmul
from jaxreg.newton import derivatives
from jaxreg.newton.derivatives import Response
from jaxreg.objective.families import NegativeBinomial
from jaxreg.paths.regression import Regression

_INVOLVED = 1e-6  # a coefficient's least share in a flat direction, above rounding
_GRAM_ERROR = 1e-10  # what rounding in Z'WZ may do to the covariance
_SPARSE_NUMBERS = 32  # about what is held for each row and class while that is summed
_KEPT_NUMBERS = 2**24  # so many are held from one pass to the next (128 MB)


class Passes(NamedTuple):
    """The training rows."""

    # Each with its rows' groups, for work that holds so many numbers for each row.
    blocks: Callable[[int], Iterable[tuple[Block, np.ndarray | None]]]
    total: Callable[[np.ndarray], np.ndarray]  # adds up over the processes that hold rows


class Uncertainty(NamedTuple):
    """The matrix holds only for contrasts that are orthogonal to the undecided directions."""

    matrix: np.ndarray
    flat: np.ndarray  # mixtures of the directions in which the loss does not curve
    lost: np.ndarray  # and of those that one row or group decides


class _Rows(NamedTuple):
    eta: np.ndarray  # (rows, classes)
    y: np.ndarray
    weights: np.ndarray  # (rows, 1)
    changes: np.ndarray  # (directions, rows, classes) in eta, along each vector of the basis
    group: np.ndarray | None


class Covariance:
    """`with_dispersion` makes a negative binomial's dispersion one more unknown, the last.

    If the fit is `separable`, the directions along which it has run away are left out.
    """

    def __init__(
        self, regression: Regression, target: int, theta: np.ndarray, passes: Passes, *,
        with_dispersion: bool, separable: bool,
    ) -> None:  # fmt: skip
        self.regression, self.family, self.passes = regression, regression.family, passes
        self.response = Response(self.family, target, float(regression.scaling.y_spread[target]))
        self.theta, self.with_dispersion = theta.reshape(self.family.n_outputs, -1), with_dispersion
        self.weight, problem = float(regression.moments.weight), regression.scaled(target)
        # Beside the null model's curvature, that of a direction which has run away is next to 0.
        self.curvature = CurvatureAtFit.of(
            problem, np.asarray(problem.null) if separable else theta, 0.0
        )
        self.faint, self.separable = regression.eps**0.4, separable
        self.directions = self._on_all_entries(self.curvature.basis.T)
        self._kept: list[_Rows] | None = None

    def from_model(self) -> Uncertainty:
        """The inverse of Fisher's information, at a scale of 1."""
        expected, n = not self.with_dispersion, len(self.directions)
        information = self._information(expected)
        inverse, flat = self._inverse(information)
        reach = matmul(inverse[:, :n], self._unscaled(self.directions))
        matrix = _sandwich(reach, information / self.weight)
        return Uncertainty(matrix=matrix, flat=flat, lost=np.zeros_like(flat))

    def from_scores(self, groups: int, repeated: bool, jackknife: bool) -> Uncertainty:
        """The sum of the squared influences of rows or of groups (Huber, 1967).

        If `repeated`, a weight counts independent rows, and else it scales one.
        """
        n, hessian = len(self.directions), self._information(expected=False)
        inverse, flat = self._inverse(hessian)
        # The jackknife works in a basis in which the rows' own informations add up to I.
        values, vectors = eigh(
            self._sum(self._own_information) if self._is_cox else hessian[:n, :n]
        )
        root, vectors = np.sqrt(values[values > self.faint]), vectors[:, values > self.faint]
        to_influence, whitening = matmul(inverse[:, :n], vectors[:n] * root), vectors / root

        def influences() -> Iterable[Influences]:
            for rows in self._rows():
                unit = np.full_like(rows.weights, 1 / self.weight) if repeated else rows.weights
                yield Influences(
                    moves=unit * matmul(self._scores(rows), to_influence),
                    roots=unit[..., None] ** 0.5 * matmul(self._roots(rows), whitening),
                    counts=np.asarray(ratio(rows.weights, unit))[:, 0],
                    group=rows.group,
                )

        reach = np.asarray(matmul(whitening[:n].T, self._unscaled(self.directions)))
        eps = self.regression.eps
        sparse_blocks = self._sparse_influences(repeated)
        if sparse_blocks is not None:
            basis = np.asarray(matmul(whitening.T, self.directions[:, 0]))
            if groups:
                meat, lost = sparse_jackknife.by_groups(
                    sparse_blocks, groups, basis, reach, jackknife, eps
                )
            else:
                meat, lost = sparse_jackknife.by_rows(sparse_blocks, basis, reach, jackknife, eps)
        elif groups:
            again = list(influences()).copy if self._is_small else influences
            meat, lost = by_groups(again, groups, reach, jackknife, eps)
        else:
            meat, lost = by_rows(influences(), reach, jackknife, eps)
        total = self.passes.total
        return Uncertainty(matrix=_sandwich(reach, total(meat)), flat=flat, lost=total(lost))

    def _sparse_influences(self, repeated: bool) -> list[SparseInfluences] | None:
        """None unless X is sparse, and there is one linear predictor."""
        if self.family.n_outputs > 1 or not self._suits_sparse_sums:
            return None
        found = []
        for block, group in self.passes.blocks(_SPARSE_NUMBERS):
            if not isinstance(block.X, SparseMatrix):
                return None
            eta, y, weights = (part[:, 0] for part in self._predicted(block))
            unit = np.full_like(weights, 1 / self.weight) if repeated else weights
            influences = SparseInfluences(
                Z=block.X,
                scores=unit * self.family.gradient(eta, y),
                curvatures=unit * np.clip(self.family.hessian_diagonal(eta, y), 0, None),
                counts=np.asarray(ratio(weights, unit)),
                group=group,
            )
            found.append(influences)
        return found

    @property
    def _suits_sparse_sums(self) -> bool:
        """Sums over Z itself are quick for indicators, unless they would lose digits."""
        basis = self.curvature.basis
        spread = self.curvature.hessian.diagonal()
        error = self.regression.eps * (spread[:, None] * basis**2).sum(0).max(initial=0)
        plain = not (self.with_dispersion or self._is_cox or self.separable)
        return plain and error < _GRAM_ERROR and self.regression.plan.shape.stored is not None

    @property
    def _is_cox(self) -> bool:
        return self.family.couples_rows

    @property
    def _is_small(self) -> bool:
        numbers = self.regression.moments.n_rows * self.family.n_outputs * len(self.directions)
        return bool(numbers <= _KEPT_NUMBERS)

    def _rows(self) -> Iterable[_Rows]:
        if self._kept is not None:
            return self._kept
        blocks = self.passes.blocks(3 * self.theta.size * self.family.n_outputs)
        read = (self._read(block, group) for block, group in blocks)
        self._kept = list(read) if self._is_small else None
        return self._kept or read

    def _predicted(self, block: Block) -> list[np.ndarray]:
        """eta, y and the weights."""
        eta = derivatives.predictor(block, self.response, self.theta[None].astype(block.y.dtype))
        parts = eta[0], self.response.column(block.y), block.weights[:, None]
        return [np.array(part, float) for part in jax.device_get(parts)]

    def _read(self, block: Block, group: np.ndarray | None) -> _Rows:
        eta, y, weights = self._predicted(block)
        changes = np.asarray(derivatives.times(block, self.directions.astype(block.y.dtype)), float)
        return _Rows(eta=eta, y=y, weights=weights, changes=changes, group=group)

    def _sum(self, of_rows: Callable[[_Rows], np.ndarray]) -> np.ndarray:
        return self.passes.total(np.asarray(sum(map(of_rows, self._rows()))))

    def _information(self, expected: bool) -> np.ndarray:
        """From Z'WZ where that suits, and else from the rows in the basis."""
        basis = self.curvature.basis
        if self._suits_sparse_sums:
            blocks = self.passes.blocks(_SPARSE_NUMBERS * self.family.n_outputs)
            gram = np.asarray(sum(self._weighted_gram(block, expected) for block, _ in blocks))
            if np.isfinite(gram := self.passes.total(gram)).all():  # no row curves downwards
                return matmul(basis.T, matmul(gram, basis))
        return self._sum(lambda rows: self._information_in_basis(rows, expected))

    def _weighted_gram(self, block: Block, expected: bool) -> np.ndarray:
        eta, y, weights = self._predicted(block)
        y, chances = self.family.expected_y(eta, y) if expected else y, self.family.coupling(eta)
        coupling = None if chances is None else chances * weights**0.5
        curvature = weights * self.family.hessian_diagonal(eta, y)
        return np.asarray(block.X.class_gram(curvature, coupling, self.curvature.entries), float)

    def _information_in_basis(self, rows: _Rows, expected: bool) -> np.ndarray:
        eta, y, weights, changes, _ = rows
        bent = self.family.hvp(eta, self.family.expected_y(eta, y) if expected else y, changes)
        flat = changes.reshape(len(changes), eta.size)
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

    def _roots(self, rows: _Rows) -> np.ndarray:
        """R of shape (rows, classes, directions), where a row's information is R'R.

        Cox's is no sum over rows. That of Poisson's model with the same hazard stands in for it,
        with one more direction for the intercept that such a model has.
        """
        eta, y, weights, changes, _ = rows
        curvature, chances = self.family.hessian_diagonal(eta, y), self.family.coupling(eta)
        if self._is_cox:
            mean = (weights * curvature * changes).sum(1) / (weights * curvature).sum()
            changes = np.concatenate([changes - mean[..., None], np.ones((1, *eta.shape))])
        elif chances is not None:
            changes, curvature = changes - (chances * changes).sum(-1, keepdims=True), chances
        return np.moveaxis(np.sqrt(np.clip(curvature, 0, None)) * changes, 0, -1)

    def _own_information(self, rows: _Rows) -> np.ndarray:
        return crossproduct(rows.weights**0.5 * self._roots(rows)[:, 0])

    def _inverse(self, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In the directions that curve, and mixtures of the others."""
        basis, n, system = self.curvature.basis, len(self.directions), hessian.copy()
        system[:n, :n] += matmul(basis.T, matmul(self.curvature.added, basis))
        system[:n, :n] += np.diag(~basis.any(0))
        values, vectors = eigh(system[:n, :n])
        rays = np.asarray(vectors[:, values < self.faint])
        system[:n, :n] += matmul(rays, rays.T)
        flat = np.vstack([self.curvature.flat_directions(), matmul(basis, rays).T])
        return np.linalg.inv(system), self._mixtures(flat)

    def _on_all_entries(self, rows: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(rows), self.theta.size))
        whole[:, self.curvature.entries] = rows
        return whole.reshape(len(rows), *self.theta.shape)

    def _unscaled(self, directions: np.ndarray) -> np.ndarray:
        """In the units of X, class by class."""
        scaling = self.regression.scaling._replace(y_centre=np.zeros(1))
        unscaled = np.asarray(scaling.to_original(directions))
        unscaled[..., 0] *= self.regression.intercept
        return unscaled.reshape(-1, self.theta.size)

    def _mixtures(self, flat: np.ndarray) -> np.ndarray:
        scaling = self.regression.scaling
        moves = self._unscaled(self._on_all_entries(flat))
        unit = np.append(1 + np.abs(scaling.centre) @ scaling.inv_scale[1:], scaling.inv_scale[1:])
        least = max(_INVOLVED, self.regression.eps**0.4)
        return undecided.mixed(flat, moves, noise=least * np.tile(unit, len(self.theta)))


def _sandwich(reach: np.ndarray, meat: np.ndarray) -> np.ndarray:
    covariance = matmul(reach.T, matmul(meat, reach))
    return (covariance + covariance.T) / 2
