"""Times and events as people code them."""

import datetime
import re

import numpy as np

from jaxreg.tables.frames import is_gap
from jaxreg.tables.labels import appearance, label_of, looks_of
from jaxreg.tables.text import listing
from jaxreg.wording import either

_EVENT = {
    "1",
    "true",
    "yes",
    "y",
    "event",
    "dead",
    "died",
    "death",
    "deceased",
    "failed",
    "failure",
}
_NO_EVENT = {"0", "false", "no", "n", "no event", "censored", "alive", "living", "survived"}
# Names of what an event is not. One with a bracket is an expression, which says so itself.
_OPPOSITE = r"(?!un|no[tn]|.*\()(.*(censor|cnsr|alive|survived).*)"
_MOST_CODES = 10  # a column with more values is no event at all


def _which_is_the_event(value: object, name: str = "status") -> str:
    return "Which value is the event? " + either(
        f"Pass a column such as {name} == {value!r}, or in a formula write "
        f"time + I({name} == {value!r}).",
        f"Say so, as in --event {name}={value}.",
    )


def check_event_name(names: list[str]) -> None:
    """`names` are those of the time and the event, if they have any."""
    if len(names) == 2 and re.fullmatch(_OPPOSITE, names[1], re.IGNORECASE):
        raise ValueError(
            f"The event's column is called {names[1]!r}, so 1 or yes may well mean no event. "
            + _which_is_the_event(0, names[1])
            + " If it holds words, put the word in place of 0."
        )


def from_records(y: np.ndarray) -> np.ndarray:
    """A structured array as columns. One of truth values goes last, as an event does."""
    names = sorted(y.dtype.names or (), key=lambda name: y.dtype[name].kind == "b")
    return np.column_stack([y[name].astype(object) for name in names])


def _as_days(name: str, time: object) -> object:
    if isinstance(time, datetime.date | np.datetime64):
        raise ValueError(
            f"The {name} holds dates, such as {time}. Subtract from each the date on which that "
            "row's follow-up began."
        )
    if isinstance(time, datetime.timedelta | np.timedelta64):
        return np.timedelta64(time, "us") / np.timedelta64(1, "D")
    return time


def as_times(name: str, values: np.ndarray) -> np.ndarray:
    """With a time span in days."""
    if values.dtype.kind in "iuf":
        return values
    return np.array([_as_days(name, time) for time in values.flat], object).reshape(values.shape)


def _as_events(values: np.ndarray) -> np.ndarray:
    """1 and 0. Values that are no codes at all are left for the check of y's range."""
    distinct = dict.fromkeys(values.tolist())
    codes = {value: appearance(label_of(value)) for value in distinct}
    if set(codes.values()) <= _EVENT | _NO_EVENT:
        return np.array([codes[value] in _EVENT for value in values.tolist()], float)
    if len(codes) > _MOST_CODES:
        return values
    shown = sorted(
        (int(code) if code.isdecimal() else value for value, code in codes.items()), key=str
    )
    likely = max(shown, key=lambda value: (str(value).isalnum(), str(value)))
    raise ValueError(f"The event holds {listing(shown, 10)}. {_which_is_the_event(likely)}")


def with_event(y: np.ndarray, value: str) -> np.ndarray:
    """Times and statuses, of which that one is the event."""
    statuses = y[:, 1].tolist()
    looks = {status: looks_of(status) for status in set(statuses)}
    for status, text in looks.items():
        if is_gap(status) or text == "unknown" or not any(map(str.isalnum, text)):
            raise ValueError(f"The event holds {status!r}, which says nothing. Drop those rows.")
    return np.c_[y[:, 0], [1 * (looks[status] == appearance(value)) for status in statuses]]


def as_numbers(y: np.ndarray) -> np.ndarray:
    """With a time span in days, and an event as 1."""
    if y.dtype.kind in "iuf" and np.isin(y[:, 1], (0, 1)).all():
        return y
    return np.column_stack([as_times("time", y[:, 0]).astype(object), _as_events(y[:, 1])])
