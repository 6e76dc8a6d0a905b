"""The proximal Newton step: minimize g'd + d'Ad / 2 + sum_j l1_j |theta_j + d_j| within bounds.

Accelerated proximal gradient finds the support by matrix products, for all lanes together. Where
bad conditioning stalls it, Newton steps on that support finish the job. The unknown is the step
d, so that accuracy is relative to the step and not to theta.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxreg.objective.numerics import Array, epsilon


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(-1, keepdims=True)


class Subproblem(NamedTuple):
    """Arrays have shape (lanes, coefficients), or (lanes, 1)."""

    times: Callable[[Array], Array]  # d -> A d
    diagonal: Array
    up: Array  # the slope at d = 0 if the coefficient is positive: g + l1
    down: Array  # and if it is negative: g - l1
    kink: Array  # the d that zeroes a coefficient
    lower: Array  # bounds on d
    upper: Array
    goal: Callable[[Array], Array]  # d -> the gap that is small enough

    def slope(self, d: Array, ad: Array) -> Array:
        """The subgradient of least size."""
        right = jnp.where(d >= self.kink, self.up, self.down) + ad
        left = jnp.where(d > self.kink, self.up, self.down) + ad
        rise = jnp.where(d < self.upper, jnp.minimum(right, 0), 0)
        return rise + jnp.where(d > self.lower, jnp.maximum(left, 0), 0)

    def gap(self, d: Array, ad: Array) -> Array:
        return (abs(self.slope(d, ad)) * self.diagonal**-0.5).max(-1, keepdims=True)

    def enough(self, d: Array) -> Array:
        rounding = 8 * epsilon(d) * (abs(d) * self.diagonal**0.5).sum(-1, keepdims=True)
        return jnp.maximum(self.goal(d), rounding)

    def unsolved(self, d: Array, ad: Array) -> Array:
        return self.gap(d, ad) > self.enough(d)


def _accelerate(q: Subproblem, d: Array, ad: Array, rounds: int) -> tuple[Array, Array]:
    """FISTA with restarts. Each lane learns its step size from the curvature that it meets."""

    def step(_: Array, state: tuple) -> tuple:
        d, ad, y, ay, age, curvature = state
        rate = 1 / (curvature * q.diagonal)
        new = jnp.clip(q.kink, y - rate * (q.up + ay), y - rate * (q.down + ay))
        new = jnp.clip(new, q.lower, q.upper)
        anew = q.times(new)
        move = new - y
        size = _dot(move, move * q.diagonal)
        met = _dot(move, anew - ay) / (size + 1e4 * epsilon(d) ** 2 * _dot(new, new * q.diagonal))
        steep = met > curvature
        curvature = jnp.where(steep, 1.2 * jnp.minimum(met, d.shape[1]), curvature)
        age = jnp.where(steep | (_dot(move * q.diagonal, new - d) < 0), 0, age + 1)
        new, anew = jnp.where(steep, d, new), jnp.where(steep, ad, anew)
        push = age / (age + 3)
        return new, anew, new + push * (new - d), anew + push * (anew - ad), age, curvature

    def going(carry: tuple) -> Array:
        return (carry[0] < rounds) & q.unsolved(*carry[1][:2]).any()

    one = jnp.ones_like(d[:, :1])
    return jax.lax.while_loop(
        going,
        lambda carry: (carry[0] + 1, jax.lax.fori_loop(0, 8, step, carry[1])),
        (0, (d, ad, d, ad, 0 * one, 1.5 * one)),
    )[1][:2]


# (face, slope, lanes to solve, the gap that is enough) -> (step, smallest pivot)
FaceSolver = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def by_gradients(q: Subproblem, limit: int) -> FaceSolver:
    """Conjugate gradients, for an A that is known only by its products."""

    def solve(face: Array, slope: Array, wanted: Array, enough: Array) -> tuple[Array, Array]:
        def open_(r: Array) -> Array:
            return wanted & ((abs(r) * q.diagonal**-0.5).max(-1, keepdims=True) > enough / 2)

        def step(state: tuple) -> tuple:
            i, x, r, p, rho = state
            ap = jnp.where(face, q.times(p), 0)
            curve = _dot(p, ap) + epsilon(p) * _dot(p, p * q.diagonal)
            alpha = jnp.where(open_(r) & (curve > 0), rho / curve, 0)
            r = r - alpha * ap
            new = _dot(r, r / q.diagonal)
            return (
                i + 1,
                x + alpha * p,
                r,
                r / q.diagonal + jnp.where(alpha > 0, new / rho, 0) * p,
                new,
            )

        start = (0, 0 * slope, -slope, -slope / q.diagonal, _dot(slope, slope / q.diagonal))
        end = jax.lax.while_loop(lambda s: (s[0] < limit) & open_(s[2]).any(), step, start)
        return end[1], jnp.ones_like(enough)

    return solve


def by_factoring(q: Subproblem, matrix: Array, kappa: Array, noise: Array) -> FaceSolver:
    """Cholesky, a lane at a time, where A is kappa * matrix off its diagonal."""
    size = len(matrix)
    jitter = 2 * (10 + size) * epsilon(matrix)

    def one(face: Array, slope: Array, diagonal: Array, kappa: Array, noise: Array) -> tuple:
        scale = jnp.where(face, diagonal**-0.5, 0)
        a = jnp.where(
            jnp.eye(size, dtype=bool), 1 + jitter, kappa * matrix * scale * scale[:, None]
        )
        root = jnp.linalg.cholesky(a, symmetrize_input=False)
        half = solve_triangular(root, -slope * scale, lower=True)
        # Dependent columns leave directions with no curvature. Rounding must not move along them.
        flat = root.diagonal() ** 2 < 100 * jitter
        half = jnp.where(flat & (abs(half) * root.diagonal() < noise), 0, half)
        step = scale * solve_triangular(root, half, lower=True, trans=1)
        return jnp.nan_to_num(step), jnp.where(flat, 1, root.diagonal() ** 2).min(keepdims=True)

    def solve(face: Array, slope: Array, wanted: Array, enough: Array) -> tuple[Array, Array]:
        def lane(args: tuple) -> tuple:
            skipped = 0 * args[2], jnp.ones(1, slope.dtype)
            return jax.lax.cond(args[0][0], lambda: one(*args[1:]), lambda: skipped)

        return jax.lax.map(lane, (wanted, face, slope, q.diagonal, kappa, noise))

    return solve


def _on_face(q: Subproblem, solver: FaceSolver, state: tuple) -> tuple:
    """One Newton step on the coefficients that are free to move, cut short at kinks and bounds."""
    count, d, ad, wanted, pivot = state
    kinked = q.up > q.down
    face = ~(kinked & (d == q.kink)) & (d > q.lower) & (d < q.upper)
    slope = jnp.where(face, q.slope(d, ad), 0)
    step, least = solver(face, slope, wanted, q.enough(d))
    lower = jnp.where(kinked & (d > q.kink), jnp.maximum(q.kink, q.lower), q.lower)
    upper = jnp.where(kinked & (d < q.kink), jnp.minimum(q.kink, q.upper), q.upper)
    wall = jnp.where(step > 0, upper, lower)
    room = jnp.where(step != 0, (wall - d) / step, jnp.inf)
    first = jnp.minimum(room.min(-1, keepdims=True), 1)
    sure = _dot(slope, step) * first * (1 - first / 2)

    def attempt(search: tuple) -> tuple:
        # Going past the first wall may drop many coefficients at once, if it gains more.
        _, t, _, _ = search
        new = jnp.where(room <= t, wall, d + t * step)
        anew = q.times(new)
        worse = (t > first) & ~(_dot(new - d, slope + (anew - ad) / 2) <= sure)
        shorter = jnp.where(t > 1e-3, jnp.maximum(t / 4, first), first)
        return worse.any(), jnp.where(worse, shorter, t), new, anew

    search = jnp.array(True), jnp.ones_like(first), d, ad
    _, _, d, ad = jax.lax.while_loop(lambda s: s[0], attempt, search)
    return count + 1, d, ad, wanted & (first < 1), jnp.where(wanted, least, pivot)


def minimize(
    q: Subproblem, solver: FaceSolver, sweeps: int, drops: int, always: Array
) -> tuple[Array, Array, Array]:
    """The step, whether it is unsolved, and the smallest pivot met on its support.

    A round is up to `sweeps` batches of proximal steps, then up to `drops` Newton steps.
    Lanes marked `always` take a Newton step even if they seem solved.
    """

    def round_(state: tuple) -> tuple:
        count, d, ad, _, pivot = state
        if sweeps:
            d, ad = _accelerate(q, d, ad, sweeps)
        _, d, ad, _, pivot = jax.lax.while_loop(
            lambda s: (s[0] < drops) & s[3].any(),
            lambda s: _on_face(q, solver, s),
            (0, d, ad, q.unsolved(d, ad) | always, pivot),
        )
        return count + 1, d, ad, q.unsolved(d, ad), pivot

    zero = jnp.zeros_like(q.up)
    start = 0, zero, zero, jnp.ones_like(zero[:, :1], bool), jnp.ones_like(zero[:, :1])
    _, d, _, unsolved, pivot = jax.lax.while_loop(
        lambda s: (s[0] < (20 if sweeps else 1)) & s[3].any(), round_, start
    )
    return d, unsolved[:, 0], pivot[:, 0]
