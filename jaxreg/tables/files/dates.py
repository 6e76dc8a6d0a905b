"""SQL for dates, times of day and durations that a file holds as text.

A column's format is found by trial. The candidates are first tried on one cell, which is quick, and
those that fit it are tried on the whole column. If two formats fit every cell but give different
dates, as day-first and month-first may, the user must choose.

Dates become timestamps. Times of day and durations become numbers of days, as they do in
`frames.as_numbers`. `cells.py` is the caller. An argument called `value` is SQL for a cell's text.
"""

import datetime
from typing import TYPE_CHECKING, NamedTuple

from jaxreg.tables.files.sql import aggregate, first_where, in_any_row, literal
from jaxreg.tables.text import listing

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

SECONDS_PER_DAY = 86_400

# Formats are written as for strptime, apart from these two. Model files hold their names.
_ISO = "iso"  # ISO 8601, such as 2024-01-31 or 2024-01-31T09:30:00+01:00
DURATION_FORMAT = "days"  # a duration, such as 26:30

# Each of these is tried with "-", "/" and "." between its parts: 2024-01-31, 31/01/2024, 1.31.24.
_DAYS_IN_DIGITS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y")
# Each of these is tried with the month's short and full name: 31 Jan 2024, January 31, 2024.
_DAYS_IN_WORDS = ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y")
_DAYS = [
    *(day.replace("-", mark) for mark in "-/." for day in _DAYS_IN_DIGITS),
    *(day.replace("%b", month) for month in ("%b", "%B") for day in _DAYS_IN_WORDS),
]
# 21:30:00, 21:30, 21.30.00, 9:30 PM and 9:30:00 PM
_TIMES = ["%H:%M:%S", "%H:%M", "%H.%M.%S", "%I:%M %p", "%I:%M:%S %p"]
# ISO's format already reads these two.
_READ_AS_ISO = ("%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M")
_DAYS_WITH_TIMES = [
    f"{day} {time}" for day in _DAYS for time in _TIMES if f"{day} {time}" not in _READ_AS_ISO
]
_ALL_FORMATS = [_ISO, *_DAYS, *_DAYS_WITH_TIMES, *_TIMES]

# Matches "26:30", "26:30:00.5" and "1 day, 2:30:00". It captures days, hours, minutes and seconds.
_DURATION = r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"


class Dates(NamedTuple):
    """How to read a column of dates or of times of day."""

    sql: str
    format: str


class _Trial(NamedTuple):
    """What came of reading a whole column in one format."""

    failed: int  # the number of cells that do not fit, apart from gaps
    checksum: int  # a hash of the dates, which is equal for two formats that give the same dates
    parsed: int  # the number of cells that fit


def read_dates(
    table: "DuckDBPyRelation",
    name: str,
    value: str,
    example: str,
    *,
    given_format: str | None,
    training_format: str | None,
) -> Dates | None:
    """Return how to read the column as dates or times of day, or None if it holds neither.

    `example` is one of its cells. `given_format` is the user's --date-format, and `training_format`
    is the format that the column had in a model's training file. Either settles an ambiguity.
    """
    if not any(char.isdigit() for char in example):
        return None
    candidates = _candidate_formats(given_format, training_format)
    formats = _formats_that_fit(table, example, candidates)
    if not formats:
        return None

    trials = _try_on_column(table, value, formats)
    complete = [form for form in formats if trials[form].failed == 0]
    if not complete:
        _refuse_partial_dates(table, name, value, trials)
        return None

    if given_format in complete:
        chosen = given_format
    elif training_format in complete:
        chosen = training_format
    elif len({trials[form].checksum for form in complete}) == 1:
        chosen = complete[0]
    else:
        raise ValueError(
            f"The dates in the column {name!r}, such as {example!r}, are ambiguous. "
            f"Choose with --date-format: {listing(complete)}."
        )

    timestamp = _timestamp(value, chosen)
    if "%y" in chosen:
        _check_century(table, name, value, timestamp)
    if chosen in _TIMES:
        return Dates(f"(epoch({timestamp}::TIME) / {SECONDS_PER_DAY})", chosen)
    return Dates(timestamp, chosen)


