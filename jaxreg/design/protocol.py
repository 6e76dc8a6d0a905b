"""What solvers may ask of the data, wherever the rows are.

`Rows` is all that Newton's method needs (`newton/losses.py`). A `Design` adds what the `fit` calls
need before that, to choose their coordinates. `data/placement.py` picks one of three:
`HostDesign`, `DeviceDesign` or `StreamDesign`. Compiled solvers use `ScaledRows`, which is a `Rows`
but not a `Design`.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Protocol, Self, TypeAlias

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.moments import ColumnSums
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array

# Several sums over the rows that one pass computes together, such as a loss and its gradient.
Sums: TypeAlias = tuple[Array, ...]


class Rows(Protocol):
    """Standardized rows with their targets and weights, read a block at a time."""

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        """Return the sum of `function(block, *args)` over all the blocks.

        `outputs` is how many temporary numbers the function holds for each row. It sets the size
        of a block.
        """

    def resident_blocks(self, outputs: int, rough: bool = False) -> list[Block] | None:
        """Return all the blocks at once, or None if they can only be read through `sum`.

        A solver that gets them may keep `outputs` numbers for each row between passes. With
        `rough`, it accepts blocks in float32.
        """

    def take(self, columns: np.ndarray) -> Self:
        """Return the same rows, with only the intercept's column and these columns of X."""

    def gram_temporaries(self, columns: int) -> int:
        """Return how many temporary numbers Gram matrices need for each row, to add to `outputs`.

        `columns` is the total number of columns of the Gram matrices that the pass forms.
        """

    def bucket(self, count: int) -> int:
        """Return the size to which a caller should pad an axis of length `count`.

        Where each new shape would compile a program, the sizes come from a short list. Elsewhere
        this is `count` itself.
        """


class Design(Rows, Protocol):
    """The rows of a `fit` call, as a solver on the host sees them. Sums are NumPy arrays."""

    def moments(self, with_gram: bool, with_magnitudes: bool = False) -> ColumnSums:
        """Return the moments of X and y as the user gave them. Call this before standardizing.

        `with_gram` adds X'X and X'y, and `with_magnitudes` adds each column's `Magnitudes`.
        """

    def standardized(self, scaling: Standardization) -> Self:
        """Return a design whose blocks are in these coordinates."""

    def for_fits(self, factors: np.ndarray) -> "Design":
        """Return a design for a batch of fits that weight the rows differently, such as folds.

        `factors` has shape (fits, m). Each of its rows multiplies the present weights, so the new
        weights have shape (m, fits).
        """


def added(parts: Iterable[Sums]) -> Sums:
    """Return the total of the sums from several blocks, holding only one part at a time.

    NumPy arrays are added in float64, whatever their dtype.
    """
    total: Sums = ()
    for part in parts:
        widened = [np.asarray(a, np.float64) if isinstance(a, np.ndarray) else a for a in part]
        total = tuple(map(operator.add, total, widened)) if total else tuple(widened)
    return total
