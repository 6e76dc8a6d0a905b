"""Encode new rows as a model's training rows were encoded, and compute their linear predictor,

    eta = theta[0] + X theta[1:] + offset + log(exposure).

This takes three steps, which every method of `Model` that is given rows goes through:

1. Find the values that come with each row, such as its offset. Each is either an argument of the
   call or a column of a frame (`split_off_roles`, `resolve_offset_and_exposure`).
2. Turn X into a matrix of features, and check it (`encode`).
3. Multiply by theta (`NewRows.linear_predictors`).

The steps run in float64, and in NumPy unless X is on an accelerator that has fast float64. Under
`jit`, `vmap` or `grad` the values cannot be inspected, so the function `linear_predictors`, at the
end of this module, skips the checks and computes eta with JAX.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.data import exposure as exposures
from jaxreg.data import inputs, strata
from jaxreg.data.inputs import Features, PerRow
from jaxreg.data.roles import Role
from jaxreg.design.host_matrix import Stored, densified
from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array, fetched
from jaxreg.linalg.programs import has_fast_float64, on_cpu, on_device_of
from jaxreg.model.context import Context
from jaxreg.notices import warn
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.arguments import as_array, as_offset, leading_axes
from jaxreg.objective.cost import linear_predictor
from jaxreg.tables.frames import column_values, is_frame, without_columns
from jaxreg.tables.schema import Correction, Schema, positional


class NewRows(NamedTuple):
    """Rows as the numbers that a model's coefficients apply to."""

    matrix: Stored | jax.Array  # The features, of shape (rows, n). It may be sparse.
    corrections: list[Correction]  # These give a level not seen in training an average effect.
    axes: tuple[int, ...]  # The leading axes of the X given, which were flattened into rows.
    offset: np.ndarray | None  # Of shape (rows, 1 or outputs). It includes log(exposure).
    exposure: np.ndarray | None = None  # Of shape `axes`.

    def linear_predictors(self, thetas: np.ndarray) -> np.ndarray:
        """Return eta of shape (fits, rows, outputs), for thetas of shape (fits, n + 1, ...)."""
        thetas = thetas.reshape(*thetas.shape[:2], -1)
        with _in_float64_beside(self.matrix):
            eta = predictor(self.matrix, thetas.swapaxes(1, 2))  # (rows, fits, outputs)

        for correction in self.corrections:
            coef = thetas.swapaxes(0, 1)[1:].reshape(self.matrix.shape[1], -1)
            eta = eta + correction.shift(coef).reshape(eta.shape)

        if isinstance(eta, jax.Array):
            eta = fetched(eta)
        eta = np.asarray(eta).swapaxes(0, 1)
        return eta if self.offset is None else eta + self.offset

    def eta(self, context: Context, theta: np.ndarray) -> np.ndarray:
        """Return one model's eta, of shape (rows, outputs). For Cox's, see `Context.centred`."""
        return np.asarray(self.linear_predictors(context.centred(theta[None]))[0])

    def with_ones(self, block: slice) -> np.ndarray:
        """Return a block of the rows as the dense matrix [1, X], without the `corrections`."""
        features = np.asarray(densified(self.matrix[block]), float)
        return np.c_[np.ones(len(features)), features]


@contextmanager
def _in_float64_beside(X: object) -> Iterator[None]:
    """If X is a JAX array, make the enclosed operations run at once, in float64, on its device.

    JAX would otherwise round theta to float32, or trace the operations into an enclosing `jit`.
    """
    if not isinstance(X, jax.Array):
        # Setting JAX's flags takes time, and NumPy does not need them.
        yield
        return
    with jax.enable_x64(True), jax.core.eval_context(), on_device_of(X):
        yield


# Step 1: the values that come with each row.


