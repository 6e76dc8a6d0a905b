"""The problem in standardized coordinates: its mean loss and derivatives, for many lanes at once.

A lane is one fit. Its coefficients are a row of theta, with one class after another, and each
number that belongs to it is a row of a column of shape (lanes, 1). lam is over the total weight.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxreg.design.device import DeviceRows
from jaxreg.design.device_moments import device_gram, summarize
from jaxreg.design.scaled_rows import ScaledRows, sum_blocks
from jaxreg.design.standardization import Gram, Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.products import matmul
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import error_scale
from jaxreg.solvers import blockwise

T = TypeVar("T")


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


def fitted_rows(problem: Problem) -> DeviceRows:
    return problem.rows.net_of_offset() if problem.family.shift_invariant else problem.rows


def _lane_penalty(problem: Problem, scaling: Standardization) -> BoundPenalty:
    outputs = problem.rows.y.shape[1] if problem.penalty.joint else problem.family.n_outputs
    return problem.masked_penalty.rescaled(scaling.inv_scale).tiled(outputs)


class ScaledProblem(NamedTuple):
    source: ScaledRows
    family: BaseFamily
    penalty: BoundPenalty  # on one lane's scaled coefficients
    standardization: Standardization
    null_intercept: Array  # (targets or classes,)
    finite: Array  # whether X and y are
    gram: Gram | None  # for least squares, where it is cheaper than the rows
    careful: bool  # see `Problem`

    @classmethod
    def of(cls, problem: Problem) -> "ScaledProblem":
        """One pass over the rows. The coordinates are constants to autodiff."""
        family = problem.family
        summary = summarize(jax.lax.stop_gradient(fitted_rows(problem)))
        scaling = Standardization.from_spreads(
            summary.x, summary.y, summary.weight, problem.intercept, family.shift_invariant
        )
        scaling = scaling.revived() if problem.penalty.moves_constant_columns else scaling
        null = family.null_intercept(summary.y.mean - scaling.y_centre, summary.offset)
        return cls(
            source=ScaledRows(fitted_rows(problem), scaling),
            family=family,
            penalty=_lane_penalty(problem, scaling),
            standardization=scaling,
            null_intercept=null * problem.intercept,
            finite=summary.finite(),
            gram=None,
            careful=problem.careful,
        )

    def rescaled(self, problem: Problem, scaling: Standardization) -> "ScaledProblem":
        """With the rows and penalty of `problem`, in these coordinates."""
        return self._replace(
            source=ScaledRows(fitted_rows(problem), scaling),
            penalty=_lane_penalty(problem, scaling),
            standardization=scaling,
        )

    def for_solving(self, with_gram: bool) -> "ScaledProblem":
        """With Z'Z, after which the rows are seldom read, or else with Z itself."""
        if with_gram and self.width == 1:
            return self._replace(gram=device_gram(self.source))
        return self._replace(source=self.source.held())

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.null_intercept.dtype

    @property
    def width(self) -> int:
        """The classes, or the joined targets, in one lane."""
        return self.penalty.size // (self.shape[1] + 1)

    @property
    def n_targets(self) -> int:
        return len(self.null_intercept) // self.width

    def target(self, index: Array) -> "ScaledProblem":
        """The problem of one column of y."""

        def pick(a: Array, axis: int = -1) -> Array:
            return jax.lax.dynamic_slice_in_dim(a, index % a.shape[axis], 1, axis % a.ndim)

        (rows, pending, _), scaling, gram = self.source, self.standardization, self.gram
        rows = rows._replace(y=pick(rows.y), offset=jax.tree.map(pick, rows.offset))
        scaling = scaling._replace(y_centre=pick(scaling.y_centre), y_spread=pick(scaling.y_spread))
        return self._replace(
            source=ScaledRows(rows, pending and scaling),
            standardization=scaling,
            null_intercept=pick(self.null_intercept),
            gram=gram and gram._replace(zy=pick(gram.zy, 0), yy=pick(gram.yy)),
        )

    # The coefficients.

    @property
    def live(self) -> Array:
        return jnp.tile(self.standardization.live, self.width)

    @property
    def unit(self) -> Array:
        """A large change in eta, of shape (targets, 1)."""
        return self.family.unit(self.standardization.y_spread)[: self.n_targets, None]

    def null_model(self) -> Array:
        theta = jnp.pad(self.null_intercept[:, None], ((0, 0), (0, self.shape[1])))
        return self.penalty.clip(theta.ravel())

    @property
    def is_slope(self) -> np.ndarray:
        return np.arange(self.penalty.size) % (self.shape[1] + 1) > 0

    def error_scale(self, theta: Array) -> Array:
        return error_scale(theta, self.is_slope, self.unit, epsilon(theta))

    def residual(self, step: Array, theta: Array) -> Array:
        """The stopping rule's measure of the Newton step that remains."""
        return largest(step / self.error_scale(theta))

    def _shiftable(self) -> Array:
        return self.live & self.penalty.shiftable()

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

    def nullspace_matrix(self, chosen: Array | None = None) -> Array:
        """N, among the chosen coefficients or all of them."""
        index = slice(None) if chosen is None else chosen
        dead = jnp.diag(~self.live[index]).astype(self.dtype)
        if self.family.n_outputs == 1:
            return dead
        column = jnp.arange(self.penalty.size)[index] % (self.shape[1] + 1)
        shared = (column[:, None] == column) & self._shiftable()[index]
        return jnp.where(shared, 1 / self.family.n_outputs, dead)

    # The mean loss. `damping` is the share of curvature lent to a family that needs it.

    def _sum(
        self, function: Callable[..., T], damping: Array | None, *args: object, outputs: int
    ) -> T:
        lent = (
            None if damping is None else blockwise.Damping(damping, self.standardization.y_spread)
        )
        outputs *= len(self.null_intercept)
        return sum_blocks(function, self.source, self.family, lent, *args, outputs=outputs)

    def _by_lane(self, function: Callable[..., T], damping: Array | None, *vectors: Array) -> T:
        shaped = [v.reshape(len(v), len(self.null_intercept), -1) for v in vectors]
        lanes = len(shaped[0])
        return self._sum(blockwise.each_lane, damping, Partial(function), *shaped, outputs=lanes)

    def loss(self, theta: Array, damping: Array | None = None, autodiff: bool = False) -> Loss:
        """From the rows."""
        formula = blockwise.loss_by_autodiff if autodiff else blockwise.loss
        value, gradient, curvature = self._by_lane(formula, damping, theta)
        return Loss(
            value=value.reshape(*theta.shape[:-1], -1).sum(-1, keepdims=True),
            gradient=gradient.reshape(theta.shape),
            mean_curvature=curvature.mean(-1, keepdims=True),
        )

    def saturates(self, theta: Array) -> Array:
        """Whether some row has next to no curvature at a single lane's theta."""
        return self._by_lane(blockwise.saturated_weight, None, theta[None]).sum() > 0

    def hvp(self, theta: Array, v: Array, damping: Array | None = None) -> Array:
        """Each lane's Hessian times its row of v."""
        if self.gram is not None:
            return matmul(v, self.gram.zz)
        return self._by_lane(blockwise.hvp, damping, theta, v).reshape(v.shape)

    def hessian_diagonal(self, theta: Array, damping: Array | None = None) -> Array:
        if self.gram is not None:
            return jnp.broadcast_to(self.gram.zz.diagonal(), theta.shape)
        return self._by_lane(blockwise.hessian_diagonal, damping, theta).reshape(theta.shape)

    def hessian(self, theta: Array, damping: Array | None, index: Array | None = None) -> Array:
        """At a single lane's theta, among the coefficients of `index`, or all of them."""
        if self.gram is not None:
            return self.gram.zz if index is None else self.gram.zz[index][:, index]
        if self.family.couples_rows or self.width > self.family.n_outputs:
            basis = jnp.eye(len(theta), dtype=self.dtype)
            basis = basis if index is None else basis[:, index]
            return self.hessian_in_basis(theta, damping, basis)
        theta, size = (
            theta.reshape(self.family.n_outputs, -1),
            len(theta if index is None else index),
        )
        return self._sum(blockwise.hessian, damping, theta, index, outputs=size // len(theta))

    def hessian_in_basis(self, theta: Array, damping: Array | None, basis: Array) -> Array:
        """basis' H basis without forming H, which keeps the digits of its small eigenvalues."""
        theta = theta.reshape(self.width, -1)
        return self._sum(blockwise.hessian_in_basis, damping, theta, basis, outputs=len(basis))


def gram_loss(gram: Gram, theta: Array) -> Loss:
    """Least squares, with no pass over the rows."""
    gradient = matmul(theta, gram.zz) - gram.zy
    value = jnp.maximum(gram.yy[:, None] + dot(theta, gradient - gram.zy), 0) / 2
    return Loss(value=value, gradient=gradient, mean_curvature=jnp.ones_like(value))
