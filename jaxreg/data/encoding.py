"""Convert rows as the user gave them (`Raw`) into rows of numbers (`Batch`).

That takes two steps, because no row can be encoded until the categories and classes of all the rows
are known. `learn_encoding` reads the rows once to find those, and returns an `Encoding`. Then
`Encoding.batch` converts each `Raw`. `sources.py` calls both. For a stream of arrays whose y has
no classes, it shows `learn_encoding` only the first batch.

The work on a frame's columns is done in `tables/`. There, a `Survey` gathers statistics of the
columns, and gives a `Schema`, which says how each column becomes features.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh
from scipy.sparse import csr_array

from jaxreg.data import by_name, cluster, inputs, targets
from jaxreg.data.inputs import Batch, Features, Matrix, PerRow
from jaxreg.design.host_matrix import densified
from jaxreg.linalg.arrays import refuse_jax_sparse
from jaxreg.linalg.programs import has_room
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.arguments import as_offset, check_offset_has_effect, check_y_columns
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.tables.frames import Frame, is_frame
from jaxreg.tables.schema import Schema, feature_names
from jaxreg.tables.survey import Survey
from jaxreg.tables.suspects import TARGET, has_total

T = TypeVar("T", bound=Matrix | None)

# Turns the schema of a frame's columns into the one that the model uses, as a formula does.
Adapt: TypeAlias = Callable[[Schema], Schema]

# Only the first columns of an array are searched for a row of totals, to bound the cost on a wide
# X. The number is a tuning choice.
_COLUMNS_SEARCHED_FOR_TOTALS = 20

# float32 is refused for a column if rounding to it moves a value by more than this fraction of the
# column's standard deviation. Only a sample of roughly `_FLOAT32_SAMPLE_ROWS` rows is tested, which
# keeps the test cheap. Both values are tuning choices.
_MAX_FLOAT32_ERROR = 1e-3
_FLOAT32_SAMPLE_ROWS = 64


class Raw(NamedTuple):
    """One batch of rows as it was given, with its shapes checked.

    X may still be a frame, y may still hold labels, and the rows of weight 0 are still present.
    """

    X: Matrix | Frame
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None
    position: np.ndarray  # Each row's number in the whole input.
    target_names: Sequence[str]  # The names of y's columns, if it has any.

    @classmethod
    def of(
        cls,
        start: int,
        X: Features,
        y: PerRow,
        weights: PerRow = None,
        offset: PerRow = None,
        target_names: Sequence[str] = (),
    ) -> "Raw":
        """Check one batch of arguments, whose first row is row `start` of the whole input."""
        check_aligned(X=X, y=y, weights=weights, offset=offset)
        X, (y, weights, offset) = by_name.split_off(X, y, weights, offset)
        if not is_frame(X):
            X = _checked_matrix(X)
        elif start == 0:  # A stream's later batches have the same columns.
            by_name.check_target_is_no_feature(X, y)

        rows = X.shape[0]
        raw = cls(
            X=X,
            y=targets.as_target(y, rows),
            weights=inputs.as_weights(weights, rows, start),
            offset=None if offset is None else inputs.numbers("offset", offset),
            position=np.arange(start, start + rows),
            target_names=target_names,
        )
        targets.check_target_present(raw.used(raw.y), raw.used(raw.position), target_names)
        return raw

    def numeric_features(self, schema: Schema | None) -> tuple[Matrix, csr_array | None]:
        """Return X as numbers, and a matrix with a 1 wherever a missing value was filled in."""
        if schema is None or not is_frame(self.X):
            return inputs.as_matrix(self.X), None
        return schema.encode(self.X, self.weights > 0)

    def used(self, values: T) -> T:
        """Return the rows of `values` that have positive weight, with no copy if all do."""
        if values is None or self.weights.all():
            return values
        return cast(T, values[self.weights > 0])


def _checked_matrix(X: Features) -> Matrix:
    """Return an X that is not a frame as a matrix. Refuse one too large for the host's memory."""
    refuse_jax_sparse("X", X)
    if hasattr(X, "shape") and not inputs.is_sparse(X) and not isinstance(X, jax.Array):
        inputs.check_room(X.shape, itemsize=8)
    return inputs.as_matrix(X)


@dataclass(frozen=True)
class Encoding:
    """What was learned from all the rows, so that every batch becomes numbers in the same way."""

    family: BaseFamily
    classes: np.ndarray | None  # The sorted labels of y, for a classifier.
    schema: Schema | None  # How a frame's columns become features. An array has none.
    features: int  # The number of features, n.
    # The shape of theta after its first axis: () for a single target, else (targets or classes,).
    columns: tuple[int, ...]
    offset: bool  # Whether the rows have an offset.
    dtype: np.dtype

    @cached_property
    def names(self) -> list[str]:
        """The name of each feature."""
        return feature_names(self.schema, self.features)

    @property
    def targets(self) -> int:
        """The number of targets. All the classes of a multinomial are one target."""
        if not self.columns:
            return 1
        return self.columns[0] // self.family.n_outputs

    def batch(self, raw: Raw) -> Batch:
        """Return the rows of positive weight as checked numbers."""
        X, gaps = raw.numeric_features(self.schema)
        self._check_matches_first_batch(raw, X.shape[1])
        offset = as_offset(raw.offset, (len(raw.y),), self.columns)

        # Dropping rows copies X. If its device has no room for the copy, X moves to the host.
        if isinstance(X, jax.Array) and not raw.weights.all() and not _has_room_for_copy(X):
            X = np.asarray(X, self.dtype)
        X = raw.used(X)
        offset = raw.used(offset)
        gaps = raw.used(gaps)
        weights = raw.used(raw.weights)
        position = raw.used(raw.position)

        y = targets.encode(raw.used(raw.y), self.family, self.classes, position, raw.target_names)
        if offset is not None:
            rule = "Offsets must be finite."
            inputs.refuse_marked("offset", offset, ~np.isfinite(offset), rule, position)

        if self.dtype != np.float64:
            X = _as_float32("X", X)
            y = _as_float32("y", y)
            offset = _as_float32("offset", offset)
        weights = weights.astype(self.dtype, copy=False)
        return Batch(X, y, weights, offset, position, gaps)

    def _check_matches_first_batch(self, raw: Raw, features: int) -> None:
        """Refuse a batch of a stream whose shapes differ from those of its first batch."""
        actual = (features, _theta_columns(self.family, raw.y), raw.offset is not None)
        expected = (self.features, self.columns, self.offset)
        if actual != expected:
            raise ValueError(
                f"The batch at row {raw.position[0]} has (columns, targets, offset) = {actual}, "
                f"but the first had {expected}. All the batches must be alike."
            )


