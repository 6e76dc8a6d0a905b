"""Arguments that name a frame's columns."""

from collections.abc import Mapping
from copy import copy

import numpy as np

from jaxreg.objective.notices import warn
from jaxreg.objective.penalties.named import DEFAULTS, Penalty, PerColumn
from jaxreg.tables.frames import (
    Frame,
    column_values,
    is_frame,
    is_gap,
    names_a_column,
    series_of,
    spelled,
    without_columns,
)
from jaxreg.tables.schema import Schema
from jaxreg.tables.text import no_such_column
from jaxreg.workflows.data.inputs import Features, PerRow

_GLANCE = 8  # rows that are compared first


def split_off(X: Features, *arguments: PerRow) -> tuple[Features, list[PerRow]]:
    """X without the columns that the arguments name, then each argument's values."""
    named = {at: spelled(value) for at, value in enumerate(arguments) if names_a_column(X, value)}
    if not (named and is_frame(X)):
        return X, list(arguments)
    values = [column_values(X, named[at]) if at in named else a for at, a in enumerate(arguments)]
    return without_columns(X, list(named.values())), values


def check_target_is_no_feature(X: Frame, y: object) -> None:
    """One with a column's name and values is refused. With no name, it might be meant."""
    columns = series_of(X)
    targets: Mapping[str, object] = (
        series_of(y) if is_frame(y) else {spelled(getattr(y, "name", None)): y}
    )
    for name, target in targets.items():
        values = np.asarray(target)
        if values.shape != X.shape[:1]:
            continue
        for twin in [name] if name in columns else columns:
            column = columns[twin]
            if not _same(column.head(_GLANCE).to_list(), values[:_GLANCE]):
                continue
            if twin == name and _same(column.to_list(), values):
                raise ValueError(
                    f"The target {column.name!r} is also a column of X. Pass y={column.name!r}, "
                    "which takes it out, or drop the column."
                )
            if len(values) > _GLANCE and _same(column.to_list(), values):
                warn(
                    f"y equals the column {twin!r} of X, so it predicts itself. Drop the column.",
                    UserWarning,
                )


def _same(first: list[object], second: np.ndarray) -> bool:
    """Gaps match each other, though NaN equals nothing."""
    pairs = zip(first, second.tolist(), strict=True)
    return all(is_gap(a) and is_gap(b) if is_gap(a) or is_gap(b) else a == b for a, b in pairs)


def _places(schema: Schema | None, n: int) -> dict[str, np.ndarray | int]:
    """The features that each name stands for. An array's columns go by "x0" or by 0."""
    if schema is None:
        return {f"{prefix}{j}": j for prefix in ("x", "") for j in range(n)}
    return {**{name: j for j, name in enumerate(schema.names)}, **schema.features}


def _by_name(given: PerColumn, schema: Schema | None) -> dict[str, float] | None:
    """A pandas Series with numbers for an index is a list, unless the columns are so named."""
    items = getattr(given, "items", None)
    if items is None:
        return None
    named = {spelled(key): value for key, value in items()}
    worded = isinstance(given, Mapping) or any(isinstance(key, str) for key, _ in items())
    return named if worded or (schema and named.keys() <= schema.features.keys()) else None


def per_feature(given: PerColumn, default: float, schema: Schema | None, n: int) -> PerColumn:
    if (named := _by_name(given, schema)) is not None:
        places, values = _places(schema, n), np.full(n, default)
        for unknown in named.keys() - places.keys():
            raise ValueError(f"In the penalty: {no_such_column(unknown, places)}")
        # A level's own value overrides that of its column.
        for name in sorted(named, key=lambda name: -np.size(places[name])):
            values[places[name]] = named[name]
        return values
    if schema is None or np.asarray(given).shape != (len(schema.columns),):
        return given
    return np.repeat(np.asarray(given), [len(column.names) for column in schema.columns])


def for_features(penalty: Penalty, schema: Schema | None, n: int) -> Penalty:
    """The penalty with a value for each feature, where it had them by column or by name."""
    given = {name: value for name, value in vars(penalty).items() if name in DEFAULTS}
    return copy(penalty).set_params(
        **{name: per_feature(value, DEFAULTS[name], schema, n) for name, value in given.items()}
    )
