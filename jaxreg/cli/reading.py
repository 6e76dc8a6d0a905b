"""A file's columns in their roles, and all that was assumed to find them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.cli.formulas import NamedColumns
from jaxreg.cli.labels import count_labels, refuse_gap_words, respelled, usual_spellings
from jaxreg.cli.rows import has_target
from jaxreg.data.survival import check_event_name
from jaxreg.model.context import Context
from jaxreg.objective.families import family_name
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.files.sql import as_code, literal
from jaxreg.tables.files.staging import Layout
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.frames import as_category, column_values
from jaxreg.tables.labels import code_of, refuse_lookalikes
from jaxreg.tables.text import listing

if TYPE_CHECKING:
    from pyarrow import Table

BATCH_ROWS = 65_536
_WITH_EXPOSURE = ("poisson", "gamma", "negative_binomial")
_FAMILIES = ("gaussian", "binomial", "multinomial", *_WITH_EXPOSURE, "cox")
# What pandas and R save beside a table: a first column with no name, or its Parquet form.
_ROW_LABELS = r"column0+|__index_level_\d+__"


def _log_exposure(name: str, values: np.ndarray) -> np.ndarray:
    for value in values[~((values > 0) & (values < np.inf))][:1]:
        found = "a gap" if np.isnan(value) else value
        raise ValueError(f"The exposure {name!r} must be above 0 in every row, but holds {found}.")
    return np.log(values)


def opened(options: SimpleNamespace, spelling: Spelling, expected: str) -> TableFile:
    layout = Layout(
        skip=options.skip, header=options.header, sheet=options.sheet, encoding=options.encoding
    )
    return TableFile(options.file, spelling, layout, expected)


def named_columns(file: TableFile, given: list[str] | None) -> list[str]:
    """From an option that is repeated, or that lists names with commas."""
    whole = {name.casefold() for name in file.types}
    parts = ([item] if item.casefold() in whole else item.split(",") for item in given or [])
    return [file.find(name) for names in parts for name in names]


def event_and_value(given: str | None, columns: Iterable[str]) -> tuple[str | None, str | None]:
    """From COLUMN or COLUMN=VALUE."""
    if given is None or "=" not in given or given.casefold() in map(str.casefold, columns):
        check_event_name(["time", given] if given else [])
        return given, None
    name, _, value = given.partition("=")
    return name.strip(), code_of(value.lstrip("=").strip().lower())


class TrainingTable:
    def __init__(self, options: SimpleNamespace, complete_rows: bool) -> None:
        spelling = Spelling(options.na or [], options.decimal, options.date_format)
        self.formula = None if options.formula is None else NamedColumns.of(options.formula)
        target, event = options.target, options.event
        if self.formula is not None:
            target, event = self.formula.roles(target, event)
        elif target is None:
            raise ValueError("Name the column to predict, by --target or in a --formula.")
        self.file = opened(options, spelling, target)
        spelling.renamed = list(self.file.renamed)
        self._remarks: dict[str, Sequence[object]] = {}
        event, self.event_value = event_and_value(event, self.file.types)
        self._assign_roles(options, target, event, self.event_value)
        lacking = self._choose_rows()
        if complete_rows:
            lacking += self._keep_complete_rows()
        merged = self._settle_labels(for_errors=complete_rows)
        self.family, reason = self._family(options.family)
        self._remarks |= {
            "Read as categories": self.file.texts({n: self.sql[n] for n in self.features}),
            "Read as shares, so that 5% is 0.05": [
                n for n, u in spelling.units.items() if u == "%"
            ],
            "Read in the encoding": [self.file.encoding]
            * (self.file.encoding not in ("", "utf_8")),
            "Read as dates or times": [f"{n} as {form}" for n, form in spelling.dates.items()],
            "Read in their commonest spelling": merged,
            "Renamed, since the header repeats their names": list(self.file.renamed),
            "A baseline hazard for each": [self.strata] if self.strata else [],
            "At risk only after": [self.entry] if self.entry else [],
            "Offset by the log of": [self.exposure] if self.exposure else [],
        }
        self.assumed = [
            f"Target {self.target!r}: family {self.family}, {reason}.",
            *(f"{what}: {listing(names, 8)}." for what, names in self._remarks.items() if names),
            *lacking,
        ]

    def _assign_roles(
        self, options: SimpleNamespace, target: str, event: str | None, value: str | None
    ) -> None:
        file, given = self.file, (options.weights, options.exposure, options.groups, event)
        self.target = file.find(target)
        self.weights, self.exposure, self.groups, self.event = (n and file.find(n) for n in given)
        self.strata, self.entry = (n and file.find(n) for n in (options.strata, options.entry))
        named = self.weights, self.exposure, self.groups, self.event, self.strata, self.entry
        roles = [self.target, *filter(None, named)]
        if self.target in roles[1:]:
            raise ValueError(
                f"The target {self.target!r} cannot also be the column of another option."
            )
        dropped, codes = named_columns(file, options.drop), named_columns(file, options.categorical)
        file.check_unrepeated(roles, known=dropped)
        self._codes = codes
        file.keep_rows(has_target(file, self.target, is_label=self.target in codes))
        self.categories = {name: list[str]() for name in codes} | file.declared_levels()
        others = [name for name in file.types if name not in (*roles, *dropped)]
        index = [name for name in others if re.fullmatch(_ROW_LABELS, name) and name not in codes]
        others = self._in_formula([name for name in others if name not in index], dropped)
        numeric = [name for name in (self.weights, self.exposure, self.entry) if name]
        labels = [self.strata] if self.strata else []
        in_c = [file.find(name) for name in self.formula.coded] if self.formula else []
        self.sql = file.typed([self.target, *numeric, *labels, *others], codes, numeric, in_c)
        # The groups are labels, even if their column is also a number in the formula.
        groups = [self.groups] if self.groups else []
        self._group_sql = {name: as_code(file.spelling.text(name)) for name in groups}
        if self.event:
            self.sql[self.event] = self._events(self.event, value)
        empty = [name for name in others if name in file.empty and name not in self._spelled]
        self.features = [name for name in others if name not in empty]
        self._worded = file.is_text(self.sql[self.target]) and self.target not in codes
        self._remarks["Ignored as empty"] = empty
        self._remarks["Ignored as row labels"] = index

    def _events(self, name: str, value: str | None) -> str:
        """SQL for the event's column: its text, or whether that is the value."""
        text = as_code(f"lower({self.file.spelling.value(name)})")
        unknown = f"first({text}) FILTER (regexp_full_match({text}, '[^\\pL\\pN]+|unknown'))"
        if mark := self.file.aggregate(unknown)[0]:
            raise ValueError(
                f"The event {name!r} holds {mark!r}. To drop those rows, pass it to --na."
            )
        if value is None:
            return text
        if not self.file.aggregate(f"bool_or({text} = {literal(value)})")[0]:
            found = self.file.aggregate(f"approx_top_k({text}, 8)")[0] or []
            raise ValueError(
                f"No {name!r} is {value!r}. Choose the event from {listing(found, 8)}."
            )
        return f"({text} = {literal(value)})"

    def _in_formula(self, others: list[str], dropped: list[str]) -> list[str]:
        """The columns to read beside the target. `_spelled` has the formula's names for them."""
        formula, self._spelled = self.formula, {}
        if formula is None:
            return others
        self._spelled = {self.file.find(n): n for n in (*formula.targets, *formula.features)}
        for name in self._spelled.keys() & dropped:
            raise ValueError(f"{name!r} is both in --formula and in --drop. Take it out of one.")
        self.file.check_unrepeated(self._spelled, known=dropped)
        named = [name for name in self._spelled if name not in (self.target, self.event)]
        return list(dict.fromkeys([*others * formula.has_dot, *named]))

    def _choose_rows(self) -> list[str]:
        """Those that have a target. What is returned tells of the others."""
        file, target = self.file, self.target
        if self._worded:
            self.sql[target] = file.spelling.value(target)
        parts = filter(None, (target, self.event, self.strata))
        self.where = " AND ".join(f"{self.sql[name]} IS NOT NULL" for name in parts)
        self.rows, lacking = file.aggregate(
            *(f"count_if({no}({self.where}))" for no in ("", "NOT "))
        )
        if lacking:
            [lacking] = file.aggregate(f"count_if(NOT (({self.where}) OR {file.blank}))")
        lacking = (lacking or 0) + file.dropped
        if not self.rows or not (self.features or self.formula):
            lack = "no columns besides the target" if self.rows else f"no rows with a {target!r}"
            raise ValueError(f"{str(file.path)!r} has {lack}, so there is nothing to fit.")
        keep = f" If NA or null is a class, pass --categorical {target!r}." * self._worded
        return [
            f"Dropped {lacking:,} row(s) with no target{' or stratum' * bool(self.strata)}.{keep}"
        ] * bool(lacking)

    def _keep_complete_rows(self) -> list[str]:
        """Errors would take a filled gap for data."""
        before, lacking = self.rows, [f"{self.sql[name]} IS NULL" for name in self.features]
        found = self.file.aggregate("1", *(f"bool_or({gap} AND {self.where})" for gap in lacking))
        gappy = [name for name, has_gaps in zip(self.features, found[1:], strict=True) if has_gaps]
        self.where += "".join(f" AND {self.sql[name]} IS NOT NULL" for name in gappy)
        [self.rows] = self.file.aggregate(f"count(*) FILTER ({self.where})")
        if not self.rows:
            raise ValueError(
                f"Errors need complete rows, and each has a gap in {listing(gappy, 8)}. Pass the "
                "emptiest columns to --drop."
            )
        dropped = f"Dropped {before - self.rows:,} of {before:,} row(s) with gaps in"
        return [f"{dropped} {listing(gappy, 8)}, since errors need complete rows."] * bool(gappy)

    def _settle_labels(self, for_errors: bool) -> list[str]:
        """Give each label one spelling, in place, and list the changes.

        Before errors are given, a label that may be a gap is asked about.
        """
        merged = []
        for name, counts in count_labels(self.file, self.sql, self.where).items():
            is_feature = name in self.features
            if for_errors and name != self.target:
                refuse_gap_words(name, counts, declared=name in self.categories)
            if name == self.strata or (is_feature and name in self._codes):
                continue
            if spellings := usual_spellings(counts):
                self.sql[name] = respelled(self.sql[name], spellings)
                merged += [f"{name}: {old} as {new}" for old, new in spellings.items()]
            if is_feature:
                self._refuse_lookalikes(name, sorted(counts.keys() - spellings))
        if for_errors:
            for name, counts in count_labels(self.file, self._group_sql, self.where).items():
                refuse_gap_words(name, counts, declared=name in self.categories)
        return merged

    def _refuse_lookalikes(self, name: str, labels: list[str]) -> None:
        if name not in self._codes:
            refuse_lookalikes(f"The column {name!r}", labels, f"pass --categorical {name!r}")

    def _family(self, given: str | None) -> tuple[str, str]:
        sql = self.sql[self.target]
        timed = self.formula is not None and self.formula.timed
        if given is not None and (family_name(given) == "cox") != bool(self.event or timed):
            raise ValueError("--family cox and --event go together, with the time as --target.")
        if given is None and timed:
            raise ValueError("Two columns on the left of --formula need --family cox.")
        if self.event:
            return "cox", f"with the events in {self.event!r}"
        if given is not None:
            allowed = _WITH_EXPOSURE if self.exposure else _FAMILIES
            if family_name(given) not in allowed:
                case = " with --exposure" * bool(self.exposure)
                raise ValueError(f"--family must be one of {listing(allowed)}{case}.")
            return str(family_name(given)), "as given"
        if self.exposure:
            self._check_counts()
            return "poisson", "since it is a count with an exposure"
        if self.formula and self.formula.transformed:
            return "gaussian", "since the formula transforms it"
        few = self.file.aggregate(f"approx_count_distinct({sql})")[0] < 10
        if few and self.file.aggregate(f"count(DISTINCT {sql})")[0] == 2:
            return "binomial", "since it has two values"
        if self.file.is_text(sql):
            return "multinomial", "since it is text"
        return "gaussian", "since it is a number"

    def _is_true_of_target(self, condition: str) -> bool:
        """Whether it holds in every row. `condition` is SQL, with {y} for the target's number."""
        holds = condition.format(y=f"try_cast({self.sql[self.target]} AS DOUBLE)")
        return self.file.aggregate(f"bool_and(coalesce({holds}, false)) FILTER ({self.where})")[0]

    def _check_counts(self) -> None:
        """Amounts such as money have exposures too, so Poisson is a safe guess for counts alone."""
        if self.formula and self.formula.transformed:
            doubt = "the formula transforms the target"
        elif not self._is_true_of_target("{y} % 1 = 0"):
            doubt = f"{self.target!r} holds more than whole numbers"
        else:
            return
        raise ValueError(
            f"--exposure suggests counts, but {doubt}. Pass --family gamma for amounts above 0, "
            "or --family poisson to fit the mean of any that are 0 or more."
        )

    def may_be_overdispersed(self) -> bool:
        """Whether the family fixes the variance by the mean, and the data are free to differ."""
        if self.family != "binomial":
            return self.family == "poisson"
        is_share = self._is_true_of_target("{y} BETWEEN 0 AND 1")
        return is_share and not self._is_true_of_target("{y} IN (0, 1)")

    def batches(self) -> Iterator[tuple]:
        return map(self._arguments, self.file.tables(self.sql, self.where, BATCH_ROWS))

    def whole(self) -> tuple:
        return self._arguments(self.file.whole(self.sql, self.where))

    def _arguments(self, table: "Table") -> tuple:
        """X, y, weights and offset."""
        y = column_values(table.select([self.target]), self.target)
        y = np.c_[y, column_values(table.select([self.event]), self.event)] if self.event else y
        labelled = self.family in ("binomial", "multinomial")
        if labelled and y.dtype.kind == "f" and (y % 1 == 0).all():
            y = y.astype(int)
        weights, name = table[self.weights].to_numpy() if self.weights else None, self.exposure
        offset = _log_exposure(name, table[name].to_numpy()) if name else None
        X = table.select(self.features)
        for at, name in enumerate(self.features):
            if name in self.categories and X[name].type in ("string", "large_string"):
                X = X.set_column(at, name, as_category(X[name], self.categories[name]))
        if self.formula is None:
            return X, y, weights, offset
        if not self.formula.targets:
            return self._as_in_formula(X), y, weights, offset
        for name, values in zip((self.target, self.event), np.atleast_2d(y.T), strict=False):
            X = X.append_column(name, [values])
        return self._as_in_formula(X), None, weights, offset

    def _as_in_formula(self, X: "Table") -> "Table":
        return X.rename_columns([self._spelled.get(name, name) for name in X.column_names])

    def periods(self) -> dict[str, np.ndarray]:
        """Cox's `strata` and `entry`, where they are given."""
        roles = {"strata": self.strata, "entry": self.entry}
        sql = {role: self.sql[name] for role, name in roles.items() if name}
        return {
            role: column_values(self.file.whole({role: own}, self.where), role)
            for role, own in sql.items()
        }

    def remembered(self, context: Context) -> Context:
        """A model's context, with what it needs to read new files as this one was read."""
        roles = replace(
            context.roles,
            target=self.target,
            event=self.event,
            event_value=self.event_value,
            weights=self.weights or False,
            offset=False,  # the fit was given the log of the exposure as one
            exposure=self.exposure or False,
            strata=self.strata or False,
            entry=self.entry or False,
        )
        notes = replace(context.notes, assumed=self.assumed, spelling=self.file.spelling)
        return replace(context, roles=roles, notes=notes)

    def group_labels(self) -> np.ndarray | None:
        if self.groups is None:
            return None
        column = self.file.whole({"g": self._group_sql[self.groups]}, self.where)[
            "g"
        ].combine_chunks()
        if column.null_count:
            raise ValueError(f"The groups column {self.groups!r} has gaps. Give each row a group.")
        self._refuse_lookalikes(self.groups, column.unique().to_pylist())
        return column.dictionary_encode().indices.to_numpy()
