"""What a model remembers of a table's columns, and how they become a matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxreg.tables.frames import Frame, as_labels, as_numbers, kind_of, series_of
from jaxreg.tables.labels import appearance, code_of
from jaxreg.tables.text import listing, no_such_column

if TYPE_CHECKING:
    from narwhals import Series

Notify = Callable[[str], None]


class _Cells(NamedTuple):
    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@dataclass
class Column:
    name: str
    kind: str  # "number", "date" or "category"
    missing: int  # gaps among the training rows
    fill: float | None = None
    levels: list[str | None] | None = None  # None is the level for a gap
    reference: bool = False  # whether the first level has no indicator

    @property
    def names(self) -> list[str]:
        if self.levels is None:
            return [self.name]
        shown = self.levels[self.reference :]
        return [f"{self.name}={'(missing)' if level is None else level}" for level in shown]

    def numbers(self, series: "Series", used: np.ndarray | bool) -> np.ndarray:
        if kind_of(series) != self.kind and series.null_count() < len(series):
            raise ValueError(
                f"The column {self.name!r} must hold {self.kind}s, but its type is {series.dtype}. "
                "Convert it."
            )
        values = as_numbers(series)
        for row in np.flatnonzero(np.isinf(values) & used)[:1]:
            raise ValueError(
                f"The column {self.name!r} holds {values[row]} at row {row}. Correct it."
            )
        return values

    def indicators(self, series: "Series", unseen: Notify | None) -> np.ndarray:
        """The indicator that each row sets, or a negative number for none."""
        (labels, codes), levels = as_labels(series), self.levels or []
        known = {level and code_of(level): i for i, level in enumerate(levels)}
        known |= {level: i for i, level in enumerate(levels)}
        places = [known.get(label, known.get(label and code_of(label), -1)) for label in labels]
        new = [label for label, place in zip(labels, places, strict=True) if place < 0]
        if new and unseen is not None:
            unseen(self._unseen(list(dict.fromkeys(new))))
        return np.array(places, int)[codes] - self.reference

    def _unseen(self, labels: list[str | None]) -> str:
        levels = self.levels or []
        rule = f"as {levels[0]!r}" if self.reference and levels else "as none of its levels"
        shown = listing("(missing)" if label is None else label for label in labels)
        looks = {appearance(level): level for level in levels if level}
        twins = [
            (new, looks[appearance(new)]) for new in labels if new and appearance(new) in looks
        ]
        hint = "".join(f" {new!a} only looks like {old!a}: spell it so." for new, old in twins[:1])
        return (
            f"The column {self.name!r} has values unseen in training: {shown}. "
            f"They count {rule}.{hint}"
        )


@dataclass
class Schema:
    columns: list[Column]

    @cached_property
    def terms(self) -> dict[str, list[str]]:
        """The features that belong together: here, those of each column."""
        return {column.name: column.names for column in self.columns}

    @cached_property
    def names(self) -> list[str]:
        return [name for names in self.terms.values() for name in names]

    @property
    def numeric(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @property
    def has_gaps(self) -> bool:
        return any(column.missing and column.levels is None for column in self.columns)

    @cached_property
    def features(self) -> dict[str, np.ndarray]:
        """For each term, the numbers of its features."""
        ends = np.cumsum([len(names) for names in self.terms.values()], dtype=int)
        pairs = zip(self.terms.items(), ends, strict=True)
        return {term: np.arange(end - len(names), end) for (term, names), end in pairs}

    @cached_property
    def complete_categories(self) -> list[np.ndarray]:
        """The features of each category that has an indicator for every level."""
        return [self.features[c.name] for c in self.columns if c.levels and not c.reference]

    def encode(
        self, frame: Frame, used: np.ndarray | bool = True, unseen: Notify | None = None
    ) -> tuple[np.ndarray | csr_array, csr_array | None]:
        """The matrix, and a sparse mark of its filled cells if the training rows had any.

        Columns are matched by name. The matrix is sparse if it is large and mostly indicators.
        """
        series, m, start = series_of(frame), frame.shape[0], 0
        shape = m, len(self.names)
        sparse = is_worth_sparse(*shape, len(self.columns))
        X, cells, gaps = np.zeros((0, 0) if sparse else shape, order="F"), [], []
        for column in self.columns:
            if column.name not in series:
                raise no_such_column(column.name, series)
            if column.levels is None:
                values = column.numbers(series[column.name], used)
                rows, at, missing = np.arange(m), np.full(m, start), np.isnan(values)
                if column.fill is not None:
                    values[missing] = column.fill
                gaps.append(_Cells(np.ones(missing.sum()), rows[missing], at[missing]))
            else:
                at = column.indicators(series[column.name], unseen)
                rows = np.flatnonzero(at >= 0)
                values, at = np.ones(len(rows)), start + at[rows]
            if sparse:
                cells.append(_Cells(values, rows, at))
            else:
                X[rows, at] = values
            start += len(column.names)

        def assembled(parts: list[_Cells]) -> csr_array:
            values, *places = map(np.concatenate, zip(*parts, strict=True))
            return csr_array((values, tuple(places)), shape=shape)

        matrix = assembled(cells) if sparse else np.ascontiguousarray(X)
        return matrix, assembled(gaps) if self.has_gaps else None


def is_worth_sparse(rows: int, features: int, columns: int) -> bool:
    return rows * features > 2**24 and features > max(8 * columns, 256)


def positional(frame: Frame) -> Schema:
    """For a model that was fitted to an array: the frame's columns as numbers, in their order."""
    return Schema([Column(name, "number", 0) for name in series_of(frame)])


def feature_names(schema: Schema | None, n: int) -> list[str]:
    return [f"x{j}" for j in range(n)] if schema is None else schema.names
