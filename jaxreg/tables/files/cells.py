"""The type of a column of text cells, and the SQL that converts it.

`Spelling.typed` takes the first of these readings that fits every cell apart from the gaps:

    1. plain numbers                       12.5, 1e-3
    2. truth values                        true, FALSE
    3. durations, dates or times of day    26:30, 31/01/2024    (dates.py)
    4. amounts                             12%, $1,250          (amounts.py)

A column that fits none is text, and will be a category. But if it seems meant to hold numbers (see
`patterns.holds_numbers`), an error names a cell that is not one. `table_file.TableFile` is the
caller.
"""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from jaxreg.tables.files.amounts import read_amounts
from jaxreg.tables.files.dates import DURATION_FORMAT, are_durations, duration_in_days, read_dates
from jaxreg.tables.files.sql import aggregate, as_double, literal, quoted
from jaxreg.tables.labels import GAP_WORDS
from jaxreg.tables.patterns import ERROR_CELL, MAX_GAP_MARKS, NUMBER, TOTAL_LABEL, holds_numbers

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation


class Profile(NamedTuple):
    """Counts of a text column's cells, from which its type is decided."""

    values: int = 0  # the cells that are not gaps
    numbers: int = 0
    truth_values: int = 0
    near_numbers: int = 0  # the cells that would be numbers but for a unit or a separator
    example: str = ""  # the first value that is not a number

    @property
    def is_mixed(self) -> bool:
        """Whether the column holds both numbers and other values."""
        return 0 < self.numbers < self.values


