"""CSV, TSV and Parquet files as typed Arrow tables, through DuckDB's readers."""

import glob
import pathlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from jaxreg.extras import require
from jaxreg.tables.cells import Spelling, literal, quoted
from jaxreg.tables.text import no_such_column

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_DATES = (
    "date",
    "timestamp",
    "timestamp with time zone",
    "timestamp_s",
    "timestamp_ms",
    "timestamp_ns",
)
_TITLE_LINES = 10
_TEXTS = ("varchar", "enum", "uuid")


def _reader(path: pathlib.Path, skip: int | None, more: str = "") -> str:
    where = f"{literal(glob.escape(str(path.resolve())))}, hive_partitioning = false"
    if path.suffix.lower() in (".parquet", ".pq"):
        return f"FROM read_parquet({where})"
    options = "header = true, all_varchar = true, comment = '', quote = '\"'"
    options += "" if skip is None else f", skip = {int(skip)}"
    return f"FROM read_csv({where}, {options}{more})"


def _is_title(header: list[str], expected: str) -> bool:
    """A spreadsheet pads a title to the table's width, so that it passes for a header."""
    named = [name.casefold() for name in header if not re.fullmatch(r"column\d+", name)]
    return len(named) <= 1 < len(header) and named != [expected.casefold()]


class TableFile:
    """`expected` is one name that the header must hold."""

    def __init__(
        self, path: pathlib.Path, spelling: Spelling, skip: int | None, expected: str
    ) -> None:
        self.path, self.spelling, self._duckdb = path, spelling, require("duckdb", "files")
        self._arrow = require("pyarrow", "files")
        if not path.is_file() or not path.stat().st_size:
            problem = "is empty" if path.is_file() else "is not a local file"
            raise ValueError(
                f"{str(path)!r} {problem}. Give the path of a CSV, TSV or Parquet file."
            )
        self._connection = self._duckdb.connect(config={**_OFFLINE, "temp_directory": ""})
        with self._reading():
            self._connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            for start in (None, *range(1, _TITLE_LINES)) if skip is None else (skip,):
                self._raw = self._connection.sql(_reader(path, start))
                if not _is_title(self._raw.columns, expected):
                    break
            else:
                self._raw = self._connection.sql(_reader(path, skip))
            self._check_widths(skip)
        self.types = {
            name: kind.id for name, kind in zip(self._raw.columns, self._raw.types, strict=True)
        }
        self.empty: list[str] = []  # columns with no values, found by `typed`

    def _check_widths(self, skip: int | None) -> None:
        """One uneven row makes the sniffer see a single column. Read strictly, to name the line."""
        first, *others = self._raw.columns
        mark = max(",;\t|", key=first.count)
        if not others and mark in first:
            columns = {f"c{i}": "VARCHAR" for i in range(first.count(mark) + 1)}
            more = f", auto_detect = false, delim = {literal(mark)}, columns = {columns}"
            self._connection.sql(_reader(self.path, skip, more)).aggregate("count(c0)").fetchall()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (self._duckdb.Error, self._arrow.ArrowException, OSError) as error:
            lines = [
                line
                for line in str(error).splitlines()
                if line.strip() and not line.startswith("Original")
            ]
            raise ValueError(
                f"Cannot read {str(self.path)!r}: {' '.join(lines[:2])[:240]} "
                "It must be Parquet, or UTF-8 text with one kind of line ending and as many cells "
                "in each row as in its header."
            ) from error

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name, whatever its case."""
        for known in self.types:
            if known.strip().casefold() == name.strip().casefold():
                return known
        hint = (
            " If a title stands above the header, pass --skip; if rows differ in length, mend them."
        )
        error = no_such_column(name, self.types)
        raise ValueError(f"{error}{hint * ('Did you mean' not in str(error))}")

    @property
    def blank(self) -> str:
        """SQL for whether a row has nothing in it."""
        cells = (f"coalesce(trim({quoted(name)}::VARCHAR), '') = ''" for name in self.types)
        return f"({' AND '.join(cells)})"

    def typed(
        self, names: Collection[str], labels: Collection[str] = (), numbers: Collection[str] = ()
    ) -> dict[str, str]:
        """SQL for each column. Those in `labels` are text; those in `numbers` may not be."""
        spelling, columns = self.spelling, {}
        unknown = [name for name in names if name not in labels and self.types[name] in _TEXTS]
        with self._reading():
            row = self._raw.aggregate(", ".join(["1", *map(spelling.profile, unknown)])).fetchall()[
                0
            ]
            profiles = dict(zip(unknown, row[1:], strict=True))
            self.empty = [name for name, profile in profiles.items() if not profile[0]]
            for name in names:
                kind, sql = self.types[name], None
                if name in profiles:
                    sql = spelling.typed(name, self._raw, profiles[name], name in numbers)
                elif kind in _DATES and name not in labels:
                    sql = f"{quoted(name)}::TIMESTAMP"
                elif kind in ("time", "interval") and name not in labels:
                    sql = f"(epoch({quoted(name)}) / 86400)"
                elif kind in ("list", "array", "struct", "map", "blob"):
                    raise ValueError(
                        f"The column {name!r} holds {kind} values. Pass --drop {name!r}."
                    )
                elif name not in labels:
                    sql = quoted(name) if kind == "boolean" else spelling.typed_number(name)
                elif kind in ("double", "float"):  # codes that were saved as 1.0
                    sql = f"regexp_replace({spelling.value(name)}, '\\.0$', '')"
                columns[name] = sql or spelling.text(name)
        return columns

    def is_text(self, sql: str) -> bool:
        return self._raw.select(sql).types[0].id == "varchar"

    def aggregate(self, *sql: str) -> tuple:
        with self._reading():
            return self._raw.aggregate(", ".join(sql)).fetchall()[0]

    def tables(self, columns: dict[str, str], where: str, rows: int) -> Iterator[Any]:
        """The chosen rows in order, `rows` at a time. Text columns are declared categorical."""
        arrow = self._arrow
        chosen = ", ".join(f"{sql} AS c{i}" for i, sql in enumerate(columns.values()))
        with self._reading():
            for batch in self._raw.filter(where).select(chosen).to_arrow_reader(rows):
                arrays = [
                    a.dictionary_encode() if arrow.types.is_string(a.type) else a
                    for a in batch.columns
                ]
                yield arrow.table(arrays, names=list(columns))
