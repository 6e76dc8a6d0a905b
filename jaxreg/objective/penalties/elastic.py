"""The elastic net with bounds, laid over the coefficients of one problem."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, namespace

# One number, or a column with one for each row of theta.
Lam = Array | float
Operator = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BoundPenalty:
    """lam sum_j (l1_j |theta_j| + l2_j theta_j^2 / 2), with theta between two bounds.

    Coefficients lie on the last axis. An absent part is None, so that it costs nothing and its
    absence is known when a program is compiled. Solvers call the methods, and read no field.
    """

    l2: Array
    l1: Array | None = None
    bounds: tuple[Array, Array] | None = None  # lower, upper

    # Whether it is this sum over coefficients. Any other is a `GeneralPenalty`.
    separable: ClassVar[bool] = True
    convex: ClassVar[bool] = True
    advice: ClassVar[str] = ""  # the likeliest cure for a fit that does not converge
    moves_constant_columns: ClassVar[bool] = False  # whose coefficients are otherwise 0

    @property
    def joint(self) -> bool:
        """Whether it ties the targets together."""
        return False

    @property
    def known_by_prox(self) -> bool:
        """Whether it has kinks that only its proximal step reveals."""
        return False

    @property
    def size(self) -> int:
        return len(self.l2)

    @property
    def selects(self) -> bool:
        """Whether it sets coefficients to exactly 0."""
        return self.l1 is not None

    @property
    def bounded(self) -> bool:
        return self.bounds is not None

    @property
    def smooth(self) -> bool:
        """Whether it is lam theta' D theta / 2 and no more, where D is `curvature(1)`."""
        return self.l1 is None and self.bounds is None

    def describe(self) -> str:
        kind = "L2" if self.l1 is None else "elastic net" if self.l2.any() else "L1"
        return "bounded " * self.bounded + kind

    def as_argument(self) -> "BoundPenalty":
        """Ready to be passed to a compiled program."""
        return self

    def valid(self) -> Array:
        ok = (self.l2 >= 0) & (self.l2 < np.inf)
        if self.l1 is not None:
            ok &= (self.l1 >= 0) & (self.l1 < np.inf)
        if self.bounds is not None:
            lower, upper = self.bounds
            ok &= (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        return namespace(ok).all(ok)

    # The penalty as a function of theta.

    def value(self, theta: Array, lam: Lam) -> Array:
        total = self.l2 * theta * theta / 2
        if self.l1 is not None:
            # theta * sign(theta) has derivative 0 at 0, where abs has 1.
            total += self.l1 * theta * namespace(theta).sign(theta)
        return (lam * total).sum(-1)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        """That of `value`, with sign(0) = 0."""
        if self.l1 is None:
            return lam * self.l2 * theta
        return lam * (self.l2 * theta + self.l1 * namespace(theta).sign(theta))

    def curvature(self, lam: Lam) -> Array:
        """The diagonal of the Hessian, away from kinks."""
        return lam * self.l2

    def hessian_operator(self, theta: Array, lam: Lam) -> Operator:
        """The product with the Hessian at theta, away from kinks."""
        return lambda v: self.curvature(lam) * v

    def hessian(self, theta: Array, lam: Lam) -> Array:
        """The same as a matrix, at a single theta."""
        return self.hessian_operator(theta, lam)(namespace(theta).eye(self.size, dtype=theta.dtype))

    def resistance(self, theta: Array, step: Array, lam: Lam) -> Array:
        """What it would charge for going on along the step. It is 0 along a free ray."""
        return self.value(step, lam)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        """value(theta + step) - value(theta), with no digits lost when the step is tiny."""
        xp, end = namespace(theta, step), theta + step
        total = self.l2 * step * (theta + step / 2)
        if self.l1 is not None:
            total += self.l1 * xp.where(
                theta * end > 0, xp.sign(end) * step, xp.abs(end) - xp.abs(theta)
            )
        return (lam * total).sum(-1)

    def clip(self, theta: Array) -> Array:
        """The nearest point within the bounds."""
        return theta if self.bounds is None else namespace(theta, self.l2).clip(theta, *self.bounds)

    def prox(self, theta: Array, lam: Lam) -> Array:
        """The proximal step for all but the smooth part. `lam` includes the step length."""
        if self.l1 is not None:
            theta = theta - namespace(theta, lam).clip(theta, -lam * self.l1, lam * self.l1)
        return self.clip(theta)

    # The optimality conditions.

    def condition(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        """A smooth function that is 0 for the active coefficients of an optimum."""
        return gradient + self.gradient(theta, lam)

    def condition_jacobian(self, theta: Array, gradient: Array, hessian: Array, lam: Lam) -> Array:
        """That of `condition` in a single theta, given the loss's Hessian."""
        return hessian + self.hessian(theta, lam)

    def violation(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        """The least subgradient of loss + penalty, from the loss's gradient: 0 at the optimum."""
        xp, slope = namespace(theta, gradient), gradient + self.gradient(theta, lam)
        if self.l1 is not None:
            slack = lam * self.l1 * (theta == 0)
            slope -= xp.minimum(xp.maximum(slope, -slack), slack)
        if self.bounds is not None:
            slope *= xp.where(slope > 0, theta > self.bounds[0], theta < self.bounds[1])
        return slope

    def active(self, theta: Array, lam: Lam) -> Array:
        """The coefficients that can move either way, being at no kink and no bound."""
        xp = namespace(theta, self.l2)
        free = (
            xp.ones(theta.shape, bool) if self.l1 is None else (theta != 0) | (lam * self.l1 == 0)
        )
        if self.bounds is not None:
            free &= (theta > self.bounds[0]) & (theta < self.bounds[1])
        return free

    def project(self, new: Array, theta: Array, slope: Array, lam: Lam) -> Array:
        """`new`, stopped at the first kink or bound that each coefficient meets from theta.

        A coefficient at a kink may leave it only against `slope`, its `violation`.
        """
        xp = namespace(new, theta)
        if self.l1 is not None:
            side = xp.where(theta == 0, -slope, theta)
            new = xp.where((new * xp.sign(side) > 0) | (lam * self.l1 == 0), new, 0)
        return self.clip(new)

    def critical_lams(self, theta: Array, gradient: Array) -> Array:
        """For each coefficient at rest at theta, the lam below which the loss would move it."""
        xp = namespace(theta, gradient)
        pull = xp.abs(gradient)
        if self.bounds is not None:
            pull *= xp.where(gradient > 0, theta > self.bounds[0], theta < self.bounds[1])
        with np.errstate(all="ignore"):
            pull /= self.l1_weights() + np.finfo(pull.dtype).tiny
        return pull

    def leeway(self, theta: Array, lam: Lam, rows: int) -> Array:
        """The error in the gradient that could change each row's support altogether.

        With nearly as many coefficients in use as the data has `rows`, the loss is flat along
        some exchanges of columns, and only the penalty chooses between them. Otherwise infinite.
        """
        xp, slope = namespace(theta, lam), self.l1_weights()
        firmness = lam * (slope + self.l2 * xp.abs(theta).max(-1, keepdims=True))
        crowded = 2 * (theta != 0).sum(-1, keepdims=True) > rows
        return xp.where(crowded & (lam * slope > 0), firmness, np.inf).min(-1, keepdims=True)

    def l1_weights(self) -> Array:
        """The slope at each coefficient's kink, for lam = 1."""
        return 0 * self.l2 if self.l1 is None else self.l1

    def penalized(self) -> Array:
        """The coefficients on which lam has any effect."""
        return self.l2 + self.l1_weights() > 0

    def shiftable(self) -> Array:
        """The coefficients that sum to 0 over the classes at the optimum."""
        return (self.l1_weights() == 0) & self.unbounded()

    def with_companions(self, chosen: np.ndarray) -> np.ndarray:
        """The chosen coefficients, and those that must be fitted along with them."""
        return chosen

    def unbounded(self) -> Array:
        if self.bounds is None:
            return namespace(self.l2).ones(self.size, bool)
        return (self.bounds[0] == -np.inf) & (self.bounds[1] == np.inf)

    # The same penalty on other coefficients.

    def smooth_part(self) -> "BoundPenalty":
        return BoundPenalty(self.l2)

    def kinks(self) -> "BoundPenalty":
        """All but the smooth part."""
        return replace(self, l2=0 * self.l2)

    def stand_in(self) -> "BoundPenalty":
        """A separable penalty on the same coefficients, which is pure L1 only where this one acts
        as a lasso does on columns that repeat each other."""
        return self

    def simplified(self) -> "BoundPenalty":
        """Without the parts that do nothing. The values must be concrete."""
        return BoundPenalty(
            l2=self.l2,
            l1=self.l1 if self.l1 is not None and self.l1.any() else None,
            bounds=None if self.bounds is None or self.unbounded().all() else self.bounds,
        )

    def least_norm(self) -> "BoundPenalty":
        """A smooth stand-in for lam = 0, where it only says which of many optima is meant."""
        return BoundPenalty(namespace(self.l2).where(self.l2.any(), self.l2, 1))

    def confined(self, lower: Array, upper: Array) -> "BoundPenalty":
        """With these bounds as well as its own. They may differ for each row of theta."""
        return replace(self, bounds=(self.clip(lower), self.clip(upper)))

    def _each(self, change: Callable[[Array], Array]) -> "BoundPenalty":
        return BoundPenalty(
            l2=change(self.l2),
            l1=None if self.l1 is None else change(self.l1),
            bounds=self.bounds and (change(self.bounds[0]), change(self.bounds[1])),
        )

    def take(self, index: Array) -> "BoundPenalty":
        return self._each(lambda part: part[index])

    def tiled(self, classes: int) -> "BoundPenalty":
        return self._each(lambda part: namespace(part).tile(part, classes))

    def with_intercept(self, free: bool = True) -> "BoundPenalty":
        """With theta_0 in front: never penalized, and if not `free`, bounded to 0."""
        xp, reach = namespace(self.l2), np.inf if free else 0

        def led_by(first: float, part: Array) -> Array:
            return xp.concatenate([xp.full(1, first, part.dtype), part])

        return BoundPenalty(
            l2=led_by(0, self.l2),
            l1=None if self.l1 is None else led_by(0, self.l1),
            bounds=self.bounds and (led_by(-reach, self.bounds[0]), led_by(reach, self.bounds[1])),
        )

    def reweighted(self, scale: Array) -> "BoundPenalty":
        """The penalty of scale * theta, with the bounds still on theta."""
        l1 = None if self.l1 is None else self.l1 * scale
        return BoundPenalty(l2=self.l2 * scale**2, l1=l1, bounds=self.bounds)

    def scale_against(self, other: "BoundPenalty") -> Array:
        """The scale for which `other.reweighted(scale)` is this penalty, if there is one."""
        if self.l1 is None or other.l1 is None:
            return (self.l2 / other.l2) ** 0.5
        return self.l1 / other.l1

    def rescaled(self, inv_scale: Array) -> "BoundPenalty":
        """For coefficients in units of `inv_scale`. Where that is 0, so are the bounds."""
        if self.bounds is None:
            return self.reweighted(inv_scale)
        xp, live = namespace(inv_scale, self.l2), inv_scale > 0
        lower, upper = (xp.where(live, b / xp.where(live, inv_scale, 1), 0) for b in self.bounds)
        return replace(self.reweighted(inv_scale), bounds=(lower, upper))
