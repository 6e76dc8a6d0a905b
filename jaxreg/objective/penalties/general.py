"""What all penalties beyond the elastic net share. See docs/architecture.md for how to add one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.segments import scattered, totals
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm

STATIC = {"static": True}


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneralPenalty(PenaltyTerm):
    """An L1 term, if there is one, plus a subclass's own term in scale * theta.

    The fields named in `per_coefficient` follow the coefficients as solvers pick, tile and scale
    them. `label` says where each came from: 0 for the intercept, and from 1 for the slopes.
    """

    scale: Array
    label: Array
    span: int = field(metadata=STATIC)  # the labels of one class
    classes: int = field(default=1, metadata=STATIC)

    per_coefficient: ClassVar[tuple[str, ...]] = ("l2", "l1", "scale", "label")

    @classmethod
    def on(cls, ones: Array, **fields: object) -> Self:
        """For as many slopes as there are ones."""
        layout = {"label": np.arange(len(ones)) + 1, "span": len(ones) + 1} | fields
        return cls(l2=0 * ones, scale=ones, **layout)  # type: ignore[arg-type]

    @property
    def _lasso(self) -> PenaltyTerm:
        return PenaltyTerm(l2=self.l2, l1=self.l1)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        return self.value(theta + step, lam) - self.value(theta, lam)

    def split(self) -> tuple[PenaltyTerm, PenaltyTerm]:
        nothing = PenaltyTerm(self.l2)
        return (nothing, self) if self.traits.kinked else (self, nothing)

    def _each(self, change: Callable[[Array], Array]) -> Self:
        parts = {name: getattr(self, name) for name in self.per_coefficient}
        return replace(self, **{k: change(a) for k, a in parts.items() if a is not None})  # type: ignore[arg-type]

    def reweighted(self, scale: Array) -> Self:
        return replace(super().reweighted(scale), scale=self.scale * scale)

    def for_solving(self, inv_scale: Array, classes: int) -> Self:
        tiled, each = super().for_solving(inv_scale, classes), len(inv_scale)
        apart = 0 if self.traits.joint else self.span * np.arange(classes).repeat(each)
        return replace(tiled, label=tiled.label + apart, classes=classes)

    # For a term that is a function of all the slopes of a class.

    def _slopes(self, theta: Array) -> Array:
        """b, of shape (..., classes, n). Coefficients that have been left out are 0."""
        whole = scattered(self.scale * theta, self.label, self.classes * self.span)
        return whole.reshape(*theta.shape[:-1], self.classes, self.span)[..., 1:]

    def _picked(self, slopes: Array) -> Array:
        """Each coefficient's entry of an array shaped as b is, with 0 for the intercept."""
        whole = namespace(slopes).pad(slopes, [(0, 0)] * (slopes.ndim - 1) + [(1, 0)])
        return whole.reshape(*slopes.shape[:-2], -1)[..., self.label]


def with_their_groups(penalty: PenaltyTerm, chosen: np.ndarray) -> np.ndarray:
    """The chosen coefficients, and those that share a label with one."""
    if not isinstance(penalty, GeneralPenalty):
        return chosen
    return np.asarray(totals(1.0 * chosen, penalty.label, int(penalty.label.max()) + 1) > 0)