def split_off_roles(
    context: Context, X: Features, **given: PerRow
) -> tuple[Features, list[PerRow]]:
    """Return X, and the values of each role in `given`, such as `weights` or `offset`.

    With a frame, a role may be given as a column's name. A role that is None is read from the
    column that had that role in the fit, if there was one.
    """
    check_aligned(X=X, **given)
    if not is_frame(X):
        return X, list(given.values())

    role_columns = []
    values: list[PerRow] = []
    for role, value in given.items():
        name = context.roles.name_in(X, cast(Role, role), value, context.schema)
        if name is None:
            values.append(value)
        else:
            values.append(column_values(X, name))
            role_columns.append(name)

    if context.schema is None:
        # A model fitted to an array takes every remaining column for a feature, in order.
        return without_columns(X, role_columns), values
    return X, values


def resolve_offset_and_exposure(
    context: Context, X: Features, offset: PerRow, exposure: PerRow
) -> tuple[Features, PerRow, PerRow]:
    """Return X, the offset and the exposure. New rows must have whichever the fit had."""
    roles = context.roles
    if exposure is not None and not roles.exposure:
        raise ValueError("This model was fitted with no exposure. Leave out exposure=.")
    if offset is not None and exposure is None and roles.offset_replaces_exposure:
        X, [offset] = split_off_roles(context, X, offset=offset)
        return X, offset, None
    if offset is not None and roles.exposure and not roles.offset:
        raise ValueError(
            "This model was fitted with an exposure and no offset. Leave out offset=. To "
            "change the exposure, pass exposure= with the exposure itself, and not its log."
        )

    X, [offset, exposure] = split_off_roles(context, X, offset=offset, exposure=exposure)
    if roles.offset and offset is None:
        raise ValueError("This model was fitted with an offset. Pass offset= for these rows too.")
    if roles.exposure and exposure is None:
        raise ValueError(
            "This model was fitted with an exposure. Pass exposure= for these rows too."
        )
    return X, offset, exposure


def stratum_numbers(
    context: Context, given: PerRow, row_count: int, positions: np.ndarray
) -> np.ndarray | None:
    """Return the stratum number of the rows at `positions`, or None if the model has no strata.

    `given` has a label for each of the `row_count` rows, or one label for them all.
    """
    names = context.roles.stratum_names
    if names is None:
        if given is not None:
            raise ValueError("This model was fitted with no strata. Leave out strata=.")
        return None
    if given is None:
        raise ValueError("This model was fitted with strata. Pass strata= too.")

    if np.isscalar(given):
        given = np.full(row_count, given, object)
    labels = strata.labels_of(given, row_count, positions)
    return strata.stratum_numbers(labels, names, positions)


# Step 2: the matrix of features.


def encode(
    context: Context, X: Features, offset: PerRow, exposure: PerRow, theta: np.ndarray
) -> NewRows:
    """Return checked and encoded rows, for the model with this context and theta."""
    X, offset, exposure = resolve_offset_and_exposure(context, X, offset, exposure)
    if inputs.holds_tracers(X, offset, exposure):
        raise TypeError("Only predict and classify work under jit, vmap or grad.")
    return _encode_resolved(context, X, offset, exposure, output_shape=theta.shape[1:])


def _encode_resolved(
    context: Context, X: Features, offset: PerRow, exposure: PerRow, output_shape: tuple[int, ...]
) -> NewRows:
    """Return the encoded rows, given an offset and an exposure that are values and not names."""
    with _in_float64_beside(X):
        matrix, corrections, axes = _feature_matrix(context, X)

    total_offset: Array | None = None
    if offset is not None:
        offsets = inputs.numbers("offset", offset)
        inputs.refuse_marked("offset", offsets, ~np.isfinite(offsets), "Offsets must be finite.")
        total_offset = offsets

    row_exposures = None if exposure is None else exposures.checked_for_prediction(exposure, axes)
    if row_exposures is not None:
        # An exposure of 0 is allowed. It makes eta minus infinity, and so the mean 0.
        with np.errstate(divide="ignore"):
            total_offset = exposures.add_to_offset(row_exposures, total_offset)

    row_offsets = None
    if total_offset is not None:
        row_offsets = np.asarray(as_offset(total_offset, axes, output_shape))
    return NewRows(
        matrix=matrix,
        corrections=corrections,
        axes=axes,
        offset=row_offsets,
        exposure=row_exposures,
    )


