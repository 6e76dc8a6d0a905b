"""How one optimum moves with its inputs: the linear solve behind `implicit.py`.

Write the conditions for an optimum with the rows' weighted gradients s as unknowns beside theta:

    s - w loss'(Z theta + offset, y) = 0        one equation for each row
    Z' s + lam penalty'(theta) = 0              one for each active coefficient

For least squares, s holds the weighted residuals. Differentiating both equations gives a linear
system for the *tangents* ds and dtheta, which are the changes in s and theta to first order.

Eliminating s would give the usual system in the Hessian H, which `implicit.py` states. But where a
fit nearly interpolates, s is a tiny difference of large numbers, and that form loses float32's
digits. So the system is solved as it stands, by the iterative refinement of `linalg/augmented.py`.

Z is the standardized [1, X], and the weights sum to 1. theta has the shape (outputs, n + 1) and s
(rows, outputs), where the outputs are the classes, or targets that share a Hessian.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.linalg.arrays import Array, Operator, ratio
from jaxreg.linalg.augmented import AugmentedSystem
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.solvers.inverse_hessians import Inverse


class Inputs(NamedTuple):
    """Everything but lam that the optimum depends on, in standardized coordinates."""

    block: Block  # all the rows
    family: BaseFamily
    penalty: PenaltyTerm  # on all n + 1 coefficients

    def eta(self, theta: Array) -> Array:
        eta = self.block.X.matvec(theta)
        return eta if self.block.offset is None else eta + self.block.offset

    def row_gradients(self, eta: Array) -> Array:
        """Return loss'(eta, y) for each row, without its weight."""
        # A row of weight 0 may overflow, except in least squares.
        family = self.family if self.family.quadratic else Guarded(self.family, self.block.weights)
        return family.gradient(eta, self.block.y)

    def weighted_gradients(self, eta: Array) -> Array:
        """Return s = w loss'(eta, y)."""
        return self.block.weights[:, None] * self.row_gradients(eta)

    def penalty_gradient(self, theta: Array, lam: Array) -> Array:
        """Return lam penalty'(theta)."""
        if self.penalty.traits.convex:
            return self.penalty.gradient(theta, lam)

        # A concave penalty is not proportional to lam, so it matters that lam is divided by the
        # total weight. That total is 1 here, but it has a derivative in the weights.
        total_weight = self.block.weights.sum()
        return total_weight * self.penalty.gradient(theta, lam / total_weight)

    def penalty_gradient_per_lam(self, theta: Array, lam: Array) -> Array:
        """Return the derivative of `penalty_gradient` in lam."""
        _, change = jax.jvp(partial(self.penalty_gradient, theta), (lam,), (jnp.ones_like(lam),))
        return change


class _Unknowns(NamedTuple):
    """The unknowns of the conditions. Their tangents, and the equations, have the same shapes.

    lam is an input, but is listed as an unknown whose equation sets its tangent to the given one.
    That lets `_Solver` treat a change in lam apart from the others.
    """

    s: Array
    theta: Array
    lam: Array

    def tied(self) -> "_Unknowns":
        """Return the same values, with each of them seeming to depend on all three.

        JAX can transpose a linear solve only if every part of its right side has a tangent. XLA
        removes the false dependence when it compiles.
        """
        zero = jnp.where(False, sum(part.sum() for part in self), 0)
        return _Unknowns._make(part + zero for part in self)


def _conditions(correction: Array, active: Array, unknowns: _Unknowns, inputs: Inputs) -> _Unknowns:
    """Return the left sides of the equations at the top of this file, and lam.

    `correction` is a constant that gives loss' back the digits lost by rounding theta.
    """
    row_gradients = inputs.row_gradients(inputs.eta(unknowns.theta)) + correction

    # A row of weight 0 still has a derivative in its weight. That may point along directions which
    # change no other row's eta (the "unseen" ones of `Inverse`). `_Solver` solves along those only
    # for the right side of the second equation, so such a row enters that one and not s.
    weights = inputs.block.weights[:, None]
    positive_weights = jnp.where(weights > 0, weights, 0)
    zero_weights = jnp.where(weights > 0, 0, weights)

    gradient = inputs.block.X.rmatvec(unknowns.s + zero_weights * row_gradients)
    gradient += inputs.penalty_gradient(unknowns.theta, unknowns.lam)
    return _Unknowns(
        s=unknowns.s - positive_weights * row_gradients,
        theta=jnp.where(active, gradient, 0),
        lam=unknowns.lam,
    )


