"""`jaxreg score`."""

from types import SimpleNamespace

import numpy as np

from jaxreg.cli.formulas import NamedColumns
from jaxreg.cli.labels import count_labels, respelled, usual_spellings
from jaxreg.cli.new_tables import needed_columns, opened_for
from jaxreg.cli.reading import event_and_value
from jaxreg.cli.report import check_outputs, drawn, note, print_json
from jaxreg.tables.cells import literal
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.workflows.progress import progress
from jaxreg.workflows.results import calibration, scoring, summary
from jaxreg.workflows.results.model import Model, load

_METRICS = {
    "binomial": ("deviance", "auc", "error_rate"),
    "multinomial": ("deviance", "error_rate"),
    "cox": ("deviance", "concordance"),
}
_FOR_QUANTITIES = ("deviance", "mae", "r2", "correlation")


def _outcome_columns(model: Model, options: SimpleNamespace) -> dict[str, str]:
    """Their kinds. The options take the place of what the model has noted."""
    notes, schema, cox = model._context.notes, model._context.schema, model.family.couples_rows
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
    if cox and isinstance(notes.get("target"), list):
        notes["target"], notes["event"] = notes["target"]
    notes["target"] = options.target or notes.get("target")
    if options.event:
        notes["event"], notes["event_value"] = event_and_value(options.event, [])
    if not notes["target"] or (cox and not notes.get("event")):
        raise ValueError(
            f"The model does not name its outcome. Pass --target{' and --event' * cox}."
        )
    names = notes["target"] if isinstance(notes["target"], list) else [notes["target"]]
    return dict.fromkeys(names, kind) | ({notes["event"]: "any"} if cox else {})


def _outcomes(model: Model, options: SimpleNamespace) -> scoring.Outcomes:
    notes, outcome = model._context.notes, _outcome_columns(model, options)
    if True in (notes.get("strata"), notes.get("entry")):
        raise ValueError("This model's strata or entries were no columns. Score it in Python.")
    strata, weights = notes.get("strata"), options.weights or notes.get("weighted_by")
    weights = weights if isinstance(weights, str) else None
    others = {strata: "any", notes.get("entry"): "number", weights: "number"}
    kinds = {name: kind for name, kind in others.items() if name} | outcome | needed_columns(model)
    file, sql = opened_for(model, options, kinds, target=next(iter(outcome)))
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
    metrics = _METRICS.get(model.family.name, _FOR_QUANTITIES)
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
