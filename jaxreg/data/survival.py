"""Convert a survival target to numbers: a column of times, and a column that is 1 for an event.

People code these in many ways. A time may be a duration, and an event may be True, "yes" or "dead".
Reading the event backwards would still give a plausible fit, so a coding that is not clear is
refused, with a message that says how to state it. `targets.py` calls this for a Cox model's y.
"""

import datetime
import re

import numpy as np

from jaxreg.tables.frames import is_gap
from jaxreg.tables.labels import appearance, label_key, label_of
from jaxreg.tables.text import listing
from jaxreg.wording import either

# The labels whose meaning is clear, in lower case.
_EVENT_LABELS = {
    "1", "true", "yes", "y", "event", "dead", "died", "death", "deceased", "failed", "failure",
}  # fmt: skip
_CENSORED_LABELS = {
    "0", "false", "no", "n", "no event", "censored", "alive", "living", "survived",
}  # fmt: skip

# Matches the name of a column in which 1 probably means that there was no event.
_CENSORING_NAME = re.compile(
    r"""
    (?!un|no[tn])  # A negation, such as "uncensored" or "not_alive", does name the event.
    (?!.*\()       # So does a formula's expression, such as I(censored == 0).
    .*(censor|cnsr|alive|survived).*
    """,
    re.IGNORECASE | re.VERBOSE,
)

# A column with more distinct values than this is taken to be the wrong column, and not an unclear
# coding of events. The number is a tuning choice.
_MAX_EVENT_CODES = 10


def as_numbers(y: np.ndarray, event_name: str | None) -> np.ndarray:
    """Return the columns (time, event) with durations in days, and with events as 1 and 0."""
    if y.dtype.kind in "iuf" and np.isin(y[:, 1], (0, 1)).all():
        return y
    times = as_times("time", y[:, 0]).astype(object)
    events = _as_events(y[:, 1], event_name)
    return np.column_stack([times, events])


def from_records(y: np.ndarray) -> np.ndarray:
    """Return the fields of a structured array as columns. A boolean, the event, goes last."""
    fields = sorted(y.dtype.names or (), key=lambda field: y.dtype[field].kind == "b")
    return np.column_stack([y[field].astype(object) for field in fields])


def as_times(name: str, values: np.ndarray) -> np.ndarray:
    """Return the values of the argument `name` with durations in days, and refuse dates."""
    if values.dtype.kind in "iuf":
        return values
    days = [_in_days(name, time) for time in values.flat]
    return np.array(days, object).reshape(values.shape)


def _in_days(name: str, time: object) -> object:
    if isinstance(time, datetime.date | np.datetime64):
        raise ValueError(
            f"The {name} holds dates, such as {time}. Subtract from each the date on which that "
            "row's follow-up began."
        )
    if isinstance(time, datetime.timedelta | np.timedelta64):
        return np.timedelta64(time, "us") / np.timedelta64(1, "D")
    return time


def _as_events(values: np.ndarray, name: str | None) -> np.ndarray:
    """Return 1 for each event and 0 for each censored row, if the labels say which is which."""
    statuses = values.tolist()
    label_for = {status: appearance(label_of(status)) for status in dict.fromkeys(statuses)}
    if set(label_for.values()) <= _EVENT_LABELS | _CENSORED_LABELS:
        return np.array([label_for[status] in _EVENT_LABELS for status in statuses], float)
    if len(label_for) > _MAX_EVENT_CODES:
        return values  # `targets.encode` goes on to refuse these.

    codes = [int(label) if label.isdecimal() else status for status, label in label_for.items()]
    codes.sort(key=str)
    # The example in the message uses the last plain code, such as the 2 of a coding by 1 and 2.
    example = max(codes, key=lambda code: (str(code).isalnum(), str(code)))
    raise ValueError(
        f"The event column holds the values {listing(codes, _MAX_EVENT_CODES)}, and it is not "
        f"clear which one means that the event happened. {_how_to_state_event(example, name)}"
    )


def with_event(y: np.ndarray, value: str) -> np.ndarray:
    """Return the columns (time, status) as (time, event), where the status `value` is the event."""
    statuses = y[:, 1].tolist()
    label_for = {status: label_key(status) for status in set(statuses)}

    # Any other status counts as censored, which would be wrong for one that is simply not known.
    for status, label in label_for.items():
        is_placeholder = not any(character.isalnum() for character in label)
        if is_gap(status) or label == "unknown" or is_placeholder:
            raise ValueError(
                f"The event column holds {status!r}, which does not say whether the event "
                "happened. Drop those rows."
            )

    event_label = appearance(value)
    events = [int(label_for[status] == event_label) for status in statuses]
    return np.c_[y[:, 0], events]


def check_event_name(names: list[str]) -> None:
    """Refuse an event column with a name such as "censored". `names` is [time, event], or []."""
    if len(names) != 2:
        return
    event = names[1]
    if _CENSORING_NAME.fullmatch(event):
        raise ValueError(
            f"The event column is called {event!r}, so it is not clear whether 1 or yes means "
            f"that the event happened, or that it did not. {_how_to_state_event(0, event)} "
            "That is right if 0 means that the event happened. If 1 or a word means that, put it "
            "in place of 0."
        )


def _how_to_state_event(value: object, column: str | None) -> str:
    """Return a sentence that shows how to say that `value` is the event."""
    opening = "Pass"
    if column is None:
        column = "status"
        opening = f"If the column is called {column}, pass"
    comparison = f"{column} == {value!r}"
    return either(
        f"{opening} true or false values, such as {comparison}, or in a formula write "
        f"time + I({comparison}).",
        f"{opening} the event's value too, as in --event {column}={value}.",
    )
