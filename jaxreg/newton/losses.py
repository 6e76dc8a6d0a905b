"""The mean loss as a function of some of the coefficients, with the others held at 0.

An entry is a coefficient's place among all of them, class by class. Here theta has one row for
each fit, and one column for each entry in use. Targets that a penalty joins count as classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jax.tree_util import Partial

from jaxreg.design.block import Block
from jaxreg.design.protocol import Rows, Sums, added
from jaxreg.design.standardization import Gram
from jaxreg.linalg.arrays import Array, Operator, dot, namespace
from jaxreg.linalg.batching import closure_in_turns
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import on_cpu
from jaxreg.linalg.segments import scattered
from jaxreg.newton import derivatives
from jaxreg.newton.derivatives import Response

# A working set with more than this share of the columns is not worth a copy of its own.
_MOST_TAKEN = 0.8


class Evaluation(NamedTuple):
    value: Array  # (fits, 1)
    gradient: Array
    hessians: Array | None  # one for each fit, or one for them all


class Linearization(NamedTuple):
    """Each fit's Hessian, without the matrix."""

    diagonal: Array
    edge: Array  # between each entry and the intercept of its class
    times: Operator


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Wherever `damping` is asked for, it has one row for each fit. See `damped_curvature`."""

    classes: int
    width: int  # the columns, and one for the intercept
    entries: Array | None = None  # those in use, in rising order; None is all

    def evaluate(self, theta: Array, damping: Array | None = None) -> Evaluation:
        """From one pass over the data. With `damping`, the Hessians come too."""
        raise NotImplementedError

    def linearized(self, theta: Array, damping: Array, rough: bool = False) -> Linearization:
        """If it may be `rough`, its products can be in float32."""
        raise NotImplementedError

    def hessian_in_basis(self, theta: Array, damping: Array, basis: Array) -> Array:
        """basis' H basis for a single fit, as accurately as the data allow."""
        raise NotImplementedError

    def saturates(self, theta: Array) -> Array:
        """Whether some row has next to no curvature."""
        raise NotImplementedError

    def column_gram(self, size: int) -> Array:
        """Z'Z among the columns of the first `size` entries."""
        raise NotImplementedError

    def hessian(self, theta: Array, damping: float = 0.0) -> Array:
        """At a single point."""
        found = self.evaluate(theta[None], np.full((1, 1), damping, theta.dtype)).hessians
        assert found is not None
        return found[0]

    def select(self, fits: Array) -> Self:
        return self

    def restricted(self, entries: Array) -> "Loss":
        """On some of the entries that are in use."""
        return replace(self, entries=entries if self.entries is None else self.entries[entries])

    def _scattered(self, theta: Array) -> Array:
        if self.entries is not None:
            theta = scattered(theta, self.entries, self.classes * self.width)
        return theta.reshape(len(theta), self.classes, self.width)

    def _gathered(self, whole: Array, fits: int) -> Array:
        whole = whole.reshape(-1, self.classes * self.width)[:fits]
        return whole if self.entries is None else whole.take(self.entries, axis=1)


