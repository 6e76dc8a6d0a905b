"""The optimality conditions of a wide ridge fit, in one dual variable for each row.

Let Z be the standardized columns, w the weights, and D the diagonal matrix of the ridge's factors.
The optimum satisfies Z' (w loss'(eta)) + lam D theta = 0. Define alpha by

    lam alpha_i = w_i loss'(eta_i).                                              (1)

Then theta = -D^-1 Z' alpha, and eta = -K alpha with the kernel matrix K = Z D^-1 Z'. The system in
alpha is as well conditioned as K. The system in theta has eigenvalues of the size of lam, along the
directions that change no row's eta, so at a small lam it loses the digits of float32.

D^-1 does not exist for an unpenalized column, and is huge for a weakly penalized one. So the
intercept and the m most weakly penalized columns are "kept": they stay out of K, and their
coefficients are unknowns beside alpha. They satisfy

    Z_kept' alpha + D_kept theta_kept = 0.                                       (2)

The unknowns have shape (2 m + 1, classes): first theta_kept, then alpha. The entries of alpha are
also called the multipliers. The optimum is already known when this module is called. `implicit.py`
uses the system to differentiate it, and `leave_one_out.py` to find the effect of dropping each row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array, Operator, epsilon, ratio
from jaxreg.linalg.meshes import varying_like
from jaxreg.linalg.products import matmul
from jaxreg.newton.row_span import priors, weakest_columns
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import Guarded

# Repeated rows at lam = 0, or repeated unpenalized columns, make the system singular. It is
# regularized by eps to this power, relative to its own scale. That must stand clear of rounding,
# at eps, and yet barely change the answer. The exact power is a tuning choice.
_JITTER_POWER = 0.75

# solve(times, b) returns the x for which times(x) = b.
LinearSolver = Callable[[Operator, Array], Array]


def linear_solver(linear: Operator, like: Array) -> LinearSolver:
    """Invert a linear function of arrays shaped as `like`, and return a differentiable solver.

    The solver's `times` must equal `linear` in value. It may differ in what it depends on, and the
    derivatives of the solution come from `times`.
    """
    matrix = jax.jacfwd(linear)(like).reshape(like.size, like.size)
    matrix = jax.lax.stop_gradient(matrix)
    inverse = lapack.solve(matrix, jnp.eye(like.size, dtype=like.dtype))

    return partial(
        jax.lax.custom_linear_solve,
        solve=partial(_solve_by_inverse, inverse),
        transpose_solve=partial(_solve_by_inverse, inverse.T),
    )


def _solve_by_inverse(inverse: Array, times: Operator, b: Array) -> Array:
    """Solve times(x) = b. One step of iterative refinement makes up for the explicit inverse."""
    x = matmul(inverse, b.ravel()).reshape(b.shape)
    residual = b - times(x)
    return x + matmul(inverse, residual.ravel()).reshape(b.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Equations:
    """The equations (1) and (2) of the module's docstring, for one fit."""

    block: Block  # all the rows
    family: BaseFamily
    ridge: Array  # (n + 1,), the diagonal of D
    lam: Array
    z: Array  # (m, n + 1)
    offset: Array | int
    kept: Array  # (m + 1,), the indices of the kept columns
    z_kept: Array  # (m, m + 1)
    inverse_ridge: Array  # (n + 1,), the diagonal of D^-1, with 0 for the kept columns
    kernel: Array  # (m, m)
    jitter: float
    # A weak quadratic penalty, the "spring", pulls each unpenalized coefficient towards its known
    # value, the "anchor". That picks the known solution where there are many, and does not move it.
    anchor_strength: Array  # (m + 1, 1), and 0 for a penalized column
    anchor: Array  # (m + 1, classes)

    @classmethod
    def of(
        cls,
        block: Block,
        family: BaseFamily,
        ridge: Array,
        inv_scale: Array,
        lam: Array,
        theta: Array,
    ) -> "_Equations":
        """Choose the kept columns and form the kernel. The arguments are as in `DualSystem.at`."""
        z = block.X.explicit()
        m = block.X.shape[0]
        eps = epsilon(theta)
        jitter = eps**_JITTER_POWER

        slope_ridge = jax.lax.stop_gradient(ridge[1:])
        kept = jnp.append(0, 1 + weakest_columns(slope_ridge, inv_scale[1:] > 0, m))
        inverse_ridge = priors(ridge, inv_scale, kept, eps)
        z_kept = z[:, kept]
        kernel = matmul(z * inverse_ridge, z.T)

        # The weights are about 1 / m, so this is a typical diagonal entry of w K + lam.
        scale = jax.lax.stop_gradient(kernel.trace() / m**2 + lam)
        # A lam of 0 has the jitter added to it. Replacing that lam would lose the derivative in it.
        lam = lam + (lam == 0) * jitter * scale
        is_unpenalized = (ridge[kept] == 0)[:, None]

        return cls(
            block=block,
            family=family,
            ridge=ridge,
            lam=lam,
            z=z,
            offset=0 if block.offset is None else block.offset,
            kept=kept,
            z_kept=z_kept,
            inverse_ridge=inverse_ridge,
            kernel=kernel,
            jitter=jitter,
            anchor_strength=is_unpenalized * ratio(1.0, m * scale),
            anchor=theta.T[kept],
        )

    def loss_gradient(self, eta: Array) -> Array:
        """Return w_i loss'(eta_i), of shape (m, classes)."""
        # `Guarded` keeps rows of weight 0 from overflowing, but depends on y. Least squares does
        # without it, so that a `vmap` over its targets can see that they all have the same matrix.
        weights = self.block.weights
        family = self.family if self.family.quadratic else Guarded(self.family, weights)
        return weights[:, None] * family.gradient(eta, self.block.y)

    def predictor(self, unknowns: Array) -> Array:
        """Return eta without its offset: Z_kept theta_kept - K alpha."""
        kept_count = len(self.kept)
        from_kept = matmul(self.z_kept, unknowns[:kept_count])
        return from_kept - matmul(self.kernel, unknowns[kept_count:])

    def coefficients(self, unknowns: Array) -> Array:
        """Return theta, of shape (classes, n + 1)."""
        theta_kept, alpha = jnp.split(unknowns, [len(self.kept)])
        theta = -matmul(alpha.T, self.z) * self.inverse_ridge
        return theta.at[:, self.kept].set(theta_kept.T)

    def residuals(self, loss_gradient: Operator, unknowns: Array) -> Array:
        """Return the residuals of (2) and then of (1), with this function for w loss'(eta)."""
        theta_kept, alpha = jnp.split(unknowns, [len(self.kept)])

        # A shift that is common to all classes does not change a multinomial loss, so the spring
        # holds that direction at full strength.
        has_classes = self.family.n_outputs > 1
        common_shift = (theta_kept - self.anchor).mean(1, keepdims=True) * has_classes

        kept_residual = matmul(self.z_kept.T, alpha) + self.ridge[self.kept, None] * theta_kept
        stretch = self.jitter * (theta_kept - self.anchor) + common_shift
        kept_residual += self.anchor_strength * stretch

        eta = self.predictor(unknowns) + self.offset
        row_residual = loss_gradient(eta) - self.lam * alpha
        return jnp.concatenate([kept_residual, row_residual])


