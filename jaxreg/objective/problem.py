"""`Problem`, the checked arguments that all the pure functions share.

The pure functions (`cost`, `solve`, `gradient_descent` and the like) work under `jit`, `vmap` and
`grad`, where shapes are known but values are not. So `make_problem` raises an error for a wrong
shape, whereas a wrong value only makes `Problem.valid` false, and the caller then returns NaN or
the status INVALID_INPUT.

X has m rows and n columns. The user's theta has shape (n + 1,) or (n + 1, targets or classes).
`make_problem` transposes it, to the shape (targets or classes, n + 1). The first entry of each row
is the intercept, and the other n are called the slopes.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg.design.device import DeviceRows, RowSplit
from jaxreg.design.host_matrix import densified
from jaxreg.linalg.arrays import Array, is_traced, namespace
from jaxreg.linalg.meshes import replicated
from jaxreg.linalg.programs import kernel
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.arguments import (
    as_array,
    as_matrix,
    as_multicolumn_y,
    as_offset,
    as_theta,
    as_weights,
    check_offset_has_effect,
    check_y_columns,
)
from jaxreg.objective.families import BaseFamily, as_family, family_name
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm, as_penalty
from jaxreg.objective.penalties.banded import lam_layout, ridge_for_group_lams

# Class probabilities that miss a sum of 1 by up to this many eps are taken to be rounded. A softmax
# rounds its exponentials, their sum and their ratios, and is rougher still if taken from logs.
_SOFTMAX_ERROR_IN_EPS = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """Everything that J depends on, except theta and lam. It is a pytree."""

    rows: DeviceRows  # X, y, the weights and the offset, with y and the offset as 2-D arrays
    family: BaseFamily
    penalty: PenaltyTerm  # on the n slopes
    # For a penalty with a lam for each group, the group number of each slope and the number of
    # groups. For any other penalty, None and 1.
    bands: Array | None
    groups: int = field(metadata={"static": True})
    intercept: bool = field(metadata={"static": True})
    # The shape of the user's theta after its first axis: (), (targets,) or (classes,).
    output_shape: tuple[int, ...] = field(metadata={"static": True})
    # Whether the user gave weights. If not, they are all 1.
    weighted: bool = field(metadata={"static": True})
    # Whether `standardize=True` has yet to be carried out, by `column_scales.py`.
    standardize: bool = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.rows.y.dtype

    @property
    def target_shape(self) -> tuple[int, ...]:
        """(targets,) if each column of y is a separate fit, and () if there is only one fit.

        The classes of a multinomial are one fit, and so are targets that the penalty ties together.
        """
        if self.family.n_outputs > 1 or self.penalty.traits.joint:
            return ()
        return self.output_shape

    @property
    def masked_penalty(self) -> PenaltyTerm:
        """The penalty on all n + 1 coefficients, with a factor of 0 for the intercept."""
        return self.penalty.with_intercept()

    def hold_intercept(self, theta: Array) -> Array:
        """Return theta, with theta_0 set to 0 if the problem has no intercept."""
        if self.intercept:
            return theta
        is_slope = jnp.arange(theta.shape[-1]) > 0
        return jnp.where(is_slope, theta, 0)

    def to_user_layout(self, theta: Array) -> jax.Array:
        """Convert (..., targets, n + 1) to the user's (..., n + 1, targets) or (..., n + 1)."""
        if self.output_shape:
            return jnp.swapaxes(theta, -1, -2)
        return jnp.squeeze(theta, -2)

    def for_target(self, target: Array) -> "Problem":
        """Return the problem of one column of y. The column number may be traced."""

        def column(values: Array) -> Array:
            is_shared = values.shape[1] == 1
            return values if is_shared else values[:, target, None]

        y, offset = jax.tree.map(column, (self.rows.y, self.rows.offset))
        return replace(self, rows=self.rows._replace(y=y, offset=offset), output_shape=())

    def valid(self) -> Array:
        """Return whether the targets, offsets, weights and penalty all hold allowed values."""
        weights = self.rows.weights
        offset = self.rows.offset
        y_is_valid = self.family.allows(self.rows.y)
        offset_is_valid = True if offset is None else jnp.isfinite(offset)
        cell_is_valid = y_is_valid & offset_is_valid
        if not self.weighted:
            return cell_is_valid.all() & self.penalty.valid()

        row_is_valid = cell_is_valid.all(1) | (weights == 0)
        row_is_valid = row_is_valid & (weights >= 0) & (weights < np.inf)
        return row_is_valid.all() & (weights.max() > 0) & self.penalty.valid()

    def with_constant_weights(self) -> "Problem":
        """Return the problem with default weights replaced by a constant array of ones.

        Called inside a compiled function, this lets XLA drop the multiplications by the weights.
        """
        if self.weighted:
            return self
        ones = jnp.ones_like(self.rows.weights)
        return replace(self, rows=self.rows._replace(weights=ones))

    def without_junk(self) -> "Problem":
        """Return the problem with 0 in place of the junk (see `zero_junk`) in rows of weight 0.

        Junk in X is cleared whatever the weight of its row, so that a `vmap` over weights shares
        one clean copy of X. A row that had junk in X and a nonzero weight is given the weight NaN,
        which makes the problem invalid. If the user gave no weights, nothing is cleared.
        """
        if not self.weighted:
            return self.with_constant_weights()
        rows = self.rows

        # From x_limit up, a square overflows. y and the offset are held to the root of that limit,
        # which leaves room to multiply them by a value of X.
        x_limit = float(jnp.finfo(self.dtype).max) ** 0.5
        y_limit = x_limit**0.5
        x_is_usable = jnp.abs(rows.x) < x_limit
        has_weight = (rows.weights != 0)[:, None]

        y = zero_junk(rows.y, has_weight, y_limit)
        offset = None if rows.offset is None else zero_junk(rows.offset, has_weight, y_limit)
        has_weighted_junk = has_weight[:, 0] & ~x_is_usable.all(1)
        weights = jnp.where(has_weighted_junk, jnp.nan, rows.weights)
        x = jnp.where(x_is_usable, rows.x, 0)
        return replace(self, rows=rows._replace(x=x, y=y, weights=weights, offset=offset))

    def as_lam(self, lam: ArrayLike) -> jax.Array:
        """Check the user's lam, and return it with shape (1 or groups, 1 or targets)."""
        lam = as_array("lam", lam, self.dtype)
        return self._reshaped_lams("lam", lam, lam.shape)[0]

    def as_lams(self, lams: ArrayLike) -> jax.Array:
        """Check a sequence of lams, and return it with shape (lams, 1 or groups, 1 or targets)."""
        lams = as_array("lams", lams, self.dtype)
        if not lams.ndim or not len(lams):
            raise ValueError(
                f"lams must be a non-empty array; got shape {lams.shape}. For one, pass [lam]."
            )
        return self._reshaped_lams("Each of lams", lams, lams.shape[1:])

    def _reshaped_lams(self, name: str, lams: jax.Array, lam_shape: tuple[int, ...]) -> jax.Array:
        groups = None if self.bands is None else self.groups
        layout = lam_layout(name, lam_shape, self.target_shape, groups)
        return lams.reshape(-1, *layout)

    def at(self, lam: Array) -> tuple["Problem", Array]:
        """Return a problem and a lam of shape (1 or targets, 1), given a lam from `as_lam`.

        Formulas and solvers know nothing of groups. If there is a lam for each group, those become
        the factors of a ridge, and the lam that is returned is 1.
        """
        if len(lam) == 1:
            return self, lam.T
        assert self.bands is not None
        ridge = ridge_for_group_lams(lam, self.bands)
        return replace(self, penalty=ridge), jnp.ones_like(lam[:1])


