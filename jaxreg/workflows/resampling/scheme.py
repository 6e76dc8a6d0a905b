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

    def _generator(self, draw: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, draw])

    def counts(self, draw: int) -> np.ndarray:
        """How often each row is drawn. A group is drawn whole."""
        units = len(self.position) if self.group is None else self.group.max() + 1
        random = self._generator(draw)
        if self.method == "bootstrap":
            chosen = random.integers(units, size=units)
        else:
            chosen = random.choice(units, units // 2, replace=False, shuffle=False)
        counts = np.bincount(chosen, minlength=units)
        return counts if self.group is None else counts[self.group]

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
