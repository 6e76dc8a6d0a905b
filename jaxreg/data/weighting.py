"""Decide what the row weights mean, which standard errors, intervals and resampling must know.

There are three kinds, which the user states with `weight_kind`. A weight of 3 means:

    frequency   The row occurred three times, so it is three observations.
    sampling    The row is one observation, and represents three members of a population.
    precision   The row is one observation with a third of the variance, such as a mean of three.

The coefficients are the same for all three, except under Efron's rule for ties in a Cox model. So
an unclear kind becomes an error only when something needs the kind and calls `require_kind`.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data.inputs import Batch
from jaxreg.objective.families import BaseFamily
from jaxreg.wording import option

KINDS = ("frequency", "sampling", "precision")


class WeightSums(NamedTuple):
    """Sums over the rows of positive weight w. They add up across batches and processes."""

    rows: float  # The number of such rows.
    total: float  # The sum of w.
    squares: float  # The sum of w^2.
    logs: float  # The sum of log(w).
    fractional_weights: float  # The number of weights that are not integers.
    fractional_targets: float  # The number of non-integers in y, in rows of any weight.

    @property
    def are_all_one(self) -> bool:
        """Weights of mean 1 whose squares also have mean 1 have no variance."""
        return self.rows == self.total == self.squares

    @classmethod
    def of(cls, batch: Batch) -> "WeightSums":
        weights = batch.weights[batch.weights > 0].astype(float)
        return cls(
            rows=len(weights),
            total=weights.sum(),
            squares=(weights * weights).sum(),
            logs=np.log(weights).sum(),
            fractional_weights=_is_fractional(weights).sum(),
            fractional_targets=_is_fractional(batch.y).sum(),
        )

    @classmethod
    def added(cls, parts: list["WeightSums"]) -> "WeightSums":
        """Return the sums over the rows of all the parts."""
        return cls._make(np.sum(parts, axis=0).tolist())


def _is_fractional(values: np.ndarray) -> np.ndarray:
    return values != np.rint(values)


class Weighting(NamedTuple):
    """The kind of a dataset's weights, with their sums."""

    kind: str  # One of KINDS.
    sums: WeightSums

    @classmethod
    def of(cls, given: str | None, sums: WeightSums, family: BaseFamily) -> "Weighting | None":
        """Return the kind that was given, or else infer it. Return None if it is ambiguous."""
        if given is not None:
            return cls(given, sums)

        # Fractions cannot be frequencies. The sandwich errors of sampling weights are right for
        # precisions too, while the reverse is far from true, so sampling is the safe choice.
        if sums.fractional_weights:
            return cls("sampling", sums)
        # Positive integers add up to their count only if all are 1, and then the kinds agree.
        if sums.total == sums.rows:
            return cls("frequency", sums)
        # Integer weights on proportions are the numbers of trials.
        if sums.fractional_targets and family.name == "binomial":
            return cls("precision", sums)
        return None

    @property
    def repeats_rows(self) -> bool:
        """Whether a weight counts identical rows."""
        return self.kind == "frequency"

    @property
    def observations(self) -> float:
        """The number of independent observations."""
        return self.sums.total if self.repeats_rows else self.sums.rows

    @property
    def effective_size(self) -> float:
        """The number of equally weighted rows that would carry as much information.

        For sampling weights it is Kish's (1965) effective sample size, (sum w)^2 / sum w^2.
        """
        if self.kind == "sampling":
            return self.sums.total**2 / self.sums.squares
        return self.observations

    def describe(self) -> str:
        """Return a clause for a summary, such as ", with sampling weights", or "" if all are 1."""
        if self.sums.are_all_one:
            return ""
        return f", with {self.kind} weights"


def are_repeats(kind: str | None, weights: np.ndarray) -> bool:
    """Return whether a fit takes a weight of 2 as two observations.

    The alternative is one observation that counts double. In the loss, only Efron's rule for tied
    events tells the two apart.
    """
    return kind in (None, "frequency") and not _is_fractional(weights).any()


def check_kind(given: str | None) -> None:
    """Refuse a `weight_kind` that is not one of `KINDS`."""
    if given is not None and given not in KINDS:
        raise ValueError(
            f"{option('weight_kind')} must be 'frequency', 'sampling' or 'precision'; got "
            f"{given!r}."
        )


def require_kind(weighting: Weighting | None) -> Weighting:
    """Return the weighting, or ask the user for `weight_kind` if it could not be inferred."""
    if weighting is None:
        raise ValueError(
            "The weights are whole numbers, and errors depend on what they mean. For standard "
            f"errors, pass {option('weight_kind', 'frequency')} if a weight counts identical rows, "
            "'sampling' if it is the number of population members that the row represents, or "
            "'precision' if y is a mean of that many observations or a rate over that exposure."
        )
    return weighting
