"""Define `Batch`, the checked rows that the workflows read, and the checks that arrays go through.

The type aliases here name what a user may pass. The functions convert such an argument to floats,
or raise an error that names the argument, the row and the cure. `jaxreg.wording` words those errors
for Python or for the command line.
"""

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

# X as given: an array, a frame of any library, a SciPy sparse matrix or a Stream.
Features: TypeAlias = object
# y as given: numbers or labels, the name of a frame's column, or None if X is a Stream.
Targets: TypeAlias = ArrayLike | str | None
# A value for each row, or the name of the frame's column that holds them.
PerRow: TypeAlias = ArrayLike | str | None

# X as numbers: a NumPy array, a SciPy CSR matrix, or a JAX array that stays on its device.
Matrix: TypeAlias = np.ndarray | csr_array | jax.Array
# Each row's number in the input, for messages. None means that the rows are 0, 1, 2 and so on.
Positions: TypeAlias = np.ndarray | range | None

# Only this many entries of a list are searched for JAX tracers, since the list may be very long.
# The number is a tuning choice.
_ENTRIES_SEARCHED_FOR_TRACERS = 1024

# An array of up to this size (128 MB) is assumed to fit in memory, which saves asking the system.
_ALWAYS_FITS_BYTES = 2**27

_FINITE_RULE = (
    "Values must be finite, so replace it or drop the row. Missing values are filled in for you "
    "only in a data frame."
)


class Batch(NamedTuple):
    """Some rows as checked numbers.

    The rows that the user gave a weight of 0 are gone. A fold or a bootstrap draw may set further
    weights to 0, and those rows stay.
    """

    X: Matrix  # (rows, features), with no column of ones.
    y: np.ndarray  # (rows, targets or classes).
    weights: np.ndarray  # (rows,).
    offset: np.ndarray | None  # (rows, 1), or with a column for each target or class.
    position: np.ndarray  # Each row's number in X as given.
    gaps: csr_array | None = None  # Shaped like X, with a 1 where a missing value was filled in.

    def pick(self, rows: np.ndarray | slice) -> "Batch":
        """Return the rows that a slice, a mask or an array of indices selects."""
        parts = [None if part is None else _take_rows(part, rows) for part in self]
        return Batch._make(parts)

    def scaled_by(self, factors: np.ndarray) -> "Batch":
        """Return these rows with each weight multiplied by its factor, which may be 0."""
        weights = (self.weights * factors).astype(self.weights.dtype)
        return self._replace(weights=weights)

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


def _take_rows(values: Matrix, rows: np.ndarray | slice) -> Matrix:
    if not (isinstance(values, jax.Array) and isinstance(rows, np.ndarray)):
        return values[rows]
    indices = np.flatnonzero(rows) if rows.dtype == bool else rows
    return _device_rows(values, indices)


@kernel()
def _device_rows(X: jax.Array, rows: np.ndarray) -> jax.Array:
    """Return X[rows] by one compiled program. Outside `jit`, indexing would compile several."""
    return X[rows]


def is_sparse(X: object) -> TypeGuard[csr_array]:
    """Return whether X is a SciPy sparse matrix or array, in any format."""
    return hasattr(X, "tocsr")


# Refusing bad values.


def holds_tracers(*values: object) -> bool:
    """Return whether any of the values is being traced by `jit`, `vmap` or `grad`."""
    shortened = [
        value[:_ENTRIES_SEARCHED_FOR_TRACERS] if isinstance(value, list | tuple) else value
        for value in values
    ]
    # JAX sorts a dict's keys to flatten it, which fails for column names of mixed types.
    without_dicts = jax.tree.map(
        lambda leaf: None if isinstance(leaf, dict) else leaf,
        shortened,
        is_leaf=lambda node: isinstance(node, dict),
    )
    return is_traced(without_dicts)


def refuse_tracers(*values: object) -> None:
    if holds_tracers(*values):
        raise TypeError(
            "fit, fit_path, fit_cv and check_gradient need concrete values. "
            "Under jit, vmap or grad, use jaxreg.solve or jaxreg.sweep."
        )


def refuse_marked(
    name: str, values: Matrix, bad: np.ndarray, rule: str, position: Positions = None
) -> None:
    """Raise a ValueError for the first of the values that the mask `bad` marks, if there is one.

    The message reads "weights holds -1.0 at row 7.", followed by the sentence `rule`.
    """
    if not bad.any():
        return
    index = np.unravel_index(int(bad.argmax()), bad.shape)

    place = ""
    if bad.ndim > 0:
        row = index[0] if position is None else position[index[0]]
        place = f" at {wording.row(int(row))}"
    if bad.ndim > 1 and (name == "X" or bad.shape[1] > 1):
        place += f", column {index[1]}"
    raise ValueError(f"{wording.argument(name)} holds {printable(values[index])}{place}. {rule}")


def printable(value: object) -> object:
    """Return a value as a message shows it, with "NaN" for any kind of NaN."""
    try:
        return "NaN" if value != value else value
    except TypeError:  # A comparison with pandas.NA is neither true nor false.
        return value


def check_finite(X: Matrix, position: Positions = None) -> None:
    """Refuse a NaN or an infinity in X, and name its row and column."""
    if isinstance(X, jax.Array):
        # A sum finds a bad value without making a mask as large as X on the device.
        if not np.isfinite(X.sum()):
            check_finite(np.asarray(X), position)
    elif is_sparse(X):
        _check_sparse_finite(X, position)
    else:
        refuse_marked("X", X, ~np.isfinite(X), _FINITE_RULE, position)


