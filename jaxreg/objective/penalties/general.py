"""What all penalties beyond the elastic net share. See docs/architecture.md for how to add one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.segments import ratio, scattered
from jaxreg.objective.penalties.elastic import BoundPenalty, Lam, Operator

STATIC = {"static": True}


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneralPenalty(BoundPenalty):
    """An L1 term, if there is one, plus a subclass's own term in scale * theta.

    The fields named in `per_coefficient` follow the coefficients as solvers pick, tile and scale
    them. `label` says where each came from: 0 for the intercept, and from 1 for the slopes.
    """

    scale: Array
    label: Array
    span: int = field(metadata=STATIC)  # the labels of one class
    classes: int = field(default=1, metadata=STATIC)

    separable = False
    name: ClassVar[str]
    per_coefficient: ClassVar[tuple[str, ...]] = ("l2", "l1", "scale", "label")

    @classmethod
    def on(cls, ones: Array, **fields: object) -> Self:
        """For as many slopes as there are ones."""
        layout = {"label": np.arange(len(ones)) + 1, "span": len(ones) + 1} | fields
        return cls(l2=0 * ones, scale=ones, **layout)  # type: ignore[arg-type]

    @property
    def smooth(self) -> bool:
        return False

    @property
    def has_kinks(self) -> bool:
        return self.selects or self.known_by_prox

    def describe(self) -> str:
        return self.name

    def hessian_diagonal(self, theta: Array, lam: Lam) -> Array:
        """Or a guess at it that is not negative, to precondition with."""
        return 0 * theta

    def preconditioner(self, theta: Array, lam: Lam, diagonal: Array) -> Operator:
        """A cheap inverse of its Hessian plus a positive diagonal, exact or rough."""
        inverse = 1 / (diagonal + self.hessian_diagonal(theta, lam))
        return lambda v: inverse * v

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        return self.value(theta + step, lam) - self.value(theta, lam)

    def resistance(self, theta: Array, step: Array, lam: Lam) -> Array:
        return namespace(theta).abs(self.change(theta, step, lam))

    def for_step(self, theta: Array, lam: Lam, rejected: Array) -> tuple[Self, Array | float]:
        """The penalty that a Newton step should use, and a slope to add to the loss's gradient."""
        return self, 0.0

    def prox_metric(self, diagonal: Array) -> Array:
        """The nearest diagonal above this one whose inverse `prox` can take as step lengths."""
        return diagonal

    def reach(self, theta: Array, step: Array, lam: Lam) -> Array:
        """For each coefficient, the share of the step at which it meets its kink at 0."""
        xp = namespace(theta, step)
        meets = (theta * step < 0) & (lam * self.lasso.l1_weights() > 0)
        return xp.where(meets, ratio(xp.abs(theta), xp.abs(step)), np.inf)

    @property
    def lasso(self) -> BoundPenalty:
        return BoundPenalty(l2=self.l2, l1=self.l1)

    def smooth_part(self) -> BoundPenalty:
        return BoundPenalty(self.l2) if self.has_kinks else self

    def kinks(self) -> BoundPenalty:
        return self if self.has_kinks else BoundPenalty(self.l2)

    def stand_in(self) -> BoundPenalty:
        return BoundPenalty(l2=1.0 * self.penalized())

    def simplified(self) -> BoundPenalty:
        return self

    def _each(self, change: Callable[[Array], Array]) -> Self:
        parts = {name: getattr(self, name) for name in self.per_coefficient}
        return replace(self, **{k: change(a) for k, a in parts.items() if a is not None})  # type: ignore[arg-type]

    def tiled(self, classes: int) -> Self:
        tiled = self._each(lambda part: namespace(part).tile(part, classes))
        apart = 0 if self.joint else self.span * np.arange(classes).repeat(self.size)
        return replace(tiled, label=tiled.label + apart, classes=classes)

    def with_intercept(self, free: bool = True) -> Self:
        return self._each(lambda part: namespace(part).pad(part, (1, 0)))

    def reweighted(self, scale: Array) -> Self:
        return replace(self, l1=self.lasso.reweighted(scale).l1, scale=self.scale * scale)

    # For a term that is a function of all the slopes of a class.

    def slopes(self, theta: Array) -> Array:
        """b, of shape (..., classes, n). Coefficients that have been left out are 0."""
        whole = scattered(self.scale * theta, self.label, self.classes * self.span)
        return whole.reshape(*theta.shape[:-1], self.classes, self.span)[..., 1:]

    def picked(self, slopes: Array) -> Array:
        """Each coefficient's entry of an array shaped as b is, with 0 for the intercept."""
        whole = namespace(slopes).pad(slopes, [(0, 0)] * (slopes.ndim - 1) + [(1, 0)])
        return whole.reshape(*slopes.shape[:-2], -1)[..., self.label]
