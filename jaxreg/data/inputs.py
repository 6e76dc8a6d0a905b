"""Checks on arrays, with errors that name the argument, the place and the cure."""

import math
import os
import pathlib
from typing import NamedTuple, TypeAlias, TypeGuard

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse import csr_array

from jaxreg import wording
from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import is_traced, refuse_jax_sparse
from jaxreg.linalg.programs import kernel

# An array, a frame of any library, a SciPy sparse matrix or a Stream. It is told apart when read.
Features: TypeAlias = object
# Numbers or labels, the name of a frame's column, or None beside a Stream.
Targets: TypeAlias = ArrayLike | str | None
# A value for each row, or the name of the frame's column that holds them.
PerRow: TypeAlias = ArrayLike | str | None

# A NumPy array, SciPy CSR, or a jax.Array that stays on its device.
Matrix: TypeAlias = np.ndarray | csr_array | jax.Array
Positions: TypeAlias = np.ndarray | range | None  # each row's number in the input

_GLANCE = 1024
_WAY_OUT = "Pass X as a Stream, a numpy.memmap or a SciPy sparse matrix, or spread it with mesh=."


@kernel()
def _device_rows(X: jax.Array, rows: np.ndarray) -> jax.Array:
    """Outside `jit`, this indexing would compile seven programs."""
    return X[rows]


def _picked(part: Matrix, rows: np.ndarray | slice) -> Matrix:
    if isinstance(part, jax.Array) and isinstance(rows, np.ndarray):
        return _device_rows(part, np.flatnonzero(rows) if rows.dtype == bool else rows)
    return part[rows]


class Batch(NamedTuple):
    """Checked rows. Those of weight 0 in the input are gone."""

    X: Matrix
    y: np.ndarray  # (m, targets or classes)
    weights: np.ndarray
    offset: np.ndarray | None
    position: np.ndarray  # each row's number in the input
    gaps: csr_array | None = None  # a 1 where a missing number was filled

    def pick(self, rows: np.ndarray | slice) -> "Batch":
        return Batch(*(None if part is None else _picked(part, rows) for part in self))  # type: ignore[arg-type]

    def scaled_by(self, factors: np.ndarray) -> "Batch":
        """Return these rows with each weight multiplied by its factor, which may be 0."""
        return self._replace(weights=(self.weights * factors).astype(self.weights.dtype))

    def eta(self, theta: np.ndarray) -> np.ndarray:
        """Return the linear predictor with its offset, on the host.

        theta has the shape (..., targets or classes, n + 1), and the result has the shape
        (rows, ..., targets or classes).
        """
        eta = np.asarray(predictor(self.X, theta))
        if self.offset is None:
            return eta
        fit_axes = tuple(range(1, eta.ndim - 1))
        return eta + np.expand_dims(self.offset, fit_axes)


def is_sparse(X: object) -> TypeGuard[csr_array]:
    return hasattr(X, "tocsr")


def _is_dict(value: object) -> bool:
    """JAX sorts the keys of one, and names of columns need not have an order."""
    return isinstance(value, dict)


def holds_tracers(*values: object) -> bool:
    """A list is judged by its first entries, since it may be very long."""
    given = [value[:_GLANCE] if isinstance(value, list | tuple) else value for value in values]
    return is_traced(jax.tree.map(lambda a: None if _is_dict(a) else a, given, is_leaf=_is_dict))


def refuse_tracers(*values: object) -> None:
    if holds_tracers(*values):
        raise TypeError(
            "fit, fit_path, fit_cv and check_gradient need concrete values. "
            "Under jit, vmap or grad, use jaxreg.solve or jaxreg.sweep."
        )


def _is_code(value: object) -> bool:
    """Python would read "18_24" as 1824."""
    return isinstance(value, str) and "_" in value


