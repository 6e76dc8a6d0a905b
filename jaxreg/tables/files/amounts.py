"""SQL for numbers as spreadsheets show them: "12%", "$1,250.50", "(300)" or "1 200 €".

`cells.py` tries these for a column whose cells are not all plain numbers. The regular expressions
here are run by DuckDB, inside SQL strings. An argument called `value` or `cell` is SQL for a cell's
text, and `decimal` is the decimal mark, "." or ",".
"""

from typing import TYPE_CHECKING, NamedTuple

from jaxreg.tables.files.sql import aggregate, in_any_row

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_SPACE = "[ \u00a0\u202f]"  # an ordinary space, or one of the two that do not break a line
_UNIT = "[%$€£¥₹]"
_UNICODE_MINUS = r"\x{2212}"
# Any sign of a negative amount, as in "-5" or the accountant's "(5)".
_NEGATIVE = f"[-({_UNICODE_MINUS}]"
# A cell in which a comma must mark thousands: "1,234,567", "1,234.5", or "$1,234", since dollars
# and pounds are written with a decimal point.
_COMMA_MARKS_THOUSANDS = ",.*[,.]|[$£]"

# The next three match whole cells. Their \W* allows for a sign, a unit and padding.
# A cell in which a point cannot mark thousands.
_POINT_MARKS_DECIMALS = (
    r"\W*("
    r"[\d,]*\.(\d\d?|\d{4,})"  # It is not followed by exactly three digits: 1.25 or 1.2500.
    r"|(0?|[\d,]{4,})\.\d+"  # What precedes it cannot be a group of thousands: 0.250 or 1234.250.
    r")\W*"
)
# A cell in which a point could mark either decimals or thousands, such as "1.250".
_POINT_IS_AMBIGUOUS = r"\W*[1-9]\d{0,2}\.\d{3}\W*"
# A cell that makes thousands plausible in its column: a number in the hundreds, or one in euros.
_HINTS_AT_THOUSANDS = r"\W*[1-9]\d\d\W*|.*€.*"


class Amounts(NamedTuple):
    """How to read a column of amounts."""

    sql: str  # the column as numbers, in which a percentage is a share, so that 5% is 0.05
    unit: str  # a percent sign, a currency, or empty
    has_commas: bool
    commas_are_ambiguous: bool  # whether every comma could as well be a decimal mark, as in 1,250


def _amount_pattern(decimal: str) -> str:
    """Return a regular expression for a whole cell that holds an amount."""
    point_or_comma = "[.]" if decimal == "," else ","
    apostrophe = "''"  # It is doubled because the pattern goes inside an SQL string.
    thousands_marks = (point_or_comma, _SPACE, apostrophe)

    # 1,234,567 or 1 234 567 or 1'234'567
    grouped = "|".join(rf"[1-9]\d{{0,2}}({mark}\d{{3}})+" for mark in thousands_marks)
    # 1,234.5 or 1234 or .5
    digits = rf"(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)"
    # $12 or 12 % or 12
    unsigned = f"({_UNIT}{_SPACE}?{digits}|{digits}({_SPACE}?{_UNIT})?)"

    signed = f"[-+{_UNICODE_MINUS}]?{unsigned}"  # -$12
    bracketed = rf"\({unsigned}\)"  # ($12)
    minus_after_unit = f"{_UNIT}{_SPACE}?-{digits}"  # $-12
    return f"{signed}|{bracketed}|{minus_after_unit}"


def read_amounts(table: "DuckDBPyRelation", value: str, decimal: str) -> Amounts | None:
    """Return how to read the column, or None unless all its cells are amounts in one unit."""
    # Only the digits and the decimal mark are kept, so that '-$1,234.5' gives 1234.5.
    digits = f"regexp_replace({value}, '[^0-9{decimal}]', '', 'g')"
    magnitude = f"try_cast(replace({digits}, ',', '.') AS DOUBLE)"
    unit_of_cell = f"regexp_extract({value}, '{_UNIT}')"

    # A zero is often written without its unit, so only the other cells' units are listed.
    all_are_amounts, units, has_commas, commas_mark_thousands = aggregate(
        table,
        f"bool_and(regexp_full_match({value}, '{_amount_pattern(decimal)}'))",
        f"list(DISTINCT {unit_of_cell}) FILTER ({magnitude} > 0)",
        f"bool_or(contains({value}, ','))",
        f"bool_or(regexp_matches({value}, '{_COMMA_MARKS_THOUSANDS}'))",
    )
    if not all_are_amounts or len(units or []) > 1:
        return None

    if units is None:  # Every amount is 0.
        unit = "%" if in_any_row(table, f"contains({value}, '%')") else ""
    else:
        unit = "".join(units)
    divisor = 100 if unit == "%" else 1
    sign = f"(CASE WHEN regexp_matches({value}, '{_NEGATIVE}') THEN -1 ELSE 1 END)"

    return Amounts(
        sql=f"({sign} * {magnitude} / {divisor})",
        unit=unit,
        has_commas=has_commas,
        commas_are_ambiguous=has_commas and not commas_mark_thousands,
    )


def evidence_on_points(cell: str) -> str:
    """Return an SQL aggregate that tells what the points in a column mean.

    It gives a pair. The first part is whether some point must mark decimals. The second is a cell
    whose point may well mark thousands, such as "1.250" beside "999", or NULL if there is none.
    """
    marks_decimals = f"regexp_full_match({cell}, '{_POINT_MARKS_DECIMALS}')"
    is_ambiguous = f"regexp_full_match({cell}, '{_POINT_IS_AMBIGUOUS}')"
    hints = f"regexp_full_match({cell}, '{_HINTS_AT_THOUSANDS}')"
    example = f"CASE WHEN bool_or({hints}) THEN first({cell}) FILTER ({is_ambiguous}) END"
    return f"row(bool_or({marks_decimals}), {example})"
