"""What solvers may ask of the data, wherever the rows are."""

import operator
from collections.abc import Callable, Iterable
from typing import Protocol, Self, TypeAlias

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.moments import Moments
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array

Sums: TypeAlias = tuple[Array, ...]


class Rows(Protocol):
    """Standardized rows with their targets and weights, read a block at a time."""

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        """That of `function(block, *args)`, which holds `outputs` numbers for each row."""

    def blocks_at_hand(self, outputs: int, rough: bool = False) -> list[Block] | None:
        """All the blocks, if a solver may keep so many numbers for each row between passes.

        If they may be `rough`, they can be in float32.
        """

    def take(self, columns: np.ndarray) -> Self:
        """The intercept's column, and these columns of X."""

    def held_for_grams(self, columns: int) -> int:
        """What Gram matrices of so many columns in all add to `outputs`."""

    def bucket(self, count: int) -> int:
        """The size to pad an axis to, where each new shape would compile a program."""


class Design(Rows, Protocol):
    """The rows of a fit call. Their sums are NumPy arrays."""

    def moments(self, with_gram: bool, with_magnitudes: bool = False) -> Moments:
        """Those of X and y as they were given."""

    def standardized(self, scaling: Standardization) -> Self:
        """A view whose blocks are in these coordinates."""

    def for_fits(self, factors: np.ndarray) -> "Design":
        """With a column of weights for each row of `factors`, which multiplies the rows' own."""


def added(parts: Iterable[Sums]) -> Sums:
    """The host adds in float64, and holds one part at a time."""
    total: Sums = ()
    for part in parts:
        wide = [np.asarray(a, np.float64) if isinstance(a, np.ndarray) else a for a in part]
        total = tuple(map(operator.add, total, wide) if total else wide)
    return total