def _theta_columns(family: BaseFamily, y: np.ndarray) -> tuple[int, ...]:
    """Return the shape that theta has after its first axis, for y as it was given."""
    if family.n_outputs > 1:
        return (family.n_outputs,)
    if family.y_columns:  # Several columns, such as a time and an event, make up one target.
        return ()
    return y.shape[1:]


def _has_room_for_copy(X: jax.Array) -> bool:
    return has_room(2 * X.nbytes / len(X.devices()))


def _as_float32(name: str, values: T) -> T:
    """Return the values in float32, or raise if that would round away a column's variation."""
    if values is None or not values.shape[0] or values.dtype == np.float32:
        return values
    _check_survives_float32(name, values)
    if isinstance(values, jax.Array):  # A device array is cast as its blocks are read.
        return values
    return cast(T, values.astype(np.float32))


def _check_survives_float32(name: str, values: Matrix) -> None:
    """Refuse a column, such as one of Unix times, whose spread is tiny compared with its mean."""
    stride = max(values.shape[0] // _FLOAT32_SAMPLE_ROWS, 1)
    sample = np.asarray(densified(values[::stride]), float)

    rounding_error = abs(sample - sample.astype(np.float32)).max(0)
    varies = sample.max(0) > sample.min(0)
    is_damaged = varies & (rounding_error > _MAX_FLOAT32_ERROR * sample.std(0))
    if is_damaged.any():
        raise ValueError(
            f"float32 cannot hold column {is_damaged.argmax()} of {name}: its values are so large "
            "compared with their spread that rounding would blur them. Subtract its mean, or "
            "leave dtype at float64."
        )


def learn_encoding(
    raws: Iterable[Raw], family: str | BaseFamily, dtype: np.dtype, mesh: Mesh | None, adapt: Adapt
) -> Encoding:
    """Read the batches once, and return their encoding. Every process gets the same one."""
    first, survey, labels = cluster.together(mesh, lambda: _survey_rows(raws, family))
    gathered = cluster.gather(mesh, (survey, labels, first.weights.sum()))
    surveys, label_sets, weight_totals = zip(*gathered, strict=True)
    if not sum(weight_totals):
        cause = "All weights are zero" if len(first.weights) else "X has 0 sample(s)"
        raise ValueError(f"{cause}, so there is nothing to fit. Pass rows with positive weight.")

    survey = Survey.merged(surveys)
    schema = adapt(survey.schema()) if is_frame(first.X) else None
    survey.refuse_suspects(schema)

    classes = None
    if targets.has_classes(family):
        labels = targets.distinct_labels(list(label_sets))
        family, classes = targets.choose_classes(family, labels, first.y.shape[1:])
    family = as_family(family)
    check_offset_has_effect(family, first.offset)
    check_y_columns(family, first.y.shape)

    return Encoding(
        family=family,
        classes=classes,
        schema=schema,
        features=first.X.shape[1] if schema is None else len(schema.names),
        columns=_theta_columns(family, first.y),
        offset=first.offset is not None,
        dtype=dtype,
    )


def _survey_rows(raws: Iterable[Raw], family: str | BaseFamily) -> tuple[Raw, Survey, np.ndarray]:
    """Return this process's first batch, the survey of its rows, and its distinct class labels."""
    first = None
    survey = Survey()
    labels = np.array([])
    for raw in raws:
        if first is None:
            first = raw
        if is_frame(raw.X):
            survey.add(raw.X, raw.weights)
        _look_for_totals(survey, raw)
        if targets.has_classes(family):
            labels = targets.distinct_labels([labels, raw.used(raw.y)])

    assert first is not None
    return first, survey, labels


def _look_for_totals(survey: Survey, raw: Raw) -> None:
    """Show the survey the numbers that it needs to detect a spreadsheet's row of totals."""
    is_one_numeric_target = raw.y.ndim == 1 and raw.y.dtype.kind in "iuf"
    if not is_one_numeric_target:
        return
    y = raw.used(raw.y).astype(float)
    survey.suspects.add_numbers(TARGET, y)

    # The survey has seen a frame's columns already. An array's are read only if y has a total.
    if isinstance(raw.X, np.ndarray) and len(y) and has_total(y):
        leading_columns = raw.used(raw.X[:, :_COLUMNS_SEARCHED_FOR_TOTALS])
        for index, column in enumerate(leading_columns.T):
            survey.suspects.add_numbers(f"x{index}", column)
