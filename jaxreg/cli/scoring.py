"""`jaxreg score`: compare a saved model's predictions with the outcomes in a file.

The outcome is the target, together with the event for a Cox model. This module finds its columns
and reads the rows that have one. `model/scoring.py` computes the metrics. The "kind" of a column
is explained in `new_tables.py`.
"""

from collections.abc import Collection
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from jaxreg.cli.formulas import FormulaColumns
from jaxreg.cli.labels import count_labels, respelled, spelling_corrections
from jaxreg.cli.new_tables import needed_columns, open_new_table, sql_for_columns
from jaxreg.cli.reading import parse_event
from jaxreg.cli.report import check_outputs, figure_saved_to, note, print_json
from jaxreg.cli.rows import has_target
from jaxreg.data.roles import Roles
from jaxreg.model import calibration, scoring, summary
from jaxreg.model.model import Model, load
from jaxreg.scoring.metrics import comparable
from jaxreg.tables.files.sql import literal
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.workflows.progress import progress

_METRICS_BY_FAMILY = {
    "binomial": ("deviance", "auc", "error_rate"),
    "multinomial": ("deviance", "error_rate"),
    "cox": ("deviance", "concordance"),
}
_METRICS_OF_OTHER_FAMILIES = ("deviance", "mae", "r2", "correlation")

# The plot is square, since its two axes are on the same scale.
_PLOT_INCHES = 5.5


def run(options: SimpleNamespace) -> None:
    """Print the model's scores on `options.file`, and draw its calibration if that is wanted."""
    check_outputs([options.model, options.file], [options.plot])
    model = load(options.model)
    model._context = replace(model._context, roles=_roles_with_options(model, options))
    metrics = _metrics_for(model)

    with progress("Scoring"):
        outcomes = _read_outcomes(model, options)
        scores = {metric: _score_or_nan(model, outcomes, metric) for metric in metrics}

    if options.plot:
        with figure_saved_to(options.plot) as figure:
            figure.set_size_inches(_PLOT_INCHES, _PLOT_INCHES)
            calibration.draw(model, outcomes, figure.subplots())

    _print_scores(len(outcomes.y), scores, options.as_json)


def _metrics_for(model: Model) -> list[str]:
    """Return the names of the metrics to report."""
    metrics = _METRICS_BY_FAMILY.get(model.family.name, _METRICS_OF_OTHER_FAMILIES)
    # A Huber fit that chose its own delta has a deviance that cannot be compared with others.
    # `comparable` then returns another metric in its place, and the deviance is left out.
    delta_was_estimated = model._context.notes.delta_was_estimated
    return [metric for metric in metrics if comparable(metric, delta_was_estimated) == metric]


def _score_or_nan(model: Model, outcomes: scoring.Outcomes, metric: str) -> float:
    """Return a score, or print a note and return NaN if these rows cannot give it.

    AUC, for example, needs both classes. The other metrics are still worth having without it.
    """
    try:
        return scoring.score(model, outcomes, metric)
    except ValueError as error:
        note(str(error))
        return np.nan


def _print_scores(rows: int, scores: dict[str, float], as_json: bool) -> None:
    if as_json:
        print_json({"rows": rows, **scores})
        return

    table = [["rows", f"{rows:,}"]]
    table += [[metric, f"{value:.5g}"] for metric, value in scores.items()]
    print("\n".join(summary.aligned(table)))


# Finding the columns.


def _roles_with_options(model: Model, options: SimpleNamespace) -> Roles:
    """Return the model's roles, with --target and --event in place of the columns of the fit."""
    roles = model._context.roles
    if model.family.is_survival and isinstance(roles.target, list):
        # A Cox model that was fitted in Python may have y=["time", "event"].
        roles = replace(roles, target=roles.target[0], event=roles.target[-1])
    if options.event:
        event, event_value = parse_event(options.event, columns=[])
        roles = replace(roles, event=event, event_value=event_value)
    if options.target:
        roles = replace(roles, target=options.target)
    return roles


