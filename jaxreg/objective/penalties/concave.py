"""MCP (Zhang, 2010) and SCAD (Fan and Li, 2001), which leave large coefficients unshrunk.

Both are a sum over the coefficients of a function p(|b|), which is defined by its derivative:

    p' = lam                                      up to |b| = knee * lam
    p' = (gamma * lam - |b|) / (gamma - knee)     from there to |b| = gamma * lam
    p' = 0                                        beyond

MCP has knee = 0, and SCAD has knee = 1. So each is a lasso plus a smooth, concave correction.
Here lam is the user's lam divided by the total weight W. p is not proportional to lam, so that
division cannot be moved outside p, as it can for the other penalties.
"""

from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, epsilon, is_traced, namespace
from jaxreg.objective.families.base import as_parameter
from jaxreg.objective.penalties.base import BasePenalty
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import STATIC, GeneralPenalty
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented

# With gamma at eps to this power, the concave correction is lost in rounding and p is the lasso.
# An infinite gamma would give NaN at lam = 0.
_LASSO_GAMMA_EXPONENT = -2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class ConcaveTerm(GeneralPenalty):
    """The term of MCP or SCAD. With `l1=None` it is the smooth correction alone."""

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
        """Return how far |b| is past the knee, and how much of that is in the curved part of p."""
        xp = namespace(theta, lam)
        size = self.scale * theta * xp.sign(theta)
        past_knee = size - self.knee * lam
        past_knee = xp.where(past_knee > 0, past_knee, 0)

        curved_width = (self.gamma - self.knee) * lam
        curved_length = xp.where(past_knee < curved_width, past_knee, curved_width)
        return past_knee, curved_length

    def _values_by_coefficient(self, theta: Array, lam: Lam) -> Array:
        """Return p(|b|) for each coefficient.

        |b| is capped at gamma * lam, so that beyond it p is constant to the last digit. Rounding
        there could look like a penalty that still grows, and hide that the classes are separable.
        """
        xp = namespace(theta, lam)
        size = self.scale * theta * xp.sign(theta)
        flat_from = self.gamma * lam
        capped_size = xp.where(size < flat_from, size, flat_from)

        _, curved_length = self._past_knee(theta, lam)
        correction = curved_length**2 / (2 * (self.gamma - self.knee))
        values = lam * capped_size - correction
        if self.l1 is None:
            return values - lam * size  # the smooth part alone, without the lasso
        return values

    def value(self, theta: Array, lam: Lam) -> Array:
        return self._values_by_coefficient(theta, lam).sum(-1)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        after = self._values_by_coefficient(theta + step, lam)
        before = self._values_by_coefficient(theta, lam)
        return (after - before).sum(-1)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        _, curved_length = self._past_knee(theta, lam)
        drop_in_slope = curved_length / (self.gamma - self.knee)
        correction = namespace(theta).sign(theta) * self.scale * drop_in_slope
        return self._lasso.gradient(theta, lam) - correction

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        """Return p'', which is -1 / (gamma - knee) in the curved part, and 0 elsewhere."""
        past_knee, curved_length = self._past_knee(theta, lam)
        in_curved_part = (past_knee > 0) & (past_knee == curved_length)
        diagonal = -in_curved_part.astype(theta.dtype) * self.scale**2 / (self.gamma - self.knee)
        return Curvature.of_diagonal(diagonal)

    def split(self) -> tuple[PenaltyTerm, PenaltyTerm]:
        return replace(self, l1=None), self._lasso

    def convexified(self, theta: Array, lam: Lam, wanted: Array) -> tuple[Self, Array | float]:
        """Replace the concave correction by its tangent at theta, which leaves a lasso.

        This is the local linear approximation of Zou and Li (2008). `wanted` may be traced, so the
        lasso cannot be a term of another class. It is this term with a huge gamma.
        """
        lasso_gamma = epsilon(theta) ** _LASSO_GAMMA_EXPONENT
        gamma = namespace(theta, wanted).where(wanted, lasso_gamma, self.gamma)
        correction, _ = self.split()
        return replace(self, gamma=gamma), wanted * correction.gradient(theta, lam)


class _Concave(BasePenalty):
    """What `MCP` and `SCAD` share. They differ only in `knee`."""

    knee: ClassVar[int]
    gamma: Array | float

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        """Check gamma, and return the term on n slopes."""
        gamma = xp.asarray(as_parameter("gamma", self.gamma), dtype)
        # From this limit down, even least squares on one standardized column is not strictly
        # convex. A traced gamma is checked later, by `ConcaveTerm.valid`.
        limit = self.knee + 1
        if not is_traced(self.gamma) and not limit < self.gamma < np.inf:
            raise ValueError(
                f"{type(self).__name__}'s gamma must be one finite number above {limit}; "
                f"got {self.gamma}. A large one comes near the lasso."
            )
        ones = xp.ones(n, dtype)
        return ConcaveTerm.on_slopes(ones, l1=ones, gamma=gamma, knee=self.knee)


@documented(
    gamma="Coefficients larger than gamma lam / W are not shrunk. It must be above 1, and a large "
    "value comes near the lasso."
)
class MCP(_Concave):
    """The minimax concave penalty, which selects columns but leaves large coefficients unshrunk.

        W sum_j p(|theta_j|),    where p(0) = 0 and p'(t) = max(lam / W - t / gamma, 0)

    W is the total weight of the rows, which by default is their number. Near 0 the penalty is the
    lasso, and from gamma lam / W onwards it is flat.

    It is not convex, so the fit may not be the global minimum. You get the stationary point that
    is reached by starting with all coefficients at 0 and lowering lam in small steps.
    """

    knee = 0

    def __init__(self, gamma: Array | float = 3) -> None:
        self.gamma = gamma


@documented(
    gamma="Coefficients larger than gamma lam / W are not shrunk. It must be above 2, and a large "
    "value comes near the lasso."
)
class SCAD(_Concave):
    """The smoothly clipped absolute deviation penalty, a close relative of `MCP`.

    It equals the lasso for coefficients up to lam / W in size, where W is the total weight of the
    rows. Its slope then falls linearly, and from gamma lam / W onwards it is flat. So it selects
    columns but leaves large coefficients unshrunk.

    It is not convex, so the fit may not be the global minimum. You get the stationary point that
    is reached by starting with all coefficients at 0 and lowering lam in small steps.
    """

    knee = 1

    def __init__(self, gamma: Array | float = 3.7) -> None:
        self.gamma = gamma
