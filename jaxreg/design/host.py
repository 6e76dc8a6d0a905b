"""Rows in the host's memory, dense or sparse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.host_matrix import ExplicitMatrix, HostMatrix, Stored, pieces
from jaxreg.design.moments import Moments, block_moments, sample_pivot
from jaxreg.design.protocol import Sums, added
from jaxreg.design.standardization import Standardization
from jaxreg.design.views import DenseMatrix, MatrixView, SparseMatrix

# A block's linear predictors stay in a core's own cache, and its part of X in the shared one.
_OUTPUTS_IN_BLOCK = 2**15
_CELLS_IN_BLOCK = 2**20
_LEAST_ROWS = 512  # fewer would starve BLAS
# Up to this many cells (32 MB), a fit standardizes a copy of the rows that it gives weight to.
_SMALL = 2**22
_WORTH_ROUNDING = 2**18  # cells


@dataclass(frozen=True)
class HostDesign:
    """A `Design`. Fits with other weights share X, and the one centred copy that it may need."""

    X: HostMatrix
    y: np.ndarray  # (m, targets or classes)
    weights: np.ndarray
    offset: np.ndarray | None
    views: list[MatrixView]  # X as it was given, then the centred copy if one has been needed
    whole: bool  # the rows cannot be split into blocks

    @classmethod
    def of(
        cls,
        X: Stored | MatrixView,
        y: np.ndarray,
        weights: np.ndarray,
        offset: np.ndarray | None,
        whole: bool = False,
    ) -> Self:
        view = X if isinstance(X, MatrixView) else MatrixView.of(X)
        return cls(X=view, y=y, weights=weights, offset=offset, views=[view], whole=whole)

    def reweighted(self, weights: np.ndarray) -> Self:
        return replace(self, weights=weights)

    def for_fits(self, factors: np.ndarray) -> Self:
        return self.reweighted(np.multiply(factors, self.weights, dtype=self.y.dtype).T)

    def moments(self, with_gram: bool, with_magnitudes: bool = False) -> Moments:
        view, total = self.views[0], None
        (m, n), x_pivot = view.shape, view.pivot(self.weights)
        pivot = np.concatenate([x_pivot, sample_pivot(self.y, self.weights)], dtype=np.float64)
        in_place = with_gram and not x_pivot.any() and (self.weights == 1).all()
        for rows in self._slices(n + 1, m if in_place else 8 * _LEAST_ROWS if with_gram else 32):
            X = (view if rows is None else view.rows(rows)).about(x_pivot)
            part = block_moments(self._block(rows)._replace(X=X), pivot, with_gram)
            total = part if total is None else total.plus(part)
        assert total is not None
        if with_magnitudes:
            total = total._replace(magnitudes=view.magnitudes(self.weights))
        return total if isinstance(view, DenseMatrix) else _constants_found(total, self.y.dtype)

    def standardized(self, scaling: Standardization) -> Self:
        view, (centre, inv_scale), dtype = self.views[0], scaling[:2], self.y.dtype
        rows: slice | np.ndarray = slice(None)
        X: HostMatrix
        if isinstance(view, DenseMatrix) and view.x.size <= _SMALL:
            rows = rows if self.weights.all() else np.flatnonzero(self.weights)
            X = ExplicitMatrix(view.rows(rows).scaled(centre, inv_scale).explicit())
        else:
            X = self._centred(scaling).scaled(centre, inv_scale)
        return replace(
            self,
            X=X,
            y=np.asfortranarray(self.y[rows] - scaling.y_centre, dtype),  # as eta is
            weights=np.asarray(self.weights[rows] / scaling.weight, dtype),
            offset=None if self.offset is None else self.offset[rows],
        )

    def _centred(self, scaling: Standardization) -> MatrixView:
        given, last = self.views[0], self.views[-1]
        unsuited = isinstance(last, DenseMatrix) and not last.suits(
            scaling.centre, scaling.inv_scale
        )
        if unsuited and isinstance(given, DenseMatrix):
            self.views[1:] = [given.centred(np.asarray(scaling.centre))]
        return self.views[-1]

    def take(self, columns: np.ndarray) -> Self:
        X = self.X.take(columns)
        return replace(self, X=X, views=[X] if isinstance(X, MatrixView) else [])

    @cached_property
    def block(self) -> Block:
        return Block(X=self.X, y=self.y, weights=self.weights, offset=self.offset)

    @cached_property
    def _in_float32(self) -> Self | None:
        """Its products take half the time. Only a large dense X is worth the copy."""
        (m, n), single = self.X.shape, np.float32
        if isinstance(self.X, SparseMatrix) or self.y.dtype == single or m * n < _WORTH_ROUNDING:
            return None
        z = np.concatenate([self.X.rows(at).explicit().astype(single) for at in pieces(m, n)])
        y, weights, offset = jax.tree.map(single, (self.y, self.weights, self.offset))
        return replace(self, X=ExplicitMatrix(z), y=y, weights=weights, offset=offset)

    def blocks_at_hand(self, outputs: int, rough: bool = False) -> list[Block]:
        if self.whole:
            return [self.block]
        if rough and self._in_float32 is not None:
            return self._in_float32.blocks_at_hand(outputs)
        # Each block also costs some work on theta, which its rows must outweigh.
        least = min(max(_LEAST_ROWS, 4 * self.X.shape[1]), 4 * _LEAST_ROWS)
        return [self._block(rows) for rows in self._slices(outputs, least)]

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        return added(function(block, *args) for block in self.blocks_at_hand(outputs))

    def held_for_grams(self, columns: int) -> int:
        """They are made in pieces."""
        return 0

    def bucket(self, count: int) -> int:
        return count

    def _slices(self, outputs: int, least: int) -> Sequence[slice | None]:
        """The rows of each block, all of about one size. None stands for all the rows."""
        m, n = self.X.shape
        most = max(min(_OUTPUTS_IN_BLOCK // outputs, _CELLS_IN_BLOCK // (n + 1)), least)
        count = round(m / self.X.block_rows(most))
        return (
            [slice(m * i // count, m * (i + 1) // count) for i in range(count)]
            if count > 1
            else [None]
        )

    def _block(self, rows: slice | None) -> Block:
        if rows is None:
            return self.block
        offset = None if self.offset is None else self.offset[rows]
        return Block(X=self.X.rows(rows), y=self.y[rows], weights=self.weights[rows], offset=offset)


def _constants_found(moments: Moments, dtype: np.dtype) -> Moments:
    """A sparse column that is constant on the weighted rows alone leaves a rounding error."""
    constant = moments.variance <= 64 * np.finfo(dtype).eps * moments.second / moments.weight
    centred = moments.about(moments.mean)
    centred.first[constant] = centred.second[constant] = 0
    return centred
