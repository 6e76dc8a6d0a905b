"""`jaxreg score`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from jaxreg.cli.formulas import NamedColumns
from jaxreg.cli.labels import count_labels, respelled, usual_spellings
from jaxreg.cli.new_tables import needed_columns, opened_for, typed_for
from jaxreg.cli.reading import event_and_value
from jaxreg.cli.report import check_outputs, drawn, note, print_json
from jaxreg.cli.rows import has_target
from jaxreg.data.roles import Roles
from jaxreg.model import calibration, scoring, summary
from jaxreg.model.model import Model, load
from jaxreg.scoring.metrics import comparable
from jaxreg.tables.files.sql import literal
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.workflows.progress import progress

_METRICS = {
    "binomial": ("deviance", "auc", "error_rate"),
    "multinomial": ("deviance", "error_rate"),
    "cox": ("deviance", "concordance"),
}
_FOR_QUANTITIES = ("deviance", "mae", "r2", "correlation")


def _with_named_outcome(roles: Roles, options: SimpleNamespace, cox: bool) -> Roles:
    """The options take the place of the columns that the fit named."""
    if cox and isinstance(roles.target, list):
        roles = replace(roles, target=roles.target[0], event=roles.target[-1])
    if options.event:
        event, value = event_and_value(options.event, [])
        roles = replace(roles, event=event, event_value=value)
    return replace(roles, target=options.target or roles.target)


def _outcome_columns(model: Model, options: SimpleNamespace) -> dict[str, str]:
    """Their kinds."""
    roles, schema, cox = model._context.roles, model._context.schema, model.family.is_survival
    worded = model.classes is not None and model.classes.dtype.kind not in "iuf"
    kind = "category" if worded else "number"
    if options.event and not cox:
        raise ValueError("--event is for the cox family. Leave it out.")
    if isinstance(schema, FormulaSchema) and (left := NamedColumns.of(schema.formula.text)).targets:
        if options.target or options.event:
            raise ValueError(
                "This model's formula names its target. Leave out --target and --event."
            )
        return dict.fromkeys(left.targets, "any" if left.transformed or cox else kind)
    if not roles.target or (cox and not roles.event):
        raise ValueError(
            f"The model does not name its outcome. Pass --target{' and --event' * cox}."
        )
    return {name: "any" if name == roles.event else kind for name in roles.outcome}


def _weights(roles: Roles, options: SimpleNamespace, file: TableFile) -> str | None:
    """The column that was asked for, or else the fit's, if the file has it."""
    fitted = roles.column("weights")
    if options.weights or fitted is None:
        return options.weights
    try:
        file.find(fitted)
    except ValueError:
        note(f"The file lacks the fit's weights {fitted!r}, so its rows count equally.")
        return None
    return fitted


def _outcomes(model: Model, options: SimpleNamespace) -> scoring.Outcomes:
    roles, outcome = model._context.roles, _outcome_columns(model, options)
    if True in (roles.strata, roles.entry):
        raise ValueError("This model's strata or entries were no columns. Score it in Python.")
    target = next(iter(outcome))
    file = opened_for(model, options, target)
    file.keep_rows(has_target(file, file.find(target), is_label=outcome[target] == "category"))
    strata = roles.column("strata")
    weights = _weights(roles, options, file)
    others = {strata: "any", roles.column("entry"): "number", weights: "number"}
    kinds = {name: kind for name, kind in others.items() if name} | outcome | needed_columns(model)
    sql = typed_for(model, file, kinds)
    # As in the fit, NA is a gap in a target of text, unless it is one of the classes.
    labels = [] if model.classes is None else [literal(str(own)) for own in model.classes]
    for name in (name for name in outcome if file.is_text(sql[name])):
        classes = ", ".join([*labels, "NULL"])
        value = file.spelling.value(file.find(name))
        sql[name] = f"CASE WHEN {sql[name]} IN ({classes}) THEN {sql[name]} ELSE {value} END"
    known = " AND ".join(f"{sql[name]} IS NOT NULL" for name in filter(None, [*outcome, strata]))
    for name, counts in count_labels(file, {name: sql[name] for name in outcome}, known).items():
        if spellings := usual_spellings(counts):
            sql[name] = respelled(sql[name], spellings)
    rows, lacking = file.aggregate(
        f"count_if({known})", f"count_if(NOT (({known}) OR {file.blank}))"
    )
    if not rows:
        raise ValueError(f"{str(options.file)!r} has no rows with an outcome to score.")
    lacking += file.dropped
    if lacking:
        note(f"Dropped {lacking:,} row(s) with no target{' or stratum' * bool(strata)}.")
    if weights:
        note(f"The rows are weighted by {weights!r}.")
    return scoring.outcomes(model, file.whole(sql, known), scoring.Given(weights=weights))


def _score(model: Model, found: scoring.Outcomes, metric: str) -> float:
    """One that these rows cannot give, such as AUC with one class, leaves the others standing."""
    try:
        return scoring.score(model, found, metric)
    except ValueError as error:
        note(str(error))
        return np.nan


def run(options: SimpleNamespace) -> None:
    check_outputs([options.model, options.file], [options.plot])
    model = load(options.model)
    context = model._context
    roles = _with_named_outcome(context.roles, options, model.family.is_survival)
    model._context = replace(context, roles=roles)
    metrics = [
        metric
        for metric in _METRICS.get(model.family.name, _FOR_QUANTITIES)
        if comparable(metric, context.notes.delta_was_estimated) == metric
    ]
    with progress("Scoring"):
        found = _outcomes(model, options)
        scores = {metric: _score(model, found, metric) for metric in metrics}
    if options.plot:
        with drawn(options.plot) as figure:
            figure.set_size_inches(5.5, 5.5)
            calibration.draw(model, found, figure.subplots())
    if options.as_json:
        return print_json({"rows": len(found.y), **scores})
    cells = ([metric, f"{value:.5g}"] for metric, value in scores.items())
    return print("\n".join(summary.aligned([["rows", f"{len(found.y):,}"], *cells])))
