"""The file that `jaxreg fit` is given, read as the arguments of a fit.

Making a `TrainingTable` opens the file and takes these steps, which query it but fetch no X or y:

1. Give each column its role and its type (`columns.py`).
2. Choose the rows: those with a target, and for standard errors only the complete ones.
3. Merge the spellings of each label (`labels.py`).
4. Choose the family (`family.py`).
5. List all that was assumed on the way, so that the user can check it.

`fitting.py` then fetches the rows, either all at once or in batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.cli.columns import read_columns
from jaxreg.cli.family import choose_family, may_be_overdispersed
from jaxreg.cli.labels import (
    count_labels,
    refuse_missing_value_words,
    respelled,
    spelling_corrections,
)
from jaxreg.cli.reading import BATCH_ROWS, MAX_LISTED
from jaxreg.model.context import Context
from jaxreg.tables.frames import as_category, column_values
from jaxreg.tables.labels import refuse_lookalikes
from jaxreg.tables.text import listing

if TYPE_CHECKING:
    from pyarrow import Table

# X, y, the weights and the offset. y is None if a formula's left side takes it from X.
Batch = tuple["Table", np.ndarray | None, np.ndarray | None, np.ndarray | None]


class TrainingTable:
    """The rows and columns of a file that a model is to be fitted to.

    `for_standard_errors` drops the rows with missing values, and refuses labels that may mark one.

    Attributes:
        file: The open file.
        columns: The role and the SQL of each column.
        roles: The columns with special roles, which is short for `columns.roles`.
        where: The SQL condition for the rows that are fitted.
        rows: The number of those rows.
        family: The name of the family.
        assumed: Sentences that tell the user how the file was interpreted.
    """

    def __init__(self, options: SimpleNamespace, for_standard_errors: bool) -> None:
        self.file, self.columns = read_columns(options)
        self.roles = self.columns.roles

        row_remarks = self._keep_rows_with_target()
        if for_standard_errors:
            row_remarks += self._keep_complete_rows()

        merged_spellings = self._tidy_labels(for_standard_errors)
        self.family, family_remark = choose_family(
            options.family, self.file, self.columns, self.where
        )
        self.assumed = [family_remark, *self._remarks_on_columns(merged_spellings), *row_remarks]

    # Choosing the rows.

    def _keep_rows_with_target(self) -> list[str]:
        """Set `where` and `rows`, and return a remark on the rows that are dropped, if any are.

        A row needs a target, and also an event and a stratum if those columns were given.
        """
        file = self.file
        roles = self.roles
        sql = self.columns.sql
        if self.columns.target_is_plain_text:
            # Unlike the SQL for other text, this reads a word such as NA as a missing value.
            sql[roles.target] = file.spelling.value(roles.target)

        required = [name for name in (roles.target, roles.event, roles.strata) if name]
        self.where = " AND ".join(f"{sql[name]} IS NOT NULL" for name in required)
        self.rows, dropped = file.aggregate(
            f"count_if({self.where})", f"count_if(NOT ({self.where}))"
        )
        if dropped:
            # Blank rows are not worth reporting, so count again without them.
            [dropped] = file.aggregate(f"count_if(NOT (({self.where}) OR {file.blank}))")
        self._check_there_is_data()

        # `read_columns` has already set some rows aside.
        dropped += file.dropped
        if not dropped:
            return []
        missing = "target or stratum" if roles.strata else "target"
        remark = f"Dropped {dropped:,} row(s) with no {missing}."
        if self.columns.target_is_plain_text:
            remark += f" If NA or null is a class, pass --categorical {roles.target!r}."
        return [remark]

    def _check_there_is_data(self) -> None:
        if not self.rows:
            lack = f"no rows with a {self.roles.target!r}"
        elif not self.columns.features and self.columns.formula is None:
            lack = "no columns besides the target"
        else:
            return
        raise ValueError(f"{str(self.file.path)!r} has {lack}, so there is nothing to fit.")

    def _keep_complete_rows(self) -> list[str]:
        """Drop the rows with a missing feature, and return a remark on them, if there are any.

        The fit would fill in missing values, and standard errors would treat those as observed.
        """
        sql = self.columns.sql
        features = self.columns.features
        queries = (f"bool_or({sql[name]} IS NULL AND {self.where})" for name in features)
        # The constant keeps the query valid if there are no features.
        _, *has_missing = self.file.aggregate("1", *queries)
        incomplete = [name for name, missing in zip(features, has_missing, strict=True) if missing]

        rows_before = self.rows
        for name in incomplete:
            self.where += f" AND {sql[name]} IS NOT NULL"
        [self.rows] = self.file.aggregate(f"count(*) FILTER ({self.where})")

        names = listing(incomplete, MAX_LISTED)
        if not self.rows:
            raise ValueError(
                "Standard errors need complete rows, but every row has a missing value in "
                f"{names}. Pass the emptiest columns to --drop."
            )
        if not incomplete:
            return []
        return [
            f"Dropped {rows_before - self.rows:,} of {rows_before:,} row(s) with missing values in "
            f"{names}, since standard errors need complete rows."
        ]

    # Tidying the labels.

    def _tidy_labels(self, for_standard_errors: bool) -> list[str]:
        """Edit the columns' SQL so that each label has one spelling, and list the changes.

        Labels that may or may not be the same raise an error. For standard errors, so do labels
        that may mark a missing value.
        """
        columns = self.columns
        changes = []
        for name, counts in count_labels(self.file, columns.sql, self.where).items():
            if for_standard_errors and name != self.roles.target:
                refuse_missing_value_words(name, counts, name in columns.declared_levels)

            # Strata, and features that were passed to --categorical, are taken as written.
            is_feature = name in columns.features
            if name == self.roles.strata or (is_feature and name in columns.categorical):
                continue

            corrections = spelling_corrections(counts)
            if corrections:
                columns.sql[name] = respelled(columns.sql[name], corrections)
                changes += [f"{name}: {old} as {new}" for old, new in corrections.items()]
            if is_feature:
                remaining_labels = sorted(counts.keys() - corrections)
                self._refuse_lookalikes(name, remaining_labels)

        if for_standard_errors:
            for name, counts in count_labels(self.file, columns.group_sql, self.where).items():
                refuse_missing_value_words(name, counts, name in columns.declared_levels)
        return changes

    def _refuse_lookalikes(self, name: str, labels: list[str]) -> None:
        """Raise an error if two labels look alike, unless --categorical says that they differ."""
        if name not in self.columns.categorical:
            refuse_lookalikes(f"The column {name!r}", labels, f"pass --categorical {name!r}")

    # Saying what was assumed.

    def _remarks_on_columns(self, merged_spellings: list[str]) -> list[str]:
        """Return a sentence for each kind of assumption that was made about the columns."""
        file = self.file
        columns = self.columns
        roles = self.roles

        categories = file.texts({name: columns.sql[name] for name in columns.features})
        percentages = [name for name, unit in file.spelling.units.items() if unit == "%"]
        dates = [f"{name} as {pattern}" for name, pattern in file.spelling.dates.items()]
        has_usual_encoding = file.encoding in ("", "utf_8")

        remarks: dict[str, Sequence[str]] = {
            "Ignored as empty": columns.ignored_as_empty,
            "Ignored as row labels": columns.ignored_as_row_labels,
            "Read as categories": categories,
            "Read as shares, so that 5% is 0.05": percentages,
            "Read in the encoding": [] if has_usual_encoding else [file.encoding],
            "Read as dates or times": dates,
            "Read in their commonest spelling": merged_spellings,
            "Renamed, since the header repeats their names": list(file.renamed),
            "A baseline hazard for each": [roles.strata] if roles.strata else [],
            "At risk only after": [roles.entry] if roles.entry else [],
            "Offset by the log of": [roles.exposure] if roles.exposure else [],
        }
        return [
            f"{heading}: {listing(items, MAX_LISTED)}."
            for heading, items in remarks.items()
            if items
        ]

    def may_be_overdispersed(self) -> bool:
        """Return whether the target may vary more than its family says that it does."""
        return may_be_overdispersed(self.family, self.file, self.columns, self.where)

    def record_in(self, context: Context) -> Context:
        """Return a fitted model's context, with what it needs to read new files like this one.

        The fit was given arrays for y, the weights and so on, so it does not know their columns.
        In the context's `Roles`, False means that the fit had no weights, exposure or the like.
        """
        roles = replace(
            context.roles,
            target=self.roles.target,
            event=self.roles.event,
            event_value=self.columns.event_value,
            weights=self.roles.weights or False,
            offset=False,  # The offset that the fit was given is the log of the exposure.
            exposure=self.roles.exposure or False,
            strata=self.roles.strata or False,
            entry=self.roles.entry or False,
        )
        notes = replace(context.notes, assumed=self.assumed, spelling=self.file.spelling)
        return replace(context, roles=roles, notes=notes)

    # Fetching the values.

    def whole(self) -> Batch:
        """Return X, y, the weights and the offset for all the rows."""
        return self._as_batch(self.file.whole(self.columns.sql, self.where))

    def batches(self) -> Iterator[Batch]:
        """Make one pass over the file, and return what `whole` does for each batch of rows."""
        tables = self.file.tables(self.columns.sql, self.where, BATCH_ROWS)
        return map(self._as_batch, tables)

    def strata_and_entry(self) -> dict[str, np.ndarray]:
        """Return a Cox fit's arguments `strata` and `entry`, leaving out any that was not given."""
        arguments = {}
        for role, name in (("strata", self.roles.strata), ("entry", self.roles.entry)):
            if name:
                table = self.file.whole({role: self.columns.sql[name]}, self.where)
                arguments[role] = column_values(table, role)
        return arguments

    def group_numbers(self) -> np.ndarray | None:
        """Return the number of each row's group, or None if --groups was not given."""
        name = self.roles.groups
        if not name:
            return None

        table = self.file.whole({"group": self.columns.group_sql[name]}, self.where)
        labels = table["group"].combine_chunks()
        if labels.null_count:
            raise ValueError(
                f"The groups column {name!r} has missing values. Give each row a group."
            )
        self._refuse_lookalikes(name, labels.unique().to_pylist())
        return labels.dictionary_encode().indices.to_numpy()

    def _as_batch(self, table: "Table") -> Batch:
        """Split fetched rows into X, y, the weights and the offset."""
        roles = self.roles
        y = self._target(table)
        weights = table[roles.weights].to_numpy() if roles.weights else None
        offset = _log_exposure(table, roles.exposure) if roles.exposure else None
        X = self._features(table)

        formula = self.columns.formula
        if formula is None:
            return X, y, weights, offset
        if not formula.targets:
            return self._with_formula_names(X), y, weights, offset

        # The formula's left side computes y from X, so the outcome's columns are put back.
        outcome_names = [roles.target, roles.event] if roles.event else [roles.target]
        for name, values in zip(outcome_names, np.atleast_2d(y.T), strict=True):
            X = X.append_column(name, [values])
        return self._with_formula_names(X), None, weights, offset

    def _target(self, table: "Table") -> np.ndarray:
        """Return y. If there is an event, y has two columns: the time and the event."""
        roles = self.roles
        y = column_values(table.select([roles.target]), roles.target)
        if roles.event:
            events = column_values(table.select([roles.event]), roles.event)
            y = np.c_[y, events]

        # All numbers are read as floats, but classes should be called 0 and 1, not 0.0 and 1.0.
        has_classes = self.family in ("binomial", "multinomial")
        if has_classes and y.dtype.kind == "f" and (y % 1 == 0).all():
            y = y.astype(int)
        return y

    def _features(self, table: "Table") -> "Table":
        """Return X, in which the columns that were declared to be categories have that type."""
        features = self.columns.features
        declared_levels = self.columns.declared_levels
        X = table.select(features)
        for index, name in enumerate(features):
            if name in declared_levels and X[name].type in ("string", "large_string"):
                X = X.set_column(index, name, as_category(X[name], declared_levels[name]))
        return X

    def _with_formula_names(self, X: "Table") -> "Table":
        """Return X with its columns named as the formula spells them."""
        formula_names = self.columns.formula_names
        return X.rename_columns([formula_names.get(name, name) for name in X.column_names])


def _log_exposure(table: "Table", name: str) -> np.ndarray:
    """Return the log of the column of exposures, having checked that it is finite."""
    exposure = table[name].to_numpy()
    is_valid = (exposure > 0) & (exposure < np.inf)
    if not is_valid.all():
        first_invalid = exposure[~is_valid][0]
        shown = "a missing value" if np.isnan(first_invalid) else first_invalid
        raise ValueError(f"The exposure {name!r} must be above 0 in every row, but holds {shown}.")
    return np.log(exposure)
