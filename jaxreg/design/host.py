"""Rows in the host's memory, dense or sparse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.host_matrix import DenseMatrix, HostMatrix, Stored
from jaxreg.design.moments import Moments, block_moments, sample_pivot
from jaxreg.design.protocol import BlockFunction, Sums, added
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array

# A block's linear predictors stay in a core's own cache, and its part of X in the shared one.
_OUTPUTS_IN_BLOCK = 2**15
_CELLS_IN_BLOCK = 2**20
_LEAST_ROWS = 512  # fewer would starve BLAS


@dataclass(frozen=True)
class HostDesign:
    """A `Design`. Fits with other weights share X, and the one centred copy that it may need."""

    X: HostMatrix
    y: np.ndarray  # (m, targets or classes)
    weights: np.ndarray
    offset: np.ndarray | None
    centred: list[HostMatrix]  # holds the form of X that suited the last standardization

    @classmethod
    def of(cls, X: Stored, y: np.ndarray, weights: np.ndarray, offset: np.ndarray | None) -> Self:
        matrix = HostMatrix.of(X)
        return cls(X=matrix, y=y, weights=weights, offset=offset, centred=[matrix])

    def reweighted(self, weights: np.ndarray) -> Self:
        return replace(self, weights=weights)

    def moments(self, with_gram: bool) -> Moments:
        (m, n), total = self.X.shape, None
        x_pivot = self.X.pivot(self.weights)
        pivot = np.concatenate([x_pivot, sample_pivot(self.y, self.weights)], dtype=np.float64)
        in_place = with_gram and not x_pivot.any() and (self.weights == 1).all()
        size = m if in_place else self._block_rows(1, 4 * _LEAST_ROWS if with_gram else 1)
        for start in range(0, m, size):
            X, block = self._part(slice(start, start + size))
            centred = X.centred(x_pivot).scaled(x_pivot, np.ones(n + 1))
            part = block_moments(block._replace(X=centred), pivot, with_gram)
            total = part if total is None else total.plus(part)
        assert total is not None
        return total if isinstance(self.X, DenseMatrix) else _constants_found(total, self.y.dtype)

    def standardized(self, scaling: Standardization) -> Self:
        if not self.centred[0].suits(scaling.centre, scaling.inv_scale):
            self.centred[0] = self.X.centred(np.asarray(scaling.centre))
        dtype = self.y.dtype
        return replace(
            self,
            X=self.centred[0].scaled(scaling.centre, scaling.inv_scale),
            # By column, as the linear predictors are.
            y=np.asfortranarray(self.y - scaling.y_centre, dtype),
            weights=np.asarray(self.weights / scaling.weight, dtype),
        )

    def take(self, columns: np.ndarray) -> Self:
        return replace(self, X=self.X.take(columns))

    @property
    def block(self) -> Block:
        return Block(X=self.X, y=self.y, weights=self.weights, offset=self.offset)

    def blocks(self, outputs: int) -> list[Block]:
        m, size = len(self.y), self._block_rows(outputs, _LEAST_ROWS)
        return [self._part(slice(start, start + size))[1] for start in range(0, m, size)]

    def sums(self, jobs: Sequence[BlockFunction]) -> list[Sums]:
        results = []
        for function, args, outputs in jobs:
            total = None
            for block in self.blocks(outputs):
                total = added(total, function(block, *args))
            results.append(total or ())
        return results

    def operator(
        self, prepare: BlockFunction, apply: Callable[..., tuple[Array, ...]]
    ) -> Callable[[np.ndarray], Sums]:
        blocks = self.blocks(prepare.outputs)
        prepared = [prepare.function(block, *prepare.args) for block in blocks]

        def product(v: np.ndarray) -> Sums:
            total = None
            for block, kept in zip(blocks, prepared, strict=True):
                total = added(total, apply(block, v, *kept))
            return total or ()

        return product

    def bucket(self, count: int) -> int:
        return count

    def _block_rows(self, outputs: int, least: int) -> int:
        m, n = self.X.shape
        if not isinstance(self.X, DenseMatrix):  # slicing would copy a sparse matrix
            return m
        most = max(min(_OUTPUTS_IN_BLOCK // outputs, _CELLS_IN_BLOCK // (n + 1)), least)
        return -(-m // -(-m // most))  # blocks of equal size

    def _part(self, rows: slice) -> tuple[HostMatrix, Block]:
        if rows.start == 0 and rows.stop >= len(self.y):
            return self.X, self.block
        X, offset = self.X.rows(rows), None if self.offset is None else self.offset[rows]
        return X, Block(X, self.y[rows], self.weights[rows], offset)


def _constants_found(moments: Moments, dtype: np.dtype) -> Moments:
    """A sparse column that is constant on the weighted rows alone leaves a rounding error."""
    noise = 64 * np.finfo(dtype).eps * moments.second / moments.weight
    varies, centred = ~(moments.variance <= noise), moments.about(moments.mean)
    return centred._replace(first=centred.first * varies, second=centred.second * varies)
