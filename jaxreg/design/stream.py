"""Rows that are read afresh for each pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from jaxreg.design.moments import Moments, merge
from jaxreg.design.protocol import Design, Sums, added
from jaxreg.design.standardization import Standardization


@dataclass(frozen=True)
class StreamDesign:
    """A `Design` that is a sequence of others, of which one is in memory at a time."""

    parts: Callable[[], Iterable[Design]]
    padding: Callable[[int], int]  # the parts' `bucket`

    def moments(self, with_gram: bool, with_magnitudes: bool = False) -> Moments:
        total: list[Moments] = []
        for part in self.parts():
            total = [merge([*total, part.moments(with_gram, with_magnitudes)])]
        return total[0]

    def standardized(self, scaling: Standardization) -> "StreamDesign":
        return StreamDesign(lambda: (p.standardized(scaling) for p in self.parts()), self.padding)

    def take(self, columns: np.ndarray) -> "StreamDesign":
        return StreamDesign(lambda: (part.take(columns) for part in self.parts()), self.padding)

    def for_fits(self, factors: np.ndarray) -> Design:
        raise NotImplementedError("A stream's rows are not at hand to be weighted.")

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        return added(part.sum(function, *args, outputs=outputs) for part in self.parts())

    def blocks_at_hand(self, outputs: int, rough: bool = False) -> None:
        return None

    def held_for_grams(self, columns: int) -> int:
        return columns

    def bucket(self, count: int) -> int:
        return self.padding(count)