def zero_junk(values: Array, has_weight: Array, limit: float) -> jax.Array:
    """Replace junk by 0 in the rows of weight 0. `has_weight` is a column that marks the others.

    A row of weight 0 counts as deleted, so it may hold *junk*: NaN, infinity, or a number of size
    `limit` or more, whose products could overflow. Multiplying by the weight would not remove
    that, since 0 times NaN or infinity is NaN. The row's other values are kept, because the
    derivative with respect to its weight depends on them.
    """
    return jnp.where(has_weight | (jnp.abs(values) < limit), values, 0)


# Building a problem from the user's arguments.


def make_problem(
    X: ArrayLike,
    y: ArrayLike,
    family: str | BaseFamily,
    penalty: str | BasePenalty,
    weights: ArrayLike | None,
    offset: ArrayLike | None,
    intercept: bool,
    theta: ArrayLike | None = None,
    standardize: bool = False,
) -> tuple[Problem, Array]:
    """Check the arguments of a pure function, and return the problem and theta.

    theta is returned with shape (targets or classes, n + 1). It is all zeros if none was given.
    """
    check_aligned(X=X, y=y, weights=weights, offset=offset)
    family = family_name(family)
    y_as_given = y
    y = as_array("y", y)
    if theta is None:
        X = as_matrix(X, y)
    else:
        theta = as_array("theta", theta)
        X = as_matrix(X, y, theta)
    m, n = X.shape
    if y.ndim not in (1, 2) or len(y) != m or not y.size:
        raise ValueError(f"y must have shape ({m},) or ({m}, targets) to match X; got {y.shape}.")

    # The family decides what the columns of y are: targets, classes, or parts of a single target,
    # such as Cox's time and event.
    classes = _count_classes(y_as_given, y, theta) if family == "multinomial" else None
    family = as_family(family, classes)
    if family.n_outputs > 1:
        y = _one_hot(y, family.n_outputs, X.dtype)
    check_y_columns(family, y.shape)
    if family.y_columns:
        y = as_multicolumn_y(family, y_as_given)
    output_shape = () if family.y_columns else y.shape[1:]

    if offset is not None:
        offset = as_array("offset", offset, X.dtype)
    check_offset_has_effect(family, offset)
    y = y.reshape(m, -1).astype(X.dtype)
    w = as_weights(weights, m, X.dtype)

    family = family.as_argument(X.dtype)
    if family.couples_rows:
        # Such a family (Cox) sorts the rows, so each device needs all of y and the weights.
        y = replicated(y)
        w = replicated(w)
    rows = _device_rows(X, y, w, as_offset(offset, (m,), output_shape), family)

    penalty = as_penalty(penalty)
    term = penalty.bind(n, X.dtype, namespace(*jax.tree.leaves(penalty)))
    lam_groups = penalty.lam_groups(n)

    problem = Problem(
        rows=rows,
        family=family.for_rows(y, w),
        penalty=jax.tree.map(densified, term),
        bands=None if lam_groups is None else lam_groups.member_of,
        groups=1 if lam_groups is None else len(lam_groups.names),
        intercept=bool(intercept) and family.has_intercept,
        output_shape=output_shape,
        weighted=weights is not None,
        standardize=bool(standardize),
    )
    start = np.zeros((n + 1, *output_shape)) if theta is None else theta
    return problem, as_theta(start.astype(X.dtype), n, output_shape)


