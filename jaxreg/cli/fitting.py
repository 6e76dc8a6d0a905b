"""`jaxreg fit`."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from jaxreg.cli.report import check_outputs, print_model
from jaxreg.extras import require
from jaxreg.objective.penalties import ElasticNet
from jaxreg.tables.cells import Spelling
from jaxreg.tables.files import TableFile
from jaxreg.tables.frames import pop_column
from jaxreg.tables.text import listing, replacing
from jaxreg.workflows.cv import fit_cv
from jaxreg.workflows.data.inputs import check_room
from jaxreg.workflows.data.sources import Stream
from jaxreg.workflows.fit import fit
from jaxreg.workflows.results.model import Model
from jaxreg.workflows.results.outcomes import warn

BATCH_ROWS = 65_536
_FAMILIES = ("gaussian", "binomial", "multinomial", "poisson", "gamma")
# What pandas and R save beside a table: a first column with no name, or its Parquet form.
_ROW_LABELS = r"column0+|__index_level_\d+__"


def log_exposure(name: str, values: np.ndarray) -> np.ndarray:
    for value in values[~((values > 0) & (values < np.inf))][:1]:
        found = "a gap" if np.isnan(value) else value
        raise ValueError(f"The exposure {name!r} must be above 0 in every row, but holds {found}.")
    return np.log(values)


def _penalty(options: Any) -> Any:
    name = (options.penalty or ("l2" if options.l1_ratio is None else "elasticnet")).lower()
    if name == "elasticnet":
        return ElasticNet(0.5 if options.l1_ratio is None else options.l1_ratio)
    if name not in ("l1", "l2") or options.l1_ratio is not None:
        raise ValueError(
            "--penalty must be l2, l1 or elasticnet, and only the last takes --l1-ratio."
        )
    return name


class _Plan:
    """The role and type of each of the file's columns, and all that was assumed to find them."""

    def __init__(self, options: Any) -> None:
        spelling = Spelling(options.na or [], options.decimal or ".", options.date_format)
        self.file = file = TableFile(options.file, spelling, options.skip, options.target)
        given = (options.target, options.weights, options.exposure, options.groups)
        roles = [name and file.find(name) for name in given]
        self.target, self.weights, self.exposure, self.groups = roles
        if self.target in roles[1:]:
            raise ValueError(
                f"The target {self.target!r} cannot also give weights, exposure or groups."
            )
        dropped, labels = self._names(options.drop), self._names(options.categorical)
        others = [name for name in file.types if name not in (*roles, *dropped)]
        index = [name for name in others if re.fullmatch(_ROW_LABELS, name) and name not in labels]
        self.features = [name for name in others if name not in index]
        numeric = [name for name in (self.weights, self.exposure) if name]
        self.sql = file.typed([self.target, *numeric, *self.features], labels, numeric)
        worded = file.is_text(self.sql[self.target]) and self.target not in labels
        if worded:
            self.sql[self.target] = spelling.value(self.target)
        self.where = f"{self.sql[self.target]} IS NOT NULL"
        self.rows, lacking = file.aggregate(
            f"count(*) FILTER ({self.where})",
            f"count(*) FILTER (NOT ({self.where} OR {file.blank}))",
        )
        empty = [name for name in self.features if name in file.empty]
        self.features = [name for name in self.features if name not in empty]
        if not self.rows or not self.features:
            lack = (
                "no columns besides the target" if self.rows else f"no rows with a {self.target!r}"
            )
            raise ValueError(f"{str(options.file)!r} has {lack}, so there is nothing to fit.")
        self.family, reason = self._family(options.family)
        self.assumed = [f"Target {self.target!r}: family {self.family}, {reason}."]
        texts = [name for name in self.features if file.is_text(self.sql[name])]
        self._check_case([self.target] * file.is_text(self.sql[self.target]) + texts)
        for what, names in (
            ("Read as categories", texts),
            (
                "Read as dates or times",
                [f"{name} as {form}" for name, form in spelling.dates.items()],
            ),
            ("Ignored as empty", empty),
            ("Ignored as row labels", index),
            ("Offset by the log of", [self.exposure] * bool(self.exposure)),
        ):
            self.assumed += [f"{what}: {listing(names, 8)}."] * bool(names)
        keep = f" If NA or null is a class, pass --categorical {self.target!r}." * worded
        self.assumed += [f"Dropped {lacking:,} row(s) with no target.{keep}"] * bool(lacking)

    def _names(self, given: list[str] | None) -> list[str]:
        whole = {name.casefold() for name in self.file.types}
        parts = ([item] if item.casefold() in whole else item.split(",") for item in given or [])
        return [self.file.find(name) for names in parts for name in names]

    def _family(self, given: str | None) -> tuple[str, str]:
        sql = self.sql[self.target]
        if given is not None:
            allowed = _FAMILIES[-2:] if self.exposure else _FAMILIES
            if given.lower() not in allowed:
                case = " with --exposure" * bool(self.exposure)
                raise ValueError(f"--family must be one of {listing(allowed)}{case}.")
            return given.lower(), "as given"
        if self.exposure:
            return "poisson", "since there is an exposure"
        few = self.file.aggregate(f"approx_count_distinct({sql})")[0] < 10
        if few and self.file.aggregate(f"count(DISTINCT {sql})")[0] == 2:
            return "binomial", "since it has two values"
        if self.file.is_text(sql):
            return "multinomial", "since it is text"
        return "gaussian", "since it is a number"

    def _check_case(self, names: list[str]) -> None:
        # A column of ids may have too many values to count; it is refused later, by name.
        sizes = self.file.aggregate("1", *(f"approx_count_distinct({self.sql[n]})" for n in names))[
            1:
        ]
        names = [name for name, size in zip(names, sizes, strict=True) if size < 50_000]
        lists = self.file.aggregate("1", *(f"list(DISTINCT {self.sql[n]})" for n in names))[1:]
        for name, values in zip(names, lists, strict=True):
            seen: dict[str, str] = {}
            twins = [
                (seen[v.casefold()], v)
                for v in sorted(filter(None, values))
                if seen.setdefault(v.casefold(), v) != v
            ]
            if not twins:
                continue
            text = f"The column {name!r} has values that differ only in letter case: "
            if name == self.target:
                raise ValueError(f"{text}{listing(twins[0])}. Spell each class one way.")
            warn(f"{text}{listing(twins[0])}. They count as different categories.", UserWarning)

    def batches(self, rows: int) -> Iterator[tuple]:
        for table in self.file.tables(self.sql, self.where, rows):
            y = pop_column(table.select([self.target]), self.target)[1]
            if (
                y.dtype.kind == "f"
                and self.family in ("binomial", "multinomial")
                and (y % 1 == 0).all()
            ):
                y = y.astype(int)
            weights, exposure = (
                table[name].to_numpy() if name else None for name in (self.weights, self.exposure)
            )
            offset = None if exposure is None else log_exposure(self.exposure, exposure)
            yield table.select(self.features), y, weights, offset

    def group_labels(self) -> np.ndarray | None:
        if self.groups is None:
            return None
        tables = self.file.tables(
            {"g": self.file.spelling.text(self.groups)}, self.where, self.rows
        )
        column = next(tables)["g"].combine_chunks()
        if column.null_count:
            raise ValueError(f"The groups column {self.groups!r} has gaps. Give each row a group.")
        return column.indices.to_numpy()


