"""Each fit's own Hessian by its products with the rows, for conjugate gradients."""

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
)
from jaxreg.linalg.cg import Search, conjugate_gradients
from jaxreg.linalg.pencil import Pencil, typical_lam
from jaxreg.linalg.segments import totals
from jaxreg.newton.hessians.protocol import NewtonSystem, Step, above_zero
from jaxreg.newton.losses import Linearization
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point
from jaxreg.objective.penalties.traits import Curvature

# Newton's method leaves about the square of a step, so a solve may leave as much, in this range.
_FORCING = 0.03, 0.2
# Where no ridge bounds the error, a coefficient is taken to keep a share of its curvature whatever
# the others do: this much if the fit is only scored, and next to none if it is returned. Conjugate
# gradients then go on until they have found even nearly collinear columns.
_OWN_CURVATURE, _LEAST_OWN_CURVATURE = 0.02, 1e-5
_MARGIN = 0.3  # the last solve leaves this share of the tolerance
_OUTWEIGHS_FLOAT32 = 1e-5  # a ridge above this hides float32's rounding of a bounded curvature
_JITTER = 1e-4  # a preconditioner need not resolve smaller eigenvalues


def principal_axes(problem: ScaledProblem) -> Pencil:
    """Those of the columns under a ridge, on which every class's Hessian is nearly diagonal."""
    xp, size = namespace(problem.null), problem.size // problem.loss.classes
    gram, ridge = problem.loss.column_gram(size), problem.penalty.l2[:size]
    lam = typical_lam(ridge)
    return Pencil.of(dense.inverse_root(gram + xp.diag(lam * ridge + _JITTER)), ridge, lam, True)


class Products(NamedTuple):
    hessian: Linearization
    diagonal: Array
    axes: Pencil | None
    limit: int  # on the products in one solve
    patient: bool  # if not, a fit whose solve reaches the limit is given up

    @classmethod
    def of(
        cls, problem: ScaledProblem, point: Point, axes: Pencil | None, limit: int, patient: bool
    ) -> "Products":
        ridge = problem.lam.min() * problem.penalty.l2 + ~problem.is_slope
        on_host = namespace(point.theta) is np and problem.family.lipschitz is not None
        rough = on_host and not problem.family.needs_damping and ridge.min() > _OUTWEIGHS_FLOAT32
        hessian = problem.loss.linearized(point.theta, point.damping, bool(rough))
        diagonal = above_zero(problem, hessian.diagonal)
        return cls(hessian=hessian, diagonal=diagonal, axes=axes, limit=limit, patient=patient)

    @property
    def cheap(self) -> bool:
        return False

    def times(self, v: Array) -> Array:
        return self.hessian.times(v)

    def preconditioner(self, problem: ScaledProblem, curvature: Curvature, free: Array) -> Operator:
        """The diagonal, once each class has centred the columns by its own curvature."""
        classes, is_intercept = problem.loss.classes, ~problem.is_slope

        def by_class(v: Array) -> Array:
            if classes == 1:
                return v.sum(1, keepdims=True)
            return totals(v, problem.entries // problem.width, classes)

        weight = by_class(self.diagonal * (is_intercept & free))
        mean, centring = (
            ratio(self.hessian.edge, weight) * (free & ~is_intercept),
            problem.centring(),
        )
        spread = (self.diagonal - weight * mean**2).clip(_JITTER * self.diagonal)
        inverse = curvature.inverse_plus(spread)
        if (axes := self.axes) is not None:
            shape = len(free), classes, -1
            level = self.diagonal.reshape(shape)[..., :1]
            divisors = axes.divisors(problem.lam[..., None], level)

            def inverse(r: Array) -> Array:
                return axes.solve(r.reshape(shape), divisors).reshape(r.shape)

        def precondition(r: Array) -> Array:
            z = free * inverse(r - mean * by_class(r * is_intercept))
            return centring(z - is_intercept * by_class(mean * z))

        return precondition

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        xp, (theta, gradient, free, rhs, noise) = namespace(*system), system
        curvature = problem.penalty.curvature(theta, gradient, problem.lam)
        precondition, scale = (
            self.preconditioner(problem, curvature, free),
            problem.error_scale(theta),
        )
        ridge, rhs = problem.lam * problem.penalty.l2, problem.centring()(rhs)
        # A fit that is returned counts on its ridge alone, as does one whose loss may be flat.
        crowded = 2 * free.sum(1, keepdims=True) > problem.rows * problem.loss.classes
        returned = problem.is_returned & problem.is_slope
        lowest = max(_LEAST_OWN_CURVATURE, problem.eps**0.33)  # float32's rounding would be all
        own = xp.where(returned, lowest * self.diagonal, _OWN_CURVATURE * self.diagonal)
        least = scale * xp.where((ridge > 0) & (crowded | returned), ridge, ridge + own)
        first = dot(rhs, precondition(rhs))

        def error(search: Search) -> Array:
            return largest(search.residual / least) * any_in_row(absolute(search.residual) > noise)

        def solved(search: Search) -> Array:
            size = largest(search.x / scale)
            reduced = search.size <= size.clip(*_FORCING) ** 2 * first
            return (error(search) <= _MARGIN * problem.goal) | (reduced & (size > problem.goal))

        def times(v: Array) -> Array:
            return free * (self.times(v) + curvature.times(v))

        end = conjugate_gradients(times, rhs, precondition, solved, self.limit)
        floor = error(end) if self.patient else xp.where(end.going, np.nan, error(end))
        return Step(end.x, floor=floor, singular=xp.zeros(floor.shape, bool))
