"""Resolve the arguments that refer to a frame's columns by name.

In `fit(frame, "price", weights="count")`, two columns are not features. `split_off` takes such
columns out of the frame and returns their values. A penalty may name columns too, as in
`L2(factor={"area": 0})`, and `TableColumns` translates those names to features.
`check_target_is_no_feature` refuses a target that was passed by value and left in the frame.

A column's name need not be text, so names are compared as `tables.frames.name_as_text` writes them.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TypeVar

import numpy as np

from jaxreg.data.inputs import Features, PerRow
from jaxreg.objective.penalties.columns import PerColumn
from jaxreg.tables.frames import (
    Frame,
    column_values,
    is_frame,
    is_gap,
    name_as_text,
    names_a_column,
    series_of,
    without_columns,
)
from jaxreg.tables.schema import Schema, feature_names
from jaxreg.tables.text import no_such_column

T = TypeVar("T")

# A column is compared with the target on this many rows first, which rules out most columns
# cheaply. In a table with no more rows than this, agreement may be chance. It is a tuning choice.
_PREVIEW_ROWS = 8


def listed_names(X: Features, y: object) -> list[str]:
    """Return the names in y if it is a list of columns, such as ["time", "event"], or else []."""
    if not is_frame(X) or not isinstance(y, list | tuple):
        return []
    # A list with an entry for each row holds labels, and a tuple may be one MultiIndex name.
    if len(y) == X.shape[0] or names_a_column(X, y):
        return []
    # Only the first name must exist here, so that a later misspelling is reported as one.
    if not y or name_as_text(y[0]) not in series_of(X):
        return []
    return [name_as_text(name) for name in y]


def names_of(X: Features, y: object) -> list[str]:
    """Return the names of y's columns if y is a frame or a list of names, or else []."""
    if is_frame(y):
        return list(series_of(y))
    return listed_names(X, y)


def values_of(X: Frame, names: str | list[str]) -> np.ndarray:
    """Return one column with shape (rows,), or a list of them with shape (rows, len(names))."""
    if isinstance(names, str):
        return column_values(X, names)
    return np.column_stack([column_values(X, name) for name in names])


def split_off(X: Features, *arguments: PerRow) -> tuple[Features, list[PerRow]]:
    """Return X without the columns that the arguments name, and the values of each argument.

    The first argument is y, which may also be a list of names. An argument that is not a name is
    returned as it is.
    """
    values = list(arguments)
    if not is_frame(X):
        return X, values

    target_names = listed_names(X, arguments[0])
    if target_names:
        without_y = without_columns(X, target_names)
        y = values_of(X, target_names)
        remaining, values = split_off(without_y, None, *arguments[1:])
        return remaining, [y, *values[1:]]

    names = []
    for index, argument in enumerate(arguments):
        if names_a_column(X, argument):
            name = name_as_text(argument)
            values[index] = column_values(X, name)
            names.append(name)
    if not names:
        return X, values
    return without_columns(X, names), values


def name_or_values(X: Features, values: PerRow) -> PerRow:
    """Return the name of a Series that is one of X's columns. Anything else is returned as is.

    This lets `exposure=frame.years` take that column out of X, as `exposure="years"` does.
    """
    name = name_as_text(getattr(values, "name", None))
    if not is_frame(X) or np.shape(values) != X.shape[:1]:  # type: ignore[arg-type]
        return values
    columns = series_of(X)
    if name in columns and _same_values(columns[name].to_list(), np.asarray(values)):
        return name
    return values


def check_target_is_no_feature(X: Frame, y: object) -> None:
    """Refuse a frame that still holds the target, as in `fit(frame, frame.price)`."""
    targets: Mapping[str, object]
    if is_frame(y):
        targets = series_of(y)
    else:
        name = name_as_text(getattr(y, "name", None))
        targets = {name: y}

    for name, target in targets.items():
        _check_has_no_copy(X, name, np.asarray(target))