@dataclass
class Spelling:
    """How a file writes its values.

    A model keeps its training file's spelling, so that it reads new files in the same way. Pickles
    and model files therefore hold these fields. Typing a column may fill in `decimal`, `dates` and
    `units`. Most methods take a column's name, and return SQL for its cells.

    Attributes:
        na: The user's marks for a gap, from --na.
        decimal: The decimal mark. While it is None a point is assumed, and a cell that leaves room
            for doubt is an error.
        date_format: The user's --date-format.
        dates: The format of each column that was read as dates, times or durations.
        units: The percent sign or currency of each column that has one.
        renamed: The new names of the columns that repeat an earlier name in the header.
    """

    na: list[str] = field(default_factory=list)
    decimal: str | None = None
    date_format: str | None = None
    dates: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    renamed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ','; got {self.decimal!r}.")

    def text(self, name: str) -> str:
        """Return SQL for the trimmed cell, or NULL if it is empty or is one of the `na` marks."""
        cell = _trimmed(name)
        marks = [literal(mark.strip()) for mark in self.na]
        is_gap = f"{cell} IN ({', '.join([literal(''), *marks])})"

        # A mark that is a number is also compared as one, so that -200 stands for -200.0 too.
        if any(mark.strip()[-1:].isdigit() for mark in self.na):
            # A number that Parquet stores is printed with a point, whatever the decimal mark.
            is_text = f"typeof({quoted(name)}) = 'VARCHAR'"
            number = f"if({is_text}, {self._parsed(cell)}, {as_double(cell)})"
            numeric_marks = ", ".join(self._parsed(mark) for mark in marks)
            is_gap += f" OR {number} IN ({numeric_marks})"

        return _null_if(is_gap, cell)

    def value(self, name: str) -> str:
        """Return SQL as `text` does, except that a word such as "N/A" is NULL too."""
        text = self.text(name)
        # A tuple of strings prints as an SQL list: ('na', 'n/a', ...).
        return _null_if(f"lower({text}) IN {GAP_WORDS}", text)

    def number(self, name: str) -> str:
        """Return SQL for the cell as a number, or NULL if it is a gap or is not a plain number."""
        return self._parsed(self.value(name))

    def stored_number(self, name: str) -> str:
        """Return SQL for a column that a Parquet file stores as numbers, with NULL for its gaps."""
        return self._null_if_marked(f"{quoted(name)}::DOUBLE")

    def _parsed(self, text: str) -> str:
        """Return SQL for some text as a number, by the file's decimal mark."""
        if self.decimal == ",":
            # '1,5' becomes '1.5'. A point is then a thousands mark or a slip, so it becomes a
            # letter, which makes the cast fail.
            text = f"translate({text}, ',.', '.x')"
        return as_double(text)

    def _null_if_marked(self, number: str) -> str:
        """Return SQL for a number, or NULL if it is NaN or equals one of the `na` marks."""
        marks = ["'nan'::DOUBLE", *(self._parsed(literal(mark)) for mark in self.na)]
        return _null_if(f"{number} IN ({', '.join(marks)})", number)

    def profile(self, name: str) -> str:
        """Return an SQL aggregate that gives the fields of the column's `Profile`."""
        value = self.value(name)
        number = self.number(name)
        is_no_number = f"{number} IS NULL AND {value} IS NOT NULL"
        fields = [
            f"count({value})",
            f"count({number})",
            f"count(*) FILTER (lower({value}) IN ('true', 'false'))",
            f"count(*) FILTER ({is_no_number} AND regexp_full_match({value}, {literal(NUMBER)}))",
            f"first({value}) FILTER ({is_no_number})",
        ]
        return f"row({', '.join(fields)})"

    def typed(
        self, name: str, table: "DuckDBPyRelation", profile: Profile, required: bool
    ) -> str | None:
        """Return SQL for the column as numbers, truth values or dates, or None if it is text.

        If a type is `required`, as it is for weights, then text is an error.
        """
        if profile.numbers == profile.values:
            # This gives the same as `number` here, in shorter SQL.
            return self._null_if_marked(self._parsed(_trimmed(name)))
        if profile.truth_values == profile.values:
            return f"(lower({self.value(name)}) = 'true')"

        if profile.numbers == 0:
            times = self._as_times(name, table, profile.example)
            if times is not None:
                return times

        amounts = self._as_amounts(name, table, profile.example)
        if amounts is not None:
            return amounts

        if required or self._seems_numeric(name, table, profile):
            raise self._not_a_number_error(name, profile.example, required)
        return None

    def _as_times(self, name: str, table: "DuckDBPyRelation", example: str) -> str | None:
        """Return SQL for the column as durations, dates or times of day, and note its format."""
        value = self.value(name)
        if ":" in example and are_durations(table, value):
            self.dates[name] = DURATION_FORMAT
            return duration_in_days(value)

        dates = read_dates(
            table,
            name,
            value,
            example,
            given_format=self.date_format,
            training_format=self.dates.get(name),
        )
        if dates is None:
            return None
        self.dates[name] = dates.format
        return dates.sql

    def _as_amounts(self, name: str, table: "DuckDBPyRelation", example: str) -> str | None:
        """Return SQL for the column as amounts, and note its unit and what its commas imply."""
        if not _has_digit(example):
            return None
        decimal = self.decimal or "."
        amounts = read_amounts(table, self.value(name), decimal)
        if amounts is None:
            return None

        if amounts.commas_are_ambiguous and self.decimal is None:
            raise ValueError(
                f"In the column {name!r}, the comma of {example!r} may mark thousands or "
                "decimals. Pass --decimal . for thousands, or --decimal , for decimals."
            )
        if amounts.has_commas:
            self.decimal = decimal
        if amounts.unit:
            self.units[name] = amounts.unit
        return amounts.sql

    def _seems_numeric(self, name: str, table: "DuckDBPyRelation", profile: Profile) -> bool:
        """Return whether a column that fits no type seems meant to hold numbers."""
        number_share = (profile.numbers + profile.near_numbers) / profile.values
        if not number_share:
            return False

        # Fetching one word more than the limit is enough to show that the limit is exceeded.
        number = self.number(name)
        distinct_numbers, commonest_words = aggregate(
            table,
            f"approx_count_distinct({number})",
            f"approx_top_k({self.value(name)}, {MAX_GAP_MARKS + 1}) FILTER ({number} IS NULL)",
        )
        return holds_numbers(number_share, distinct_numbers, commonest_words)

    def _not_a_number_error(self, name: str, example: str, required: bool) -> ValueError:
        """Return the error for a stray cell among numbers, with advice that suits that cell."""
        if re.fullmatch(TOTAL_LABEL, example, re.IGNORECASE):
            cure = "If that marks a row of totals, remove the row"
        elif _has_digit(example) and not re.fullmatch(ERROR_CELL, example):
            cure = "Remove any units, and spell all its numbers one way"
            other_mark = "." if self.decimal == "," else ","
            if other_mark in example:
                cure += f"; if {other_mark!r} is the decimal mark, pass --decimal {other_mark!r}"
        else:
            cure = f"If that marks a missing value, pass --na {example!r}"

        if not required:
            cure += f"; if the values are codes, pass --categorical {name!r}"
        return ValueError(
            f"The column {name!r} should hold numbers, but holds {example!r}. {cure}."
        )


def _trimmed(name: str) -> str:
    """Return SQL for a cell without white space at its ends, or the NULs that some exports add."""
    return f"trim({quoted(name)}::VARCHAR, ' \t\r\u00a0' || chr(0))"


def _null_if(condition: str, value: str) -> str:
    return f"(CASE WHEN {condition} THEN NULL ELSE {value} END)"


def _has_digit(text: str) -> bool:
    return any(char.isdigit() for char in text)
