"""What row weights stand for. Errors depend on that, where a fit seldom does."""

from typing import NamedTuple

import numpy as np

from jaxreg.data.inputs import Batch
from jaxreg.objective.families import BaseFamily
from jaxreg.wording import option

KINDS = ("frequency", "sampling", "precision")


class WeightSums(NamedTuple):
    """Over the rows that have weight."""

    rows: float
    total: float
    squares: float
    logs: float
    fractional_weights: float  # how many are no whole numbers
    fractional_targets: float

    @classmethod
    def of(cls, batch: Batch) -> "WeightSums":
        w = batch.weights[batch.weights > 0].astype(float)
        return cls(
            rows=len(w),
            total=w.sum(),
            squares=(w * w).sum(),
            logs=np.log(w).sum(),
            fractional_weights=(w != np.rint(w)).sum(),
            fractional_targets=(batch.y != np.rint(batch.y)).sum(),
        )

    @classmethod
    def added(cls, parts: list["WeightSums"]) -> "WeightSums":
        return cls._make(np.sum(parts, axis=0).tolist())


class Weighting(NamedTuple):
    kind: str
    sums: WeightSums

    @classmethod
    def of(cls, given: str | None, sums: WeightSums, family: BaseFamily) -> "Weighting | None":
        """None if the kind is not given and cannot be told.

        Fractional weights count each row once. The sandwich of a sample is right for precisions
        too, where the reverse is far from true.
        """
        if given is not None:
            return cls(given, sums)
        if sums.fractional_weights:
            return cls("sampling", sums)
        if sums.total == sums.rows:
            return cls("frequency", sums)  # all are 1
        if sums.fractional_targets and family.name == "binomial":
            return cls("precision", sums)  # they count the trials of a proportion
        return None

    @property
    def repeats_rows(self) -> bool:
        return self.kind == "frequency"

    @property
    def observations(self) -> float:
        return self.sums.total if self.repeats_rows else self.sums.rows

    @property
    def effective_size(self) -> float:
        """The equally weighted rows that say as much. For a sample that is Kish's (1965)."""
        sums = self.sums
        return sums.total**2 / sums.squares if self.kind == "sampling" else self.observations

    def describe(self) -> str:
        return "" if self.sums.squares == self.sums.total else f", with {self.kind} weights"


def are_repeats(kind: str | None, weights: np.ndarray) -> bool:
    """Whether a fit takes a weight of 2 for two observations, and not for one that counts double.

    Only Efron's rule for tied events tells the two apart.
    """
    return kind in (None, "frequency") and bool((weights == np.rint(weights)).all())


def check_kind(given: str | None) -> None:
    if given is not None and given not in KINDS:
        raise ValueError(
            f"{option('weight_kind')} must be 'frequency', 'sampling' or 'precision'; got "
            f"{given!r}."
        )


def known(weighting: Weighting | None) -> Weighting:
    if weighting is None:
        raise ValueError(
            "The weights are whole numbers, and errors depend on what they stand for. Pass "
            f"{option('weight_kind', 'frequency')} if each counts repeated rows, 'sampling' if a "
            "row stands for so many in a population, or 'precision' if it is a mean of so many, "
            "or a rate over such an exposure."
        )
    return weighting