def _check_has_no_copy(X: Frame, target_name: str, target: np.ndarray) -> None:
    """Refuse a column of X that equals the target in every row."""
    if target.shape != X.shape[:1]:
        return

    columns = series_of(X)
    if target_name in columns:
        candidates = [columns[target_name]]
    elif len(target) > _PREVIEW_ROWS:
        candidates = list(columns.values())
    else:
        return  # On so few rows, a column with another name may equal the target by chance.

    for column in candidates:
        preview = column.head(_PREVIEW_ROWS).to_list()
        if _same_values(preview, target[:_PREVIEW_ROWS]) and _same_values(column.to_list(), target):
            raise ValueError(
                f"The target {column.name!r} is also a column of X, and would predict itself. "
                f"Pass y={column.name!r}, which takes it out of X, or drop the column."
            )


def _same_values(first: list[object], second: np.ndarray) -> bool:
    """Return whether two columns are equal, counting two missing values as equal."""
    for a, b in zip(first, second.tolist(), strict=True):
        if is_gap(a) and is_gap(b):
            continue
        if is_gap(a) or is_gap(b) or a != b:
            return False
    return True


@dataclass(frozen=True)
class TableColumns:
    """Translates a penalty's arguments from the user's columns to the n features.

    It implements the `Columns` protocol of `objective/penalties/base.py`. An array has no schema.
    Its columns are its features, and the first may be called either "x0" or 0.
    """

    schema: Schema | None
    n: int

    @property
    def names(self) -> list[str]:
        """The name of each feature."""
        return feature_names(self.schema, self.n)

    @property
    def owners(self) -> list[str]:
        """For each feature, the name of the column or the formula's term that it comes from."""
        if self.schema is None:
            return self.names
        return [term for term, features in self.schema.terms.items() for _ in features]

    def widened(self, values: T) -> T | np.ndarray:
        """Turn a value for each column, or each term of a formula, into a value for each feature.

        Values of any other shape are returned as they are.
        """
        if self.schema is None:
            return values
        terms = self.schema.terms
        if np.asarray(values, object).shape != (len(terms),):
            return values
        widths = [len(features) for features in terms.values()]
        return np.repeat(np.asarray(values), widths)

    def named(self, values: object) -> dict[str, object]:
        """Return a mapping as a dict, after checking that each key is the name of a column."""
        return dict(self._checked_items(values, set(self.owners)))

    def per_feature(self, values: PerColumn, default: float) -> PerColumn:
        """Return a number for each feature, from numbers that are given in order or by name.

        A name may be that of a column or of one feature. Features not named get the default.
        """
        if not self._is_by_name(values):
            return self.widened(values)

        indices = self._feature_indices()
        items = list(self._checked_items(values, indices))
        # Names with the most features go first, so that a level's value overrides its column's.
        items.sort(key=lambda item: -indices[item[0]].size)

        numbers = np.full(self.n, default)
        for name, value in items:
            numbers[indices[name]] = value
        return numbers

    def _feature_indices(self) -> dict[str, np.ndarray]:
        """Map the name of each feature, and of each column, to the indices of its features."""
        indices = {name: np.array(index) for index, name in enumerate(self.names)}
        if self.schema is not None:
            indices.update(self.schema.features)
        return indices

    def _checked_items(
        self, values: object, known: Collection[str]
    ) -> Iterator[tuple[str, object]]:
        """Yield a mapping's items with their keys as text, and refuse a key that is not known."""
        for key, value in values.items():  # type: ignore[attr-defined]
            is_array_index = self.schema is None and isinstance(key, Integral)
            name = f"x{key}" if is_array_index else name_as_text(key)
            if name not in known:
                raise ValueError(f"In the penalty: {no_such_column(name, known)}")
            yield name, value

    def _is_by_name(self, values: object) -> bool:
        """Return whether the values are to be matched by their keys, and not by their order."""
        if isinstance(values, Mapping):
            return True
        if not hasattr(values, "keys"):
            return False

        # This is a pandas Series. A numeric index holds names only if the columns are so named.
        keys = list(values.keys())
        if any(isinstance(key, str) for key in keys):
            return True
        columns = self.schema.features if self.schema else {}
        return all(name_as_text(key) in columns for key in keys)