def _outcome_kinds(model: Model, options: SimpleNamespace) -> dict[str, str]:
    """Return the kind of each column that makes up the outcome, with the target first."""
    roles = model._context.roles
    schema = model._context.schema
    is_cox = model.family.is_survival
    if options.event and not is_cox:
        raise ValueError("--event is for the cox family. Leave it out.")

    has_text_classes = model.classes is not None and model.classes.dtype.kind not in "iuf"
    target_kind = "category" if has_text_classes else "number"

    formula = FormulaColumns.of(schema.formula.text) if isinstance(schema, FormulaSchema) else None
    if formula is not None and formula.targets:
        if options.target or options.event:
            raise ValueError(
                "This model's formula names its target. Leave out --target and --event."
            )
        # An event, or a column that the left side transforms, may be of any type.
        kind = "any" if formula.transforms_target or is_cox else target_kind
        return dict.fromkeys(formula.targets, kind)

    if not roles.target or (is_cox and not roles.event):
        flags = "--target and --event" if is_cox else "--target"
        raise ValueError(f"The model does not name its outcome. Pass {flags}.")
    return {name: "any" if name == roles.event else target_kind for name in roles.outcome}


def _weights_column(roles: Roles, options: SimpleNamespace, file: TableFile) -> str | None:
    """Return the column that --weights names, or else the fit's column if the file has it."""
    fit_weights = roles.column("weights")
    if options.weights or fit_weights is None:
        return options.weights

    try:
        file.find(fit_weights)
    except ValueError:
        note(f"The file lacks the fit's weights {fit_weights!r}, so its rows count equally.")
        return None
    return fit_weights


# Reading the rows.


def _read_outcomes(model: Model, options: SimpleNamespace) -> scoring.Outcomes:
    """Read the rows that have an outcome, in the form that the metrics take."""
    roles = model._context.roles
    outcome_kinds = _outcome_kinds(model, options)
    # A role is True if the fit was given values for it, and not the name of a column.
    if True in (roles.strata, roles.entry):
        raise ValueError(
            "This model's strata or entry times were not given as columns. Score it in Python."
        )

    target = next(iter(outcome_kinds))
    file = open_new_table(model, options, expected_column=target)
    is_label = outcome_kinds[target] == "category"
    file.keep_rows(has_target(file, file.find(target), is_label))

    strata = roles.column("strata")
    weights = _weights_column(roles, options, file)
    optional_kinds = {strata: "any", roles.column("entry"): "number", weights: "number"}
    kinds = {name: kind for name, kind in optional_kinds.items() if name}
    kinds |= outcome_kinds
    kinds |= needed_columns(model)
    sql = sql_for_columns(model, file, kinds)

    for name in outcome_kinds:
        if file.is_text(sql[name]):
            sql[name] = _text_outcome_sql(model, file, name, sql[name])
    required = [name for name in (*outcome_kinds, strata) if name]
    where = " AND ".join(f"{sql[name]} IS NOT NULL" for name in required)
    _merge_spellings(file, sql, outcome_kinds, where)

    _report_dropped_rows(file, where, has_strata=bool(strata))
    if weights:
        note(f"The rows are weighted by {weights!r}.")
    return scoring.outcomes(model, file.whole(sql, where), scoring.Given(weights=weights))


def _text_outcome_sql(model: Model, file: TableFile, name: str, text: str) -> str:
    """Return SQL for an outcome column in which, as in the fit, a word such as NA is missing.

    Such a word is kept if it is one of the model's classes. `text` is SQL for the column as text.
    """
    classes = [] if model.classes is None else [literal(str(label)) for label in model.classes]
    # NULL matches nothing, and keeps the list from being empty.
    listed = ", ".join([*classes, "NULL"])
    value_or_missing = file.spelling.value(file.find(name))
    return f"CASE WHEN {text} IN ({listed}) THEN {text} ELSE {value_or_missing} END"


def _merge_spellings(
    file: TableFile, sql: dict[str, str], names: Collection[str], where: str
) -> None:
    """Edit `sql` so that each label in the named columns has one spelling."""
    label_counts = count_labels(file, {name: sql[name] for name in names}, where)
    for name, counts in label_counts.items():
        corrections = spelling_corrections(counts)
        if corrections:
            sql[name] = respelled(sql[name], corrections)


def _report_dropped_rows(file: TableFile, where: str, has_strata: bool) -> None:
    """Note how many rows fail the SQL condition `where`, and raise an error if they all do."""
    rows, dropped = file.aggregate(
        f"count_if({where})", f"count_if(NOT (({where}) OR {file.blank}))"
    )
    if not rows:
        raise ValueError(f"{str(file.path)!r} has no rows with an outcome to score.")

    # `keep_rows` has already set some rows aside.
    dropped += file.dropped
    if dropped:
        missing = "target or stratum" if has_strata else "target"
        note(f"Dropped {dropped:,} row(s) with no {missing}.")
