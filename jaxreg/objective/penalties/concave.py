"""MCP (Zhang, 2010) and SCAD (Fan and Li, 2001): a lasso that lets go of large coefficients."""

from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, epsilon, is_traced, namespace
from jaxreg.objective.families.base import as_parameter
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import STATIC, GeneralPenalty
from jaxreg.objective.penalties.named import BasePenalty
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class FadingLasso(GeneralPenalty):
    """Its slope is lam up to |b| = knee * lam, and then falls in a line to 0 at gamma * lam.

    It is the L1 term less a smooth, convex rebate.
    """

    gamma: Array
    knee: int = field(metadata=STATIC)

    @property
    def traits(self) -> Traits:
        return Traits(
            "SCAD" if self.knee else "MCP",
            selects=True,
            convex=False,
            advice="MCP and SCAD do not hold back large coefficients, so a small lam may have no "
            "answer. Use larger lams, or the lasso.",
        )

    def valid(self) -> Array:
        return (self.gamma > self.knee + 1) & (self.gamma < np.inf)

    def _past_knee(self, theta: Array, lam: Lam) -> tuple[Array, Array]:
        """How far |b| is past the knee, and the part of that in which the slope falls."""
        xp = namespace(theta, lam)
        past = self.scale * theta * xp.sign(theta) - self.knee * lam
        past, width = xp.where(past > 0, past, 0), (self.gamma - self.knee) * lam
        return past, xp.where(past < width, past, width)

    def _terms(self, theta: Array, lam: Lam) -> Array:
        """Each coefficient's penalty, which is the same to the last digit beyond gamma * lam.

        Rounding there would pass for resistance, and hide that the classes are separable.
        """
        xp = namespace(theta, lam)
        size, flat_from = self.scale * theta * xp.sign(theta), self.gamma * lam
        bend = self._past_knee(theta, lam)[1] ** 2 / (2 * (self.gamma - self.knee))
        whole = lam * xp.where(size < flat_from, size, flat_from) - bend
        return whole - lam * size if self.l1 is None else whole  # the smooth part has no L1 term

    def value(self, theta: Array, lam: Lam) -> Array:
        return self._terms(theta, lam).sum(-1)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        return (self._terms(theta + step, lam) - self._terms(theta, lam)).sum(-1)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        fall = self._past_knee(theta, lam)[1] / (self.gamma - self.knee)
        return self._lasso.gradient(theta, lam) - namespace(theta).sign(theta) * self.scale * fall

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        past, falling = self._past_knee(theta, lam)
        bends = ((past > 0) & (past == falling)).astype(theta.dtype)
        return Curvature.of_diagonal(-bends * self.scale**2 / (self.gamma - self.knee))

    def convexified(self, theta: Array, lam: Lam, wanted: Array) -> tuple[Self, Array | float]:
        """The rebate gives way to its tangent (Zou and Li, 2008). A large gamma gives the lasso."""
        gamma = namespace(theta, wanted).where(wanted, epsilon(theta) ** -2, self.gamma)
        return replace(self, gamma=gamma), wanted * self.split()[0].gradient(theta, lam)

    def split(self) -> tuple[PenaltyTerm, PenaltyTerm]:
        return replace(self, l1=None), self._lasso


class _Concave(BasePenalty):
    knee: ClassVar[int]
    gamma: Array | float

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        ones, gamma = xp.ones(n, dtype), xp.asarray(as_parameter("gamma", self.gamma), dtype)
        if not (is_traced(self.gamma) or self.knee + 1 < self.gamma < np.inf):
            raise ValueError(
                f"{type(self).__name__}'s gamma must be one finite number above {self.knee + 1}; "
                f"got {self.gamma}. A large one comes near the lasso."
            )
        return FadingLasso.on(ones, l1=ones, gamma=gamma, knee=self.knee)


@documented(gamma="Coefficients beyond gamma lam / W are not shrunk. It must be above 1.")
class MCP(_Concave):
    """The minimax concave penalty: W sum_j p(b_j), where p has the slope (lam / W - |b| / gamma)+.

    It is not convex. The answer is the stationary point reached along the path from lam_max.
    """

    knee = 0

    def __init__(self, gamma: Array | float = 3) -> None:
        self.gamma = gamma


@documented(gamma="Coefficients beyond gamma lam / W are not shrunk. It must be above 2.")
class SCAD(_Concave):
    """As `MCP`, but the slope stays at lam / W until |b| reaches lam / W."""

    knee = 1

    def __init__(self, gamma: Array | float = 3.7) -> None:
        self.gamma = gamma
