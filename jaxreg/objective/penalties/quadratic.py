"""Tikhonov's penalty, as for the roughness of a spline."""

from dataclasses import dataclass
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.typing import DTypeLike
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import splu

from jaxreg.linalg.arrays import Array, is_traced, namespace
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import GeneralPenalty
from jaxreg.objective.penalties.named import BasePenalty, Columns
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class QuadraticForm(GeneralPenalty):
    matrix: Array | sparse.csr_array
    diagonal: Array

    per_coefficient = (*GeneralPenalty.per_coefficient, "diagonal")

    @property
    def traits(self) -> Traits:
        return Traits("quadratic", moves_constant_columns=True)

    @property
    def penalized(self) -> Array:
        return self.diagonal > 0

    def valid(self) -> Array:
        return namespace(self.diagonal).all((self.diagonal >= 0) & (self.diagonal < np.inf))

    def gradient(self, theta: Array, lam: Lam) -> Array:
        b = self._slopes(theta)
        rows = b.reshape(-1, b.shape[-1])
        product = (
            matmul(rows, self.matrix) if isinstance(self.matrix, Array) else rows @ self.matrix
        )
        return lam * self.scale * self._picked(product.reshape(b.shape))

    def value(self, theta: Array, lam: Lam) -> Array:
        return (theta * self.gradient(theta, lam)).sum(-1) / 2

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        return (step * self.gradient(theta + step / 2, lam)).sum(-1)

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        diagonal = lam * self.scale**2 * self.diagonal + 0 * theta
        return Curvature.of_operator(diagonal, lambda v: self.gradient(v, lam))


def _is_semidefinite(matrix: np.ndarray | sparse.csr_array, slack: float) -> bool:
    """Whether it has only positive pivots once its diagonal is raised by the share `slack`."""
    diagonal = matrix.diagonal()
    raised = sparse.diags_array(slack * diagonal + (diagonal == 0))
    if (diagonal < 0).any() or abs(matrix[np.flatnonzero(diagonal == 0)]).sum():
        return False
    if isinstance(matrix, np.ndarray):
        return scipy.linalg.lapack.dpotrf(matrix + raised)[1] == 0
    options = {
        "diag_pivot_thresh": 0,
        "permc_spec": "MMD_AT_PLUS_A",
        "options": {"SymmetricMode": True},
    }
    return bool((splu((matrix + raised).tocsc(), **options).U.diagonal() > 0).all())


def _check(matrix: np.ndarray | sparse.csr_array, eps: float) -> None:
    size, slack = abs(matrix).max(), eps**0.6
    if not np.isfinite(size) or abs(matrix - matrix.T).max() > slack * size:
        raise ValueError(
            "Quadratic's matrix must be finite and symmetric. For norm2(D b)^2, pass D.T @ D."
        )
    if not _is_semidefinite(matrix, slack):
        raise ValueError(
            "Quadratic's matrix is not positive semidefinite, so the cost may have no minimum. "
            "Set its negative eigenvalues to 0, or build it as D.T @ D."
        )


@documented(
    matrix="P: symmetric and positive semidefinite, dense or sparse, with a row for each feature."
)
class Quadratic(BasePenalty):
    """b'P b / 2, where b is theta without theta_0."""

    has_units = True

    def __init__(self, matrix: ArrayLike | sparse.sparray) -> None:
        self.matrix = matrix

    def selects(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Quadratic(<matrix of shape {np.shape(self.matrix)}>)"

    def for_columns(self, columns: Columns) -> Self:
        """A pandas frame that is labelled with the features' names is put in their order."""
        axes = [list(map(str, axis)) for axis in getattr(self.matrix, "axes", ())]
        if [sorted(axis) for axis in axes] != [sorted(columns.names)] * 2:
            return self
        order = (np.argsort(axis)[np.argsort(columns.names).argsort()] for axis in axes)
        return type(self)(np.asarray(self.matrix)[np.ix_(*order)])

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        traced, is_sparse = is_traced(self.matrix), sparse.issparse(self.matrix)
        matrix = (sparse.csr_array if is_sparse else jnp.asarray if traced else np.asarray)(
            self.matrix
        )
        if matrix.shape != (n, n):
            raise ValueError(
                f"Quadratic's matrix has shape {matrix.shape}, but X has {n} features. Give it a "
                "row and a column for each, and none for the intercept. "
                "For a diagonal, use L2's factor."
            )
        if not traced:
            precision = np.finfo(matrix.dtype if matrix.dtype.kind == "f" else float)
            _check(matrix.astype(float), float(precision.eps))
        matrix = ((matrix + matrix.T) / 2).astype(dtype)
        return QuadraticForm.on(
            namespace(matrix).ones(n, dtype), matrix=matrix, diagonal=matrix.diagonal()
        )
