"""SQL that gives a file's text cells their types, or says why it cannot."""

import datetime
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from jaxreg.tables.files import amounts
from jaxreg.tables.labels import GAP_WORDS, WHOLE_NUMBER
from jaxreg.tables.survey import ERROR_CELL, FEW_WORDS, NUMBER, holds_numbers
from jaxreg.tables.suspects import TOTAL_LABEL
from jaxreg.tables.text import listing

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_IN_DIGITS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y")
_IN_WORDS = ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y")
_DAYS = [
    *(day.replace("-", mark) for mark in "-/." for day in _IN_DIGITS),
    *(day.replace("%b", month) for month in ("%b", "%B") for day in _IN_WORDS),
]
_TIMES = ["%H:%M:%S", "%H:%M", "%H.%M.%S", "%I:%M %p", "%I:%M:%S %p"]
_FORMATS = ["iso", *_DAYS, *(f"{day} {time}" for day in _DAYS[1:] for time in _TIMES), *_TIMES]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _trimmed(name: str) -> str:
    """Exports of fixed width pad their cells with spaces or with NUL."""
    return f"trim({quoted(name)}::VARCHAR, ' \t\r\u00a0' || chr(0))"


def as_double(text: str) -> str:
    """DuckDB would read the code 18_24 as 1824."""
    return f"try_cast(replace({text}, '_', 'x') AS DOUBLE)"


def as_code(text: str) -> str:
    """SQL that gives 1 for 1.0."""
    return f"regexp_replace({text}, {literal(WHOLE_NUMBER)}, '\\1')"


def _check_century(name: str, table: "DuckDBPyRelation", value: str, stamp: str) -> None:
    """Two digits are read as a year from 1969 to 2068."""
    today = literal(datetime.date.today().isoformat())
    for (late,) in table.filter(f"{stamp}::DATE > {today}").select(value).limit(1).fetchall():
        raise ValueError(
            f"The column {name!r} has two-digit years, and {late!r} may be in this century or the "
            "last. Save the dates with four digits for the year."
        )


class Profile(NamedTuple):
    """Counts of a text column's cells."""

    values: int = 0
    numbers: int = 0
    truths: int = 0
    lookalikes: int = 0  # these are numbers but for a unit or a separator
    example: str = ""  # the first value that is no number

    @property
    def is_mixed(self) -> bool:
        return 0 < self.numbers < self.values