def _check_sparse_finite(X: csr_array, position: Positions) -> None:
    """Search only the stored entries, and find a bad one's row from the CSR row pointers."""
    bad_entries = np.flatnonzero(~np.isfinite(X.data))
    if not len(bad_entries):
        return
    entry = bad_entries[0]
    row = np.searchsorted(X.indptr, entry, "right") - 1
    if position is not None:
        row = position[row]
    raise ValueError(
        f"X holds {printable(X.data[entry])} at {wording.row(row)}, column {X.indices[entry]}. "
        f"{_FINITE_RULE}"
    )


# Converting arguments to floats.


def numbers(name: str, value: object, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return the argument called `name` as floats, and copy it only if that is needed.

    Masked entries become NaN. Only "X" may be sparse, and it is then returned in CSR format.
    """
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
        _refuse_false_numbers(value, array)
        return array.astype(dtype, copy=False)
    except (TypeError, ValueError) as error:
        message = f"{wording.argument(name)} must hold numbers ({error})."
        raise ValueError(message + _conversion_hint(name, value)) from error


def _refuse_false_numbers(value: object, array: np.ndarray) -> None:
    """Refuse values that are not numbers, but that NumPy would convert to floats all the same."""
    is_date_or_duration = array.dtype.kind in "mM"
    if is_date_or_duration or value is None:
        raise TypeError("got no numbers")

    # Python allows underscores between digits, so it would read the age band "18_24" as 1824.
    if array.dtype.kind in "OU":
        for entry in array.flat:
            if isinstance(entry, str) and "_" in entry:
                raise ValueError(f"{str(entry)!r} is a code")


def _conversion_hint(name: str, value: object) -> str:
    """Return a sentence with the likely cure for an argument that is not numeric, or else ""."""
    if isinstance(value, str):
        return " To pass a column's name, X must be a data frame."
    if name == "X":
        return " Pass a data frame to have text and dates encoded."
    if name == "y":
        binomial = wording.option("family", "binomial")
        multinomial = wording.option("family", "multinomial")
        return f" For labels, pass {binomial} or {multinomial}."
    return ""


def as_features(X: Features) -> Matrix:
    """Return X in float64, with any shape. A JAX array keeps its dtype and its device."""
    if isinstance(X, jax.Array) and not np.iscomplexobj(X):
        return X
    return numbers("X", X)


def as_matrix(X: Features) -> Matrix:
    """Return X as `as_features` does, after checking that it has two axes."""
    X = as_features(X)
    if X.ndim != 2:
        raise ValueError(
            f"X must have shape (rows, columns); got {X.shape}. "
            "Reshape your data: X[:, None] is one feature, and X[None] is one row."
        )
    return X


def as_weights(weights: object, m: int, start: int = 0) -> np.ndarray:
    """Return checked weights for m rows, or ones for None. Messages count rows from `start`."""
    if weights is None:
        return np.ones(m)
    weights = numbers("weights", weights)
    if weights.shape != (m,):
        raise ValueError(f"weights must have shape ({m},), one for each row; got {weights.shape}.")

    is_valid = (weights >= 0) & (weights < np.inf)
    position = range(start, start + m)
    refuse_marked("weights", weights, ~is_valid, "Weights must be finite and 0 or more.", position)
    return weights


def as_lams(name: str, lams: object, ndim: int | None = None) -> np.ndarray:
    """Return checked lams. `ndim` is 0 for one lam, 1 for a grid, or None to allow any shape."""
    lams = numbers(name, lams)
    if ndim is not None and (lams.ndim != ndim or not lams.size):
        wanted = "one number" if ndim == 0 else "a non-empty 1-D array"
        raise ValueError(f"{name} must be {wanted}. Got shape {lams.shape}.")

    is_valid = (lams >= 0) & (lams < np.inf)
    refuse_marked(name, lams, ~is_valid, "lam must be finite and 0 or more.")
    return lams


# Checking the host's memory.


def host_memory() -> float:
    """Return the bytes that this process may use, or infinity if the system does not say."""
    physical = np.inf
    if os.name == "posix":
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    # A container may have a lower limit. The file holds "max" if it has none.
    limit_file = pathlib.Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical


def check_room(shape: tuple[int, ...], itemsize: int, copies: int = 2, way_out: str = "") -> None:
    """Refuse a job that needs more copies of a dense array than the host's memory can hold.

    `way_out` is the sentence that tells the user what to do. The default is meant for a large X.
    """
    array_bytes = itemsize * math.prod(shape)
    if array_bytes <= _ALWAYS_FITS_BYTES:
        return
    needed = copies * array_bytes
    available = host_memory()
    if needed <= available:
        return

    sides = " x ".join(f"{side:,}" for side in shape)
    way_out = way_out or wording.either(
        "Pass X as a Stream, a numpy.memmap or a SciPy sparse matrix, or spread it with mesh=.",
        "Pass --stream.",
    )
    raise ValueError(
        f"A dense {sides} array takes {array_bytes / 1e9:,.1f} GB, and this job needs "
        f"{needed / 1e9:,.1f} GB of memory, but there are {available / 1e9:,.1f} GB. {way_out}"
    )