def _feature_matrix(
    context: Context, X: Features
) -> tuple[Stored | jax.Array, list[Correction], tuple[int, ...]]:
    """Return the fields `matrix`, `corrections` and `axes` of `NewRows`."""
    corrections: list[Correction] = []
    if is_frame(X):
        schema = context.schema or positional(X)
        X, corrections = schema.for_new_rows(X, lambda message: warn(message, UserWarning))
    else:
        if context.schema is not None:
            _check_array_can_replace_frame(context.schema, X)
        if isinstance(X, jax.Array) and (on_cpu() or not has_fast_float64()):
            # NumPy compiles nothing, and on a CPU it reads the same memory.
            X = np.asarray(X)

    matrix = inputs.as_features(X)
    feature_count = len(context.sd)
    axes = leading_axes(matrix.shape, feature_count)
    if len(axes) != 1:
        matrix = matrix.reshape(math.prod(axes), feature_count)
    inputs.check_finite(matrix)
    return matrix, corrections, axes


def _check_array_can_replace_frame(schema: Schema, X: Features) -> None:
    """Raise unless a model that was fitted to a frame can read X's columns by position."""
    if not schema.numeric:
        raise ValueError("This model was fitted with text, dates or a formula. Pass a frame.")
    is_series = getattr(X, "ndim", 0) == 1 and hasattr(X, "keys")
    if is_series:
        raise ValueError(
            "X is a Series, but this model was fitted to a frame and matches columns by name. "
            "Pass a frame of one row, as in frame.iloc[[i]]."
        )


# All three steps, for the methods that may be traced.


def linear_predictors(
    context: Context, thetas: np.ndarray, X: Features, offset: PerRow, exposure: PerRow
) -> Array:
    """Return eta for new rows under each of several fits.

    `thetas` has the shape (fits, n + 1, *outputs), and eta (fits, *X's leading axes, *outputs).
    """
    thetas = context.centred(thetas)
    X, offset, exposure = resolve_offset_and_exposure(context, X, offset, exposure)
    if inputs.holds_tracers(X, offset, exposure):
        return _traced_linear_predictors(context, thetas, X, offset, exposure)

    output_shape = thetas.shape[2:]
    rows = _encode_resolved(context, X, offset, exposure, output_shape)
    return rows.linear_predictors(thetas).reshape(len(thetas), *rows.axes, *output_shape)


def _traced_linear_predictors(
    context: Context, thetas: np.ndarray, X: Features, offset: PerRow, exposure: PerRow
) -> jax.Array:
    """Return `linear_predictors` in JAX, with no check that would need the values of X."""
    if exposure is not None:
        row_shape = np.shape(X)[:-1]  # type: ignore[call-overload, arg-type]
        row_exposures = jnp.broadcast_to(as_array("exposure", exposure), row_shape)  # type: ignore[arg-type]
        offsets = None if offset is None else as_array("offset", offset)  # type: ignore[arg-type]
        offset = exposures.add_to_offset(row_exposures, offsets)

    if context.schema is not None or is_frame(X):
        raise TypeError(
            "A model of a frame finds its columns by name, which jit, vmap and grad cannot "
            "follow. Fit it on arrays, or call jaxreg.predict(model.theta, X, "
            "family=model.family) on an array with the columns of model.feature_names."
        )
    eta_of_one_fit = partial(linear_predictor, X=X, family=context.family, offset=offset)  # type: ignore[arg-type]
    return jax.vmap(eta_of_one_fit)(as_array("theta", thetas))
