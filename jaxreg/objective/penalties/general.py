"""`GeneralPenalty`, the base class of every penalty term that is not an elastic net.

Solvers rearrange the coefficients. They put the intercept in front, rescale the columns, lay the
classes end to end, and pick out a working set. An elastic net is a sum over coefficients, so its
factors are simply rearranged in the same way, and absorb the scales. Other penalties must remember
how each coefficient was scaled, and those that couple the coefficients must also remember where
each one came from. This class keeps that record.

docs/architecture.md says how to add a penalty.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from jaxreg.linalg.arrays import Array, namespace, scattered, totals
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm

# Marks a dataclass field as part of a pytree's structure, and not as one of its arrays.
STATIC = {"static": True}


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneralPenalty(PenaltyTerm):
    """A function of b = scale * theta that a subclass defines, plus any L1 term in `l1`.

    theta holds the coefficients as a solver sees them, and b as the user's formula sees them. The
    inherited `l2` is all zeros, and there are no bounds.
    """

    scale: Array
    # Where each coefficient came from: 0 for the intercept, and 1 to n for the slopes. Each further
    # class continues the count. The group lasso gives all the members of a group the same label.
    label: Array
    labels_per_class: int = field(metadata=STATIC)  # n + 1
    classes: int = field(default=1, metadata=STATIC)

    # The fields that have an entry for each coefficient, and are rearranged with the coefficients.
    per_coefficient: ClassVar[tuple[str, ...]] = ("l2", "l1", "scale", "label")

    @classmethod
    def on_slopes(cls, ones: Array, **fields: object) -> Self:
        """Build the term on n unscaled slopes, given an array of n ones and any other fields."""
        n = len(ones)
        defaults = {"label": np.arange(n) + 1, "labels_per_class": n + 1}
        return cls(l2=0 * ones, scale=ones, **(defaults | fields))  # type: ignore[arg-type]

    @property
    def _lasso(self) -> PenaltyTerm:
        """The L1 term alone."""
        return PenaltyTerm(l2=self.l2, l1=self.l1)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        """Subtract the two values. A subclass overrides this if it can avoid the cancellation."""
        return self.value(theta + step, lam) - self.value(theta, lam)

    def split(self) -> tuple[PenaltyTerm, PenaltyTerm]:
        """Count the whole penalty as the non-smooth part if it has kinks, and else as smooth."""
        no_penalty = PenaltyTerm(self.l2)
        if self.traits.kinked:
            return no_penalty, self
        return self, no_penalty

    def _map_per_coefficient(self, function: Callable[[Array], Array]) -> Self:
        changed = {}
        for name in self.per_coefficient:
            values = getattr(self, name)
            if values is not None:
                changed[name] = function(values)
        return replace(self, **changed)  # type: ignore[arg-type]

    def reweighted(self, scale: Array) -> Self:
        return replace(super().reweighted(scale), scale=self.scale * scale)

    def for_solving(self, inv_scale: Array, classes: int) -> Self:
        """Also give each class its own labels, unless the penalty ties the classes together."""
        tiled = super().for_solving(inv_scale, classes)
        label_shift: Array | int = 0
        if not self.traits.joint:
            class_of_coefficient = np.arange(classes).repeat(len(inv_scale))
            label_shift = self.labels_per_class * class_of_coefficient
        return replace(tiled, label=tiled.label + label_shift, classes=classes)

    # These two serve a penalty that is a function of the whole vector of a class's slopes.

    def _to_slopes(self, theta: Array) -> Array:
        """Return b in its original order, with shape (..., classes, n).

        A slope that the solver has left out of theta is 0.
        """
        flat = scattered(self.scale * theta, self.label, self.classes * self.labels_per_class)
        by_class = flat.reshape(*theta.shape[:-1], self.classes, self.labels_per_class)
        return by_class[..., 1:]

    def _from_slopes(self, slopes: Array) -> Array:
        """Rearrange an array of shape (..., classes, n) as theta is, with 0 for each intercept.

        Unlike `_to_slopes`, this does not scale the values.
        """
        padding = [(0, 0)] * (slopes.ndim - 1) + [(1, 0)]
        with_intercepts = namespace(slopes).pad(slopes, padding)
        flat = with_intercepts.reshape(*slopes.shape[:-2], -1)
        return flat[..., self.label]


def with_their_groups(penalty: PenaltyTerm, chosen: np.ndarray) -> np.ndarray:
    """Extend a mask of coefficients to all those that share a group with a chosen one."""
    if not isinstance(penalty, GeneralPenalty):
        return chosen
    label_count = int(penalty.label.max()) + 1
    chosen_in_group = totals(1.0 * chosen, penalty.label, label_count)
    return np.asarray(chosen_in_group > 0)
