"""The arguments that all pure functions share, with their shapes checked."""

import math
from dataclasses import dataclass, field, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxreg.design.device import DeviceRows, RowSplit
from jaxreg.design.host_matrix import densified
from jaxreg.linalg.arrays import Array, is_traced, namespace, refuse_jax_sparse
from jaxreg.linalg.meshes import on_explicit_mesh, replicated
from jaxreg.linalg.programs import kernel
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, as_family, family_name
from jaxreg.objective.penalties import Banded, BasePenalty, PenaltyTerm, as_penalty
from jaxreg.objective.penalties.banded import lam_layout
from jaxreg.objective.penalties.grouping import Grouping

A = TypeVar("A", bound=Array)

# A softmax rounds its exponentials, their sum and their ratios. Taken from logs, it is rougher.
_SOFTMAX_ROUNDINGS = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """All of J but theta and lam. Inside, theta has shape (targets or classes, n + 1)."""

    rows: DeviceRows
    family: BaseFamily
    penalty: PenaltyTerm  # on the n slopes
    bands: Array | None  # under `Banded`, each slope's group
    groups: int = field(metadata={"static": True})
    intercept: bool = field(metadata={"static": True})
    output_shape: tuple[int, ...] = field(metadata={"static": True})  # () for a 1-D y
    weighted: bool = field(metadata={"static": True})  # if not, every weight is 1
    # Whether the penalty has yet to be scaled; see `column_scales.py`.
    standardize: bool = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.rows.y.dtype

    @property
    def target_shape(self) -> tuple[int, ...]:
        """That of the separate fits. Classes are one fit, as are targets that a penalty joins."""
        return () if self.family.n_outputs > 1 or self.penalty.traits.joint else self.output_shape

    @property
    def masked_penalty(self) -> PenaltyTerm:
        """The penalty on all n + 1 coefficients, with the mask [0, factor_1, ..., factor_n]."""
        return self.penalty.with_intercept()

    def hold_intercept(self, theta: Array) -> Array:
        """theta, with theta_0 at 0 if there is no intercept."""
        return theta if self.intercept else jnp.where(jnp.arange(theta.shape[-1]) > 0, theta, 0)

    def folded(self) -> "Problem":
        """With default weights as a constant, which XLA drops from the products."""
        if self.weighted:
            return self
        return replace(self, rows=self.rows._replace(weights=jnp.ones_like(self.rows.weights)))

    def without_junk(self) -> "Problem":
        """With 0 in place of NaN and the like, which a row of weight 0 may hold.

        X is cleaned whatever the weights are, so that a `vmap` over them shares it. A row that
        has both junk and weight gets the weight NaN.
        """
        if not self.weighted:
            return self.folded()
        rows, largest = self.rows, float(jnp.finfo(self.dtype).max) ** 0.5
        sane, used = jnp.abs(rows.x) < largest, (rows.weights != 0)[:, None]
        y, offset = jax.tree.map(
            lambda a: jnp.where(used | (jnp.abs(a) < largest**0.5), a, 0), (rows.y, rows.offset)
        )
        weights = jnp.where(used[:, 0] & ~sane.all(1), jnp.nan, rows.weights)
        clean = rows._replace(x=jnp.where(sane, rows.x, 0), y=y, weights=weights, offset=offset)
        return replace(self, rows=clean)

    def _laid_out(self, name: str, lam: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        groups = None if self.bands is None else self.groups
        return lam.reshape(-1, *lam_layout(name, shape, self.target_shape, groups))

    def as_lam(self, lam: ArrayLike) -> jax.Array:
        """With the axes (1 or groups, 1 or targets)."""
        lam = as_array("lam", lam, self.dtype)
        return self._laid_out("lam", lam, lam.shape)[0]

    def as_lams(self, lams: ArrayLike) -> jax.Array:
        """The same for each of a first axis."""
        lams = as_array("lams", lams, self.dtype)
        if not lams.ndim or not len(lams):
            raise ValueError(
                f"lams must be a non-empty array; got shape {lams.shape}. For one, pass [lam]."
            )
        return self._laid_out("Each of lams", lams, lams.shape[1:])

    def at(self, lam: Array) -> tuple["Problem", Array]:
        """From `as_lam`, a column of lams. Those of groups become the factors of a ridge."""
        if len(lam) == 1:
            return self, lam.T
        if lam.shape[1] > 1:
            raise ValueError(
                "Only solve, sweep and cross_validate take a lam for each group and target. Here, "
                "use jax.vmap over the targets."
            )
        return replace(self, penalty=PenaltyTerm(lam[self.bands, 0])), jnp.ones_like(lam[:1])

    def for_target(self, target: Array) -> "Problem":
        rows = self.rows
        y, offset = jax.tree.map(
            lambda a: a if a.shape[1] == 1 else a[:, target, None], (rows.y, rows.offset)
        )
        return replace(self, rows=rows._replace(y=y, offset=offset), output_shape=())

    def valid(self) -> Array:
        """Whether the weights, targets, offsets and penalty hold allowed values."""
        weights, offset = self.rows.weights, self.rows.offset
        ok = self.family.allows(self.rows.y) & (True if offset is None else jnp.isfinite(offset))
        if not self.weighted:
            return ok.all() & self.penalty.valid()
        ok = (ok.all(1) | (weights == 0)) & (weights >= 0) & (weights < np.inf)
        return ok.all() & (weights.max() > 0) & self.penalty.valid()

    def to_user_layout(self, theta: Array) -> jax.Array:
        """(..., targets, n + 1) as the user's (..., n + 1) or (..., n + 1, targets)."""
        return jnp.swapaxes(theta, -1, -2) if self.output_shape else jnp.squeeze(theta, -2)


def as_array(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    refuse_jax_sparse(name, value)
    if isinstance(value, np.ndarray):
        # JAX remembers an array that a float32 program has captured, and returns it rounded.
        value = value.view()
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a dense array of numbers. "
            "Frames, text labels, sparse matrices and streams go to jaxreg.fit."
        ) from error
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} is complex. Pass real numbers.")
    return on_explicit_mesh(array if dtype is None else array.astype(dtype))