class _Solver(NamedTuple):
    """Solves the linearized conditions for forward mode, and their transpose for reverse mode.

    The two methods have the signature that `jax.lax.custom_linear_solve` asks for.
    """

    system: AugmentedSystem
    transposed: AugmentedSystem
    unseen: Operator  # see `Inverse`
    gradient_per_lam: Array  # see `Inputs.penalty_gradient_per_lam`

    @classmethod
    def at(cls, inputs: Inputs, theta: Array, lam: Array, inverse: Inverse) -> "_Solver":
        """Linearize the conditions at the optimum theta."""
        Z = inputs.block.X
        _, times_row_hessians = jax.linearize(inputs.weighted_gradients, inputs.eta(theta))
        _, times_penalty_hessian = jax.linearize(lambda t: inputs.penalty_gradient(t, lam), theta)

        system = AugmentedSystem(
            to_rows=lambda x: times_row_hessians(Z.matvec(x)),
            from_rows=Z.rmatvec,
            penalty=times_penalty_hessian,
            inverse=inverse.seen,
        )
        transposed = AugmentedSystem(
            to_rows=Z.matvec,
            from_rows=lambda s: Z.rmatvec(times_row_hessians(s)),
            penalty=times_penalty_hessian,
            inverse=inverse.seen,
        )
        return cls(system, transposed, inverse.unseen, inputs.penalty_gradient_per_lam(theta, lam))

    def solve(self, _: object, b: _Unknowns) -> _Unknowns:
        s, theta = self.system.solve(b.s, b.theta - b.lam * self.gradient_per_lam)

        # At an optimum the penalty has no gradient along an unseen direction. So lam's term is left
        # out there, where it would only add rounding.
        return _Unknowns(s=s, theta=theta + self.unseen(b.theta), lam=b.lam)

    def solve_transposed(self, _: object, b: _Unknowns) -> _Unknowns:
        minus_s, theta = self.transposed.solve(-b.s, b.theta)
        return _Unknowns(
            s=-minus_s,
            theta=theta + self.unseen(b.theta),
            lam=b.lam - (self.gradient_per_lam * theta).sum(),
        )


def tangent(
    primals: tuple[Array, Array, Inputs],
    tangents: tuple[Array, Array, Inputs],
    active: Array,
    inverse: Inverse,
) -> Array:
    """Return the tangent of the active coefficients, with 0 for the others.

    `primals` holds the optimum theta, lam and the inputs, and `tangents` holds their tangents. The
    one given for theta is that of the inactive coefficients, which move with their bounds.
    """
    theta, lam, inputs = primals
    held_motion, dlam, dinputs = tangents
    fixed_theta, fixed_lam, fixed_inputs = jax.lax.stop_gradient(primals)
    solver = _Solver.at(fixed_inputs, fixed_theta, fixed_lam, inverse)

    # The fit stopped at a tolerance. One more Newton step gives theta its last digits, and gives s
    # digits that could not be computed from any rounded theta.
    accurate_s, newton_step = solver.system.solve(
        fixed_inputs.weighted_gradients(fixed_inputs.eta(fixed_theta)),
        -fixed_inputs.penalty_gradient(fixed_theta, fixed_lam),
        beside=fixed_theta,
    )
    theta = theta + newton_step
    gradient_per_lam = fixed_inputs.penalty_gradient_per_lam(fixed_theta + newton_step, fixed_lam)
    solver = solver._replace(gradient_per_lam=gradient_per_lam)

    # Those digits are added as constants, so that s stays differentiable for second derivatives.
    rounded_s = inputs.weighted_gradients(inputs.eta(theta))
    lost_digits = accurate_s - jax.lax.stop_gradient(rounded_s)
    correction = ratio(lost_digits, fixed_inputs.block.weights[:, None])
    conditions = partial(_conditions, correction, active)
    optimum = _Unknowns(s=rounded_s + lost_digits, theta=theta, lam=lam)

    # The inputs and the bounds disturb the conditions, and the unknowns must move to cancel that.
    known_motion = _Unknowns(
        s=jnp.zeros_like(rounded_s), theta=held_motion, lam=jnp.zeros_like(lam)
    )
    _, disturbance = jax.jvp(conditions, (optimum, inputs), (known_motion, dinputs))
    _, linear = jax.linearize(lambda unknowns: conditions(unknowns.tied(), inputs).tied(), optimum)
    rhs = _Unknowns(s=-disturbance.s, theta=-disturbance.theta, lam=dlam).tied()
    motion = jax.lax.custom_linear_solve(linear, rhs, solver.solve, solver.solve_transposed)
    return motion.theta
