"""Arguments that name a frame's columns."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TypeVar

import numpy as np

from jaxreg.data.inputs import Features, PerRow
from jaxreg.objective.penalties.named import PerColumn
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
from jaxreg.tables.schema import Schema, feature_names
from jaxreg.tables.text import no_such_column

T = TypeVar("T")
_GLANCE = 8  # rows that are compared first


def listed_names(X: Features, y: object) -> list[str]:
    """As in ["time", "event"]. A list with an entry for each row is labels."""
    if not is_frame(X) or not isinstance(y, list | tuple):
        return []
    if len(y) == X.shape[0] or names_a_column(X, y):
        return []
    return list(map(spelled, y)) if all(spelled(name) in series_of(X) for name in y[:1]) else []


def names_of(X: Features, y: object) -> list[str]:
    """Those of a target with several columns, if they have any."""
    if is_frame(y):
        return list(series_of(y))
    return listed_names(X, y)


def values_of(X: Frame, names: str | list[str]) -> np.ndarray:
    if isinstance(names, str):
        return column_values(X, names)
    return np.column_stack([column_values(X, name) for name in names])


def split_off(X: Features, *arguments: PerRow) -> tuple[Features, list[PerRow]]:
    """X without the columns that the arguments name, then each argument's values."""
    if is_frame(X) and (names := listed_names(X, arguments[0])):
        X, y = without_columns(X, names), values_of(X, names)
        X, others = split_off(X, None, *arguments[1:])
        return X, [y, *others[1:]]
    named = {at: spelled(value) for at, value in enumerate(arguments) if names_a_column(X, value)}
    if not (named and is_frame(X)):
        return X, list(arguments)
    values = [column_values(X, named[at]) if at in named else a for at, a in enumerate(arguments)]
    return without_columns(X, list(named.values())), values


def name_or_values(X: Features, values: PerRow) -> PerRow:
    """The name of a Series that is one of X's columns. Anything else stays."""
    name = spelled(getattr(values, "name", None))
    if not is_frame(X) or np.shape(values) != X.shape[:1] or name not in series_of(X):  # type: ignore[arg-type]
        return values
    return name if _same(series_of(X)[name].to_list(), np.asarray(values)) else values


def check_target_is_no_feature(X: Frame, y: object) -> None:
    """With another name, a column must agree with it in more rows than chance would explain."""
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
            if (twin == name or len(values) > _GLANCE) and _same(column.to_list(), values):
                raise ValueError(
                    f"The target {column.name!r} is also a column of X, and would predict itself. "
                    f"Pass y={column.name!r}, which takes it out, or drop the column."
                )


def _same(first: list[object], second: np.ndarray) -> bool:
    """Gaps match each other, though NaN equals nothing."""
    pairs = zip(first, second.tolist(), strict=True)
    return all(is_gap(a) and is_gap(b) if is_gap(a) or is_gap(b) else a == b for a, b in pairs)


@dataclass(frozen=True)
class TableColumns:
    """The `Columns` that a penalty asks about. An array's go by "x0" or by 0."""

    schema: Schema | None
    n: int

    @property
    def names(self) -> list[str]:
        return feature_names(self.schema, self.n)

    @property
    def owners(self) -> list[str]:
        if self.schema is None:
            return self.names
        return [term for term, names in self.schema.terms.items() for _ in names]

    def widened(self, values: T) -> T | np.ndarray:
        if self.schema is None or np.asarray(values, object).shape != (len(self.schema.terms),):
            return values
        return np.repeat(np.asarray(values), [len(names) for names in self.schema.terms.values()])

    def named(self, values: object) -> dict[str, object]:
        return dict(self._items(values, set(self.owners)))

    def per_feature(self, values: PerColumn, default: float) -> PerColumn:
        if not self._is_by_name(values):
            return self.widened(values)
        places, numbers = self._places(), np.full(self.n, default)
        # A level's own value overrides that of its column.
        for name, value in sorted(
            self._items(values, places), key=lambda item: -places[item[0]].size
        ):
            numbers[places[name]] = value
        return numbers

    def _places(self) -> dict[str, np.ndarray]:
        own = {name: np.array(j) for j, name in enumerate(feature_names(self.schema, self.n))}
        return own | ({} if self.schema is None else self.schema.features)

    def _items(self, values: object, known: Collection[str]) -> Iterator[tuple[str, object]]:
        for key, value in values.items():  # type: ignore[attr-defined]
            name = f"x{key}" if self.schema is None and isinstance(key, Integral) else spelled(key)
            if name not in known:
                raise ValueError(f"In the penalty: {no_such_column(name, known)}")
            yield name, value

    def _is_by_name(self, values: object) -> bool:
        """A pandas Series with numbers for an index is a list, unless the columns are so named."""
        if isinstance(values, Mapping) or not hasattr(values, "keys"):
            return isinstance(values, Mapping)
        keys, columns = list(values.keys()), self.schema.features if self.schema else {}
        return any(isinstance(key, str) for key in keys) or all(spelled(k) in columns for k in keys)
