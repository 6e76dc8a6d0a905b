"""Rows in the host's memory, dense or sparse, for a solver that runs on the host.

A pass reads a dense X in blocks that fit the CPU's caches, and a sparse X as one block.
Standardizing copies X only where that pays:

* A small dense X is copied into Z, without its rows of weight 0.
* Any other X is read through a view, which standardizes the products and not X (`views.py`).
* If a large dense X has a column far from 0, or is not in C order, the view is of one centred copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.host_matrix import ExplicitMatrix, HostMatrix, Stored, pieces
from jaxreg.design.moments import VARIANCE_ROUNDINGS, ColumnSums, block_moments, sample_pivot
from jaxreg.design.protocol import Sums, added
from jaxreg.design.standardization import Standardization
from jaxreg.design.views import DenseMatrix, MatrixView, SparseMatrix

# A block has up to about this many `outputs` (see `Rows.sum`), so they stay in a core's own cache.
_OUTPUTS_IN_BLOCK = 2**15
# It has up to about this many cells of X, so that they stay in the shared cache.
_CELLS_IN_BLOCK = 2**20

# The minimum sizes below override those limits. Their exact values are tuning choices.
# With fewer rows than this, BLAS cannot run at full speed.
_MIN_ROWS = 512
# Each block also costs some work on theta, which grows with the columns. To outweigh that, a block
# needs this many rows for each column, though never more than `_MIN_ROWS_IF_WIDE` in all.
_MIN_ROWS_PER_COLUMN = 4
_MIN_ROWS_IF_WIDE = 4 * _MIN_ROWS
# Each block of a pass for X'X makes and adds a whole (n, n) matrix, so its blocks are longer.
_MIN_ROWS_FOR_GRAM = 8 * _MIN_ROWS
# A pass for the means and variances alone has little overhead for a block, so blocks may be short.
_MIN_ROWS_FOR_VARIANCES = 32

# A dense X of up to this many cells (32 MB) is copied into Z, whose products have less overhead.
_MAX_COPIED_CELLS = 2**22
# A dense X of at least this many cells repays a float32 copy, if a solver accepts `rough` blocks.
_MIN_FLOAT32_CELLS = 2**18


@dataclass(frozen=True)
class HostDesign:
    """A `Design` in the host's memory. `protocol.py` documents the methods."""

    X: HostMatrix
    y: np.ndarray  # (m, targets or classes)
    weights: np.ndarray  # (m,), or (m, fits) after `for_fits`
    offset: np.ndarray | None
    # X as it was given, followed by its centred copy once one has been needed. Designs that differ
    # only in their weights, such as folds, share this list, and so share that copy.
    views: list[MatrixView]
    whole: bool  # whether the rows must stay in one block, as for Cox's risk sets

    @classmethod
    def of(
        cls,
        X: Stored | MatrixView,
        y: np.ndarray,
        weights: np.ndarray,
        offset: np.ndarray | None,
        whole: bool = False,
    ) -> Self:
        """Return the design of these rows, not yet standardized."""
        view = X if isinstance(X, MatrixView) else MatrixView.of(X)
        return cls(X=view, y=y, weights=weights, offset=offset, views=[view], whole=whole)

    def reweighted(self, weights: np.ndarray) -> Self:
        """Return the same rows with other weights."""
        return replace(self, weights=weights)

    def for_fits(self, factors: np.ndarray) -> Self:
        weights = np.multiply(factors, self.weights, dtype=self.y.dtype)
        return self.reweighted(weights.T)

    def take(self, columns: np.ndarray) -> Self:
        X = self.X.take(columns)
        return replace(self, X=X, views=[X] if isinstance(X, MatrixView) else [])

    # Moments

    def moments(self, with_gram: bool, with_magnitudes: bool = False) -> ColumnSums:
        """Return the moments of X and y as they were given, from one pass."""
        view = self.views[0]
        x_pivot = view.pivot(self.weights)
        y_pivot = sample_pivot(self.y, self.weights)
        pivot = np.concatenate([x_pivot, y_pivot], dtype=np.float64)

        total = None
        min_rows = self._min_rows_for_moments(x_pivot, with_gram)
        for rows in self._slices(outputs=view.shape[1] + 1, min_rows=min_rows):
            X = view if rows is None else view.rows(rows)
            X_centred = X.about(x_pivot)
            part = block_moments(self._block(rows)._replace(X=X_centred), pivot, with_gram)
            total = part if total is None else total.plus(part)
        assert total is not None

        if with_magnitudes:
            total = total._replace(magnitudes=view.magnitudes(self.weights))
        if isinstance(view, DenseMatrix):
            return total
        return _with_exact_constants(total, self.y.dtype)

    def _min_rows_for_moments(self, x_pivot: np.ndarray, with_gram: bool) -> int:
        if not with_gram:
            return _MIN_ROWS_FOR_VARIANCES
        # With nothing to subtract and no weights, X'X needs no copy, and so no blocks.
        needs_no_copy = not x_pivot.any() and (self.weights == 1).all()
        return self.views[0].shape[0] if needs_no_copy else _MIN_ROWS_FOR_GRAM

    # Standardizing

    def standardized(self, scaling: Standardization) -> Self:
        """Return the design in these coordinates. A small dense X loses its rows of weight 0."""
        view = self.views[0]
        rows: slice | np.ndarray = slice(None)
        X: HostMatrix
        if isinstance(view, DenseMatrix) and view.x.size <= _MAX_COPIED_CELLS:
            if not self.weights.all():
                rows = np.flatnonzero(self.weights)
            z = view.rows(rows).scaled(scaling.centre, scaling.inv_scale).explicit()
            X = ExplicitMatrix(z)
        else:
            X = self._view_suited_to(scaling).scaled(scaling.centre, scaling.inv_scale)

        dtype = self.y.dtype
        return replace(
            self,
            X=X,
            # `matvec` returns eta in Fortran order, and arithmetic is quickest if y matches that.
            y=np.asfortranarray(self.y[rows] - scaling.y_centre, dtype),
            weights=np.asarray(self.weights[rows] / scaling.weight, dtype),
            offset=None if self.offset is None else self.offset[rows],
        )

    def _view_suited_to(self, scaling: Standardization) -> MatrixView:
        """Return a view of X that is accurate in these coordinates, from a new copy if need be."""
        given = self.views[0]
        latest = self.views[-1]
        if not isinstance(given, DenseMatrix) or not isinstance(latest, DenseMatrix):
            return latest
        if not latest.suits(scaling.centre, scaling.inv_scale):
            self.views[1:] = [given.centred_copy(np.asarray(scaling.centre))]
        return self.views[-1]

    # Passes over the rows

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        return added(function(block, *args) for block in self.resident_blocks(outputs))

    def resident_blocks(self, outputs: int, rough: bool = False) -> list[Block]:
        if self.whole:
            return [self.block]
        if rough and self._float32_copy is not None:
            return self._float32_copy.resident_blocks(outputs)

        min_rows = max(_MIN_ROWS, _MIN_ROWS_PER_COLUMN * self.X.shape[1])
        min_rows = min(min_rows, _MIN_ROWS_IF_WIDE)
        return [self._block(rows) for rows in self._slices(outputs, min_rows)]

    def gram_temporaries(self, columns: int) -> int:
        """Return 0, because the host's matrices bound the memory of a Gram matrix themselves."""
        return 0

    def bucket(self, count: int) -> int:
        return count

    @cached_property
    def block(self) -> Block:
        """Return all the rows as one block."""
        return Block(X=self.X, y=self.y, weights=self.weights, offset=self.offset)

    @cached_property
    def _float32_copy(self) -> Self | None:
        """Return the design in float32, for products in half the time, if that is worthwhile."""
        m, n = self.X.shape
        is_sparse = isinstance(self.X, SparseMatrix)
        if is_sparse or self.y.dtype == np.float32 or m * n < _MIN_FLOAT32_CELLS:
            return None

        # Converting in pieces avoids ever holding all of Z in float64.
        z = np.concatenate(
            [self.X.rows(piece).explicit().astype(np.float32) for piece in pieces(m, n)]
        )
        y, weights, offset = jax.tree.map(np.float32, (self.y, self.weights, self.offset))
        return replace(self, X=ExplicitMatrix(z), y=y, weights=weights, offset=offset)

    def _slices(self, outputs: int, min_rows: int) -> Sequence[slice | None]:
        """Return the rows of each block, all of about one size. None stands for all the rows."""
        m, n = self.X.shape
        rows_in_cache = min(_OUTPUTS_IN_BLOCK // outputs, _CELLS_IN_BLOCK // (n + 1))
        block_rows = self.X.block_rows(max(rows_in_cache, min_rows))
        n_blocks = round(m / block_rows)
        if n_blocks <= 1:
            return [None]
        return [slice(m * i // n_blocks, m * (i + 1) // n_blocks) for i in range(n_blocks)]

    def _block(self, rows: slice | None) -> Block:
        if rows is None:
            return self.block
        offset = None if self.offset is None else self.offset[rows]
        return Block(X=self.X.rows(rows), y=self.y[rows], weights=self.weights[rows], offset=offset)


def _with_exact_constants(moments: ColumnSums, dtype: np.dtype) -> ColumnSums:
    """Return the moments of a sparse X about the means, with sums of 0 for its constant columns.

    A sparse column's pivot is usually 0. If it is constant on the rows that have weight, its
    variance then comes out as a rounding error, where `ColumnSums` promises exactly 0.
    """
    rounding = VARIANCE_ROUNDINGS * np.finfo(dtype).eps * moments.second / moments.weight
    constant = moments.variance <= rounding

    centred = moments.about(moments.mean)
    centred.first[constant] = 0
    centred.second[constant] = 0
    return centred
