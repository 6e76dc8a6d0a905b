"""What a model remembers of a table's columns, and how they become a matrix."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.tables.frames import as_labels, as_numbers, kind_of, series_of
from jaxreg.tables.text import listing, no_such_column

MOST_LEVELS = 20_000
NUMBER = r"\s*[-+]?[$€£]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?\s*"
FEW_WORDS = 3


def holds_numbers(share: float, distinct: int, words: list[str]) -> bool:
    """Whether text is numbers with marks for gaps, and so must not pass for categories.

    `share` of its cells are numbers, with `distinct` values. `words` are the other values.
    """
    marks = len(words) <= FEW_WORDS and (distinct > 10 or not any(map(str.isalnum, "".join(words))))
    return share >= 0.8 or (distinct > 0 and marks)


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

    def numbers(self, series: Any, used: Any) -> np.ndarray:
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

    def indicators(self, series: Any, unseen: Callable[[str], None] | None) -> np.ndarray:
        """The indicator that each row sets, or a negative number for none."""
        (labels, codes), known = (
            as_labels(series),
            {level: i for i, level in enumerate(self.levels or [])},
        )
        new = [labels[code] for code in np.unique(codes) if labels[code] not in known]
        if new and unseen is not None:
            rule = (
                f"as {self.levels[0]!r}"
                if self.reference and self.levels
                else "as none of its levels"
            )
            shown = listing("(missing)" if label is None else label for label in new)
            unseen(
                f"The column {self.name!r} has values unseen in training: {shown}. "
                f"They count {rule}."
            )
        return np.array([known.get(label, -1) for label in labels])[codes] - self.reference


@dataclass
class Schema:
    columns: list[Column]

    @cached_property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in column.names]

    @property
    def numeric(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @property
    def has_gaps(self) -> bool:
        return any(column.missing and column.levels is None for column in self.columns)

    def widen(self, values: Any) -> Any:
        """One value for each column of the table becomes one for each feature."""
        if hasattr(values, "keys") and all(isinstance(key, str) for key in values.keys()):  # noqa: SIM118
            given, columns = set(values.keys()), [column.name for column in self.columns]
            names = self.names if given == set(self.names) else columns
            if given != set(names):
                raise ValueError(
                    "A penalty's values by name need one for each column and no others. "
                    f"These are missing or unknown: {listing(sorted(given ^ set(names)))}."
                )
            values = [values[name] for name in names]
        if np.shape(values) != (len(self.columns),):
            return values
        return np.repeat(values, [len(column.names) for column in self.columns])

    def encode(
        self, frame: Any, used: Any = True, unseen: Callable[[str], None] | None = None
    ) -> tuple[Any, Any]:
        """The matrix, and a sparse mark of its filled cells if the training rows had any.

        Columns are matched by name. The matrix is sparse if it is large and mostly indicators.
        """
        from scipy.sparse import csr_array

        series, m, start = series_of(frame), frame.shape[0], 0
        shape = m, len(self.names)
        sparse = m * shape[1] > 2**24 and shape[1] > max(8 * len(self.columns), 256)
        X, cells, gaps = np.zeros((0, 0) if sparse else shape, order="F"), [], []
        for column in self.columns:
            if column.name not in series:
                raise no_such_column(column.name, series)
            if column.levels is None:
                values, rows, at = (
                    column.numbers(series[column.name], used),
                    np.arange(m),
                    np.full(m, start),
                )
                missing = np.isnan(values)
                if column.fill is not None:
                    values[missing] = column.fill
                gaps.append((np.ones(missing.sum()), rows[missing], at[missing]))
            else:
                at = column.indicators(series[column.name], unseen)
                rows = np.flatnonzero(at >= 0)
                values, at = np.ones(len(rows)), start + at[rows]
            if sparse:
                cells.append((values, rows, at))
            else:
                X[rows, at] = values
            start += len(column.names)

        def assembled(parts: list[tuple]) -> Any:
            values, *places = map(np.concatenate, zip(*parts, strict=True))
            return csr_array((values, tuple(places)), shape=shape)

        X = assembled(cells) if sparse else np.ascontiguousarray(X)
        return X, assembled(gaps) if self.has_gaps else None


@dataclass
class _Tally:
    kind: str | None = None  # None until a value is seen
    counts: Counter = field(default_factory=Counter)
    missing: int = 0
    mean: float = 0.0
    weight: float = 0.0

    def absorb(self, name: str, other: "_Tally") -> None:
        if len({self.kind, other.kind} - {None}) > 1:
            raise ValueError(
                f"The column {name!r} is {self.kind} in some rows and {other.kind} in others."
            )
        self.kind, self.missing = self.kind or other.kind, self.missing + other.missing
        self.counts.update(other.counts)
        if other.weight:
            self.weight += other.weight
            self.mean += (other.mean - self.mean) * (other.weight / self.weight)
        if len(self.counts) > MOST_LEVELS:
            raise self.id_like(name)

    def id_like(self, name: str) -> ValueError:
        return ValueError(
            f"The column {name!r} has {len(self.counts):,} distinct values in "
            f"{self.counts.total():,} rows, so it looks like an id or free text. "
            "Drop it (--drop on the command line), or group its values."
        )

    def column(self, name: str, reference: bool) -> Column:
        if self.kind not in ("text", "category"):
            return Column(name, self.kind or "number", self.missing, fill=self.mean)
        rows = self.counts.total()
        odd = [label for label in self.counts if not re.fullmatch(NUMBER, label)]
        share = (rows - sum(self.counts[label] for label in odd)) / rows
        if self.kind == "text" and holds_numbers(share, len(self.counts) - len(odd), odd):
            raise ValueError(
                f"The column {name!r} is text, but seems to hold numbers "
                f"(see {listing(odd or self.counts, 3)}). "
                "Convert it to numbers, or to a categorical type if they are codes."
            )
        if len(self.counts) > max(rows / 2, 20):
            raise self.id_like(name)
        levels: list[str | None] = [*sorted(self.counts), *[None] * bool(self.missing)]
        return Column(name, "category", self.missing, levels=levels, reference=reference)


class Survey:
    """Learns a schema from the rows of positive weight, one frame at a time."""

    def __init__(self) -> None:
        self.tallies: dict[str, _Tally] = {}

    def add(self, frame: Any, weights: np.ndarray) -> None:
        used = weights > 0
        for name, series in series_of(frame).items():
            tally = _Tally(kind_of(series))
            if tally.kind in ("text", "category"):
                labels, codes = as_labels(series)
                for label, count in zip(labels, np.bincount(codes[used]).tolist(), strict=False):
                    if count:
                        tally.counts[label] += count
                tally.missing = tally.counts.pop(None, 0)
            else:
                values = as_numbers(series)
                known = used & np.isfinite(values)
                tally.missing, tally.weight = (
                    int((used & ~known).sum()),
                    float(weights[known].sum()),
                )
                if tally.weight:  # about one of the values, so that a constant stays exact
                    base = values[known][0]
                    tally.mean = float(
                        base + np.average(values[known] - base, weights=weights[known])
                    )
            tally.kind = tally.kind if tally.counts or tally.weight else None
            self.tallies.setdefault(name, _Tally()).absorb(name, tally)

    @classmethod
    def merged(cls, surveys: Iterable["Survey"]) -> "Survey":
        whole = cls()
        for survey in surveys:
            for name, tally in survey.tallies.items():
                whole.tallies.setdefault(name, _Tally()).absorb(name, tally)
        return whole

    def schema(self, reference: bool) -> Schema:
        return Schema([tally.column(name, reference) for name, tally in self.tallies.items()])


def positional(frame: Any) -> Schema:
    """For a model that was fitted to an array: the frame's columns as numbers, in their order."""
    return Schema([Column(name, "number", 0) for name in series_of(frame)])
