"""The reader's second stage and its entry point: a table in a file, queried through DuckDB.

The command line opens a file, asks for SQL that gives each column its type, and reads the rows:

    file = TableFile(path, Spelling(), layout, expected="price")
    columns = file.typed(["price", "age", "city"])      # {name: SQL}
    for table in file.tables(columns, where="true", rows=65_536):
        ...                                             # an Arrow table

A Parquet file is queried as it is. Any other file is first made into one by `staging.py`. The
idioms of the SQL are explained in `sql.py`.
"""

import glob
import pathlib
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxreg.extras import require
from jaxreg.tables.files import staging
from jaxreg.tables.files.amounts import evidence_on_points
from jaxreg.tables.files.cells import Profile, Spelling
from jaxreg.tables.files.dates import SECONDS_PER_DAY
from jaxreg.tables.files.sql import aggregate, as_code, as_double, literal, quoted
from jaxreg.tables.labels import appearance
from jaxreg.tables.text import no_such_column

if TYPE_CHECKING:
    import pyarrow
    from duckdb import DuckDBPyRelation

PARQUET = (".parquet", ".pq")
# The formats that cannot be read, and the programs that write them.
_UNSUPPORTED_FORMATS = {
    ".dta": "Stata",
    ".sav": "SPSS",
    ".zsav": "SPSS",
    ".por": "SPSS",
    ".sas7bdat": "SAS",
    ".xpt": "SAS",
}

# DuckDB must neither download extensions, nor spill temporary files into the working folder.
_DUCKDB_CONFIG = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}

# DuckDB's names for the types that a column may be stored in.
_TEXT_TYPES = ("varchar", "enum", "uuid")
_FLOAT_TYPES = ("double", "float")
_TIME_TYPES = ("time", "interval")
_NESTED_TYPES = ("list", "array", "struct", "map", "blob")
_DATE_TYPES = (
    "date",
    "timestamp",
    "timestamp with time zone",
    "timestamp_s",
    "timestamp_ms",
    "timestamp_ns",
)

# To save time, only this many rows are read to tell whether a point marks decimals or thousands.
_ROWS_FOR_DECIMAL_MARK = 10_000
# A wide table's first columns nearly always settle that, so this many are tried before the rest.
_COLUMNS_FOR_DECIMAL_MARK = 30


