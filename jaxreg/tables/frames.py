"""Columns of pandas, polars and Arrow frames as plain numbers or labels."""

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

Kind: TypeAlias = Literal["number", "date", "category", "text"]  # a category is declared so


class Frame(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def columns(self) -> Sequence[object]: ...


def is_frame(X: object) -> TypeGuard[Frame]:
    return not isinstance(X, np.ndarray) and hasattr(type(X), "columns")


def _narwhals() -> ModuleType:
    return require("narwhals.stable.v2", "frames")


def _is_arrow(frame: Frame) -> bool:
    return hasattr(type(frame), "column_names")


def _without_views(table: "pyarrow.Table") -> "pyarrow.Table":
    """Few of Arrow's functions take `string_view`, which is how polars hands over its text."""
    arrow = require("pyarrow", "files")

    def plain(kind: "pyarrow.DataType") -> "pyarrow.DataType":
        if arrow.types.is_dictionary(kind):
            return arrow.dictionary(arrow.int32(), plain(kind.value_type), kind.ordered)
        return arrow.large_string() if arrow.types.is_string_view(kind) else kind

    table = arrow.table(table)  # it may be a record batch
    return table.cast(arrow.schema([(field.name, plain(field.type)) for field in table.schema]))


def _wrapped(frame: Frame) -> "DataFrame":
    if hasattr(type(frame), "collect"):
        raise ValueError("X is a lazy frame. Call .collect() on it first.")
    names = map(str, getattr(frame, "column_names" if _is_arrow(frame) else "columns"))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has more than one column named {listing(repeated)}. Rename them.")
    native = _without_views(frame) if _is_arrow(frame) else frame
    return _narwhals().from_native(native, eager_only=True)


def spelled(name: object) -> str:
    """A column's name as text. One that is not, such as 4, is known by its spelling."""
    if isinstance(name, tuple):
        name = tuple(part.item() if isinstance(part, np.generic) else part for part in name)
    return str(name)


def series_of(frame: Frame) -> dict[str, "Series"]:
    return {spelled(series.name): series for series in _wrapped(frame).iter_columns()}


def names_a_column(frame: object, value: object) -> bool:
    """Whether an argument is meant as the name of a column, and not as its values."""
    if not is_frame(frame):
        return False
    if isinstance(value, tuple):  # of a pandas MultiIndex
        return len(value) < 10 and spelled(value) in series_of(frame)
    return isinstance(value, str | Integral | float)


def column_values(frame: Frame, name: str) -> np.ndarray:
    series = series_of(frame)
    if name not in series:
        raise no_such_column(name, series)
    column = series[name]
    return column.to_numpy() if column.dtype.is_numeric() else np.array(column.to_list(), object)


def without_columns(frame: Frame, names: Sequence[str]) -> Frame:
    wrapped = _wrapped(frame)
    return wrapped.drop([name for name in wrapped.columns if spelled(name) in names]).to_native()


def as_category(column: "pyarrow.ChunkedArray", declared: list[str]) -> "pyarrow.DictionaryArray":
    """Text with the declared levels first, and any others in alphabetical order."""
    arrow, compute = require("pyarrow", "files"), require("pyarrow.compute", "files")
    others = sorted(set(column.unique().drop_null().to_pylist()) - set(declared))
    levels = arrow.array([*declared, *others], column.type)
    return arrow.DictionaryArray.from_arrays(
        compute.index_in(column, levels).combine_chunks(), levels
    )


def with_categories(frame: Frame, names: Collection[str]) -> Frame:
    """With any text in those columns declared categorical, in alphabetical order."""
    for name, series in series_of(frame).items():
        if name not in names or kind_of(series) != "text":
            continue
        wrapped = _wrapped(frame)
        if series.implementation.is_pyarrow():  # Arrow's own cast orders levels as they occur
            table = wrapped.to_native()
            levels = as_category(table[name], [])
            frame = table.set_column(table.column_names.index(name), name, levels)
        else:
            frame = wrapped.with_columns(series.cast(_narwhals().Categorical)).to_native()
    return frame


def kind_of(series: "Series") -> Kind:
    nw, dtype = _narwhals(), series.dtype
    if dtype.is_numeric() or dtype in (nw.Boolean, nw.Duration, nw.Time):
        return "number"
    if dtype in (nw.Date, nw.Datetime):
        return "date"
    if dtype in (nw.Categorical, nw.Enum):
        return "category"
    if dtype.is_nested():
        raise ValueError(f"The column {series.name!r} holds lists or records. Flatten or drop it.")
    if dtype == nw.String:
        return "text"
    values = series.drop_nulls().to_list()
    if all(isinstance(value, Number | np.bool_) for value in values):
        return "number"
    return "date" if all(hasattr(value, "toordinal") for value in values) else "text"


def declared_levels(series: "Series") -> list[str]:
    """Those of a category, in their order. A polars Categorical declares none."""
    nw, native = _narwhals(), series.to_native()
    if series.implementation.is_pyarrow() or hasattr(native.dtype, "pyarrow_dtype"):
        chunks = require("pyarrow", "files").chunked_array(series.to_arrow()).chunks
        values = [value for chunk in chunks for value in chunk.dictionary.to_pylist()]
    elif series.implementation.is_polars():
        values = list(native.dtype.categories) if series.dtype == nw.Enum else []
    else:
        values = list(native.cat.categories)
    return list(dict.fromkeys(label_of(value) for value in values if value is not None))


def as_numbers(series: "Series") -> np.ndarray:
    """Floats, with NaN for gaps. Dates are days since 1970 in UTC; spans and times are days."""
    nw, values = _narwhals(), np.full(len(series), np.nan)
    present = ~series.is_null().to_numpy().astype(bool)
    if not present.any():
        return values
    series = series if present.all() else series.drop_nulls()
    if series.dtype == nw.Datetime:
        values[present] = series.dt.timestamp("us").to_numpy() / 86_400e6
    elif kind_of(series) == "date":
        values[present] = np.array(series.to_numpy(), "datetime64[us]").astype(np.int64) / 86_400e6
    elif series.dtype == nw.Duration:
        values[present] = series.to_numpy() / np.timedelta64(1, "D")
    elif series.dtype == nw.Time:
        values[present] = [
            (t.hour + t.minute / 60 + t.second / 3600) / 24 for t in series.to_list()
        ]
    else:
        values[present] = series.to_numpy()
    return values


def as_labels(series: "Series") -> tuple[list[str | None], np.ndarray]:
    """The distinct labels, with None for a gap, and each row's index among them."""
    found: dict[object, int] = {}
    codes = np.array([found.setdefault(value, len(found)) for value in series.to_list()], int)
    return [None if is_gap(value) else label_of(value) for value in found], codes


def is_gap(value: object) -> bool:
    # pandas' NA has no truth value, even when compared with itself.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)
