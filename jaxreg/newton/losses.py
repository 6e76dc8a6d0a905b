"""The mean loss as a function of theta, with its gradient and its Hessian.

`Loss` is all that Newton's method sees of the data. It has two forms:

- `RowLoss` serves any family. It sums the formulas of `derivatives.py` over blocks of rows.
- `GramLoss` serves least squares, from Z'Z, Z'y and y'y, and so takes no pass over the rows.

A loss may be restricted to a working set of entries, with the other coefficients held at 0. So
there are two layouts. Callers use (fits, entries). The formulas use the *full layout*,
(fits, classes, width), which has every coefficient. `_to_full` and `_from_full` convert.

`ScaledData.loss` in `problem.py` makes these objects.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jax.tree_util import Partial

from jaxreg.design.block import Block
from jaxreg.design.protocol import Rows, Sums, added
from jaxreg.design.standardization import Gram
from jaxreg.linalg.arrays import Array, Operator, dot, namespace, scattered
from jaxreg.linalg.batching import closure_chunked_under_vmap
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import on_cpu
from jaxreg.newton import derivatives
from jaxreg.newton.derivatives import Response, RowHessians

# A working set with more than this fraction of the columns saves too little to be worth a copy.
_MAX_COPIED_FRACTION = 0.8


class Evaluation(NamedTuple):
    """The loss and its derivatives at each fit's theta."""

    value: Array  # (fits, 1)
    gradient: Array  # (fits, entries)
    hessians: Array | None  # (fits or 1, entries, entries), if they were asked for


class Linearization(NamedTuple):
    """What conjugate gradients need of each fit's Hessian H, without the matrix."""

    diagonal: Array
    intercept_row: Array  # H between each entry and the intercept of its class
    times: Operator  # v -> H v


@dataclass(frozen=True, kw_only=True)
class Loss:
    """The interface of a loss.

    `damping` has a number from 0 to 1 for each fit, in a column. It adds curvature to each row's
    loss, which changes the Hessian but not the value or the gradient. `line_search.py` sets it.
    Only `RowLoss` has `saturates` and `column_gram`.
    """

    classes: int
    width: int  # the number of columns, plus one for the intercept
    entries: Array | None = None  # indices of those in use, in rising order; None means all

    def evaluate(self, theta: Array, damping: Array | None = None) -> Evaluation:
        """Return the loss and its gradient, and if `damping` is given the Hessians, in one pass."""
        raise NotImplementedError

    def linearized(self, theta: Array, damping: Array, rough: bool = False) -> Linearization:
        """Return the Hessians at theta as products, which may be in float32 if `rough`."""
        raise NotImplementedError

    def hessian_in_basis(self, theta: Array, damping: Array, basis: Array) -> Array:
        """Return basis' H basis for a single fit, as accurately as the rows allow."""
        raise NotImplementedError

    def saturates(self, theta: Array) -> Array:
        """Return whether some row has next to no curvature at this single fit."""
        raise NotImplementedError

    def column_gram(self, size: int) -> Array:
        """Return the weighted Z'Z among the columns of the first `size` entries."""
        raise NotImplementedError

    def hessian(self, theta: Array, damping: float = 0.0) -> Array:
        """Return the Hessian at a single theta, of shape (entries,)."""
        hessians = self.evaluate(theta[None], np.full((1, 1), damping, theta.dtype)).hessians
        assert hessians is not None
        return hessians[0]

    def select(self, fits: Array) -> Self:
        """Return the loss of the fits with these indices. By default all fits have the same."""
        return self

    def restricted(self, entries: Array) -> "Loss":
        """Return the loss on a working set, given as indices into the entries now in use."""
        return replace(self, entries=self._among_all(entries))

    def _among_all(self, entries: Array) -> Array:
        """Turn indices into the entries in use into indices into all the coefficients."""
        return entries if self.entries is None else self.entries[entries]

    def _to_full(self, theta: Array) -> Array:
        """Return theta in the full layout, with zeros for the entries that are not in use."""
        if self.entries is not None:
            theta = scattered(theta, self.entries, self.classes * self.width)
        return theta.reshape(len(theta), self.classes, self.width)

    def _from_full(self, full: Array, fits: int) -> Array:
        """Return the entries in use of the first `fits` fits, as (fits, entries)."""
        full = full.reshape(-1, self.classes * self.width)[:fits]
        return full if self.entries is None else full.take(self.entries, axis=1)