def _fitted(plan: _Plan, options: Any) -> Model:
    settings = {
        "family": plan.family,
        "penalty": _penalty(options),
        "standardize": options.standardize,
    }
    if options.stream:
        X, y = Stream(lambda: plan.batches(BATCH_ROWS)), None
    else:
        check_room((plan.rows, len(plan.features)), 8, 4, way_out="Pass --stream.")
        [(X, y, settings["weights"], settings["offset"])] = plan.batches(plan.rows)
    if options.lam is not None:
        return fit(X, y, options.lam, **settings)
    folds = options.folds or "5"
    if folds != "loo" and not folds.isdecimal():
        raise ValueError(f"--folds must be a number or loo; got {folds!r}.")
    settings |= {"rule": options.rule, "metric": options.metric, "seed": options.seed}
    return fit_cv(
        X, y, cv=folds if folds == "loo" else int(folds), groups=plan.group_labels(), **settings
    )


def run(options: Any) -> None:
    for_folds = (
        options.plot,
        options.folds,
        options.groups,
        options.rule != "min",
        options.metric != "deviance",
    )
    if options.lam is not None and any(for_folds):
        raise ValueError(
            "--plot, --folds, --groups, --rule and --metric need cross-validation. Leave out --lam."
        )
    check_outputs([options.file], [options.output, options.plot])
    with ExitStack() as stack:  # outputs take their places only if all goes well
        output, picture = (
            path and stack.enter_context(replacing(path)) for path in (options.output, options.plot)
        )
        if picture:
            figure = require("matplotlib.figure", "plots").Figure(layout="constrained")
        plan = _Plan(options)
        model = _fitted(plan, options)
        notes = {"target": plan.target, "exposure": plan.exposure, "assumed": plan.assumed}
        model._context.notes.update(notes, spelling=asdict(plan.file.spelling))
        if picture and model.cv:
            model.cv.plot(figure.subplots())
            figure.savefig(picture, format=picture.suffix[1:] or "png", dpi=120)
        if output:
            model.save(output)
    print_model(model, options.as_json, options.top)