@dataclass(frozen=True, kw_only=True)
class RowLoss(Loss):
    """From the rows. Fits may differ in their weights, and in the units of their coefficients."""

    rows: Rows
    response: Response
    scale: Array | None = None  # for each fit, what turns its coefficients into the shared ones
    formula: Partial  # for the loss and its gradient, as `derivatives.first_order`

    def select(self, fits: Array) -> Self:
        if self.scale is None or self.response.weighting is None:
            return self
        response = self.response._replace(weighting=self.response.weighting[fits])
        return replace(self, response=response, scale=self.scale[fits])

    def restricted(self, entries: Array) -> Loss:
        """The host driver copies the columns in use. A compiled one goes on reading them all."""
        scale = None if self.scale is None else self.scale[:, entries]
        chosen = entries if self.entries is None else self.entries[entries]
        part = replace(self, entries=chosen, scale=scale)
        if not isinstance(chosen, np.ndarray):
            return part
        classes, columns = np.divmod(chosen, self.width)
        kept = np.union1d(0, columns)
        width = self.rows.bucket(len(kept))
        if width > _MOST_TAKEN * self.width:
            return part
        every = len(chosen) == self.classes * width
        places = None if every else classes * width + kept.searchsorted(columns)
        rows = self.rows.take(np.resize(kept[1:] - 1, width - 1))
        return replace(part, rows=rows, width=width, entries=places)

    def evaluate(self, theta: Array, damping: Array | None = None) -> Evaluation:
        fits, size = theta.shape
        entries = None if damping is None or self.entries is None else self._padded(self.entries)
        at = (self._scattered(theta), None) if damping is None else self._at(theta, damping)
        # Several fits take a Gram matrix for each pair of classes.
        grams = 0 if damping is None else 1 if fits == 1 else self.rows.bucket(fits) * self.classes
        columns = grams * self.rows.bucket(size)
        value, gradient, *rest = self._sum(
            derivatives.evaluation, self.formula, *at, entries, fits=fits, gram_columns=columns
        )
        hessians = rest[0][:fits, :size, :size] if rest else None
        if hessians is not None and self.scale is not None:
            hessians = hessians * self.scale[:, None] * self.scale[..., None]
        return Evaluation(value[:fits, None], self._gathered(gradient, fits), hessians)

    def linearized(self, theta: Array, damping: Array, rough: bool = False) -> Linearization:
        """Where there is room, each row's Hessian is kept from one product to the next."""
        fits, (whole, damped) = len(theta), self._at(theta, damping)
        blocks, response = self.rows.blocks_at_hand(fits * self.classes, rough), self._response

        def with_hessians(block: Block) -> tuple[Block, derivatives.RowHessians]:
            eta = derivatives.predictor(block, response, whole)
            return block, derivatives.row_hessians(block, response, eta, damped)

        kept = [with_hessians(block) for block in blocks or ()]

        def times(v: Array) -> Array:
            count, v = len(v), self._scattered(v)
            if kept:
                [product] = added(derivatives.hessian_product(*pair, v) for pair in kept)
            else:
                [product] = self._sum(derivatives.hessian_product_at, whole, damped, v, fits=fits)
            return self._gathered(product, count)

        if kept:
            edges = added(derivatives.hessian_edges(*pair) for pair in kept)
        else:
            edges = self._sum(derivatives.hessian_edges_at, whole, damped, fits=fits)
        diagonal, edge = (self._gathered(part, fits) for part in edges)
        diagonal = diagonal if self.scale is None else diagonal * self.scale
        return Linearization(diagonal=diagonal, edge=edge, times=times)

    def hessian_in_basis(self, theta: Array, damping: Array, basis: Array) -> Array:
        size, arguments = basis.shape[1], (*self._at(theta, damping), self._scattered(basis.T))

        def from_rows() -> Array:
            return self._sum(derivatives.hessian_in_basis, *arguments, fits=size)[0][:size, :size]

        # Each fit holds the rows in its own basis, and a card's `vmap` has no room for them all.
        on_card = namespace(basis) is not np and not on_cpu()
        return closure_in_turns(from_rows, width=1 if on_card else None)

    def saturates(self, theta: Array) -> Array:
        return self._sum(derivatives.saturated_weight, self._scattered(theta), fits=1)[0] > 0

    def column_gram(self, size: int) -> Array:
        [gram] = self.rows.sum(derivatives.column_gram, outputs=self.width)
        return gram if self.entries is None else gram[np.ix_(*[self.entries[:size]] * 2)]

    @property
    def _response(self) -> Response:
        weighting = self.response.weighting
        return self.response._replace(
            weighting=None if weighting is None else self._padded(weighting)
        )

    def _at(self, theta: Array, damping: Array) -> tuple[Array, Array]:
        return self._scattered(theta), self._padded(damping)[..., None]

    def _sum(
        self, function: Callable[..., Sums], *args: object, fits: int, gram_columns: int = 0
    ) -> Sums:
        outputs = self.rows.bucket(fits) * self.classes + self.rows.held_for_grams(gram_columns)
        return self.rows.sum(function, self._response, *args, outputs=outputs)

    def _padded(self, a: Array) -> Array:
        """With the last row repeated up to the size of a bucket."""
        size = self.rows.bucket(len(a))
        return a if size == len(a) else a.take(np.arange(size), axis=0, mode="clip")

    def _scattered(self, theta: Array) -> Array:
        return super()._scattered(self._padded(theta if self.scale is None else theta * self.scale))

    def _gathered(self, whole: Array, fits: int) -> Array:
        part = super()._gathered(whole, fits)
        return part if self.scale is None else part * self.scale


@dataclass(frozen=True, kw_only=True)
class GramLoss(Loss):
    """Least squares from Z'Z, Z'y and y'y, which hold a row of Z'y for each class."""

    gram: Gram
    from_rows: Callable[[], Loss]  # the same loss, which is made only if it is needed
    first_order: Loss | None = None  # the same, if Z'Z is to give no more than the Hessian

    def restricted(self, entries: Array) -> Loss:
        part = replace(
            self,
            from_rows=lambda: self.from_rows().restricted(entries),
            first_order=self.first_order and self.first_order.restricted(entries),
        )
        if self.classes > 1:
            return Loss.restricted(part, entries)
        zz, zy, yy = self.gram
        gram = Gram(zz=zz.take(entries, 0).take(entries, 1), zy=zy[:, entries], yy=yy)
        return replace(part, gram=gram, width=len(entries))

    def _times(self, v: Array) -> Array:
        return self._gathered(matmul(self._scattered(v), self.gram.zz), len(v))

    def evaluate(self, theta: Array, damping: Array | None = None) -> Evaluation:
        if self.first_order is None:
            moment = self._gathered(self.gram.zy, 1)
            gradient = self._times(theta) - moment
            value = (self.gram.yy.sum() + dot(theta, gradient - moment)).clip(0) / 2
        else:
            value, gradient, _ = self.first_order.evaluate(theta)
        if damping is None or self.classes == 1:
            return Evaluation(value, gradient, None if damping is None else self.gram.zz[None])
        every = np.arange(self.classes * self.width) if self.entries is None else self.entries
        own, column = divmod(every, self.width)
        return Evaluation(
            value, gradient, (self.gram.zz[column][:, column] * (own[:, None] == own))[None]
        )

    def linearized(self, theta: Array, damping: Array, rough: bool = False) -> Linearization:
        zz, tile = self.gram.zz, namespace(self.gram.zz).tile
        diagonal, edge = (
            self._gathered(tile(a, self.classes), 1) for a in (diagonal_of(zz), zz[0])
        )
        return Linearization(diagonal=diagonal, edge=edge, times=self._times)

    def hessian_in_basis(self, theta: Array, damping: Array, basis: Array) -> Array:
        """Z'Z has lost the digits that tell a small eigenvalue from 0."""
        return self.from_rows().hessian_in_basis(theta, damping, basis)
