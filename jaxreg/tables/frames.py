"""The columns of pandas, polars and Arrow frames, as floats or as labels.

The narwhals library gives the three kinds of frame one interface, and a `Series` here is always
one column as narwhals wraps it. `survey.py` and `schema.py` read frames through this module.

A "gap" is a missing value, however the frame stores it. Each column is of one `Kind`:

    number     numbers, truth values, durations and times of day
    date       dates and timestamps
    category   labels in a column that has a categorical type
    text       labels in any other column. They become categories too, but only after checks that
               they are not ids or badly written numbers.
"""

import datetime
from collections import Counter
from collections.abc import Collection, Sequence
from numbers import Integral, Number
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeGuard

import numpy as np

from jaxreg.extras import require
from jaxreg.tables.labels import label_of
from jaxreg.tables.text import listing, no_such_column

if TYPE_CHECKING:
    import pyarrow
    from narwhals import DataFrame, Series

Kind: TypeAlias = Literal["number", "date", "category", "text"]

_MICROSECONDS_PER_DAY = 86_400e6
# A tuple of up to this length may be a column's name. A longer one is taken to hold row values.
_MAX_NAME_PARTS = 9


class Frame(Protocol):
    """A pandas or polars DataFrame, or an Arrow table or record batch."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def columns(self) -> Sequence[object]: ...


def is_frame(X: object) -> TypeGuard[Frame]:
    """Return whether X is a frame, without importing any library of frames."""
    return not isinstance(X, np.ndarray) and hasattr(type(X), "columns")


def _narwhals() -> ModuleType:
    return require("narwhals.stable.v2", "frames")


def _wrapped(frame: Frame) -> "DataFrame":
    """Return the frame in narwhals' wrapper. A lazy frame and repeated names are refused."""
    if hasattr(type(frame), "collect"):
        raise ValueError("X is a lazy frame. Call .collect() on it first.")

    # An Arrow table's `columns` are its data, and not their names.
    is_arrow = hasattr(type(frame), "column_names")
    names = getattr(frame, "column_names" if is_arrow else "columns")
    counts = Counter(str(name) for name in names)
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise ValueError(f"X has more than one column named {listing(repeated)}. Rename them.")

    if is_arrow:
        frame = _without_string_views(frame)
    return _narwhals().from_native(frame, eager_only=True)


def _without_string_views(table: "pyarrow.Table") -> "pyarrow.Table":
    """Return the table with ordinary strings in the place of Arrow's `string_view` type.

    polars hands over its text in that type, and few of Arrow's functions accept it.
    """
    arrow = require("pyarrow", "files")

    def ordinary(dtype: "pyarrow.DataType") -> "pyarrow.DataType":
        if arrow.types.is_dictionary(dtype):
            return arrow.dictionary(arrow.int32(), ordinary(dtype.value_type), dtype.ordered)
        if arrow.types.is_string_view(dtype):
            return arrow.large_string()
        return dtype

    table = arrow.table(table)  # It may have been a record batch.
    fields = [(field.name, ordinary(field.type)) for field in table.schema]
    return table.cast(arrow.schema(fields))


def name_as_text(name: object) -> str:
    """Return a column's name as text. pandas also allows names such as 4 and ("price", 2020)."""
    if isinstance(name, tuple):
        # Inside a tuple, a NumPy scalar would print as "np.int64(2020)".
        name = tuple(part.item() if isinstance(part, np.generic) else part for part in name)
    return str(name)


def series_of(frame: Frame) -> dict[str, "Series"]:
    """Return the frame's columns in their order, each under its name as text."""
    return {name_as_text(series.name): series for series in _wrapped(frame).iter_columns()}


def names_a_column(frame: object, value: object) -> bool:
    """Return whether an argument such as `weights=` gives a column's name, and not its values."""
    if not is_frame(frame):
        return False
    if isinstance(value, tuple):  # The names in a pandas MultiIndex are tuples.
        return len(value) <= _MAX_NAME_PARTS and name_as_text(value) in series_of(frame)
    return isinstance(value, str | Integral | float)


def column_values(frame: Frame, name: str) -> np.ndarray:
    """Return one column as an array of numbers if it is numeric, and else of Python objects."""
    columns = series_of(frame)
    if name not in columns:
        raise no_such_column(name, columns)

    series = columns[name]
    if series.dtype.is_numeric():
        return series.to_numpy()
    return np.array(series.to_list(), object)


def without_columns(frame: Frame, names: Sequence[str]) -> Frame:
    """Return a frame of the same library that lacks the named columns."""
    wrapped = _wrapped(frame)
    dropped = [name for name in wrapped.columns if name_as_text(name) in names]
    return wrapped.drop(dropped).to_native()


