"""Rows that are read afresh for each pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxreg.design.moments import Moments, merge
from jaxreg.design.protocol import BlockFunction, Design, Sums, added
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array


@dataclass(frozen=True)
class StreamDesign:
    """A `Design` that is a sequence of others, of which one is in memory at a time."""

    parts: Callable[[], Iterable[Design]]
    padding: Callable[[int], int]  # the parts' `bucket`

    def moments(self, with_gram: bool) -> Moments:
        total: list[Moments] = []
        for part in self.parts():
            total = [merge([*total, part.moments(with_gram)])]
        return total[0]

    def standardized(self, scaling: Standardization) -> "StreamDesign":
        return StreamDesign(lambda: (p.standardized(scaling) for p in self.parts()), self.padding)

    def take(self, columns: np.ndarray) -> "StreamDesign":
        return StreamDesign(lambda: (part.take(columns) for part in self.parts()), self.padding)

    def for_lanes(self, factors: np.ndarray) -> Design:
        raise NotImplementedError("A stream's rows are not at hand to be weighted.")

    def sums(self, jobs: Sequence[BlockFunction]) -> list[Sums]:
        totals: list[Sums | None] = [None] * len(jobs)
        for part in self.parts():
            totals = list(map(added, totals, part.sums(jobs)))
        return [total or () for total in totals]

    def operator(
        self, prepare: BlockFunction, apply: Callable[..., tuple[Array, ...]]
    ) -> Callable[[np.ndarray], Sums]:
        def product(v: np.ndarray) -> Sums:
            total = None
            for part in self.parts():
                total = added(total, part.operator(prepare, apply)(v))
            return total or ()

        return product

    def bucket(self, count: int) -> int:
        return self.padding(count)
