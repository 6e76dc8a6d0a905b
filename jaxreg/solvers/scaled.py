"""The problem in standardized coordinates: its mean loss and derivatives, for many lanes at once.

A lane is one fit. Its coefficients are a row of theta, with one class after another, and each
number that belongs to it is a row of a column of shape (lanes, 1). lam is over the total weight.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxreg.design.device import DeviceRows, device_moments, sum_blocks
from jaxreg.design.moments import Moments
from jaxreg.design.standardization import Gram, Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.products import matmul
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import error_scale
from jaxreg.solvers import blockwise

T = TypeVar("T")

# Many lanes, targets or classes shorten a block of rows, so that its eta stays this small.
_BLOCK_PREDICTORS, _LEAST_ROWS = 2**24, 32


def dot(a: Array, b: Array) -> Array:
    """For each lane."""
    return (a * b).sum(-1, keepdims=True)


def largest(a: Array) -> Array:
    """The largest magnitude in each lane."""
    return jnp.abs(a).max(-1, keepdims=True)


class Loss(NamedTuple):
    value: Array
    gradient: Array
    mean_curvature: Array  # over the rows


class ScaledProblem(NamedTuple):
    rows: DeviceRows  # as given: each block is standardized when it is read
    family: BaseFamily
    penalty: BoundPenalty  # on one lane's scaled coefficients
    standardization: Standardization
    moments: Moments
    null_intercept: Array  # (targets or classes,)
    gram: Gram | None  # for least squares, where it is cheaper than the rows
    careful: bool  # see `Problem`

    @classmethod
    def of(cls, problem: Problem, with_gram: bool = False) -> "ScaledProblem":
        """One pass over the rows. The coordinates are constants to autodiff."""
        family, n = problem.family, problem.rows.shape[1]
        rows = problem.rows.net_of_offset() if family.shift_invariant else problem.rows
        moments = device_moments(rows if with_gram else jax.lax.stop_gradient(rows), with_gram)
        scaling = Standardization.of(moments, n, problem.intercept, family.shift_invariant)
        mean_y, mean_offset = moments.mean[n:] - scaling.y_centre, moments.offset / moments.weight
        return cls(
            rows=rows,
            family=family,
            penalty=problem.masked_penalty.rescaled(scaling.inv_scale).tiled(family.n_outputs),
            standardization=scaling,
            moments=moments,
            null_intercept=family.null_intercept(mean_y, mean_offset) * problem.intercept,
            gram=scaling.gram(moments) if with_gram else None,
            careful=problem.careful,
        )

    @property
    def n_targets(self) -> int:
        return self.rows.y.shape[1] // self.family.n_outputs

    def target(self, index: Array) -> "ScaledProblem":
        """The problem of one column of y."""

        def pick(a: Array, axis: int = -1) -> Array:
            return jax.lax.dynamic_slice_in_dim(a, index % a.shape[axis], 1, axis % a.ndim)

        rows, scaling, gram = self.rows, self.standardization, self.gram
        return self._replace(
            rows=rows._replace(y=pick(rows.y), offset=jax.tree.map(pick, rows.offset)),
            standardization=scaling._replace(
                y_centre=pick(scaling.y_centre), y_spread=pick(scaling.y_spread)
            ),
            null_intercept=pick(self.null_intercept),
            gram=gram and gram._replace(zy=pick(gram.zy, 0), yy=pick(gram.yy)),
        )

    # The coefficients.

    @property
    def live(self) -> Array:
        return jnp.tile(self.standardization.live, self.family.n_outputs)

    @property
    def unit(self) -> Array:
        """A large change in eta, of shape (targets, 1)."""
        return self.family.unit(self.standardization.y_spread)[: self.n_targets, None]

    def null_model(self) -> Array:
        theta = jnp.pad(self.null_intercept[:, None], ((0, 0), (0, self.rows.shape[1])))
        return self.penalty.clip(theta.ravel())

    def error_scale(self, theta: Array) -> Array:
        is_slope = jnp.arange(self.penalty.size) % (self.rows.shape[1] + 1) > 0
        return error_scale(theta, is_slope, self.unit, epsilon(theta))

    def residual(self, step: Array, theta: Array) -> Array:
        """The stopping rule's measure of the Newton step that remains."""
        return largest(step / self.error_scale(theta))

    def _shiftable(self) -> Array:
        return self.live & (self.penalty.l1_weights() == 0) & self.penalty.unbounded()

    def common_class_shift(self, v: Array) -> Array:
        """The part of v that moves all classes alike, where no L1 term or bound resists that.

        The loss cannot see it, so it is 0 at the optimum.
        """
        classes = self.family.n_outputs
        if classes == 1:
            return jnp.zeros_like(v)
        mean = v.reshape(*v.shape[:-1], classes, -1).mean(-2)
        return jnp.where(self._shiftable(), jnp.tile(mean, classes), 0)

    def nullspace_term(self, v: Array) -> Array:
        """N v, for the N that curves just those directions which the loss cannot see."""
        return jnp.where(self.live, self.common_class_shift(v), v)

    def nullspace_matrix(self, index: Array) -> Array:
        """N, among the coefficients of `index`."""
        dead = jnp.diag(~self.live[index]).astype(self.rows.y.dtype)
        if self.family.n_outputs == 1:
            return dead
        column = index % (self.rows.shape[1] + 1)
        shared = (column[:, None] == column) & self._shiftable()[index]
        return jnp.where(shared, 1 / self.family.n_outputs, dead)

    # The mean loss. `damping` is the share of curvature lent to a family that needs it.

    def sum_blocks(self, function: Callable[..., T], *args: object, lanes: int = 1) -> T:
        """The sum of `function(block, family, *args)` over standardized blocks of rows."""
        most_rows = max(_BLOCK_PREDICTORS // (lanes * self.rows.y.shape[1]), _LEAST_ROWS)
        args = Partial(function), self.standardization, self.family, *args
        return sum_blocks(blockwise.standardized, self.rows, *args, most_rows=most_rows)

    def _damping(self, share: Array | float) -> blockwise.Damping:
        return blockwise.Damping(share=share, y_spread=self.standardization.y_spread)

    def _by_lane(self, function: Callable[..., T], damping: Array | float, *vectors: Array) -> T:
        shaped = [v.reshape(len(v), self.rows.y.shape[1], -1) for v in vectors]
        return self.sum_blocks(
            blockwise.each_lane,
            Partial(function),
            self._damping(damping),
            *shaped,
            lanes=len(shaped[0]),
        )

    def loss(self, theta: Array, damping: Array | float = 0.0) -> Loss:
        """From the rows."""
        value, gradient, curvature = self._by_lane(blockwise.loss, damping, theta)
        return Loss(
            value=value.reshape(*theta.shape[:-1], -1).sum(-1, keepdims=True),
            gradient=gradient.reshape(theta.shape),
            mean_curvature=curvature.mean(-1, keepdims=True),
        )

    def hvp(self, theta: Array, v: Array, damping: Array | float = 0.0) -> Array:
        """Each lane's Hessian times its row of v."""
        if self.gram is not None:
            return matmul(v, self.gram.zz)
        return self._by_lane(blockwise.hvp, damping, theta, v).reshape(v.shape)

    def hessian_diagonal(self, theta: Array, damping: Array | float = 0.0) -> Array:
        if self.gram is not None:
            return jnp.broadcast_to(self.gram.zz.diagonal(), theta.shape)
        return self._by_lane(blockwise.hessian_diagonal, damping, theta).reshape(theta.shape)

    def hessian(self, theta: Array, damping: Array | float, index: Array | None = None) -> Array:
        """At a single lane's theta, among the coefficients of `index`, or all of them."""
        if self.gram is not None:
            return self.gram.zz if index is None else self.gram.zz[index][:, index]
        return self.sum_blocks(
            blockwise.hessian,
            self._damping(damping),
            theta.reshape(self.family.n_outputs, -1),
            index,
        )

    def hessian_in_basis(self, theta: Array, damping: Array | float, basis: Array) -> Array:
        """basis' H basis without forming H, which keeps the digits of its small eigenvalues."""
        theta = theta.reshape(self.family.n_outputs, -1)
        return self.sum_blocks(blockwise.hessian_in_basis, self._damping(damping), theta, basis)


def gram_loss(gram: Gram, theta: Array) -> Loss:
    """Least squares, with no pass over the rows."""
    gradient = matmul(theta, gram.zz) - gram.zy
    value = jnp.maximum(gram.yy[:, None] + dot(theta, gradient - gram.zy), 0) / 2
    return Loss(value=value, gradient=gradient, mean_curvature=jnp.ones_like(value))