class DualSystem(NamedTuple):
    """The optimality conditions of one fit, with their solution."""

    conditions: Operator  # maps the unknowns to residuals, which are 0 at the root
    root: Array  # (2 m + 1, classes)
    solve: LinearSolver  # for the Jacobian of the conditions
    predictor: Operator  # maps the unknowns to eta, without its offset
    coefficients: Operator  # maps the unknowns to theta, of shape (classes, n + 1)

    @classmethod
    def at(
        cls,
        block: Block,
        family: BaseFamily,
        ridge: Array,
        inv_scale: Array,
        lam: Array,
        theta: Array,
    ) -> "DualSystem":
        """Return the system at a known optimum theta, of shape (classes, n + 1).

        All the arguments are in standardized coordinates, and the block holds all the rows. `ridge`
        is the diagonal of D, and `inv_scale` holds the inverse scales that turned X into Z. The
        root is differentiable in the block, the family, the ridge and lam.
        """
        theta = jax.lax.stop_gradient(theta)
        equations = _Equations.of(block, family, ridge, inv_scale, lam, theta)
        root, solve = _root_by_newton_step(equations, theta)
        conditions = _conditions_exact_at(equations, root)

        # `custom_root` attaches the implicit derivatives. It is given the root, so it need not
        # search for one.
        root = jax.lax.custom_root(conditions, root, lambda _, known_root: known_root, solve)
        return cls(conditions, root, solve, equations.predictor, equations.coefficients)

    def responses(self) -> tuple[Array, Array, Array]:
        """Return alpha, and how each row responds to a constant added to its own w_i loss'(eta_i).

        The responses are the rate at which alpha_i rises, and the rate at which eta_i falls. alpha
        has shape (m, classes), and each response has shape (m, classes, classes).
        """
        m = len(self.root) // 2
        classes = self.root.shape[1]

        # There is one unit perturbation for each row and class of equation (1).
        identity = jnp.eye(self.root.size, dtype=self.root.dtype)
        perturbations = varying_like(identity[(m + 1) * classes :], self.root)

        _, jacobian = jax.linearize(self.conditions, self.root)
        right_sides = -perturbations.reshape(-1, *self.root.shape)
        moves = jax.vmap(partial(self.solve, jacobian))(right_sides)
        alpha_moves = moves[:, m + 1 :]
        eta_moves = jax.vmap(self.predictor)(moves)

        def diagonal_blocks(row_moves: Array) -> Array:
            """Keep each row's response to its own perturbations, which go on the last axis."""
            blocks = row_moves.reshape(m, classes, m, classes)
            return blocks[jnp.arange(m), :, jnp.arange(m)].mT

        alpha_response = diagonal_blocks(alpha_moves)
        eta_response = diagonal_blocks(eta_moves)
        return self.root[m + 1 :], alpha_response, -eta_response


