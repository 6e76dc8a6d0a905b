"""Small pieces of DuckDB's SQL, from which the reader and the command line build their queries.

The functions that take a `table` run a query on it, and the others return SQL as a string. An
argument called `text` is itself SQL for a text value, except in `literal`. Column names and cells
come from the user's file, so they must enter a query only through `quoted` and `literal`.

These DuckDB idioms recur in this package:

    try_cast(x AS DOUBLE)     x as a number, or NULL where a plain cast would fail
    x::VARCHAR                x cast to text
    count(x)                  the number of rows in which x is not NULL
    first(x) FILTER (test)    an aggregate over only those rows that pass the test
    bool_or(test)             whether any row passes the test; bool_and, whether all do
    row(a, b)                 a record, which Python receives as the tuple (a, b)
"""

from typing import TYPE_CHECKING

from jaxreg.tables.labels import WHOLE_NUMBER

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation


def quoted(name: str) -> str:
    """Return SQL that refers to a column, such as `"unit price"`, with inner quotes doubled."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Return a Python string as an SQL string, such as `'O''Neil'` for O'Neil."""
    return "'" + text.replace("'", "''") + "'"


def as_double(text: str) -> str:
    """Return SQL for the text as a number, or NULL if it is not one."""
    # DuckDB allows underscores between digits, and would read the age band 18_24 as 1824. With a
    # letter in the underscore's place, the cast fails.
    return f"try_cast(replace({text}, '_', 'x') AS DOUBLE)"


def as_code(text: str) -> str:
    """Return SQL that gives '1' for '1.0' and leaves other text alone, as `labels.code_of` does."""
    return f"regexp_replace({text}, {literal(WHOLE_NUMBER)}, '\\1')"


def aggregate(table: "DuckDBPyRelation", *aggregates: str) -> tuple:
    """Run aggregates such as `count(*)` in one pass over the table, and return their values."""
    return table.aggregate(", ".join(aggregates)).fetchall()[0]


def in_any_row(table: "DuckDBPyRelation", condition: str) -> bool:
    """Return whether any row meets the condition."""
    [met] = aggregate(table, f"bool_or({condition})")
    return bool(met)


def first_where(table: "DuckDBPyRelation", value: str, condition: str) -> str | None:
    """Return the value in the first row that meets the condition, or None if no row does."""
    rows = table.filter(condition).select(value).limit(1).fetchall()
    return rows[0][0] if rows else None
