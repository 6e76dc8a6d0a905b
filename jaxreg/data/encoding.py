"""How the rows that a user gives become checked numbers, and what is learned to do so."""

from collections.abc import Callable, Iterable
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
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.problem import as_offset, check_offset_counts, check_y_columns
from jaxreg.tables.frames import Frame, is_frame
from jaxreg.tables.schema import Schema, feature_names
from jaxreg.tables.survey import Survey
from jaxreg.tables.suspects import TARGET, has_total

T = TypeVar("T", bound=Matrix | None)

_COLUMNS_SUMMED = 20

# Turns the schema that was learned into the one that is used.
Adapt: TypeAlias = Callable[[Schema], Schema]


class Raw(NamedTuple):
    """One batch as it was given, with its shapes checked."""

    X: Matrix | Frame
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None
    position: np.ndarray

    @classmethod
    def of(
        cls, start: int, X: Features, y: PerRow, weights: PerRow = None, offset: PerRow = None
    ) -> "Raw":
        check_aligned(X=X, y=y, weights=weights, offset=offset)
        X, (y, weights, offset) = by_name.split_off(X, y, weights, offset)
        if is_frame(X):
            if not start:
                by_name.check_target_is_no_feature(X, y)
        else:
            refuse_jax_sparse("X", X)
            if hasattr(X, "shape") and not (inputs.is_sparse(X) or isinstance(X, jax.Array)):
                inputs.check_room(X.shape, 8)
            X = inputs.as_matrix(X)
        m = X.shape[0]
        y, weights = targets.as_target(y, m), inputs.as_weights(weights, m, start)
        offset = None if offset is None else inputs.numbers("offset", offset)
        raw = cls(X, y, weights, offset, np.arange(start, start + m))
        targets.check_present(raw.used(y), raw.used(raw.position))
        return raw

    def numbers(self, schema: Schema | None) -> tuple[Matrix, csr_array | None]:
        """X, and the marks of its filled gaps."""
        if schema is None or not is_frame(self.X):
            return inputs.as_matrix(self.X), None
        return schema.encode(self.X, self.weights > 0)

    def used(self, part: T) -> T:
        return part if part is None or self.weights.all() else cast(T, part[self.weights > 0])


@dataclass(frozen=True)
class Encoding:
    """How given rows become numbers."""

    family: BaseFamily
    classes: np.ndarray | None
    schema: Schema | None
    features: int
    columns: tuple[int, ...]  # theta's trailing shape
    offset: bool
    dtype: np.dtype

    @cached_property
    def names(self) -> list[str]:
        return feature_names(self.schema, self.features)

    @property
    def targets(self) -> int:
        return self.columns[0] // self.family.n_outputs if self.columns else 1

    def batch(self, raw: Raw) -> Batch:
        X, gaps = raw.numbers(self.schema)
        own = self.family.n_outputs > 1 or self.family.y_columns
        columns = self.columns if own else raw.y.shape[1:]
        found = X.shape[1], columns, raw.offset is not None
        if found != (self.features, self.columns, self.offset):
            raise ValueError(
                f"The batch at row {raw.position[0]} has (columns, targets, offset) = {found}, but "
                f"the first had {self.features, self.columns, self.offset}. All must be alike."
            )
        offset = as_offset(raw.offset, (len(raw.y),), self.columns)
        if isinstance(X, jax.Array) and not raw.weights.all() and not _can_copy(X):
            X = np.asarray(X, self.dtype)
        X, offset, gaps = raw.used(X), raw.used(offset), raw.used(gaps)
        y, weights, position = raw.used(raw.y), raw.used(raw.weights), raw.used(raw.position)
        y = targets.encode(y, self.family, self.classes, position)
        if offset is not None:
            inputs.complain(
                "offset", offset, ~np.isfinite(offset), "Offsets must be finite.", position
            )
        if self.dtype != np.float64:
            X, y, offset = _single("X", X), _single("y", y), _single("offset", offset)
        return Batch(X, y, weights.astype(self.dtype, copy=False), offset, position, gaps)


def _can_copy(X: jax.Array) -> bool:
    return has_room(2 * X.nbytes / len(X.devices()))


def _single(name: str, values: T) -> T:
    """In float32. A device array is only checked here, and is cast as its blocks are read."""
    if values is None or not values.shape[0] or values.dtype == np.float32:
        return values
    sample = np.asarray(densified(values[:: max(values.shape[0] // 64, 1)]), float)
    lost = abs(sample - sample.astype(np.float32)).max(0) > 1e-3 * sample.std(0)
    for column in np.flatnonzero(lost & (sample.max(0) > sample.min(0))):
        raise ValueError(
            f"float32 cannot hold column {column} of {name}: its spread is lost beside its size. "
            "Subtract its mean, or leave dtype at float64."
        )
    return values if isinstance(values, jax.Array) else cast(T, values.astype(np.float32))


def _look_for_totals(survey: Survey, raw: Raw) -> None:
    """The survey sees a frame's columns itself. An array's are read only if y adds up."""
    if raw.y.ndim > 1 or raw.y.dtype.kind not in "iuf":
        return
    y = raw.used(raw.y).astype(float)
    survey.suspects.add_numbers(TARGET, y)
    if isinstance(raw.X, np.ndarray) and len(y) and has_total(y):
        for j, column in enumerate(raw.used(raw.X[:, :_COLUMNS_SUMMED]).T):
            survey.suspects.add_numbers(f"x{j}", column)


def learned(
    raws: Iterable[Raw], family: str | BaseFamily, dtype: np.dtype, mesh: Mesh | None, adapt: Adapt
) -> Encoding:
    """Read `raws` for their labels and categories."""
    survey, labels, first = Survey(), np.array([]), None

    def read() -> None:
        nonlocal labels, first
        for raw in raws:
            first = first or raw
            if is_frame(raw.X):
                survey.add(raw.X, raw.weights)
            _look_for_totals(survey, raw)
            if targets.has_classes(family):
                labels = targets.distinct([labels, raw.used(raw.y)])

    cluster.together(mesh, read)
    assert first is not None
    surveys, found, sizes = zip(
        *cluster.gather(mesh, (survey, labels, first.weights.sum())), strict=True
    )
    if not sum(sizes):
        cause = "All weights are zero" if len(first.weights) else "X has 0 sample(s)"
        raise ValueError(f"{cause}, so there is nothing to fit. Pass rows with positive weight.")
    survey = Survey.merged(surveys)
    schema = adapt(survey.schema()) if is_frame(first.X) else None
    survey.refuse_suspects(schema)
    classes, columns = None, first.y.shape[1:]
    if targets.has_classes(family):
        family, classes = targets.choose_classes(family, targets.distinct(list(found)), columns)
    family = as_family(family)
    check_offset_counts(family, first.offset)
    check_y_columns(family, first.y.shape)
    columns = (family.n_outputs,) if family.n_outputs > 1 else () if family.y_columns else columns
    n = first.X.shape[1] if schema is None else len(schema.names)
    return Encoding(family, classes, schema, n, columns, first.offset is not None, dtype)
