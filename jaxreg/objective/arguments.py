"""Convert and check single arguments of the pure functions: X, y, weights, offset and theta.

These may be traced, so only their shapes and types can be checked here. A wrong value is found by
`Problem.valid`. Where a function takes a `name`, that is what its errors call the argument.
"""

import math
from typing import TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxreg.linalg.arrays import Array, is_traced, namespace, refuse_jax_sparse
from jaxreg.linalg.meshes import on_explicit_mesh
from jaxreg.objective.families import BaseFamily

A = TypeVar("A", bound=Array)


def as_array(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    """Convert an argument to a real, dense JAX array, or raise a TypeError that names it."""
    refuse_jax_sparse(name, value)
    if isinstance(value, np.ndarray):
        # JAX remembers a NumPy array that a float32 program has captured, and would return the
        # rounded copy. A view is a new object, so JAX converts it afresh.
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

    if dtype is not None:
        array = array.astype(dtype)
    return on_explicit_mesh(array)


def as_scalar(name: str, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    value = as_array(name, value, dtype)
    if value.ndim:
        raise ValueError(
            f"{name} must be one number; got shape {value.shape}. For many, use sweep or jax.vmap."
        )
    return value


def working_dtype(*arrays: Array) -> np.dtype:
    """Return the widest float type among the arrays, and at least float32.

    If none of them holds floats, return JAX's default float type.
    """
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    if not floats:
        return jnp.result_type(float)
    return jnp.result_type(jnp.float32, *floats)


def as_matrix(X: ArrayLike, *others: Array) -> jax.Array:
    """Convert X to a matrix, in the working dtype of X and the other arrays."""
    X = as_array("X", X)
    if X.ndim != 2 or not len(X):
        raise ValueError(
            f"X must have shape (rows, columns) and at least one row; got {X.shape}. "
            "For a single feature pass X[:, None]."
        )
    return X.astype(working_dtype(X, *others))


def leading_axes(shape: tuple[int, ...], n: int) -> tuple[int, ...]:
    """Check that an X to predict has n features on its last axis, and return its other axes."""
    if shape[-1:] != (n,):
        columns = shape[-1] if shape else "no"
        cure = " For a single feature pass X[:, None]." if n == 1 else ""
        raise ValueError(
            f"X has {columns} columns, but the model was fitted to {n}. "
            f"theta holds the intercept too, so X must not hold a column of ones.{cure}"
        )
    return shape[:-1]


def as_multicolumn_y(family: BaseFamily, y: ArrayLike) -> jax.Array:
    """Convert a single target that has several columns, such as Cox's time and event.

    JAX may round float64 to float32, which could tie times that differ. So if y is not a JAX array
    yet, the family may first recode it.
    """
    if not isinstance(y, jax.Array) and not is_traced(y):
        y = family.before_rounding(np.asarray(y, float))
    return as_array("y", y)


def check_y_columns(family: BaseFamily, shape: tuple[int, ...]) -> None:
    """Raise a ValueError if the family needs certain columns in y, and y has another shape."""
    if family.y_columns and shape[1:] != (len(family.y_columns),):
        raise ValueError(
            f"The {family.name} family needs y with the columns {' and '.join(family.y_columns)}; "
            f"got shape {shape}. Stack them, or with a frame pass a list of their names."
        )


def as_weights(weights: ArrayLike | None, m: int, dtype: DTypeLike) -> jax.Array:
    if weights is None:
        return jnp.ones(m, dtype)
    weights = as_array("weights", weights, dtype)
    if weights.shape != (m,):
        raise ValueError(f"weights must have shape ({m},), one for each row; got {weights.shape}.")
    return weights


@overload
def as_offset(offset: A, rows: tuple[int, ...], columns: tuple[int, ...]) -> A: ...
@overload
def as_offset(offset: None, rows: tuple[int, ...], columns: tuple[int, ...]) -> None: ...
def as_offset(offset: A | None, rows: tuple[int, ...], columns: tuple[int, ...]) -> A | None:
    """Check an offset, and reshape it to (m, targets), or to (m, 1) if all the targets share it.

    `rows` is the shape of X without its last axis, and m is the product of those lengths. `columns`
    is (), (targets,) or (classes,).
    """
    if offset is None:
        return None
    full_shape = (*rows, *columns)
    if offset.shape not in (rows, full_shape):
        allowed = f"{rows} or {full_shape}" if columns else rows
        raise ValueError(f"offset must have shape {allowed}; got {offset.shape}.")

    row_count = math.prod(rows)
    column_count = math.prod(offset.shape[len(rows) :])
    return namespace(offset).reshape(offset, (row_count, column_count))


def check_offset_has_effect(family: BaseFamily, offset: Array | None, row_axes: int = 1) -> None:
    """Raise a ValueError for an offset that all classes share, since it would have no effect."""
    if family.n_outputs > 1 and offset is not None and offset.ndim == row_axes:
        raise ValueError(
            "A 1-D offset does nothing in a multinomial model: it raises all classes alike. "
            f"Pass one column for each class, with shape (rows, {family.n_outputs})."
        )


def as_theta(theta: Array, n: int, columns: tuple[int, ...]) -> Array:
    """Check that the user's theta is (n + 1, *columns), and return it as (targets, n + 1)."""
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
