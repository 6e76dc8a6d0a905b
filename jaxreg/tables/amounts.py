"""SQL for numbers as spreadsheets show them: percentages, money, thousands and durations."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_SPACE = "[ \u00a0\u202f]"
_UNIT = "[%$€£¥]"
_DURATION = r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"


class Amounts(NamedTuple):
    sql: str
    percent: bool
    has_commas: bool
    doubtful: bool  # whether each comma could as well be a decimal mark


def _pattern(decimal: str) -> str:
    """A minus may stand on either side of a currency, and accounts write brackets for it."""
    marks = ("[.]" if decimal == "," else ",", _SPACE, "''")  # the last is one apostrophe in SQL
    grouped = "|".join(rf"[1-9]\d{{0,2}}({mark}\d{{3}})+" for mark in marks)
    digits = rf"(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)"
    amount = f"({_UNIT}{_SPACE}?{digits}|{digits}({_SPACE}?{_UNIT})?)"
    return rf"[-+\x{{2212}}]?{amount}|\({amount}\)|{_UNIT}{_SPACE}?-{digits}"


def find(table: "DuckDBPyRelation", value: str, decimal: str) -> Amounts | None:
    """None unless each cell is an amount, and all that are not 0 have one unit."""
    digits = f"replace(regexp_replace({value}, '[^0-9{decimal}]', '', 'g'), ',', '.')"
    size, unit = f"try_cast({digits} AS DOUBLE)", f"regexp_extract({value}, '{_UNIT}')"
    matched, units, has_commas, settled = table.aggregate(
        f"bool_and(regexp_full_match({value}, '{_pattern(decimal)}')), "
        f"list(DISTINCT {unit}) FILTER ({size} > 0), bool_or(contains({value}, ',')), "
        rf"bool_or(regexp_matches({value}, ',.*[,.]|[$£]'))"
    ).fetchall()[0]
    if not matched or len(units or []) > 1:
        return None
    percent = units == ["%"] or (units is None and _any(table, f"contains({value}, '%')"))
    sign = rf"(CASE WHEN regexp_matches({value}, '[-(\x{{2212}}]') THEN -1 ELSE 1 END)"
    return Amounts(
        sql=f"({sign} * {size} / {100 if percent else 1})",
        percent=percent,
        has_commas=has_commas,
        doubtful=has_commas and not settled,
    )


def _any(table: "DuckDBPyRelation", *conditions: str) -> bool:
    return any(table.aggregate(", ".join(f"bool_or({each})" for each in conditions)).fetchall()[0])


def shows_decimal_points(table: "DuckDBPyRelation", columns: list[str]) -> bool:
    """Whether some cell has a point that cannot mark thousands."""
    pattern = r"\W*[\d,]*\.(\d\d?|\d{4,})%?"
    return _any(table, *(f"regexp_full_match({each}::VARCHAR, '{pattern}')" for each in columns))


def are_durations(table: "DuckDBPyRelation", value: str) -> bool:
    return not _any(table, f"NOT regexp_full_match({value}, '{_DURATION}')")


def as_days(value: str) -> str:
    """From 26:30, 26:30:00 or 1 day, 2:30:00."""
    days, hours, minutes, seconds = (
        f"('0' || regexp_extract({value}, '{_DURATION}', {at}))::DOUBLE" for at in range(1, 5)
    )
    return f"({days} + ({hours} * 3600 + {minutes} * 60 + {seconds}) / 86400)"
