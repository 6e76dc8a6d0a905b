"""How one optimum moves with its inputs, from its conditions in both theta and the rows' slopes.

    s - w loss'(Z theta + offset, y) = 0        one equation for each row
    Z' s + lam penalty'(theta) = 0              one for each active coefficient

Eliminating s gives the usual H dtheta = -dg. That loses float32's digits where the columns
outnumber the rows that have weight; see `linalg/augmented.py`.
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
    """All that the optimum depends on but lam, in standardized coordinates."""

    block: Block
    family: BaseFamily
    penalty: PenaltyTerm  # on all n + 1 coefficients

    def eta(self, theta: Array) -> Array:
        eta = self.block.X.matvec(theta)
        return eta if self.block.offset is None else eta + self.block.offset

    def slopes(self, eta: Array) -> Array:
        """loss'(eta, y), with no weights."""
        family = self.family if self.family.quadratic else Guarded(self.family, self.block.weights)
        return family.gradient(eta, self.block.y)

    def weighted_slopes(self, theta: Array) -> Array:
        return self.block.weights[:, None] * self.slopes(self.eta(theta))

    def penalty_gradient(self, theta: Array, lam: Array) -> Array:
        """The weights sum to 1 here, but may move. Only a concave penalty feels their sum."""
        if self.penalty.traits.convex:
            return self.penalty.gradient(theta, lam)
        total = self.block.weights.sum()
        return total * self.penalty.gradient(theta, lam / total)

    def slope_in_lam(self, theta: Array, lam: Array) -> Array:
        """That of `penalty_gradient`."""
        return jax.jvp(partial(self.penalty_gradient, theta), (lam,), (jnp.ones_like(lam),))[1]


class _Root(NamedTuple):
    """The unknowns, or their tangents, or the three conditions that go with them.

    lam is one of them because its tangent, unlike the others, has no part unseen by the rows.
    """

    s: Array  # (rows, outputs)
    theta: Array  # (outputs, n + 1)
    lam: Array

    def tied(self) -> "_Root":
        """The same values, each of which seems to depend on all. XLA drops the pretence.

        JAX can transpose a linear solve only if every part of its right side has a tangent.
        """
        nothing = jnp.where(False, sum(part.sum() for part in self), 0)
        return _Root._make(part + nothing for part in self)


def _conditions(correction: Array, active: Array, root: _Root, inputs: Inputs) -> _Root:
    """`correction` is what the rounding of theta has taken from the slopes."""
    weights = inputs.block.weights[:, None]
    slopes = inputs.slopes(inputs.eta(root.theta)) + correction
    # A row of weight 0 may reach into the directions that the others do not see.
    counted = jnp.where(weights > 0, weights, 0)
    uncounted = jnp.where(weights > 0, 0, weights)
    gradient = inputs.block.X.rmatvec(root.s + uncounted * slopes)
    gradient += inputs.penalty_gradient(root.theta, root.lam)
    return _Root(s=root.s - counted * slopes, theta=jnp.where(active, gradient, 0), lam=root.lam)


class _Solver(NamedTuple):
    """For the conditions made linear, and for their transpose."""

    system: AugmentedSystem
    transposed: AugmentedSystem
    unseen: Operator
    by_lam: Array  # how the penalty's gradient grows with lam

    @classmethod
    def at(cls, inputs: Inputs, theta: Array, lam: Array, inverse: Inverse) -> "_Solver":
        X, _, weights, _ = inputs.block
        _, h = jax.linearize(lambda eta: weights[:, None] * inputs.slopes(eta), inputs.eta(theta))
        _, penalty = jax.linearize(lambda theta: inputs.penalty_gradient(theta, lam), theta)
        return cls(
            system=AugmentedSystem(lambda x: h(X.matvec(x)), X.rmatvec, penalty, inverse.seen),
            transposed=AugmentedSystem(X.matvec, lambda s: X.rmatvec(h(s)), penalty, inverse.seen),
            unseen=inverse.unseen,
            by_lam=inputs.slope_in_lam(theta, lam),
        )

    def solve(self, _: object, b: _Root) -> _Root:
        # At an optimum the penalty has no slope along an unseen direction, so lam moves none.
        s, x = self.system.solve(b.s, b.theta - b.lam * self.by_lam)
        return _Root(s=s, theta=x + self.unseen(b.theta), lam=b.lam)

    def solve_transposed(self, _: object, b: _Root) -> _Root:
        s, x = self.transposed.solve(-b.s, b.theta)
        return _Root(s=-s, theta=x + self.unseen(b.theta), lam=b.lam - (self.by_lam * x).sum())


def tangent(
    primals: tuple[Array, Array, Inputs],
    tangents: tuple[Array, Array, Inputs],
    active: Array,
    inverse: Inverse,
) -> Array:
    """That of the active part of theta, from (theta, lam, inputs) and their tangents.

    The tangent of theta that is given is that of the other coefficients, which bounds hold.
    """
    theta, lam, inputs = primals
    forced, dlam, dinputs = tangents
    fixed_theta, fixed_lam, fixed_inputs = jax.lax.stop_gradient(primals)
    solver = _Solver.at(fixed_inputs, fixed_theta, fixed_lam, inverse)

    # Further Newton steps give theta its last digits, and the slopes those that theta cannot hold.
    exact_s, move = solver.system.solve(
        fixed_inputs.weighted_slopes(fixed_theta),
        -fixed_inputs.penalty_gradient(fixed_theta, fixed_lam),
        beside=fixed_theta,
    )
    theta = theta + move
    solver = solver._replace(by_lam=fixed_inputs.slope_in_lam(fixed_theta + move, fixed_lam))
    rough_s = inputs.weighted_slopes(theta)
    change = exact_s - jax.lax.stop_gradient(rough_s)
    conditions = partial(_conditions, ratio(change, fixed_inputs.block.weights[:, None]), active)

    root = _Root(s=rough_s + change, theta=theta, lam=lam)
    given = _Root(s=jnp.zeros_like(rough_s), theta=forced, lam=jnp.zeros_like(lam))
    _, moved = jax.jvp(conditions, (root, inputs), (given, dinputs))
    _, linear = jax.linearize(lambda root: conditions(root.tied(), inputs).tied(), root)
    b = _Root(s=-moved.s, theta=-moved.theta, lam=dlam).tied()
    return jax.lax.custom_linear_solve(linear, b, solver.solve, solver.solve_transposed).theta