@dataclass(frozen=True, kw_only=True)
class RowLoss(Loss):
    """The loss as a sum over the rows.

    Fits may differ in their row weights, as folds do. Each then standardizes the columns in its own
    way, and theta * scale gives its coefficients for the Z that they all share.

    On a device each new shape compiles a program. So the number of fits or columns is padded up to
    one of a few sizes, `rows.bucket(count)`, and the padding is cut from the results.
    """

    rows: Rows
    response: Response
    scale: Array | None = None  # (fits, entries)
    # A block's loss and gradient come from `derivatives.loss_and_gradient`, or from autodiff.
    formula: Partial

    def select(self, fits: Array) -> Self:
        if self.scale is None or self.response.weighting is None:
            return self
        response = self.response._replace(weighting=self.response.weighting[fits])
        return replace(self, response=response, scale=self.scale[fits])

    def restricted(self, entries: Array) -> Loss:
        """Return the loss on a working set.

        The host driver copies the columns in use, so that each pass reads only those. A compiled
        driver goes on reading them all.
        """
        scale = None if self.scale is None else self.scale[:, entries]
        chosen = self._among_all(entries)
        on_all_columns = replace(self, entries=chosen, scale=scale)
        if not isinstance(chosen, np.ndarray):
            return on_all_columns

        class_of_entry, column_of_entry = np.divmod(chosen, self.width)
        kept_columns = np.union1d(0, column_of_entry)  # column 0 is the intercept's
        new_width = self.rows.bucket(len(kept_columns))
        if new_width > _MAX_COPIED_FRACTION * self.width:
            return on_all_columns

        new_entries = None
        if len(chosen) != self.classes * new_width:
            new_entries = class_of_entry * new_width + kept_columns.searchsorted(column_of_entry)

        # X itself has no column for the intercept. `resize` pads by repeating columns.
        columns_of_x = np.resize(kept_columns[1:] - 1, new_width - 1)
        rows = self.rows.take(columns_of_x)
        return replace(on_all_columns, rows=rows, width=new_width, entries=new_entries)

    def evaluate(self, theta: Array, damping: Array | None = None) -> Evaluation:
        """Return the loss and its gradient, and if `damping` is given the Hessians, in one pass."""
        fits, size = theta.shape
        full_theta = self._to_full(theta)

        if damping is None:
            # The two Nones are the damping and the entries, which only the Hessians need.
            value, gradient = self._sum(
                derivatives.evaluation, self.formula, full_theta, None, None, fits=fits
            )
            return Evaluation(value[:fits, None], self._from_full(gradient, fits), hessians=None)

        # The size of a block of rows depends on the columns of all its Gram matrices together. One
        # fit has one matrix, of `size` columns. Several fits have one for each fit and pair of
        # classes, and `size` already counts the columns of every class.
        gram_multiple = 1 if fits == 1 else self.rows.bucket(fits) * self.classes
        value, gradient, hessians = self._sum(
            derivatives.evaluation,
            self.formula,
            full_theta,
            self._full_damping(damping),
            None if self.entries is None else self._padded(self.entries),
            fits=fits,
            gram_columns=gram_multiple * self.rows.bucket(size),
        )
        hessians = hessians[:fits, :size, :size]
        if self.scale is not None:
            hessians = hessians * self.scale[:, None] * self.scale[..., None]
        return Evaluation(value[:fits, None], self._from_full(gradient, fits), hessians)

    def linearized(self, theta: Array, damping: Array, rough: bool = False) -> Linearization:
        """Return the Hessians at theta as products, which may be in float32 if `rough`.

        If there is room, each row's curvature is computed once and stored. Otherwise each product
        computes it again from theta.
        """
        fits = len(theta)
        full_theta = self._to_full(theta)
        damping = self._full_damping(damping)
        blocks = self.rows.resident_blocks(fits * self.classes, rough)
        response = self._padded_response

        def with_row_hessians(block: Block) -> tuple[Block, RowHessians]:
            eta = derivatives.predictor(block, response, full_theta)
            return block, derivatives.row_hessians(block, response, eta, damping)

        stored = [with_row_hessians(block) for block in blocks or ()]

        def times(v: Array) -> Array:
            full_v = self._to_full(v)
            if stored:
                [product] = added(derivatives.hessian_product(*pair, full_v) for pair in stored)
            else:
                [product] = self._sum(
                    derivatives.hessian_product_at, full_theta, damping, full_v, fits=fits
                )
            return self._from_full(product, len(v))

        if stored:
            sums = added(derivatives.diagonal_and_intercept_row(*pair) for pair in stored)
        else:
            sums = self._sum(
                derivatives.diagonal_and_intercept_row_at, full_theta, damping, fits=fits
            )
        diagonal, intercept_row = (self._from_full(part, fits) for part in sums)
        if self.scale is not None:
            # The diagonal has the square of the scale, and `_from_full` has applied it once.
            diagonal = diagonal * self.scale
        return Linearization(diagonal=diagonal, intercept_row=intercept_row, times=times)

    def hessian_in_basis(self, theta: Array, damping: Array, basis: Array) -> Array:
        """Return basis' H basis for a single fit, from the products of the rows with the basis."""
        size = basis.shape[1]
        full_theta = self._to_full(theta)
        damping = self._full_damping(damping)
        # The basis vectors take the place of fits, here and in the call to `_sum`.
        full_basis = self._to_full(basis.T)

        def from_rows() -> Array:
            [matrix] = self._sum(
                derivatives.hessian_in_basis, full_theta, damping, full_basis, fits=size
            )
            return matrix[:size, :size]

        # Under `vmap` each fit holds the rows in its own basis. A GPU has no room for all of those
        # copies, so there the fits take turns.
        on_accelerator = namespace(basis) is not np and not on_cpu()
        return closure_chunked_under_vmap(from_rows, width=1 if on_accelerator else None)

    def saturates(self, theta: Array) -> Array:
        [weight] = self._sum(derivatives.saturated_weight, self._to_full(theta), fits=1)
        return weight > 0

    def column_gram(self, size: int) -> Array:
        [gram] = self.rows.sum(derivatives.column_gram, outputs=self.width)
        if self.entries is None:
            return gram
        columns = self.entries[:size]
        return gram[np.ix_(columns, columns)]

    def _sum(
        self, function: Callable[..., Sums], *args: object, fits: int, gram_columns: int = 0
    ) -> Sums:
        """Return the sum of function(block, response, *args) over the blocks of rows.

        `fits` and `gram_columns` tell how many numbers the function holds for each row, which sets
        the size of a block.
        """
        outputs = self.rows.bucket(fits) * self.classes + self.rows.gram_temporaries(gram_columns)
        return self.rows.sum(function, self._padded_response, *args, outputs=outputs)

    def _padded(self, array: Array) -> Array:
        """Return the array with its last row repeated up to the size of a bucket."""
        size = self.rows.bucket(len(array))
        if size == len(array):
            return array
        return array.take(np.arange(size), axis=0, mode="clip")

    @property
    def _padded_response(self) -> Response:
        if self.response.weighting is None:
            return self.response
        return self.response._replace(weighting=self._padded(self.response.weighting))

    def _full_damping(self, damping: Array) -> Array:
        """Return the damping padded, and shaped to broadcast against eta."""
        return self._padded(damping)[..., None]

    def _to_full(self, theta: Array) -> Array:
        """Return theta as coefficients of the shared Z, padded and in the full layout."""
        if self.scale is not None:
            theta = theta * self.scale
        return super()._to_full(self._padded(theta))

    def _from_full(self, full: Array, fits: int) -> Array:
        """Return a derivative with respect to each fit's own entries, by the chain rule."""
        derivative = super()._from_full(full, fits)
        return derivative if self.scale is None else derivative * self.scale


