"""What the path driver may ask of the data, wherever the rows are."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from jaxreg.design.moments import Moments
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array

Sums: TypeAlias = tuple[np.ndarray, ...]


class BlockFunction(NamedTuple):
    """`function(block, *args)` gives arrays that add up over blocks of rows."""

    function: Callable[..., tuple[Array, ...]]
    args: tuple[object, ...]
    outputs: int  # how many numbers it holds for each row, which sets the size of a block


class Design(Protocol):
    """Rows with their targets and weights. Only sums over rows ever leave it, as NumPy arrays."""

    def moments(self, with_gram: bool) -> Moments:
        """Those of X and y as they were given."""

    def standardized(self, scaling: Standardization) -> Self:
        """A view whose blocks are in these coordinates."""

    def take(self, columns: np.ndarray) -> Self:
        """Some columns of a standardized design."""

    def for_lanes(self, factors: np.ndarray) -> "Design":
        """With a column of weights for each row of `factors`, which multiplies the rows' own."""

    def sums(self, jobs: Sequence[BlockFunction]) -> list[Sums]:
        """Each job's sum over all the blocks, from one pass."""

    def operator(
        self, prepare: BlockFunction, apply: Callable[..., tuple[Array, ...]]
    ) -> Callable[[np.ndarray], Sums]:
        """v -> the sum of `apply(block, v, *prepared)`. A design may keep what was prepared."""

    def bucket(self, count: int) -> int:
        """The size to pad an axis to, where each new shape would compile a program."""


def added(total: Sums | None, part: Sequence[Array]) -> Sums:
    if total is None:
        return tuple(np.asarray(a, np.float64) for a in part)
    return tuple(np.add(a, b) for a, b in zip(total, part, strict=True))
