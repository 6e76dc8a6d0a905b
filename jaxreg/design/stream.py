"""Rows that are read afresh for each pass, for data that do not fit in memory.

A stream is a sequence of parts, each of which is a `Design` on the host or on a device. Each method
applies the same method to one part after another, so only one part is in memory at a time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from jaxreg.design.moments import ColumnSums, merge
from jaxreg.design.protocol import Design, Sums, added
from jaxreg.design.standardization import Standardization


@dataclass(frozen=True)
class StreamDesign:
    """A `Design` that is a sequence of others. `protocol.py` documents the methods."""

    parts: Callable[[], Iterable[Design]]  # starts a new pass over the parts
    padding: Callable[[int], int]  # the parts' `bucket`, which is needed without reading a part

    def moments(self, with_gram: bool, with_magnitudes: bool = False) -> ColumnSums:
        # Merging as the parts arrive avoids holding an X'X for each. The list is empty at first,
        # and then holds the total so far.
        so_far: list[ColumnSums] = []
        for part in self.parts():
            so_far = [merge([*so_far, part.moments(with_gram, with_magnitudes)])]
        return so_far[0]

    def standardized(self, scaling: Standardization) -> "StreamDesign":
        return self._map_parts(lambda part: part.standardized(scaling))

    def take(self, columns: np.ndarray) -> "StreamDesign":
        return self._map_parts(lambda part: part.take(columns))

    def _map_parts(self, transform: Callable[[Design], Design]) -> "StreamDesign":
        """Return a stream that transforms each part as it is read."""
        return StreamDesign(lambda: (transform(part) for part in self.parts()), self.padding)

    def for_fits(self, factors: np.ndarray) -> Design:
        raise NotImplementedError(
            "A stream's rows are not in memory, so a batch of fits cannot each weight them."
        )

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        return added(part.sum(function, *args, outputs=outputs) for part in self.parts())

    def resident_blocks(self, outputs: int, rough: bool = False) -> None:
        return None

    def gram_temporaries(self, columns: int) -> int:
        return columns

    def bucket(self, count: int) -> int:
        return self.padding(count)
