"""Tables in files as typed Arrow tables, through DuckDB."""

import glob
import itertools
import pathlib
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jaxreg.extras import require
from jaxreg.tables.files import amounts, delimited, footnotes, workbooks
from jaxreg.tables.files.cells import Profile, Spelling, as_code, as_double, literal, quoted
from jaxreg.tables.files.delimited import Row
from jaxreg.tables.files.header import Header, body, find_header
from jaxreg.tables.labels import appearance
from jaxreg.tables.text import no_such_column

if TYPE_CHECKING:
    import pyarrow

PARQUET = (".parquet", ".pq")
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_DATES = (
    "date", "timestamp", "timestamp with time zone", "timestamp_s", "timestamp_ms", "timestamp_ns",
)  # fmt: skip
_TEXTS = ("varchar", "enum", "uuid")
_CELLS_AT_ONCE = 2**20
_ROWS_FOR_POINTS = 10_000  # that are read to tell what a point marks
_FIRST_COLUMNS = 30  # of a wide table, which nearly always settle that
_OTHER_PROGRAMS = {
    ".dta": "Stata", ".sav": "SPSS", ".zsav": "SPSS", ".por": "SPSS", ".sas7bdat": "SAS",
    ".xpt": "SAS",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the table stands in its file. None leaves that to be found."""

    skip: int | None
    header: bool | None
    sheet: str | None
    encoding: str | None


class TableFile:
    """`expected` is one name that the header should hold.

    Text and workbooks are split into cells once, and kept as a temporary Parquet file.
    """

    def __init__(
        self, path: pathlib.Path, spelling: Spelling, layout: Layout, expected: str
    ) -> None:
        self.path, self.spelling, self._duckdb = path, spelling, require("duckdb", "files")
        self._arrow, self._parquet = (
            require("pyarrow", "files"),
            require("pyarrow.parquet", "files"),
        )
        if not path.is_file() or not path.stat().st_size:
            problem = "is empty" if path.is_file() else "is not a local file"
            raise ValueError(
                f"{str(path)!r} {problem}. Give the path of a CSV, TSV, Parquet or .xlsx file."
            )
        if maker := _OTHER_PROGRAMS.get(path.suffix.lower()):
            raise ValueError(
                f"{str(path)!r} is a {maker} file. Export it as CSV, Parquet or .xlsx."
            )
        self.encoding = ""  # that of a text file
        self.renamed: dict[str, str] = {}  # columns that repeat a name, and that name
        self.empty: list[str] = []  # columns with no values, found by `typed`
        self.dropped = 0  # how many rows `keep_rows` has set aside, apart from empty ones
        self._with_fractions: set[str] = set()  # a workbook's columns that store fractions
        self._with_dates: set[str] = set()  # and those that store dates
        is_parquet = path.suffix.lower() in PARQUET
        self._stored = path if is_parquet else self._split(layout, expected)
        self._connection = self._duckdb.connect(config={**_OFFLINE, "temp_directory": ""})
        where = literal(glob.escape(str(self._stored.resolve())))
        with self._reading():
            self._connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            self._raw = self._connection.sql(
                f"FROM read_parquet({where}, hive_partitioning = false)"
            )
        self._every_row = self._raw
        self.types = {
            name: kind.id for name, kind in zip(self._raw.columns, self._raw.types, strict=True)
        }

    def _header_and_rows(self, layout: Layout, expected: str) -> tuple[Header, Iterator[Row]]:
        name = None if layout.header is False else expected
        sheet = workbooks.Sheet(rows=[], with_fractions=set(), with_dates=set())
        if self.path.suffix.lower() in workbooks.SUFFIXES:
            decimal = self.spelling.decimal or "."
            sheet = workbooks.read(self.path, layout.sheet, name, layout.skip or 0, decimal)
            rows: Iterator[Row] = iter(sheet.rows)
        else:
            self.encoding = layout.encoding or delimited.encoding_of(self.path)
            rows = delimited.text_rows(self.path, self.encoding, name, layout.skip)
        sample = list(itertools.islice(rows, delimited.SAMPLE))
        header = find_header(sample, name, layout.header, fixed=layout.skip is not None)
        self._with_fractions = {header.names[at] for at in sheet.with_fractions}
        self._with_dates = {header.names[at] for at in sheet.with_dates}
        return header, itertools.chain(sample, rows)

    def _split(self, layout: Layout, expected: str) -> pathlib.Path:
        header, rows = self._header_and_rows(layout, expected)
        self.renamed, self._folder = header.renamed, tempfile.TemporaryDirectory()
        arrow, stored = self._arrow, pathlib.Path(self._folder.name, "cells.parquet")
        schema = arrow.schema([(name, arrow.string()) for name in header.names])
        cells = body(header, footnotes.rejoined(header, rows))
        size = _CELLS_AT_ONCE // len(schema) + 1
        with self._parquet.ParquetWriter(stored, schema, write_statistics=False) as writer:
            while flat := list(itertools.chain.from_iterable(itertools.islice(cells, size))):
                columns = [flat[at :: len(schema)] for at in range(len(schema))]
                writer.write_table(arrow.table(columns, schema=schema))
        return stored

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (self._duckdb.Error, self._arrow.ArrowException, OSError) as error:
            cause = " ".join(str(error).splitlines()[:2])[:240]
            raise ValueError(f"Cannot read {str(self.path)!r}: {cause} Save it again.") from error

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name, whatever its case."""
        if name in self.types:
            return name
        # Of names that differ only in letter case, either may have come second and been renamed.
        written = {self.renamed.get(known, known): known for known in reversed(self.types)}
        if name in written:
            return written[name]
        stem = re.sub(r"_\d+$", "", name)
        if stem in written and any(stem != w and stem.lower() == w.lower() for w in written):
            return written[stem]
        for known in self.types:
            if appearance(known) == appearance(name):
                return known
        error = no_such_column(name, self.types)
        hint = " If a title stands above the header, pass --skip."
        raise ValueError(f"{error}{hint * ('Did you mean' not in str(error))}")

    def check_unrepeated(self, names: Collection[str], known: Collection[str]) -> None:
        """Each of `names` must be one column's alone, unless its repeats are `known`."""
        for new, name in self.renamed.items():
            if name in names and new not in known:
                raise ValueError(
                    f"The header repeats the name {name!r}, so it is unclear which is meant. "
                    f"Rename one; the later is called {new!r} here, which `fit --drop` takes."
                )

    def declared_levels(self) -> dict[str, list[str]]:
        """Those of the columns that a Parquet file stores as categories."""
        with self._reading(), self._parquet.ParquetFile(self._stored) as file:
            is_category = self._arrow.types.is_dictionary
            names = [field.name for field in file.schema_arrow if is_category(field.type)]
            if not (names and file.metadata.num_rows):
                return {}
            first = file.read_row_group(0, columns=names)
            return {name: first[name].chunk(0).dictionary.to_pylist() for name in names}

    @property
    def blank(self) -> str:
        """SQL for whether a row has nothing in it."""
        return self.lacks(self.types)

    def lacks(self, names: Collection[str]) -> str:
        """SQL for whether a row has nothing in those columns."""
        cells = (f"coalesce(trim({quoted(name)}::VARCHAR), '') = ''" for name in names)
        return f"({' AND '.join(cells)})"

    def keep_rows(self, where: str) -> None:
        """From now on, only those are typed, counted and read."""
        [others] = self.aggregate(f"count(*) FILTER (NOT ({where}))")
        if others:
            [self.dropped] = self.aggregate(f"count(*) FILTER (NOT (({where}) OR {self.blank}))")
            self._raw = self._raw.filter(where)

    def restore_rows(self) -> None:
        """Bring back those that `keep_rows` set aside. Their cells that fit no type are gaps."""
        self._raw = self._every_row

    def typed(
        self,
        names: Collection[str],
        labels: Collection[str] = (),
        numbers: Collection[str] = (),
        codes: Collection[str] = (),
    ) -> dict[str, str]:
        """SQL for each column. Those in `labels` are text; those in `numbers` may not be.

        Those in `codes` are text if they mix numbers with anything else, as stages 3 and 4a do.
        """
        spelling, columns = self.spelling, {}
        unknown = [name for name in names if name not in labels and self.types[name] in _TEXTS]
        self._check_points([name for name in unknown if name not in self._with_fractions])
        plain = self._plain_numbers(unknown)
        unknown = [name for name in unknown if name not in plain]
        with self._reading():
            found = self._by_column(unknown, spelling.profile("cell"))
            profiles = {name: Profile(*found.get(name, ())) for name in unknown}
            self.empty = [name for name, profile in profiles.items() if not profile.values]
            for name in names:
                kind, sql, text = self.types[name], None, spelling.text(name)
                if name in plain:
                    sql = f"try_cast({quoted(name)} AS DOUBLE)"
                elif name in codes and name in profiles and profiles[name].is_mixed:
                    sql = as_code(text)
                elif name in profiles:
                    own = self._spelling_of(name)
                    sql = own.typed(name, self._raw, profiles[name], name in numbers)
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
                elif kind in ("double", "float"):
                    sql = as_code(spelling.value(name))
                columns[name] = sql or (as_code(text) if name in labels else text)
        return columns

    def _spelling_of(self, name: str) -> Spelling:
        """No format that was given for text applies to the dates that a workbook stores."""
        if name in self._with_dates:
            return replace(self.spelling, date_format=None, dates={})
        return self.spelling

    def _by_column(
        self, names: list[str], aggregate: str, rows: int | None = None
    ) -> dict[str, tuple]:
        """A record about each column's `cell`s. One expression serves all, so that it is quick."""
        if not names:
            return {}
        cells = (f"coalesce({quoted(name)}::VARCHAR, '') AS c{at}" for at, name in enumerate(names))
        long = "UNPIVOT cells ON COLUMNS(*) INTO NAME place VALUE cell"
        with self._reading():
            wide = (self._raw if rows is None else self._raw.limit(rows)).select(", ".join(cells))
            found = wide.query("cells", f"SELECT place, {aggregate} FROM ({long}) GROUP BY place")
            return {names[int(place[1:])]: record for place, record in found.fetchall()}

    def _check_points(self, names: list[str]) -> None:
        """That they mark decimals, unless the user has said which does."""
        if self.spelling.decimal is not None:
            return
        for some in [names[:_FIRST_COLUMNS], names] if len(names) > _FIRST_COLUMNS else [names]:
            found = self._by_column(some, amounts.points("cell"), rows=_ROWS_FOR_POINTS)
            if any(marks_decimals for marks_decimals, _ in found.values()):
                self.spelling.decimal = "."
                return
        for name in (name for name in names if found.get(name, (False, None))[1]):
            raise ValueError(
                f"In the column {name!r}, the point of {found[name][1]!r} may mark thousands or "
                "decimals. Pass --decimal , for thousands, or --decimal . for decimals."
            )

    def _plain_numbers(self, names: list[str]) -> set[str]:
        """The columns in which every cell is a number as it stands, which are quick to read."""
        if self.spelling.na or self.spelling.decimal == ",":
            return set()
        found = self._by_column(names, f"row(count(*), count_if(isfinite({as_double('cell')})))")
        return {name for name, (rows, numbers) in found.items() if numbers == rows}

    def texts(self, columns: dict[str, str]) -> list[str]:
        """The names of those whose SQL gives text."""
        kinds = self._raw.select(", ".join(columns.values())).types if columns else []
        return [name for name, kind in zip(columns, kinds, strict=True) if kind.id == "varchar"]

    def is_text(self, sql: str) -> bool:
        return bool(self.texts({"": sql}))

    def aggregate(self, *sql: str) -> tuple:
        with self._reading():
            return self._raw.aggregate(", ".join(sql)).fetchall()[0]

    def tables(self, columns: dict[str, str], where: str, rows: int) -> Iterator["pyarrow.Table"]:
        """The chosen rows in order, `rows` at a time."""
        chosen = ", ".join(f"{sql} AS c{i}" for i, sql in enumerate(columns.values()))
        with self._reading():
            for batch in self._raw.filter(where).select(chosen).arrow(rows):
                yield self._arrow.table(batch.columns, names=list(columns))

    def whole(self, columns: dict[str, str], where: str) -> "pyarrow.Table":
        return self._arrow.concat_tables(self.tables(columns, where, _CELLS_AT_ONCE))