def as_category(column: "pyarrow.ChunkedArray", declared: list[str]) -> "pyarrow.DictionaryArray":
    """Return Arrow text as a category: the `declared` levels, and then any others, sorted."""
    arrow = require("pyarrow", "files")
    compute = require("pyarrow.compute", "files")

    labels = column.unique().drop_null().to_pylist()
    undeclared = sorted(set(labels) - set(declared))
    levels = arrow.array([*declared, *undeclared], column.type)
    codes = compute.index_in(column, levels).combine_chunks()
    return arrow.DictionaryArray.from_arrays(codes, levels)


def with_categories(frame: Frame, names: Collection[str]) -> Frame:
    """Return the frame with the named text columns made categorical, their levels sorted."""
    for name, series in series_of(frame).items():
        if name not in names or kind_of(series) != "text":
            continue

        wrapped = _wrapped(frame)
        if series.implementation.is_pyarrow():
            # Arrow's cast would order the levels by their first occurrence.
            table = wrapped.to_native()
            category = as_category(table[name], declared=[])
            frame = table.set_column(table.column_names.index(name), name, category)
        else:
            category = series.cast(_narwhals().Categorical)
            frame = wrapped.with_columns(category).to_native()
    return frame


def kind_of(series: "Series") -> Kind:
    """Return a column's kind, from its dtype where that tells and else from its values."""
    narwhals = _narwhals()
    dtype = series.dtype
    if dtype.is_numeric() or dtype in (narwhals.Boolean, narwhals.Duration, narwhals.Time):
        return "number"
    if dtype in (narwhals.Date, narwhals.Datetime):
        return "date"
    if dtype in (narwhals.Categorical, narwhals.Enum):
        return "category"
    if dtype.is_nested():
        raise ValueError(f"The column {series.name!r} holds lists or records. Flatten or drop it.")
    if dtype == narwhals.String:
        return "text"

    # What is left is a column of Python objects, which may be anything.
    values = series.drop_nulls().to_list()
    if all(isinstance(value, Number | np.bool_) for value in values):
        return "number"
    if all(hasattr(value, "toordinal") for value in values):
        return "date"
    return "text"


def declared_levels(series: "Series") -> list[str]:
    """Return the levels that a categorical column declares, in their order."""
    narwhals = _narwhals()
    native = series.to_native()
    if series.implementation.is_pyarrow() or hasattr(native.dtype, "pyarrow_dtype"):
        chunks = require("pyarrow", "files").chunked_array(series.to_arrow()).chunks
        values = [value for chunk in chunks for value in chunk.dictionary.to_pylist()]
    elif series.implementation.is_polars():
        # In polars only an Enum declares its levels. A Categorical does not.
        values = list(native.dtype.categories) if series.dtype == narwhals.Enum else []
    else:
        values = list(native.cat.categories)

    labels = (label_of(value) for value in values if value is not None)
    return list(dict.fromkeys(labels))


def as_numbers(series: "Series") -> np.ndarray:
    """Return a column of numbers or dates as a new array of floats, with NaN for its gaps.

    Dates become days since 1970 in UTC. Durations and times of day become days too.
    """
    values = np.full(len(series), np.nan)
    present = ~series.is_null().to_numpy().astype(bool)
    if not present.any():
        return values

    if not present.all():
        series = series.drop_nulls()
    values[present] = _numeric_values(series)
    return values


def _numeric_values(series: "Series") -> np.ndarray | list[float]:
    """Return the values of a column that has no gaps, with any dates and times in days."""
    narwhals = _narwhals()
    if series.dtype == narwhals.Datetime:
        return series.dt.timestamp("us").to_numpy() / _MICROSECONDS_PER_DAY
    if kind_of(series) == "date":
        microseconds = np.array(series.to_numpy(), "datetime64[us]").astype(np.int64)
        return microseconds / _MICROSECONDS_PER_DAY
    if series.dtype == narwhals.Duration:
        return series.to_numpy() / np.timedelta64(1, "D")
    if series.dtype == narwhals.Time:
        return [_fraction_of_day(time) for time in series.to_list()]
    return series.to_numpy()


def _fraction_of_day(time: datetime.time) -> float:
    return (time.hour + time.minute / 60 + time.second / 3600) / 24


def as_labels(series: "Series") -> tuple[list[str | None], np.ndarray]:
    """Return the label of each distinct value, and each row's index into that list.

    The values are in the order of their first occurrence. A gap has the label None.
    """
    index_of: dict[object, int] = {}
    # A value that has not been seen before takes the next free index.
    indices = [index_of.setdefault(value, len(index_of)) for value in series.to_list()]
    labels = [None if is_gap(value) else label_of(value) for value in index_of]
    return labels, np.array(indices, int)


def is_gap(value: object) -> bool:
    """Return whether a value is missing: None, pandas' NA, NaN or NaT."""
    # NaN and NaT differ from themselves. That comparison would raise an error for pandas' NA.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)