def _candidate_formats(given_format: str | None, training_format: str | None) -> list[str]:
    """Return the formats to try.

    A given format replaces the built-in formats for dates, apart from ISO's. Those for times of day
    are still tried, as is the training format.
    """
    formats = [given_format, _ISO, *_TIMES] if given_format else _ALL_FORMATS
    if training_format is None or training_format in (DURATION_FORMAT, *formats):
        return formats
    return [training_format, *formats]


def _timestamp(text: str, form: str) -> str:
    """Return SQL for the text as a timestamp in UTC, or NULL if it does not fit the format.

    Both branches insist on four digits for the year, or else 01-02-03 could be in the year 1.
    """
    if form == _ISO:
        timestamp = f"try_cast({text} AS TIMESTAMPTZ)::TIMESTAMP"
        starts_with_year = rf"regexp_matches({text}, '^\d{{4}}-')"
        return f"(CASE WHEN {starts_with_year} THEN {timestamp} END)"

    timestamp = f"try_strptime({text}, {literal(form)})::TIMESTAMP"
    return f"(CASE WHEN year({timestamp}) >= 1000 THEN {timestamp} END)"


def _formats_that_fit(table: "DuckDBPyRelation", example: str, formats: list[str]) -> list[str]:
    """Return the formats in which one cell can be read. The table's rows are not used."""
    readings = ", ".join(_timestamp(literal(example), form) for form in formats)
    [timestamps] = table.limit(1).select(readings).fetchall()
    return [form for form, timestamp in zip(formats, timestamps, strict=True) if timestamp]


def _try_on_column(table: "DuckDBPyRelation", value: str, formats: list[str]) -> dict[str, _Trial]:
    """Return the trial of each format, all from one pass over the column."""
    queries = []
    for form in formats:
        timestamp = _timestamp(value, form)
        parsed = f"count({timestamp})"
        queries.append(f"row(count({value}) - {parsed}, sum(hash({timestamp})), {parsed})")

    records = aggregate(table, *queries)
    return {form: _Trial(*record) for form, record in zip(formats, records, strict=True)}


def _refuse_partial_dates(
    table: "DuckDBPyRelation", name: str, value: str, trials: dict[str, _Trial]
) -> None:
    """Raise an error if the best format fits at least half the cells. With fewer, they are text."""
    best = min(trials, key=lambda form: trials[form].failed)
    if trials[best].failed > trials[best].parsed:
        return

    misfit = first_where(table, value, f"{value} IS NOT NULL AND {_timestamp(value, best)} IS NULL")
    raise ValueError(
        f"The column {name!r} holds dates, but also {misfit!r}. "
        "Spell all its dates one way, or mark a missing value with --na."
    )


def _check_century(table: "DuckDBPyRelation", name: str, value: str, timestamp: str) -> None:
    """Raise an error if a two-digit year gives a date in the future.

    Two digits are read as a year from 1969 to 2068, so a birth in '55 would be put in 2055.
    """
    today = literal(datetime.date.today().isoformat())
    future = first_where(table, value, f"{timestamp}::DATE > {today}")
    if future is not None:
        raise ValueError(
            f"The column {name!r} has two-digit years, and {future!r} may be in this century or "
            "the last. Save the dates with four digits for the year."
        )


def are_durations(table: "DuckDBPyRelation", value: str) -> bool:
    """Return whether every cell is a duration, with seconds in all of them or in none.

    Beside 1:00:01, the cell 59:59 would mean minutes and seconds, and not hours and minutes.
    """
    has_seconds = f"regexp_matches({value}, ':.*:')"  # That is, it has two colons.
    if in_any_row(table, has_seconds) and in_any_row(table, f"NOT {has_seconds}"):
        return False
    return not in_any_row(table, f"NOT regexp_full_match({value}, '{_DURATION}')")


def duration_in_days(value: str) -> str:
    """Return SQL for a duration as a number of days, so that '36:00' gives 1.5."""

    def part(group: int) -> str:
        # An absent part is extracted as '', which the leading zero makes a number.
        return f"('0' || regexp_extract({value}, '{_DURATION}', {group}))::DOUBLE"

    days, hours, minutes, seconds = (part(group) for group in (1, 2, 3, 4))
    return f"({days} + ({hours} * 3600 + {minutes} * 60 + {seconds}) / {SECONDS_PER_DAY})"
