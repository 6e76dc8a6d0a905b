"""Columns of pandas, polars and Arrow frames as plain numbers or labels."""

from numbers import Number
from typing import Any

import numpy as np

from jaxreg.extras import require
from jaxreg.tables.text import no_such_column


def is_frame(X: Any) -> bool:
    return not isinstance(X, np.ndarray) and hasattr(type(X), "columns")


def _narwhals() -> Any:
    return require("narwhals.stable.v2", "frames")


def _wrapped(frame: Any) -> Any:
    if hasattr(type(frame), "collect"):
        raise ValueError("X is a lazy frame. Call .collect() on it first.")
    if hasattr(frame, "to_batches") or not hasattr(frame, "num_rows"):
        return _narwhals().from_native(frame, eager_only=True)
    return _narwhals().from_native(require("pyarrow", "files").table(frame))  # a record batch


def series_of(frame: Any) -> dict[str, Any]:
    return {str(series.name): series for series in _wrapped(frame).iter_columns()}


def pop_column(frame: Any, name: str) -> tuple[Any, np.ndarray]:
    """The frame without the column, and the column."""
    wrapped = _wrapped(frame)
    if name not in wrapped.columns:
        raise no_such_column(name, wrapped.columns)
    series = wrapped.get_column(name)
    values = series.to_numpy() if series.dtype.is_numeric() else np.array(series.to_list(), object)
    return wrapped.drop(name).to_native(), values


def is_column_of(frame: Any, series: Any) -> bool:
    """Whether the frame has a column with the same name and values."""
    name = getattr(series, "name", None)
    twin = series_of(frame).get(name) if isinstance(name, str) else None
    return twin is not None and twin.to_list() == list(series)


def kind_of(series: Any) -> str:
    """One of "number", "date", "category" (declared so) and "text"."""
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


def as_numbers(series: Any) -> np.ndarray:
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


def _label(value: Any) -> str | None:
    if isinstance(value, float):  # a column of codes turns to floats once it has a gap
        return None if value != value else str(int(value)) if value.is_integer() else str(value)
    return str(value)


def as_labels(series: Any) -> tuple[list[str | None], np.ndarray]:
    """The distinct labels, with None for a gap, and each row's index among them."""
    present = ~series.is_null().to_numpy().astype(bool)
    found: dict[Any, int] = {}
    codes = np.zeros(len(series), int)
    codes[present] = [found.setdefault(v, len(found) + 1) for v in series.drop_nulls().to_list()]
    return [None, *map(_label, found)], codes
