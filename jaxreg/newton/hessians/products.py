"""Each fit's own Hessian without the matrix: Newton systems solved by conjugate gradients (CG).

A product H v = Z' (curvature * (Z v)) takes one pass over the rows, and no entries-by-entries
matrix. So this form serves the problems that have too many coefficients to factor.

It is an inexact Newton method. Far from the optimum CG stops early, once it has cut its residual by
a *forcing* fraction. A step that may be the fit's last is solved until its estimated error is
within the tolerance. In this module "CG's residual" is rhs - (H + P) d, where P is the penalty's
Hessian. It is not the fit's residual, which is a relative error.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import (
    Array,
    Operator,
    absolute,
    any_in_row,
    dot,
    largest,
    namespace,
    ratio,
    totals,
)
from jaxreg.linalg.cg import Search, conjugate_gradients
from jaxreg.linalg.pencil import Pencil, typical_lam
from jaxreg.newton.hessians.protocol import NewtonSystem, Step, positive_diagonal
from jaxreg.newton.losses import Linearization
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point
from jaxreg.objective.penalties.traits import Curvature

# Newton's method leaves an error of about the square of its step, so CG may leave as much. The
# forcing fraction is therefore the relative size of the step, held between these limits.
_MIN_FORCING = 0.03
_MAX_FORCING = 0.2

# The last solve may leave this fraction of the tolerance, so that the fit passes with a margin.
_FINAL_ERROR_FRACTION = 0.3

# To turn CG's residual into an error, a coefficient is assumed to keep some fraction of its
# diagonal curvature however the others adjust. A fit that is only scored can be optimistic. A fit
# that is returned assumes next to none, so that CG goes on until it has found even nearly
# collinear columns.
_KEPT_CURVATURE_IF_SCORED = 0.02
_KEPT_CURVATURE_IF_RETURNED = 1e-5

# That fraction is at least this power of eps. Otherwise float32's rounding alone would keep the
# estimated error above the tolerance.
_KEPT_CURVATURE_POWER = 0.33

# A ridge above this outweighs float32's rounding of the Hessian, if the loss's curvature in eta is
# bounded.
_MIN_RIDGE_FOR_FLOAT32 = 1e-5

# A preconditioner need not resolve eigenvalues below this fraction of the diagonal.
_PRECONDITIONER_JITTER = 1e-4


def principal_axes(problem: ScaledProblem) -> Pencil:
    """Return a basis that makes both Z'Z and the ridge diagonal, for one class's entries.

    Each class's Hessian is roughly a multiple of Z'Z, and so is nearly diagonal in this basis. One
    decomposition thus gives a preconditioner for every class, at every lam.
    """
    xp = namespace(problem.null)
    size = problem.size // problem.loss.classes
    gram = problem.loss.column_gram(size)
    ridge = problem.penalty.l2[:size]
    lam = typical_lam(ridge)
    whitening = dense.inverse_root(gram + xp.diag(lam * ridge + _PRECONDITIONER_JITTER))
    return Pencil.of(whitening, ridge, lam, rotate=True)


class Products(NamedTuple):
    """The loss's Hessian at each fit, known by its products with vectors."""

    hessian: Linearization
    diagonal: Array  # raised to be positive
    axes: Pencil | None  # from `principal_axes`, or None to precondition by the diagonal
    limit: int  # the most products in one solve
    # With no other method to fall back on, a fit goes on after a solve that has reached the limit.
    # Otherwise such a solve is reported as a failure.
    no_fallback: bool

    @classmethod
    def of(
        cls,
        problem: ScaledProblem,
        point: Point,
        axes: Pencil | None,
        limit: int,
        no_fallback: bool,
    ) -> "Products":
        """Prepare the products at `point`, in one pass over the rows."""
        rough = _float32_is_enough(problem, point)
        hessian = problem.loss.linearized(point.theta, point.damping, rough)
        diagonal = positive_diagonal(problem, hessian.diagonal)
        return cls(
            hessian=hessian, diagonal=diagonal, axes=axes, limit=limit, no_fallback=no_fallback
        )

    @property
    def is_matrix(self) -> bool:
        return False

    def times(self, v: Array) -> Array:
        """Return H v for each fit's row of v."""
        return self.hessian.times(v)

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        """Solve each fit's system by preconditioned CG. This cannot tell whether it is singular."""
        xp = namespace(*system)
        free = system.free
        curvature = problem.penalty.curvature(system.theta, system.gradient, problem.lam)
        precondition = self.preconditioner(problem, curvature, free)
        rhs = problem.centring()(system.rhs)
        initial_square = dot(rhs, precondition(rhs))

        error_scale = problem.error_scale(system.theta)
        residual_per_error = error_scale * self._least_curvature(problem, free)

        def estimated_error(search: Search) -> Array:
            above_noise = any_in_row(absolute(search.residual) > system.noise)
            return largest(search.residual / residual_per_error) * above_noise

        def is_solved(search: Search) -> Array:
            accurate = estimated_error(search) <= _FINAL_ERROR_FRACTION * problem.goal

            step_size = largest(search.x / error_scale)
            forcing = step_size.clip(_MIN_FORCING, _MAX_FORCING)
            reduced = search.size <= forcing**2 * initial_square
            more_steps_follow = step_size > problem.goal
            return accurate | (reduced & more_steps_follow)

        def times(v: Array) -> Array:
            return free * (self.times(v) + curvature.times(v))

        end = conjugate_gradients(times, rhs, precondition, is_solved, self.limit)
        floor = estimated_error(end)
        if not self.no_fallback:
            floor = xp.where(end.going, np.nan, floor)
        return Step(end.x, floor=floor, singular=xp.zeros(floor.shape, bool))

    def _least_curvature(self, problem: ScaledProblem, free: Array) -> Array:
        """Return the curvature by which each entry of CG's residual is divided to give an error.

        It stands in for the smallest eigenvalue of the system, which is not known.
        """
        xp = namespace(self.diagonal, free)
        ridge = problem.lam * problem.penalty.l2

        returned = problem.is_returned & problem.is_slope
        fraction = max(_KEPT_CURVATURE_IF_RETURNED, problem.eps**_KEPT_CURVATURE_POWER)
        from_loss = xp.where(
            returned, fraction * self.diagonal, _KEPT_CURVATURE_IF_SCORED * self.diagonal
        )

        # An entry's ridge is a true lower bound on its curvature. Where there is one, it is used
        # alone if the fit is returned, or has so many free entries that its loss may be flat in
        # some direction.
        loss_may_be_flat = 2 * free.sum(1, keepdims=True) > problem.rows * problem.loss.classes
        ridge_alone = (ridge > 0) & (loss_may_be_flat | returned)
        return xp.where(ridge_alone, ridge, ridge + from_loss)

    def preconditioner(self, problem: ScaledProblem, curvature: Curvature, free: Array) -> Operator:
        """Return a cheap approximate inverse of H plus the penalty's `curvature`.

        The columns of Z are centred under the row weights, but H weights the rows by their
        curvature too, and under those weights each slope is correlated with its intercept. So the
        preconditioner centres the columns again, class by class, inverts a diagonal in those
        coordinates, and changes back.
        """
        classes = problem.loss.classes
        is_intercept = ~problem.is_slope
        remove_common_shift = problem.centring()

        def class_sums(v: Array) -> Array:
            if classes == 1:
                return v.sum(1, keepdims=True)
            return totals(v, problem.entries // problem.width, classes)

        # These are each column's weighted mean, and its weighted sum of squares about that mean.
        total_weight = class_sums(self.diagonal * (is_intercept & free))
        mean = ratio(self.hessian.intercept_row, total_weight) * (free & ~is_intercept)
        centred_diagonal = self.diagonal - total_weight * mean**2
        centred_diagonal = centred_diagonal.clip(_PRECONDITIONER_JITTER * self.diagonal)

        inverse = curvature.inverse_plus(centred_diagonal)
        if self.axes is not None:
            inverse = self._inverse_on_axes(problem, self.axes, fits=len(free))

        def precondition(residual: Array) -> Array:
            centred_residual = residual - mean * class_sums(residual * is_intercept)
            centred_step = free * inverse(centred_residual)
            step = centred_step - is_intercept * class_sums(mean * centred_step)
            return remove_common_shift(step)

        return precondition

    def _inverse_on_axes(self, problem: ScaledProblem, axes: Pencil, fits: int) -> Operator:
        """Return the inverse of c Z'Z + ridge for each class, where c is its mean curvature."""
        by_class = (fits, problem.loss.classes, -1)
        mean_curvature = self.diagonal.reshape(by_class)[..., :1]  # that of the intercept
        divisors = axes.divisors(problem.lam[..., None], mean_curvature)

        def inverse(residual: Array) -> Array:
            return axes.solve(residual.reshape(by_class), divisors).reshape(residual.shape)

        return inverse


def _float32_is_enough(problem: ScaledProblem, point: Point) -> bool:
    """Return whether the host may compute the products in float32, which is quicker.

    The gradient keeps its precision, so the optimum does not move. The steps stay good as long as
    every slope has a ridge that outweighs the rounding of the curvature.
    """
    family = problem.family
    # Intercepts have no ridge. Adding 1 to theirs leaves them out of the minimum.
    ridge = problem.lam.min() * problem.penalty.l2 + ~problem.is_slope
    if namespace(point.theta) is not np or family.lipschitz is None or family.needs_damping:
        return False
    return bool(ridge.min() > _MIN_RIDGE_FOR_FLOAT32)