def given_family(family: str | BaseFamily, problem: Problem) -> BaseFamily:
    """Return the family as the user gave it, for making predictions.

    `problem.family` will not do for that, since it has been prepared for the training rows.
    """
    return as_family(family, problem.family.n_outputs)


def _device_rows(
    X: jax.Array, y: jax.Array, weights: jax.Array, offset: jax.Array | None, family: BaseFamily
) -> DeviceRows:
    """Bundle the rows, and record whether sums over them may be split into blocks and devices."""
    if family.couples_rows:
        # Such a loss is unchanged by a shift of X, and has no intercept. Subtracting one of the
        # rows keeps a large mean from costing digits.
        x = X - _heaviest_row(X, weights)
        layout = RowSplit(whole=True)
    else:
        x = X
        layout = RowSplit.of(X)
    return DeviceRows(x=x, y=family.solver_y(y), weights=weights, offset=offset, layout=layout)


@kernel()
def _heaviest_row(X: Array, weights: Array) -> Array:
    # This is a kernel because, outside one, JAX refuses to index along an Explicit mesh axis.
    return jax.lax.stop_gradient(X[weights.argmax()])


def _count_classes(y_as_given: ArrayLike, y: Array, theta: Array | None) -> int | None:
    """Infer the number of classes from a one-hot y, from theta, or else from the largest label.

    Return None if only the labels could tell and they are traced, so that their values are unknown.
    """
    if y.ndim == 2:
        return y.shape[1]
    if theta is not None and theta.ndim == 2:
        return theta.shape[1]
    if is_traced(y_as_given):
        return None
    return int(np.nanmax(np.asarray(y_as_given))) + 1


def _one_hot(y: jax.Array, classes: int, dtype: np.dtype) -> jax.Array:
    """Return y with a column for each class, given class numbers or such columns already."""
    if y.ndim == 1:
        return y[:, None] == jnp.arange(classes)
    if y.shape[1] != classes:
        raise ValueError(f"y must hold class numbers, or have {classes} one-hot columns.")
    if jnp.issubdtype(y.dtype, jnp.floating) and y.dtype != dtype:
        return _widened_probabilities(y, dtype)
    return y


def _widened_probabilities(probabilities: jax.Array, dtype: np.dtype) -> jax.Array:
    """Cast class probabilities to a wider dtype, and rescale rows that miss 1 by rounding alone.

    A row that sums to 1 as nearly as its own dtype allows would look invalid in the wider one.
    """
    tolerance = _SOFTMAX_ERROR_IN_EPS * float(jnp.finfo(probabilities.dtype).eps)
    probabilities = probabilities.astype(dtype)
    total = jax.lax.stop_gradient(probabilities).sum(1, keepdims=True)
    is_rounding = jnp.abs(total - 1) <= tolerance
    return probabilities / jnp.where(is_rounding, total, 1)
