"""Which rows each draw holds."""

from dataclasses import dataclass

import numpy as np

METHODS = ("bootstrap", "subsample", "permute")


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A draw depends on the seed and its own number alone, so none need be kept."""

    method: str
    seed: int
    position: np.ndarray  # each row's number in the input; those of weight 0 are left out
    group: np.ndarray | None  # the number of each one's group
    repeats: np.ndarray | None = None  # frequency weights, if each repeat is drawn by itself

    @property
    def units(self) -> int:
        """How many there are to draw from."""
        if self.group is not None:
            return int(self.group.max()) + 1
        return len(self.position) if self.repeats is None else int(self.repeats.sum())

    def _generator(self, draw: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, draw])

    def counts(self, draw: int) -> np.ndarray:
        """How often each row is drawn. A group is drawn whole."""
        units, random = self.units, self._generator(draw)
        if self.repeats is not None and self.method == "bootstrap":
            return random.multinomial(units, self.repeats / units)
        if self.repeats is not None:
            return random.multivariate_hypergeometric(self.repeats, units // 2)
        if self.method == "bootstrap":
            chosen = random.integers(units, size=units)
        else:
            chosen = random.choice(units, units // 2, replace=False, shuffle=False)
        counts = np.bincount(chosen, minlength=units)
        return counts if self.group is None else counts[self.group]

    def factors(self, draw: int) -> np.ndarray:
        """What multiplies each row's weight."""
        return self.counts(draw) / (1 if self.repeats is None else self.repeats)

    def order(self, draw: int) -> np.ndarray:
        """For each row of X, the row whose y it is given. That is one of its own group."""
        shuffled = self._generator(draw).permutation(len(self.position))
        if self.group is None:
            return shuffled
        order = np.empty_like(shuffled)
        order[self.group.argsort(kind="stable")] = np.lexsort((shuffled, self.group))
        return order

    def rows(self, draw: int) -> np.ndarray:
        if self.method == "permute":
            return self.position[self.order(draw)]
        return self.position.repeat(self.counts(draw))
