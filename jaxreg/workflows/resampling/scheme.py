"""`Scheme`: which rows each draw of `resample` holds.

What is drawn is a "unit". That is a group of rows if the user gave `groups`, one repeat of a row if
the weights are frequencies, and otherwise a row. Of N units:

- "bootstrap" draws N, with replacement.
- "subsample" draws N // 2, without replacement.
- "permute" keeps every row, and shuffles y among the rows of each group.

A draw depends only on the seed and its own number. So no draw is stored, and each can be made again
when it is asked for.
"""

from dataclasses import dataclass

import numpy as np

METHODS = ("bootstrap", "subsample", "permute")


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The recipe for all the draws. Its arrays have an entry for each row of positive weight."""

    method: str
    seed: int
    position: np.ndarray  # The row's number in the user's data.
    group: np.ndarray | None  # The row's group, numbered from 0.
    repeats: np.ndarray | None = None  # The row's frequency weight, if each repeat is a unit.

    @property
    def units(self) -> int:
        """The number of units that there are to draw from."""
        if self.group is not None:
            return int(self.group.max()) + 1
        if self.repeats is not None:
            return int(self.repeats.sum())
        return len(self.position)

    def _generator(self, draw: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, draw])

    def counts(self, draw: int) -> np.ndarray:
        """Return how often each row occurs in a bootstrap sample or a subsample."""
        units = self.units
        generator = self._generator(draw)

        if self.repeats is not None:
            # These distributions give the counts without listing every repeat.
            if self.method == "bootstrap":
                return generator.multinomial(units, self.repeats / units)
            return generator.multivariate_hypergeometric(self.repeats, units // 2)

        if self.method == "bootstrap":
            chosen = generator.integers(units, size=units)
        else:
            chosen = generator.choice(units, units // 2, replace=False, shuffle=False)
        unit_counts = np.bincount(chosen, minlength=units)
        return unit_counts if self.group is None else unit_counts[self.group]

    def factors(self, draw: int) -> np.ndarray:
        """Return the factors on the rows' weights that turn all the data into this draw."""
        repeats = 1 if self.repeats is None else self.repeats
        return self.counts(draw) / repeats

    def order(self, draw: int) -> np.ndarray:
        """Return a permutation: for each row of X, the row of its group whose y it is given."""
        shuffled = self._generator(draw).permutation(len(self.position))
        if self.group is None:
            return shuffled

        # Both of these list the rows group by group. Within a group, the second's order is random.
        in_order = self.group.argsort(kind="stable")
        in_random_order = np.lexsort((shuffled, self.group))
        order = np.empty_like(shuffled)
        order[in_order] = in_random_order
        return order

    def rows(self, draw: int) -> np.ndarray:
        """Return a draw's rows as numbers in the user's data. See `Resamples.rows`."""
        if self.method == "permute":
            return self.position[self.order(draw)]
        return self.position.repeat(self.counts(draw))