def _root_by_newton_step(equations: _Equations, theta: Array) -> tuple[Array, LinearSolver]:
    """Return the unknowns at the optimum theta, and a solver for the Jacobian there.

    Equation (1) gives alpha directly. But a wide fit nearly interpolates, so loss'(eta) is tiny and
    mostly rounding error. alpha is instead found by solving the equations with the loss's gradient
    linearized at the known eta.
    """
    m = len(equations.z)
    known_eta = matmul(equations.z, theta.T) + equations.offset
    zeros = jnp.zeros_like(equations.z, shape=(2 * m + 1, len(theta)))
    known_gradient, times_curvature = jax.linearize(equations.loss_gradient, known_eta)

    def linearized_gradient(eta: Array) -> Array:
        return known_gradient + times_curvature(eta - known_eta)

    # These equations are affine in the unknowns, so one Newton step from 0 solves them.
    at_zeros, jacobian = jax.linearize(partial(equations.residuals, linearized_gradient), zeros)
    solve = linear_solver(jacobian, zeros)
    root = jax.lax.stop_gradient(solve(jacobian, -at_zeros))
    return root, solve


def _conditions_exact_at(equations: _Equations, root: Array) -> Operator:
    """Return the residual function, corrected so that equation (1) holds exactly at the root.

    The derivative in a row's weight is proportional to loss'(eta_i). That is accurate only when it
    is found from alpha, so the difference between the two sides of (1) is added to loss', as a
    constant.
    """
    weights = equations.block.weights[:, None]
    alpha = root[len(equations.kept) :]
    accurate_gradient = equations.lam * alpha
    rounded_gradient = equations.loss_gradient(equations.predictor(root) + equations.offset)

    error_per_weight = ratio(accurate_gradient - rounded_gradient, weights)
    correction = weights * jax.lax.stop_gradient(error_per_weight)

    def corrected_gradient(eta: Array) -> Array:
        return equations.loss_gradient(eta) + correction

    return partial(equations.residuals, corrected_gradient)
