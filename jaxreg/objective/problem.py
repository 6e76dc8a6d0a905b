"""The arguments that all pure functions share, with their shapes checked."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.matrix import Dense
from jaxreg.objective.numerics import Array, is_traced, note_shape
from jaxreg.objective.penalties import Penalty, Terms, as_penalty
from jaxreg.objective.rows import Layout, Rows


class Problem(NamedTuple):
    rows: Rows
    family: BaseFamily
    terms: Terms  # for the n slopes

    def valid(self) -> Array:
        """Whether the weights, targets, offsets and penalty hold allowed values."""
        _, y, weights, offset, _ = self.rows
        ok = self.family.allows(y) & (True if offset is None else jnp.isfinite(offset))
        ok = (ok.all(1) | (weights == 0)) & (weights >= 0) & (weights < np.inf)
        return ok.all() & (weights.max() > 0) & self.terms.valid()


def as_array(name: str, value: Any, dtype: Any = None) -> Array:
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
    return array if dtype is None else array.astype(dtype)


def as_matrix(X: Any, *others: Array) -> Array:
    """X in the widest float type among the arrays, and float32 at least."""
    X = as_array("X", X)
    if X.ndim != 2 or not len(X):
        raise ValueError(
            f"X must have shape (rows, columns) and at least one row; got {X.shape}. "
            "For a single feature pass X[:, None]."
        )
    floats = [a.dtype for a in (X, *others) if jnp.issubdtype(a.dtype, jnp.floating)]
    return X.astype(jnp.result_type(jnp.float32, *floats) if floats else float)


def as_scalar(name: str, value: Any, dtype: Any) -> Array:
    value = as_array(name, value, dtype)
    if value.ndim:
        raise ValueError(
            f"{name} must be one number; got shape {value.shape}. For many, use sweep or jax.vmap."
        )
    return value


def as_offset(offset: Array | None, m: int, columns: tuple[int, ...]) -> Array | None:
    """(m, 1) for an offset that all targets share, or (m, targets)."""
    if offset is not None and offset.shape not in ((m,), (m, *columns)):
        wanted = f"{(m,)} or {(m, *columns)}" if columns else (m,)
        raise ValueError(f"offset must have shape {wanted}; got {offset.shape}.")
    return None if offset is None else offset.reshape(m, -1 if m else 1)


def as_theta(theta: Array, n: int, columns: tuple[int, ...]) -> Array:
    """The user's (n + 1, ...) as the (targets, n + 1) used inside."""
    if theta.shape != (n + 1, *columns):
        raise ValueError(
            f"theta must have shape {(n + 1, *columns)}: the intercept, then one row for each of "
            f"X's {n} columns; got {theta.shape}. X must not hold a column of ones."
        )
    return theta.reshape(n + 1, -1).T


def outward(theta: Array, columns: tuple[int, ...]) -> Array:
    """(..., targets, n + 1) as the user's (..., n + 1) or (..., n + 1, targets)."""
    return theta.swapaxes(-1, -2) if columns else theta[..., 0, :]


def pose(
    X: Any,
    y: Any,
    family: str | BaseFamily,
    penalty: str | Penalty,
    weights: Any,
    offset: Any,
    theta: Any = None,
) -> tuple[Problem, tuple[int, ...], Array]:
    """The problem, the trailing shape of theta, and theta as it is used inside."""
    labels, y = y, as_array("y", y)
    theta = None if theta is None else as_array("theta", theta)
    X = as_matrix(X, y, *([] if theta is None else [theta]))
    m, n = X.shape
    if y.ndim not in (1, 2) or len(y) != m or not y.size:
        raise ValueError(f"y must have shape ({m},) or ({m}, targets) to match X; got {y.shape}.")
    classes = None
    if family == "multinomial":
        if y.ndim == 2 or (theta is not None and theta.ndim == 2):
            classes = (y if y.ndim == 2 else theta).shape[1]
        elif not is_traced(labels):
            classes = int(np.nanmax(np.asarray(labels))) + 1
    family = as_family(family, classes)
    if family.width > 1 and y.ndim == 1:
        y = y[:, None] == jnp.arange(family.width)
    if family.width > 1 and y.shape[1] != family.width:
        raise ValueError(f"y must hold class numbers, or have {family.width} one-hot columns.")
    columns = y.shape[1:]
    weights = jnp.ones(m, X.dtype) if weights is None else as_array("weights", weights, X.dtype)
    if weights.shape != (m,):
        raise ValueError(f"weights must have shape ({m},), one for each row; got {weights.shape}.")
    offset = as_offset(None if offset is None else as_array("offset", offset, X.dtype), m, columns)
    rows = Rows(Dense(X), y.reshape(m, -1).astype(X.dtype), weights, offset, Layout.of(X))
    note_shape((X.shape, columns))
    theta = None if theta is None else as_theta(theta.astype(X.dtype), n, columns)
    return Problem(rows, family, as_penalty(penalty).terms(n, X.dtype)), columns, theta
