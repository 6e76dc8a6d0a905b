"""SQL for numbers as spreadsheets show them: percentages, money, thousands and durations."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_SPACE = "[ \u00a0\u202f]"
_UNIT = "[%$€£¥₹]"
_POINT = r"\W*([\d,]*\.(\d\d?|\d{4,})|(0?|[\d,]{4,})\.\d+)\W*"  # that cannot mark thousands
_DURATION = r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"


class Amounts(NamedTuple):
    sql: str
    unit: str  # a percent sign or a currency, or empty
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
        unit="%" if percent else "".join(units or []),
        has_commas=has_commas,
        doubtful=has_commas and not settled,
    )


def _any(table: "DuckDBPyRelation", condition: str) -> bool:
    return bool(table.aggregate(f"bool_or({condition})").fetchall()[0][0])


def points(cell: str) -> str:
    """A record: whether a point must mark decimals; a cell in which one may well mark thousands.

    That is so of 1.250 beside 999, or in euros.
    """
    three = rf"regexp_full_match({cell}, '\W*[1-9]\d{{0,2}}\.\d{{3}}\W*')"
    hint = rf"regexp_full_match({cell}, '\W*[1-9]\d\d\W*|.*€.*')"
    return (
        f"row(bool_or(regexp_full_match({cell}, '{_POINT}')), "
        f"CASE WHEN bool_or({hint}) THEN first({cell}) FILTER ({three}) END)"
    )


def are_durations(table: "DuckDBPyRelation", value: str) -> bool:
    """With seconds in all or in none, since 59:59 beside 1:00:01 is no number of hours."""
    with_seconds = f"regexp_matches({value}, ':.*:')"
    mixed = _any(table, with_seconds) and _any(table, f"NOT {with_seconds}")
    return not (mixed or _any(table, f"NOT regexp_full_match({value}, '{_DURATION}')"))


def as_days(value: str) -> str:
    """From 26:30, 26:30:00 or 1 day, 2:30:00."""
    days, hours, minutes, seconds = (
        f"('0' || regexp_extract({value}, '{_DURATION}', {at}))::DOUBLE" for at in range(1, 5)
    )
    return f"({days} + ({hours} * 3600 + {minutes} * 60 + {seconds}) / 86400)"
