"""The Hessian of a ridge, H + lam D, factored as accurately as the rows allow.

D is the diagonal matrix of the penalty's factors. To *whiten* a positive definite matrix A is to
find a basis B with B' A B = I. Then the inverse of A is B B', so a solve is two matrix products.

`whiten` has two ways to find B:

1. By Cholesky: if A = L L', then B is the transposed inverse of L. This is nearly always enough.
2. From the rows. Forming H squares the condition number of Z, so with nearly collinear columns
   the small eigenvalues of H are lost to rounding. Another pass over the rows, in a basis that
   roughly whitens H, recovers them (`linalg/null_space.py`). It also finds the *null space*: the
   directions in which theta can move without changing any prediction. B leaves those out, and
   along them the fit takes the coefficients of least penalty.

`Whitened` can then rotate B so that B' D B is diagonal too (`linalg/pencil.py`). A change of lam
then changes only a diagonal, so one factorization serves a whole batch of lams.

Newton's method, `newton/ridge.py`, and the code for derivatives and inference all use this module.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.linalg import dense, null_space, pencil
from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio
from jaxreg.linalg.loops import choose_lazily, when
from jaxreg.linalg.pencil import Pencil, Whitening
from jaxreg.linalg.products import matmul
from jaxreg.newton.hessians.protocol import NewtonSystem, Step
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

# Cholesky's basis is kept only if a solve with it has a relative error below this power of eps.
# Iterative refinement would converge with a worse one, but only down to the gradient's rounding
# times the condition number.
_MAX_CHOLESKY_ERROR_POWER = 1 / 3

# The trace of a projector is its rank, a whole number. So a trace above this is not rounding.
_NONZERO_TRACE = 0.5

# Along a null direction, a gradient above this power of eps, relative to its scale, is real.
_REAL_GRADIENT_POWER = 0.5

# In the norm that chooses among optima, an unpenalized column weighs this power of eps times the
# columns that it is collinear with. That is negligible beside them, but still above rounding.
_UNPENALIZED_WEIGHT_POWER = 0.75

# Every weight in that norm is at least this power of the smallest float, so that none underflows.
_MIN_WEIGHT_POWER = 0.9

# A factorization serves the lams whose ratio to its own lam, either way, is above this power of
# eps. Further off, more than half of the digits in its divisors would be rounding.
_LAM_RANGE_POWER = 0.5

# Within that range a rotated factorization is exact in lam but for rounding, so only this power of
# eps of the ratio of the lams counts against a step. The exact value is a tuning choice.
_ROTATED_ERROR_POWER = 0.25


def whiten(
    problem: ScaledProblem, point: Point, magnifies: Callable[[Array, Array], Array] | None = None
) -> Whitening:
    """Return a basis in which one fit's H + lam D is the identity. `point` must hold H.

    Cholesky's basis is judged by its *growth*, the factor by which a solve magnifies rounding. A
    caller whose own use magnifies it more can give `magnifies`, which maps that basis and its
    growth to the caller's growth.
    """
    assert point.hessians is not None
    xp = namespace(point.hessians)

    # An entry that is held at 0 may have no curvature. It gets 1, to keep the matrix invertible.
    penalty_diagonal = problem.lam[0] * problem.penalty.l2 + ~problem.live.any(0)
    basis, growth = pencil.cholesky_whitening(
        problem.with_shift_curvature(point.hessians[0]) + xp.diag(penalty_diagonal)
    )
    by_cholesky = Whitening(basis, excess=xp.zeros_like(basis), singular=xp.asarray(False))

    if magnifies is not None:
        growth = xp.maximum(growth, magnifies(basis, growth))
    max_error = min(pencil.MAX_SOLVE_ERROR, problem.eps**_MAX_CHOLESKY_ERROR_POWER)
    accurate = growth * problem.eps < max_error  # False if Cholesky failed, which gives NaN
    return when(~accurate, lambda: _whiten_from_rows(problem, point, penalty_diagonal), by_cholesky)


def _whiten_from_rows(problem: ScaledProblem, point: Point, penalty_diagonal: Array) -> Whitening:
    """Whiten H + diag(penalty_diagonal) by passes over the rows, and set its null space apart."""
    assert point.hessians is not None
    xp = namespace(point.hessians)

    # 1. Whiten the loss's Hessian. A penalty that outweighs a column's own curvature is not lost
    # to rounding beside it, so that part of the penalty can be included from the start.
    is_strong = penalty_diagonal > dense.diagonal_of(point.hessians[0])
    strong_penalty = xp.where(is_strong, penalty_diagonal, 0)
    directions = _principal_directions(problem, point, strong_penalty)

    # 2. Find `excess`, the projector with which theta - excess theta has the same predictions as
    # theta and the least norm. Confine the basis to such coefficients.
    null_projector = null_space.projector(directions)
    excess = null_space.excess(null_projector, _norm_weights(problem, null_projector))
    basis = directions.basis * ~directions.null
    basis = basis - matmul(excess, basis)

    # 3. Add the rest of the penalty.
    weak_penalty = penalty_diagonal - strong_penalty
    basis = choose_lazily(
        weak_penalty.any(), lambda: null_space.with_penalty(basis, weak_penalty), basis
    )

    # The optimum is one of many if some null direction lies wholly in unpenalized columns.
    unpenalized_directions = (dense.diagonal_of(excess) * (penalty_diagonal == 0)).sum()
    return Whitening(basis=basis, excess=excess, singular=unpenalized_directions > _NONZERO_TRACE)


def _principal_directions(
    problem: ScaledProblem, point: Point, added_diagonal: Array
) -> null_space.Directions:
    """Return a basis that whitens H + diag(added_diagonal), with its null directions marked."""
    assert point.hessians is not None
    xp = namespace(point.hessians)
    hessian = point.hessians[0]
    loss_diagonal = dense.diagonal_of(hessian)

    def matrix_in_basis(basis: Array) -> Array:
        # Each term is projected on the basis by itself. If they were added first, the long vectors
        # of a null space would magnify the rounding of that sum.
        matrix = problem.loss.hessian_in_basis(point.theta, point.damping, basis)
        matrix += matmul(basis.T * added_diagonal, basis)
        if problem.family.n_outputs > 1:
            # This is the curvature that `with_shift_curvature` gives to a common shift of the
            # classes.
            shifts = basis.T - problem.centring()(basis.T)
            matrix += matmul(shifts * problem.shift_curvature(loss_diagonal), shifts.T)
        return matrix

    matrix = problem.with_shift_curvature(hessian) + xp.diag(added_diagonal)
    # Along a null direction, a penalty gives one optimum and the user gets no warning. So a
    # penalized fit may discard only the directions that are surely null.
    strict = problem.lam[0, 0] > 0
    directions = null_space.principal_directions(matrix, matrix_in_basis, problem.eps, strict)
    if problem.family.quadratic:
        return directions

    # Rows that are predicted very badly have a gradient but no curvature. A direction that only
    # they see looks null, and yet the step must follow it. If there is one, nothing is discarded.
    gradient_along = absolute(matmul(point.gradient, directions.basis))
    gradient_scale = largest(point.gradient) + problem.unit * loss_diagonal.mean()
    rounding = problem.eps**_REAL_GRADIENT_POWER * gradient_scale
    has_gradient = gradient_along > rounding * absolute(directions.basis).sum(0)
    falsely_null = directions.null & has_gradient
    return directions._replace(null=directions.null & ~falsely_null.any())


def _norm_weights(problem: ScaledProblem, null_projector: Array) -> Array:
    """Return the weight of each squared coefficient in the norm that chooses among equal losses.

    The weights are the ridge's factors. At lam = 0, a slope that has no factor is weighted by its
    size in the units of X, as in the usual least-squares solution of minimum norm.
    """
    xp = namespace(null_projector)
    ridge = problem.penalty.l2
    in_units_of_x = problem.inv_scale**2 * problem.is_slope
    weights = xp.where((ridge > 0) | (problem.lam[0] > 0), ridge, in_units_of_x)

    # An unpenalized column must take all of an effect that it shares with penalized ones. So its
    # weight is negligible beside theirs. If it shares with none, the units of X decide.
    partners_weight = (null_projector**2 * weights).sum(1)
    negligible = problem.eps**_UNPENALIZED_WEIGHT_POWER * partners_weight
    if_unpenalized = xp.where(negligible > 0, negligible, in_units_of_x)

    weights = xp.where(weights > 0, weights, if_unpenalized)
    return weights.clip(xp.finfo(ridge.dtype).tiny ** _MIN_WEIGHT_POWER)


class Whitened(NamedTuple):
    """One fit's H + lam D in whitened form, which can solve for other fits and other lams too."""

    pencil: Pencil  # the basis, and the lam at which it was built
    excess: Array  # theta - excess @ theta has the same predictions as theta, and the least norm
    singular: Array  # whether neither the loss nor the penalty sees some direction
    rotated: Array  # whether the basis makes D diagonal, so that other lams are exact too
    diagonal: Array  # of H

    @classmethod
    def of(cls, problem: ScaledProblem, point: Point, rotate: bool) -> "Whitened":
        """Factor at the point and lam of a single fit. `rotate` adds an eigendecomposition."""
        assert point.hessians is not None
        basis, excess, singular = whiten(problem, point)
        return cls(
            pencil=Pencil.of(basis, problem.penalty.l2, problem.lam[0, 0], rotate),
            excess=excess,
            singular=singular,
            rotated=namespace(basis).asarray(rotate),
            diagonal=dense.diagonal_of(point.hessians),
        )

    @property
    def has_null_space(self) -> Array:
        """Whether there is a direction that the loss does not see."""
        return dense.diagonal_of(self.excess).sum() > _NONZERO_TRACE

    def serves(self, lam: Array, eps: float) -> Array:
        """Mark the lams for which a step by this factorization is worth taking."""
        factored_lam = self.pencil.lam
        min_ratio = eps**_LAM_RANGE_POWER
        in_range = (lam >= factored_lam * min_ratio) & (lam * min_ratio <= factored_lam)
        return (lam == factored_lam) | (in_range & ~self.singular)

    def step(self, theta: Array, rhs: Array, lam: Array) -> Array:
        """Return the Newton step for `rhs`, plus the move along the null space to least norm."""
        step = self.pencil.solve(rhs, self.pencil.divisors(lam))
        if namespace(step) is np and not self.has_null_space:
            return step
        return step - matmul(theta, self.excess.T)

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        """Solve each fit's system.

        A fit whose lam is not served gets no step, and a floor of 1 so that it does not pass for
        converged. It will then ask for a new Hessian.
        """
        xp = namespace(*system)
        lam = problem.lam
        served = self.serves(lam, problem.eps)

        direction = self.step(system.theta, system.rhs, lam)
        direction = xp.where(served & system.free, direction, 0)
        direction = problem.centring()(direction)

        # At a lam below its own, the factorization may overstate the curvature by the ratio of the
        # two lams. The step is then too short by that ratio, and the floor makes up for it.
        discount = xp.where(self.rotated, problem.eps**_ROTATED_ERROR_POWER, 1)
        steepness = ratio(self.pencil.lam, lam) * discount
        floor = xp.where(served, steepness * problem.relative_size(direction, system.theta), 1)
        return Step(direction, floor=floor, singular=self.singular & served)
