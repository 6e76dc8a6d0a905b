"""`PenaltyTerm`: a penalty as the solvers see it, with arrays over the coefficients of one problem.

The class itself is the elastic net with bounds, which covers ridge and the lasso:

    lam sum_j (l1_j |theta_j| + l2_j theta_j^2 / 2),    subject to lower_j <= theta_j <= upper_j

It is also the interface of every other penalty, whose terms are subclasses (see `general.py`).

A *kink* is a point at which the penalty has no derivative, as |theta_j| has none at 0. Coefficients
lie on the last axis of theta, and any leading axes are separate fits. Each method runs on NumPy
arrays or on JAX arrays, whichever it is given.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, absolute, namespace
from jaxreg.objective.penalties.traits import Curvature, Traits

# The strength of a penalty: one number, or an array that broadcasts against theta. That is usually
# a column, with a lam for each fit.
Lam = Array | float


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PenaltyTerm:
    """An elastic net with bounds. Each array has one entry for each coefficient.

    A part that is absent is None and not zeros. It then costs nothing, and its absence is known
    when a program is compiled.
    """

    l2: Array
    l1: Array | None = None
    bounds: tuple[Array, Array] | None = None  # lower, upper

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            "elastic net",
            selects=self.l1 is not None,
            bounded=self.bounds is not None,
            elastic=True,
        )

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return len(self.l2)

    @property
    def kink(self) -> Array:
        """How steeply the penalty rises as each coefficient leaves 0, for lam = 1."""
        return 0 * self.l2 if self.l1 is None else self.l1

    @property
    def penalized(self) -> Array:
        """A mask of the coefficients on which lam has any effect."""
        return self.l2 + self.kink > 0

    def valid(self) -> Array:
        """Return whether `l1` and `l2` are finite and 0 or more, and the bounds allow a value."""
        l2_is_valid = (self.l2 >= 0) & (self.l2 < np.inf)
        is_valid = l2_is_valid & (self.kink >= 0) & (self.kink < np.inf)
        if self.bounds is not None:
            lower, upper = self.bounds
            is_valid &= (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        return namespace(is_valid).all(is_valid)

    # The ten questions that Newton's method asks. An argument named `gradient` is always the
    # gradient of the loss alone at theta, without the penalty.

    def value(self, theta: Array, lam: Lam) -> Array:
        """Return the penalty of each fit. The bounds are not checked."""
        terms = self.l2 * theta * theta / 2
        if self.l1 is not None:
            # This is |theta|. Written so, its derivative at 0 is 0, whereas that of `abs` is 1.
            terms += self.l1 * theta * namespace(theta).sign(theta)
        return (lam * terms).sum(-1)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        """Return value(theta + step) - value(theta), without losing digits if the step is tiny."""
        xp = namespace(theta, step)
        terms = self.l2 * step * (theta + step / 2)
        if self.l1 is not None:
            end = theta + step
            keeps_sign = theta * end > 0
            change_in_size = xp.where(
                keeps_sign, xp.sign(end) * step, absolute(end) - absolute(theta)
            )
            terms += self.l1 * change_in_size
        return (lam * terms).sum(-1)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        """Return the gradient of `value`, to which a kink contributes 0."""
        if self.l1 is None:
            return lam * self.l2 * theta
        return lam * (self.l2 * theta + self.l1 * namespace(theta).sign(theta))

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        """Return the Hessian of `value` at theta, ignoring the kinks."""
        return Curvature.of_diagonal(lam * self.l2)

    def clip(self, theta: Array) -> Array:
        """Return the nearest point within the bounds."""
        if self.bounds is None:
            return theta
        return namespace(theta, self.l2).clip(theta, *self.bounds)

    def prox(self, theta: Array, lam: Lam) -> Array:
        """Return the proximal step of the non-smooth part of the penalty (see `split`).

        That is the x that minimizes lam * part(x) + norm2(x - theta)^2 / 2. The caller multiplies
        lam by the step length. Here it is soft thresholding, followed by clipping to the bounds.
        """
        if self.l1 is not None:
            theta = theta - namespace(theta, lam).clip(theta, -lam * self.l1, lam * self.l1)
        return self.clip(theta)

    def violation(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        """Return how far each coefficient is from meeting the optimality (KKT) conditions.

        This is the subgradient of J that is nearest to 0, so it is all zeros at an optimum.
        """
        xp = namespace(theta, gradient)
        subgradient = gradient + self.gradient(theta, lam)
        if self.l1 is not None:
            # At 0, the L1 term can cancel any gradient up to lam * l1 in size.
            slack = lam * self.l1 * (theta == 0)
            subgradient -= xp.minimum(xp.maximum(subgradient, -slack), slack)
        if self.bounds is not None:
            subgradient *= _can_descend(theta, subgradient, self.bounds)
        return subgradient

    def active(self, theta: Array, lam: Lam) -> Array:
        """Return the active set: a mask of the coefficients that are at no kink and no bound."""
        has_no_kink = True if self.l1 is None else lam * self.l1 == 0
        is_active = (theta != 0) | has_no_kink
        if self.bounds is not None:
            lower, upper = self.bounds
            is_active &= (theta > lower) & (theta < upper)
        return is_active

    def breakpoints(self, theta: Array, step: Array, lam: Lam) -> tuple[Array, Array]:
        """Find the first kink or bound that each coefficient meets in the direction of the step.

        Return the fraction of the step at which it gets there, which is infinite if it never does,
        and the coefficient's value there.
        """
        xp = namespace(theta, step)
        stop = xp.where(step > 0, np.inf, -np.inf).astype(step.dtype)
        if self.l1 is not None:
            heads_for_kink = (theta * step < 0) & (lam * self.l1 > 0)
            stop = xp.where(heads_for_kink, 0, stop)
        stop = self.clip(stop)

        nonzero_step = xp.where(step != 0, step, 1)
        fraction = xp.where(step != 0, (stop - theta) / nonzero_step, np.inf)
        return fraction, stop

    def critical_lams(self, theta: Array, gradient: Array) -> Array:
        """Return, for each coefficient that is at a kink, the lam below which it would leave it.

        At the null model, the largest of these is the lam at which a path starts.
        """
        gradient_size = absolute(gradient)
        if self.bounds is not None:
            gradient_size *= _can_descend(theta, gradient, self.bounds)
        # `tiny` avoids a division by 0 where there is no kink.
        return gradient_size / (self.kink + np.finfo(gradient_size.dtype).tiny)

    # What proximal methods need besides.

    def split(self) -> tuple["PenaltyTerm", "PenaltyTerm"]:
        """Return the smooth part, and the non-smooth part, which has the kinks and bounds."""
        return PenaltyTerm(self.l2), replace(self, l2=0 * self.l2)

    def prox_metric(self, diagonal: Array) -> Array:
        """Raise a diagonal Hessian just enough that `prox` can take its inverse as step lengths.

        An elastic net allows each coefficient its own step length, so it changes nothing.
        """
        return diagonal

    def convexified(self, theta: Array, lam: Lam, wanted: Array) -> tuple[Self, Array | float]:
        """If `wanted` is true, return a convex upper bound on the penalty that touches it at theta.

        Up to a constant, the bound is a penalty plus a linear function. The results are that
        penalty and the function's gradient, which the caller adds to the gradient of the loss. If
        `wanted` is false or the penalty is already convex, they are the same penalty and 0.
        """
        return self, 0.0

    # The same penalty on rearranged or rescaled coefficients.

    def _map_per_coefficient(self, function: Callable[[Array], Array]) -> Self:
        """Apply a function to each array that has an entry for each coefficient."""
        return jax.tree.map(function, self)

    def take(self, index: Array) -> Self:
        """Return the penalty on theta[index], for when the other coefficients are held at 0."""
        return self._map_per_coefficient(lambda part: namespace(part, index).asarray(part)[index])

    def with_intercept(self) -> Self:
        """Return the penalty with a coefficient added in front, which has no penalty or bound."""

        def with_leading_zero(part: Array) -> Array:
            return namespace(part).concatenate([np.zeros(1, part.dtype), part])

        padded = self._map_per_coefficient(with_leading_zero)
        if padded.bounds is None:
            return padded

        xp = namespace(self.l2)
        is_intercept = np.arange(padded.size) == 0
        lower, upper = padded.bounds
        lower = xp.where(is_intercept, -np.inf, lower)
        upper = xp.where(is_intercept, np.inf, upper)
        return replace(padded, bounds=(lower, upper))

    def reweighted(self, scale: Array) -> Self:
        """Return the penalty of scale * theta. The bounds still apply to theta itself."""
        l1 = None if self.l1 is None else self.l1 * scale
        return replace(self, l2=self.l2 * scale**2, l1=l1)

    def for_solving(self, inv_scale: Array, classes: int) -> Self:
        """Return the penalty on the vector of coefficients that Newton's method works with.

        That vector holds one class after another, each with its intercept first. Its entries belong
        to standardized columns, and the raw coefficients are `inv_scale`, of shape (n + 1,), times
        them. A coefficient whose `inv_scale` is 0 takes no part in the fit, and any bounds on it
        become 0.
        """
        xp = namespace(inv_scale, self.l2)
        scaled = self.with_intercept().reweighted(inv_scale)

        if scaled.bounds is not None:
            is_fitted = inv_scale > 0

            def standardized(bound: Array) -> Array:
                return xp.where(is_fitted, bound / xp.where(is_fitted, inv_scale, 1), 0)

            lower, upper = scaled.bounds
            scaled = replace(scaled, bounds=(standardized(lower), standardized(upper)))

        if classes == 1:
            return scaled
        return scaled._map_per_coefficient(lambda part: namespace(part).tile(part, classes))


def _can_descend(theta: Array, gradient: Array, bounds: tuple[Array, Array]) -> Array:
    """Mark the coefficients that no bound stops from moving against the gradient."""
    lower, upper = bounds
    return namespace(theta, gradient).where(gradient > 0, theta > lower, theta < upper)


def unbounded(penalty: PenaltyTerm) -> Array:
    """Return a mask of the coefficients that have neither a lower nor an upper bound."""
    if penalty.bounds is None:
        return np.ones(penalty.size, bool)
    lower, upper = penalty.bounds
    return (lower == -np.inf) & (upper == np.inf)


def least_norm(penalty: PenaltyTerm) -> PenaltyTerm:
    """Return a ridge to stand in for the penalty at lam = 0.

    With collinear columns there are then many optima, and the one of least norm under this ridge
    is meant. It keeps the penalty's L2 weights, or has equal weights if those are all 0.
    """
    xp = namespace(penalty.l2)
    return PenaltyTerm(l2=xp.where(penalty.l2.any(), penalty.l2, 1))


def step_to_breakpoints(penalty: PenaltyTerm, theta: Array, step: Array, lam: Lam) -> Array:
    """Return theta + step, with each coefficient stopped at the first kink or bound it meets."""
    fraction, stop = penalty.breakpoints(theta, step, lam)
    return namespace(fraction).where(fraction <= 1, stop, theta + step)
