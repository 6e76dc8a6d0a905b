"""The Tikhonov penalty lam b'P b / 2, for a matrix P that the user gives.

`Quadratic` is the user's class, and `QuadraticForm` is its term. P may be dense, sparse or traced.
"""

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
from jaxreg.objective.penalties.base import BasePenalty
from jaxreg.objective.penalties.columns import Columns
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import GeneralPenalty
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented

# P may miss being symmetric and semidefinite by a relative error of eps to this power. That allows
# for rounding in how the user built P, and still catches mistakes. The value is a tuning choice.
_TOLERANCE_EXPONENT = 0.6


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class QuadraticForm(GeneralPenalty):
    """lam b'P b / 2, summed over the classes."""

    matrix: Array | sparse.csr_array  # P, which stays (n, n) however theta is rearranged
    diagonal: Array  # each coefficient's entry on the diagonal of P

    per_coefficient = (*GeneralPenalty.per_coefficient, "diagonal")

    @property
    def traits(self) -> Traits:
        return Traits("quadratic", moves_constant_columns=True)

    @property
    def penalized(self) -> Array:
        return self.diagonal > 0

    def valid(self) -> Array:
        """Check the diagonal only. `Quadratic.bind` checks the rest, unless P is traced."""
        is_valid = (self.diagonal >= 0) & (self.diagonal < np.inf)
        return namespace(self.diagonal).all(is_valid)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        b = self._to_slopes(theta)
        rows = b.reshape(-1, b.shape[-1])
        is_dense = isinstance(self.matrix, Array)
        product = matmul(rows, self.matrix) if is_dense else rows @ self.matrix
        return lam * self.scale * self._from_slopes(product.reshape(b.shape))

    def value(self, theta: Array, lam: Lam) -> Array:
        return (theta * self.gradient(theta, lam)).sum(-1) / 2

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        # The midpoint rule is exact for a quadratic.
        return (step * self.gradient(theta + step / 2, lam)).sum(-1)

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        diagonal = lam * self.scale**2 * self.diagonal + 0 * theta  # broadcast to theta's shape
        # The gradient is linear, so it is also the product with the Hessian.
        return Curvature.of_operator(diagonal, lambda v: self.gradient(v, lam))


@documented(
    matrix="P, with a row and a column for each feature and none for the intercept. It must be "
    "symmetric and positive semidefinite, and may be dense or a SciPy sparse matrix."
)
class Quadratic(BasePenalty):
    """The generalized ridge, or Tikhonov, penalty for a matrix P of your choice.

        lam b'P b / 2

    b holds the coefficients without the intercept. To make neighbouring coefficients alike, as for
    a spline, take a matrix D of differences and pass `D.T @ D`.

    >>> D = np.diff(np.eye(4), axis=0)
    >>> Quadratic(D.T @ D)
    Quadratic(<matrix of shape (4, 4)>)
    """

    has_units = True

    def __init__(self, matrix: ArrayLike | sparse.sparray) -> None:
        self.matrix = matrix

    def __repr__(self) -> str:
        return f"Quadratic(<matrix of shape {np.shape(self.matrix)}>)"

    def selects(self) -> bool:
        return False

    def for_columns(self, columns: Columns) -> Self:
        """If P is a pandas frame labelled with the names of the features, put it in their order."""
        labels_by_axis = [list(map(str, axis)) for axis in getattr(self.matrix, "axes", ())]
        sorted_names = sorted(columns.names)
        if [sorted(labels) for labels in labels_by_axis] != [sorted_names, sorted_names]:
            return self

        rank_of_feature = np.argsort(columns.names).argsort()
        orders = [np.argsort(labels)[rank_of_feature] for labels in labels_by_axis]
        return type(self)(np.asarray(self.matrix)[np.ix_(*orders)])

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        """Check P, and return its term. P stays a NumPy or SciPy matrix unless it is traced."""
        traced = is_traced(self.matrix)
        if sparse.issparse(self.matrix):
            matrix = sparse.csr_array(self.matrix)
        elif traced:
            matrix = jnp.asarray(self.matrix)
        else:
            matrix = np.asarray(self.matrix)

        if matrix.shape != (n, n):
            raise ValueError(
                f"Quadratic's matrix has shape {matrix.shape}, but X has {n} features. Give it a "
                "row and a column for each, and none for the intercept. "
                "For a diagonal, use L2's factor."
            )
        if not traced:
            _check_matrix(matrix)

        symmetric = ((matrix + matrix.T) / 2).astype(dtype)
        ones = namespace(symmetric).ones(n, dtype)
        return QuadraticForm.on_slopes(ones, matrix=symmetric, diagonal=symmetric.diagonal())


def _check_matrix(matrix: np.ndarray | sparse.csr_array) -> None:
    """Raise a ValueError unless P is finite, and symmetric and semidefinite up to its rounding."""
    given_dtype = matrix.dtype if matrix.dtype.kind == "f" else float
    tolerance = float(np.finfo(given_dtype).eps) ** _TOLERANCE_EXPONENT
    matrix = matrix.astype(float)

    largest = abs(matrix).max()
    if not np.isfinite(largest) or abs(matrix - matrix.T).max() > tolerance * largest:
        raise ValueError(
            "Quadratic's matrix must be finite and symmetric. For norm2(D b)^2, pass D.T @ D."
        )
    if not _is_semidefinite(matrix, tolerance):
        raise ValueError(
            "Quadratic's matrix is not positive semidefinite, so the cost may have no minimum. "
            "Set its negative eigenvalues to 0, or build it as D.T @ D."
        )


def _is_semidefinite(matrix: np.ndarray | sparse.csr_array, tolerance: float) -> bool:
    """Test a symmetric matrix by factoring it, with its diagonal raised by a relative tolerance."""
    # A semidefinite matrix has no negative diagonal entry, and a 0 there only in a row of zeros.
    diagonal = matrix.diagonal()
    if (diagonal < 0).any():
        return False
    if abs(matrix[np.flatnonzero(diagonal == 0)]).sum():
        return False

    # If it is semidefinite, this makes it definite. Rows of zeros get a 1 on the diagonal.
    raised = matrix + sparse.diags_array(tolerance * diagonal + (diagonal == 0))
    if isinstance(matrix, np.ndarray):
        _, error_code = scipy.linalg.lapack.dpotrf(raised)  # Cholesky
        return error_code == 0

    # SciPy has no sparse Cholesky. An LU factorization that pivots on the diagonal serves as well,
    # since its pivots are all positive exactly if the matrix is positive definite.
    factors = splu(
        raised.tocsc(),
        diag_pivot_thresh=0,
        permc_spec="MMD_AT_PLUS_A",
        options={"SymmetricMode": True},
    )
    return bool((factors.U.diagonal() > 0).all())