@dataclass
class Spelling:
    """How a file writes its values. `dates` and `units` gain columns as they are found."""

    na: list[str] = field(default_factory=list)
    decimal: str | None = None  # a point, unless the file leaves room for doubt
    date_format: str | None = None
    dates: dict[str, str] = field(default_factory=dict)  # each one's format
    units: dict[str, str] = field(default_factory=dict)  # a percent sign or a currency
    renamed: list[str] = field(default_factory=list)  # the columns that repeat an earlier name

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ','; got {self.decimal!r}.")

    def _parsed(self, text: str) -> str:
        if self.decimal == ",":  # a point is then a thousands mark or a slip: never a decimal
            text = f"translate({text}, ',.', '.x')"
        return as_double(text)

    def text(self, name: str) -> str:
        """The trimmed cell, or NULL for a gap."""
        cell = _trimmed(name)
        marks = [literal(mark.strip()) for mark in self.na]
        gap = f"{cell} IN ({', '.join([literal(''), *marks])})"
        if any(mark.strip()[-1:].isdigit() for mark in self.na):  # -200 also stands for -200.0
            is_text = f"typeof({quoted(name)}) = 'VARCHAR'"  # a stored number has no spelling
            number = f"if({is_text}, {self._parsed(cell)}, {as_double(cell)})"
            gap += f" OR {number} IN ({', '.join(map(self._parsed, marks))})"
        return f"(CASE WHEN {gap} THEN NULL ELSE {cell} END)"

    def value(self, name: str) -> str:
        """As `text`, with the usual words for a gap taken as one."""
        text = self.text(name)
        return f"(CASE WHEN lower({text}) IN {GAP_WORDS} THEN NULL ELSE {text} END)"

    def number(self, name: str) -> str:
        return self._parsed(self.value(name))

    def typed_number(self, name: str) -> str:
        """For a column that the file stores as numbers."""
        return self._unless_a_gap(f"{quoted(name)}::DOUBLE")

    def _unless_a_gap(self, value: str) -> str:
        marks = ["'nan'::DOUBLE", *(self._parsed(literal(mark)) for mark in self.na)]
        return f"(CASE WHEN {value} IN ({', '.join(marks)}) THEN NULL ELSE {value} END)"

    def profile(self, name: str) -> str:
        """SQL for the fields of a `Profile`."""
        value, number = self.value(name), self.number(name)
        odd = f"{number} IS NULL AND {value} IS NOT NULL"
        return (
            f"row(count({value}), count({number}), "
            f"count(*) FILTER (lower({value}) IN ('true', 'false')), "
            f"count(*) FILTER ({odd} AND regexp_full_match({value}, {literal(NUMBER)})), "
            f"first({value}) FILTER ({odd}))"
        )

    def _moment(self, text: str, form: str) -> str:
        if form == "iso":
            stamp = f"try_cast({text} AS TIMESTAMPTZ)::TIMESTAMP"
            return f"(CASE WHEN regexp_matches({text}, '^\\d{{4}}-') THEN {stamp} END)"
        stamp = f"try_strptime({text}, {literal(form)})::TIMESTAMP"
        return f"(CASE WHEN year({stamp}) >= 1000 THEN {stamp} END)"

    def _dated(self, name: str, table: "DuckDBPyRelation", example: str) -> str | None:
        """The column as dates or times of day, if that is what it holds."""
        forms = [self.date_format, "iso", *_TIMES] if self.date_format else _FORMATS
        if self.dates.get(name) not in (None, "days", *forms):
            forms = [self.dates[name], *forms]  # the training file's, which was given by hand
        if not any(map(str.isdigit, example)):
            return None
        tried = table.limit(1).select(", ".join(self._moment(literal(example), f) for f in forms))
        forms = [form for form, found in zip(forms, tried.fetchall()[0], strict=True) if found]
        if not forms:
            return None
        value = self.value(name)
        stamps = [self._moment(value, form) for form in forms]
        tallies = (f"row(count({value}) - count({s}), sum(hash({s})), count({s}))" for s in stamps)
        found = dict(zip(forms, table.aggregate(", ".join(tallies)).fetchall()[0], strict=True))
        complete = [form for form in forms if found[form][0] == 0]
        if not complete:
            best = min(forms, key=lambda form: found[form][0])
            if found[best][0] > found[best][2]:
                return None
            odd = table.filter(f"{value} IS NOT NULL AND {self._moment(value, best)} IS NULL")
            raise ValueError(
                f"The column {name!r} holds dates, but also "
                f"{odd.select(value).limit(1).fetchall()[0][0]!r}. "
                "Spell all its dates one way, or mark a missing value with --na."
            )
        known = next((f for f in (self.date_format, self.dates.get(name)) if f in complete), None)
        if known is None and len({found[form][1] for form in complete}) > 1:
            raise ValueError(
                f"The dates in the column {name!r}, such as {example!r}, are ambiguous. "
                f"Choose with --date-format: {listing(complete)}."
            )
        form = self.dates[name] = known or complete[0]
        stamp = self._moment(value, form)
        if "%y" in form:
            _check_century(name, table, value, stamp)
        return f"(epoch({stamp}::TIME) / 86400)" if form in _TIMES else stamp

    def _timed(self, name: str, table: "DuckDBPyRelation", example: str) -> str | None:
        """As dates, or as days if it holds times of day or durations."""
        value = self.value(name)
        if ":" not in example or not amounts.are_durations(table, value):
            return self._dated(name, table, example)
        self.dates[name] = "days"
        return amounts.as_days(value)

    def _amount(self, name: str, table: "DuckDBPyRelation", example: str) -> str | None:
        """As numbers, if they have a percent sign, a currency or thousands marks."""
        value, decimal = self.value(name), self.decimal or "."
        found = amounts.find(table, value, decimal) if any(map(str.isdigit, example)) else None
        if found is None:
            return None
        if found.doubtful and self.decimal is None:
            raise ValueError(
                f"In the column {name!r}, the comma of {example!r} may mark thousands or "
                "decimals. Pass --decimal . for thousands, or --decimal , for decimals."
            )
        self.decimal = decimal if found.has_commas else self.decimal
        self.units |= {name: found.unit} if found.unit else {}
        return found.sql

    def typed(
        self, name: str, table: "DuckDBPyRelation", profile: Profile, required: bool
    ) -> str | None:
        """SQL for the column as numbers or dates, or None for text, unless one is `required`."""
        values, numbers, truths, lookalikes, example = profile
        if numbers == values:
            return self._unless_a_gap(self._parsed(_trimmed(name)))  # briefer SQL than `number`
        if truths == values:
            return f"(lower({self.value(name)}) = 'true')"
        if not numbers and (timed := self._timed(name, table, example)):
            return timed
        if amount := self._amount(name, table, example):
            return amount
        if not (required or self._numeric(name, table, (numbers + lookalikes) / values)):
            return None
        other = "." if self.decimal == "," else ","
        cure = f"If that marks a gap, pass --na {example!r}"
        if any(map(str.isdigit, example)) and not re.fullmatch(ERROR_CELL, example):
            cure = "Remove any units, and spell all its numbers one way"
            cure += f"; if {other!r} is the decimal mark, pass --decimal {other!r}" * (
                other in example
            )
        if re.fullmatch(TOTAL_LABEL, example, re.IGNORECASE):
            cure = "If that marks a row of totals, remove the row"
        otherwise = "" if required else f"; if the values are codes, pass --categorical {name!r}"
        raise ValueError(
            f"The column {name!r} should hold numbers, but holds {example!r}. {cure}{otherwise}."
        )

    def _numeric(self, name: str, table: "DuckDBPyRelation", share: float) -> bool:
        if not share:
            return False
        number = self.number(name)
        words = f"approx_top_k({self.value(name)}, {FEW_WORDS + 1}) FILTER ({number} IS NULL)"
        found = table.aggregate(f"approx_count_distinct({number}), {words}").fetchall()[0]
        return holds_numbers(share, *found)