def working_dtype(*arrays: Array) -> np.dtype:
    """The widest float type among the arrays, and float32 at least."""
    floats = [a.dtype for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    return jnp.result_type(jnp.float32, *floats) if floats else jnp.result_type(float)


def as_matrix(X: ArrayLike, *others: Array) -> jax.Array:
    X = as_array("X", X)
    if X.ndim != 2 or not len(X):
        raise ValueError(
            f"X must have shape (rows, columns) and at least one row; got {X.shape}. "
            "For a single feature pass X[:, None]."
        )
    return X.astype(working_dtype(X, *others))


def as_scalar(name: str, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    value = as_array(name, value, dtype)
    if value.ndim:
        raise ValueError(
            f"{name} must be one number; got shape {value.shape}. For many, use sweep or jax.vmap."
        )
    return value


def as_offset(offset: A | None, rows: tuple[int, ...], columns: tuple[int, ...]) -> A | None:
    """(m, 1) for an offset that all targets share, or (m, targets). `rows` are X's leading axes."""
    if offset is None:
        return None
    if offset.shape not in (rows, (*rows, *columns)):
        wanted = f"{rows} or {(*rows, *columns)}" if columns else rows
        raise ValueError(f"offset must have shape {wanted}; got {offset.shape}.")
    shape = math.prod(rows), math.prod(offset.shape[len(rows) :])
    return namespace(offset).reshape(offset, shape)


def leading_axes(shape: tuple[int, ...], n: int) -> tuple[int, ...]:
    """Those of rows to predict, which lie on the last axis and have n numbers each."""
    if shape[-1:] != (n,):
        cure = " For a single feature pass X[:, None]." if n == 1 else ""
        raise ValueError(
            f"X has {shape[-1] if shape else 'no'} columns, but the model was fitted to {n}. "
            f"theta holds the intercept too, so X must not hold a column of ones.{cure}"
        )
    return shape[:-1]


def check_y_columns(family: BaseFamily, shape: tuple[int, ...]) -> None:
    if family.y_columns and shape[1:] != (len(family.y_columns),):
        raise ValueError(
            f"The {family.name} family needs y with the columns {' and '.join(family.y_columns)}; "
            f"got shape {shape}. Stack them, or with a frame pass a list of their names."
        )


def check_offset_counts(family: BaseFamily, offset: Array | None, row_axes: int = 1) -> None:
    if family.n_outputs > 1 and offset is not None and offset.ndim == row_axes:
        raise ValueError(
            "A 1-D offset does nothing in a multinomial model: it raises all classes alike. "
            f"Pass one column for each class, with shape (rows, {family.n_outputs})."
        )


def as_theta(theta: Array, n: int, columns: tuple[int, ...]) -> Array:
    """The user's (n + 1, ...) as the (targets, n + 1) used inside."""
    expected = f"theta must have shape {(n + 1, *columns)}"
    if theta.shape[:1] != (n + 1,):
        cure = " X must not hold a column of ones." if theta.shape[:1] == (n,) else ""
        raise ValueError(
            f"{expected}: the intercept, then one row for each of X's {n} columns; "
            f"got {theta.shape}.{cure}"
        )
    if theta.shape[1:] != columns:
        layout = "one column for each target or class" if columns else "flat for a single target"
        cure = " For a flat theta, pass y.ravel()." if columns == (1,) else ""
        raise ValueError(f"{expected}, {layout}; got {theta.shape}.{cure}")
    return theta.reshape(n + 1, -1).T


def _count_classes(labels: ArrayLike, y: Array, theta: Array | None) -> int | None:
    """From one-hot columns, from the shape of theta, or from labels that are not traced."""
    if y.ndim == 2:
        return y.shape[1]
    if theta is not None and theta.ndim == 2:
        return theta.shape[1]
    return None if is_traced(labels) else int(np.nanmax(np.asarray(labels))) + 1


def _one_hot(y: jax.Array, classes: int, dtype: np.dtype) -> jax.Array:
    if y.ndim == 1:
        return y[:, None] == jnp.arange(classes)
    if y.shape[1] != classes:
        raise ValueError(f"y must hold class numbers, or have {classes} one-hot columns.")
    rounded = jnp.issubdtype(y.dtype, jnp.floating) and y.dtype != dtype
    return _summing_to_one(y, dtype) if rounded else y


def _summing_to_one(chances: jax.Array, dtype: np.dtype) -> jax.Array:
    """In a wider dtype, with each row rescaled that misses a sum of 1 by its rounding alone."""
    slack = _SOFTMAX_ROUNDINGS * float(jnp.finfo(chances.dtype).eps)
    chances = chances.astype(dtype)
    total = jax.lax.stop_gradient(chances).sum(1, keepdims=True)
    return chances / jnp.where(jnp.abs(total - 1) <= slack, total, 1)


@kernel()
def _heaviest_row(X: Array, weights: Array) -> Array:
    """In a kernel, since JAX takes no index along an Explicit axis."""
    return jax.lax.stop_gradient(X[weights.argmax()])


def _as_weights(weights: ArrayLike | None, m: int, dtype: DTypeLike) -> jax.Array:
    weights = jnp.ones(m, dtype) if weights is None else as_array("weights", weights, dtype)
    if weights.shape != (m,):
        raise ValueError(f"weights must have shape ({m},), one for each row; got {weights.shape}.")
    return weights


def as_y(family: BaseFamily, y: ArrayLike) -> jax.Array:
    """A target of several columns, before JAX has rounded any that are on the host."""
    on_host = not isinstance(y, jax.Array) and not is_traced(y)
    return as_array("y", family.before_rounding(np.asarray(y, float)) if on_host else y)


def given_family(family: str | BaseFamily, problem: Problem) -> BaseFamily:
    """As the user gave it. The problem's own is made ready for its rows, and may not predict."""
    return as_family(family, problem.family.n_outputs)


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
    """The problem, and theta as it is used inside: zeros if none is given."""
    check_aligned(X=X, y=y, weights=weights, offset=offset)
    family = family_name(family)
    labels, y = y, as_array("y", y)
    theta = None if theta is None else as_array("theta", theta)
    X = as_matrix(X, y, *([] if theta is None else [theta]))
    m, n = X.shape
    if y.ndim not in (1, 2) or len(y) != m or not y.size:
        raise ValueError(f"y must have shape ({m},) or ({m}, targets) to match X; got {y.shape}.")
    family = as_family(
        family, _count_classes(labels, y, theta) if family == "multinomial" else None
    )
    if family.n_outputs > 1:
        y = _one_hot(y, family.n_outputs, X.dtype)
    check_y_columns(family, y.shape)
    y = as_y(family, labels) if family.y_columns else y
    columns = () if family.y_columns else y.shape[1:]
    offset = None if offset is None else as_array("offset", offset, X.dtype)
    check_offset_counts(family, offset)
    y, w = y.reshape(m, -1).astype(X.dtype), _as_weights(weights, m, X.dtype)
    family = family.as_argument(X.dtype)
    if family.couples_rows:  # it sorts them
        y, w = map(replicated, (y, w))
    rows = DeviceRows(
        # Such a loss ignores a shift of X, and this one keeps the digits of a large mean.
        x=X - _heaviest_row(X, w) if family.couples_rows else X,
        y=family.fitted_part(y),
        weights=w,
        offset=as_offset(offset, (m,), columns),
        layout=RowSplit(whole=True) if family.couples_rows else RowSplit.of(X),
    )
    penalty = as_penalty(penalty)
    term = penalty.bind(n, X.dtype, namespace(*jax.tree.leaves(penalty)))
    bands = Grouping.of(penalty.groups, n) if isinstance(penalty, Banded) else None
    problem = Problem(
        rows=rows,
        family=family.for_rows(y, w),
        penalty=jax.tree.map(densified, term),
        bands=None if bands is None else bands.member_of,
        groups=1 if bands is None else len(bands.names),
        intercept=bool(intercept) and not family.couples_rows,
        output_shape=columns,
        weighted=weights is not None,
        standardize=bool(standardize),
    )
    start = np.zeros((n + 1, *columns)) if theta is None else theta
    return problem, as_theta(start.astype(X.dtype), n, columns)