class TableFile:
    """A table in a CSV, TSV, Parquet or spreadsheet file.

    `expected` is a name that the header should hold, such as the target's. It helps to find the
    separator, the sheet and the header.

    Attributes:
        path: The user's file.
        spelling: How the file writes its values. `typed` adds what it learns.
        types: DuckDB's name for the type in which each column is stored, in the columns' order.
        encoding: The encoding of a text file. It is empty for other files.
        renamed: For each column that repeats a name, from its new name to the written one.
        empty: The columns in which the last call of `typed` found no values. It looks only at
            those that are stored as text and are not among its `labels`.
        dropped: How many rows `keep_rows` has set aside, apart from blank ones.
    """

    def __init__(
        self, path: pathlib.Path, spelling: Spelling, layout: staging.Layout, expected: str
    ) -> None:
        self._duckdb = require("duckdb", "files")
        self._arrow = require("pyarrow", "files")
        self._parquet = require("pyarrow.parquet", "files")
        _check_readable(path)

        self.path = path
        self.spelling = spelling
        self.encoding = ""
        self.renamed: dict[str, str] = {}
        self.empty: list[str] = []
        self.dropped = 0

        self._parquet_path = path
        self._temporary_folder: tempfile.TemporaryDirectory | None = None
        self._with_fractions: set[str] = set()  # a workbook's columns that store fractions
        self._with_dates: set[str] = set()  # and those that store dates
        if path.suffix.lower() not in PARQUET:
            self._stage(layout, expected)

        self._connection = self._duckdb.connect(config=dict(_DUCKDB_CONFIG))
        self._all_rows = self._open_parquet()
        self._rows = self._all_rows  # `keep_rows` narrows these down.
        stored_types = zip(self._rows.columns, self._rows.types, strict=True)
        self.types = {name: stored_type.id for name, stored_type in stored_types}

    def _stage(self, layout: staging.Layout, expected: str) -> None:
        """Convert the file to Parquet, and keep what was learned on the way."""
        staged = staging.stage(self.path, layout, expected, self.spelling.decimal or ".")
        self.encoding = staged.encoding
        self.renamed = staged.renamed
        self._parquet_path = staged.path
        self._temporary_folder = staged.folder
        self._with_fractions = staged.with_fractions
        self._with_dates = staged.with_dates

    def _open_parquet(self) -> "DuckDBPyRelation":
        # DuckDB would take "data[1].parquet" for a pattern of names, and would add a column for a
        # folder that is named like "year=2024". The escaping and the option prevent those.
        path = literal(glob.escape(str(self._parquet_path.resolve())))
        with self._explaining_errors():
            self._connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            return self._connection.sql(f"FROM read_parquet({path}, hive_partitioning = false)")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn an error of DuckDB's or Arrow's into a short ValueError that names the file."""
        try:
            yield
        except (self._duckdb.Error, self._arrow.ArrowException, OSError) as error:
            first_lines = str(error).splitlines()[:2]
            cause = " ".join(first_lines)[:240]
            raise ValueError(f"Cannot read {str(self.path)!r}: {cause} Save it again.") from error

    def find(self, name: str) -> str:
        """Return the file's name for a column, which may differ from `name` in case or spacing."""
        if name in self.types:
            return name

        # Of two names that differ only in case, the later one is renamed. A training file's "T" and
        # "t" become "T" and "t_1", but if this file has them in the other order, they are "t" and
        # "T_1" here. So a model's names are matched with the names as they were written.
        # The columns are reversed so that the first of several equal names wins in the dict.
        by_written_name = {self.renamed.get(known, known): known for known in reversed(self.types)}
        if name in by_written_name:
            return by_written_name[name]
        stem = re.sub(r"_\d+$", "", name)  # "t" for "t_1"
        has_twin = any(other != stem and other.lower() == stem.lower() for other in by_written_name)
        if stem in by_written_name and has_twin:
            return by_written_name[stem]

        for known in self.types:
            if appearance(known) == appearance(name):
                return known

        message = str(no_such_column(name, self.types))
        if "Did you mean" not in message:
            message += " If a title stands above the header, pass --skip."
        raise ValueError(message)

    def check_unrepeated(self, names: Collection[str], known: Collection[str]) -> None:
        """Raise an error if the header repeats one of `names`, unless the repeat is in `known`."""
        for new_name, written_name in self.renamed.items():
            if written_name in names and new_name not in known:
                raise ValueError(
                    f"The header repeats the name {written_name!r}, so it is unclear which is "
                    f"meant. Rename one; the later is called {new_name!r} here, which `fit --drop` "
                    "takes."
                )

    def declared_levels(self) -> dict[str, list[str]]:
        """Return the levels, in order, of each column that a Parquet file stores as a category."""
        with self._explaining_errors(), self._parquet.ParquetFile(self._parquet_path) as file:
            is_category = self._arrow.types.is_dictionary
            names = [field.name for field in file.schema_arrow if is_category(field.type)]
            if not names or not file.metadata.num_rows:
                return {}
            first_rows = file.read_row_group(0, columns=names)
            return {name: first_rows[name].chunk(0).dictionary.to_pylist() for name in names}

    @property
    def blank(self) -> str:
        """SQL for whether a row has nothing in it."""
        return self.lacks(self.types)

    def lacks(self, names: Collection[str]) -> str:
        """Return SQL for whether each of those cells of a row is NULL, empty or only spaces."""
        tests = (f"coalesce(trim({quoted(name)}::VARCHAR), '') = ''" for name in names)
        return f"({' AND '.join(tests)})"

    def keep_rows(self, where: str) -> None:
        """Set aside the rows that fail an SQL condition, so that no later query sees them."""
        [failing] = self.aggregate(f"count(*) FILTER (NOT ({where}))")
        if failing:
            [self.dropped] = self.aggregate(f"count(*) FILTER (NOT (({where}) OR {self.blank}))")
            self._rows = self._rows.filter(where)

    def restore_rows(self) -> None:
        """Bring back the rows that were set aside. The SQL from `typed` may misread them."""
        self._rows = self._all_rows

    def typed(
        self,
        names: Collection[str],
        labels: Collection[str] = (),
        numbers: Collection[str] = (),
        codes: Collection[str] = (),
    ) -> dict[str, str]:
        """Return SQL for each named column, as numbers, truth values, timestamps or text.

        The cells decide each type, except that the columns in `labels` are always text, and those
        in `numbers` must not be. A column in `codes` is text if it mixes numbers with other values,
        such as 3 and 4a. In any other column, such a mixture may raise an error.
        """
        texts = [name for name in names if name not in labels and self.types[name] in _TEXT_TYPES]
        self._settle_decimal_mark([name for name in texts if name not in self._with_fractions])
        plain_numbers = self._columns_of_plain_numbers(texts)
        profiles = self._profiles([name for name in texts if name not in plain_numbers])
        self.empty = [name for name, profile in profiles.items() if not profile.values]

        columns = {}
        with self._explaining_errors():
            for name in names:
                if self.types[name] in _NESTED_TYPES:
                    raise ValueError(
                        f"The column {name!r} holds {self.types[name]} values. "
                        f"Pass --drop {name!r}."
                    )
                if name in labels:
                    columns[name] = self._as_labels(name)
                elif name in plain_numbers:
                    columns[name] = f"try_cast({quoted(name)} AS DOUBLE)"
                elif name not in profiles:
                    columns[name] = self._as_stored(name)
                elif name in codes and profiles[name].is_mixed:
                    columns[name] = self._as_labels(name)
                else:
                    columns[name] = self._as_inferred(name, profiles[name], name in numbers)
        return columns

    def _as_labels(self, name: str) -> str:
        """Return SQL for a column as text, with "1" for "1.0"."""
        if self.types[name] in _FLOAT_TYPES:
            # A stored NaN prints as "nan", which `value` takes for a gap and `text` does not.
            return as_code(self.spelling.value(name))
        return as_code(self.spelling.text(name))

    def _as_stored(self, name: str) -> str:
        """Return SQL for a column that a Parquet file stores in some type other than text."""
        stored_type = self.types[name]
        if stored_type in _DATE_TYPES:
            return f"{quoted(name)}::TIMESTAMP"
        if stored_type in _TIME_TYPES:
            return f"(epoch({quoted(name)}) / {SECONDS_PER_DAY})"  # epoch() gives seconds.
        if stored_type == "boolean":
            return quoted(name)
        return self.spelling.stored_number(name)

    def _as_inferred(self, name: str, profile: Profile, required: bool) -> str:
        """Return SQL for a column of text cells, in the type that they suggest."""
        spelling = self.spelling
        text = spelling.text(name)
        if name in self._with_dates:
            # A workbook's stored dates were written in ISO's format, whatever format text has.
            spelling = replace(spelling, date_format=None, dates={})
        return spelling.typed(name, self._rows, profile, required) or text

    def _settle_decimal_mark(self, names: list[str]) -> None:
        """Note that points mark decimals if a cell shows it, and refuse a cell that is in doubt."""
        if self.spelling.decimal is not None:
            return

        attempts = [names]
        if len(names) > _COLUMNS_FOR_DECIMAL_MARK:
            attempts.insert(0, names[:_COLUMNS_FOR_DECIMAL_MARK])
        query = evidence_on_points("cell")
        for some_names in attempts:
            evidence = self._aggregate_each(some_names, query, rows=_ROWS_FOR_DECIMAL_MARK)
            if any(marks_decimals for marks_decimals, _ in evidence.values()):
                self.spelling.decimal = "."
                return

        for name in names:
            _, ambiguous_cell = evidence.get(name, (False, None))
            if ambiguous_cell:
                raise ValueError(
                    f"In the column {name!r}, the point of {ambiguous_cell!r} may mark thousands "
                    "or decimals. Pass --decimal , for thousands, or --decimal . for decimals."
                )

    def _columns_of_plain_numbers(self, names: list[str]) -> set[str]:
        """Return the columns whose every cell is a finite number, so that a quick cast will do."""
        if self.spelling.na or self.spelling.decimal == ",":
            return set()
        query = f"row(count(*), count_if(isfinite({as_double('cell')})))"
        counts = self._aggregate_each(names, query)
        return {name for name, (cells, numbers) in counts.items() if numbers == cells}

    def _profiles(self, names: list[str]) -> dict[str, Profile]:
        records = self._aggregate_each(names, self.spelling.profile("cell"))
        return {name: Profile(*records.get(name, ())) for name in names}

    def _aggregate_each(
        self, names: list[str], query: str, rows: int | None = None
    ) -> dict[str, tuple]:
        """Return an aggregate's record for each column, from at most `rows` rows if that is given.

        `query` is written for a column that is called `cell`. A copy of it for each column would be
        slow in a wide table, so the columns are stacked into one, and grouped by their origin:

            c0  c1             place  cell
            a   x    becomes   c0     a
                               c1     x

        The result is empty if the table has no rows.
        """
        if not names:
            return {}

        # UNPIVOT would drop the NULLs, so they become ''.
        cells = (f"coalesce({quoted(name)}::VARCHAR, '') AS c{i}" for i, name in enumerate(names))
        stacked = "UNPIVOT cells ON COLUMNS(*) INTO NAME place VALUE cell"
        grouped = f"SELECT place, {query} FROM ({stacked}) GROUP BY place"
        with self._explaining_errors():
            source = self._rows if rows is None else self._rows.limit(rows)
            result = source.select(", ".join(cells)).query("cells", grouped)
            assert result is not None  # Only a statement other than SELECT gives None.
            records = result.fetchall()
        return {names[int(place.removeprefix("c"))]: record for place, record in records}

    def texts(self, columns: dict[str, str]) -> list[str]:
        """Return the names of those columns whose SQL gives text."""
        if not columns:
            return []
        types = self._rows.select(", ".join(columns.values())).types
        return [name for name, dtype in zip(columns, types, strict=True) if dtype.id == "varchar"]

    def is_text(self, sql: str) -> bool:
        return bool(self.texts({"": sql}))

    def aggregate(self, *sql: str) -> tuple:
        """Run aggregates such as `count(*)` in one pass over the rows, and return their values."""
        with self._explaining_errors():
            return aggregate(self._rows, *sql)

    def tables(self, columns: dict[str, str], where: str, rows: int) -> Iterator["pyarrow.Table"]:
        """Yield the rows that meet the condition `where`, in order, `rows` at a time.

        `columns` has the SQL for each column of the result, as `typed` returns it.
        """
        selected = ", ".join(f"{sql} AS c{i}" for i, sql in enumerate(columns.values()))
        with self._explaining_errors():
            for batch in self._rows.filter(where).select(selected).arrow(rows):
                yield self._arrow.table(batch.columns, names=list(columns))

    def whole(self, columns: dict[str, str], where: str) -> "pyarrow.Table":
        """Return the rows that `tables` would yield, as one table."""
        return self._arrow.concat_tables(self.tables(columns, where, staging.CELLS_PER_BATCH))


def _check_readable(path: pathlib.Path) -> None:
    """Raise an error for a file that is absent, empty, or in another program's own format."""
    cure = "Give the path of a CSV, TSV, Parquet or .xlsx file."
    if not path.is_file():
        raise ValueError(f"{str(path)!r} is not a local file. {cure}")
    if not path.stat().st_size:
        raise ValueError(f"{str(path)!r} is empty. {cure}")

    program = _UNSUPPORTED_FORMATS.get(path.suffix.lower())
    if program:
        raise ValueError(f"{str(path)!r} is a {program} file. Export it as CSV, Parquet or .xlsx.")