def numbers(name: str, value: object, dtype: DTypeLike = np.float64) -> np.ndarray:
    """`value` as floats, copied only if it must be."""
    refuse_jax_sparse(name, value)
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(dtype), np.nan)
    try:
        array = value.tocsr() if name == "X" and is_sparse(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give every row the same length.") from error
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold real numbers.")
    try:
        if array.dtype.kind in "mM" or value is None:
            raise TypeError("got no numbers")
        if array.dtype.kind in "OU" and (code := next(filter(_is_code, array.flat), None)):
            raise ValueError(f"{str(code)!r} is a code")
        return array.astype(dtype, copy=False)
    except (TypeError, ValueError) as error:
        cure = {
            "X": " Pass a data frame to have text and dates encoded.",
            "y": f" For labels, pass {wording.option('family', 'binomial')} or "
            f"{wording.option('family', 'multinomial')}.",
        }
        hint = (
            " A column's name needs X to be a data frame."
            if isinstance(value, str)
            else cure.get(name)
        )
        raise ValueError(
            f"{wording.argument(name)} must hold numbers ({error}).{hint or ''}"
        ) from error


def complain(
    name: str, values: Matrix, bad: np.ndarray, rule: str, position: Positions = None
) -> None:
    """Raise for the first True in `bad`."""
    if not bad.any():
        return
    index = np.unravel_index(int(bad.argmax()), bad.shape)
    place = ""
    if index:
        place = f" at {wording.row(int(index[0] if position is None else position[index[0]]))}"
        place += (
            f", column {index[1]}" if len(index) > 1 and (name == "X" or bad.shape[1] > 1) else ""
        )
    value = "NaN" if values[index] != values[index] else values[index]
    raise ValueError(f"{wording.argument(name)} holds {value}{place}. {rule}")


def check_finite(X: Matrix, position: Positions = None) -> None:
    rule = "Values must be finite: fill or drop it. Gaps in a data frame are filled for you."
    if isinstance(X, jax.Array):  # a sum makes no array of X's size on the card
        return None if np.isfinite(X.sum()) else check_finite(np.asarray(X), position)
    if not is_sparse(X):
        return complain("X", X, ~np.isfinite(X), rule, position)
    for at in np.flatnonzero(~np.isfinite(X.data))[:1]:
        row = np.searchsorted(X.indptr, at, "right") - 1
        row, value = row if position is None else position[row], X.data[at]
        value = "NaN" if np.isnan(value) else value
        raise ValueError(f"X holds {value} at {wording.row(row)}, column {X.indices[at]}. {rule}")


def as_features(X: Features) -> Matrix:
    """In float64, but a device array is left as it is."""
    return X if isinstance(X, jax.Array) and not np.iscomplexobj(X) else numbers("X", X)


def as_matrix(X: Features) -> Matrix:
    X = as_features(X)
    if X.ndim != 2:
        raise ValueError(
            f"X must have shape (rows, columns); got {X.shape}. "
            "Reshape your data: X[:, None] is one feature, and X[None] is one row."
        )
    return X


def as_weights(weights: object, m: int, start: int = 0) -> np.ndarray:
    if weights is None:
        return np.ones(m)
    weights = numbers("weights", weights)
    if weights.shape != (m,):
        raise ValueError(f"weights must have shape ({m},), one for each row; got {weights.shape}.")
    bad = ~((weights >= 0) & (weights < np.inf))
    complain(
        "weights", weights, bad, "Weights must be finite and 0 or more.", range(start, start + m)
    )
    return weights


def as_lams(name: str, lams: object, ndim: int | None = None) -> np.ndarray:
    """With no `ndim`, the caller checks the shape."""
    lams = numbers(name, lams)
    if ndim is not None and (lams.ndim != ndim or not lams.size):
        wanted = "one number" if ndim == 0 else "a non-empty 1-D array"
        raise ValueError(f"{name} must be {wanted}. Got shape {lams.shape}.")
    complain(name, lams, ~((lams >= 0) & (lams < np.inf)), "lam must be finite and 0 or more.")
    return lams


def host_memory() -> float:
    """Bytes that this process may use, or infinity where the system does not say."""
    total = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else np.inf
    )
    limit = pathlib.Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text)) if text.isdigit() else total


def check_room(shape: tuple[int, ...], itemsize: int, copies: int = 2, way_out: str = "") -> None:
    size = itemsize * math.prod(shape)
    if size > 2**27 and copies * size > (free := host_memory()):
        sides = " x ".join(f"{side:,}" for side in shape)
        raise ValueError(
            f"A dense {sides} array takes {size / 1e9:,.1f} GB, and this job needs "
            f"{copies * size / 1e9:,.1f} GB of memory, but there are {free / 1e9:,.1f} GB. "
            + (way_out or wording.either(_WAY_OUT, "Pass --stream."))
        )