@dataclass(frozen=True, kw_only=True)
class GramLoss(Loss):
    """Least squares, (y'y - 2 theta' Z'y + theta' Z'Z theta) / 2, from those three sums alone.

    The sums are weighted by the row weights, which add up to 1. `gram` has a row of Z'y for each
    class. The Hessian is Z'Z at every theta and any damping.
    """

    gram: Gram
    from_rows: Callable[[], Loss]  # makes the same loss from the rows, if that is ever needed
    # If this is set, the value and the gradient come from it, and Z'Z gives only the Hessian. That
    # is so in float32, and when the gradient is to be found by autodiff.
    gradient_source: Loss | None = None

    def restricted(self, entries: Array) -> Loss:
        """Return the loss on a working set. With one class, that is a block of Z'Z."""
        source = self.gradient_source
        loss = replace(
            self,
            from_rows=lambda: self.from_rows().restricted(entries),
            gradient_source=None if source is None else source.restricted(entries),
        )
        if self.classes > 1:
            return Loss.restricted(loss, entries)

        zz, zy, yy = self.gram
        gram = Gram(zz=zz.take(entries, 0).take(entries, 1), zy=zy[:, entries], yy=yy)
        return replace(loss, gram=gram, width=len(entries))

    def evaluate(self, theta: Array, damping: Array | None = None) -> Evaluation:
        """Return the loss and its gradient, and if `damping` is given one Hessian for all fits."""
        if self.gradient_source is None:
            zy = self._from_full(self.gram.zy, fits=1)
            gradient = self._hessian_times(theta) - zy
            # Near a perfect fit these terms cancel, and rounding can make their sum negative.
            sum_of_squares = self.gram.yy.sum() + dot(theta, gradient - zy)
            value = sum_of_squares.clip(0) / 2
        else:
            value, gradient, _ = self.gradient_source.evaluate(theta)

        hessians = None if damping is None else self._hessian_matrix()[None]
        return Evaluation(value, gradient, hessians)

    def linearized(self, theta: Array, damping: Array, rough: bool = False) -> Linearization:
        zz = self.gram.zz

        def for_each_entry(by_column: Array) -> Array:
            return self._from_full(namespace(zz).tile(by_column, self.classes), fits=1)

        return Linearization(
            diagonal=for_each_entry(diagonal_of(zz)),
            intercept_row=for_each_entry(zz[0]),
            times=self._hessian_times,
        )

    def hessian_in_basis(self, theta: Array, damping: Array, basis: Array) -> Array:
        """Use the rows, since Z'Z has lost the digits that tell a small eigenvalue from 0."""
        return self.from_rows().hessian_in_basis(theta, damping, basis)

    def _hessian_times(self, v: Array) -> Array:
        return self._from_full(matmul(self._to_full(v), self.gram.zz), len(v))

    def _hessian_matrix(self) -> Array:
        """Return the Hessian among the entries in use. It has a block of Z'Z for each class."""
        if self.classes == 1:
            return self.gram.zz
        entries = np.arange(self.classes * self.width) if self.entries is None else self.entries
        class_of_entry, column_of_entry = divmod(entries, self.width)
        same_class = class_of_entry[:, None] == class_of_entry
        return self.gram.zz[column_of_entry][:, column_of_entry] * same_class
