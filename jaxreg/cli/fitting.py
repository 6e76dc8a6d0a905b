"""`jaxreg fit`."""

from contextlib import ExitStack
from dataclasses import asdict
from types import SimpleNamespace

from jaxreg.cli.reading import TrainingTable
from jaxreg.cli.report import check_outputs, print_model
from jaxreg.extras import require
from jaxreg.objective.penalties.named import ElasticNet, Penalty, penalty_name
from jaxreg.tables.text import replacing
from jaxreg.workflows.cv import fit_cv
from jaxreg.workflows.data.inputs import check_room
from jaxreg.workflows.data.sources import Stream
from jaxreg.workflows.fit import fit
from jaxreg.workflows.results.model import Model


def _penalty(options: SimpleNamespace) -> str | Penalty:
    name = penalty_name(options.penalty or ("l2" if options.l1_ratio is None else "elasticnet"))
    if name == "elasticnet":
        return ElasticNet(0.5 if options.l1_ratio is None else options.l1_ratio)
    if name not in ("l1", "l2") or options.l1_ratio is not None:
        raise ValueError(
            "--penalty must be l2 (ridge), l1 (lasso) or elasticnet, "
            "and only the last takes --l1-ratio."
        )
    return name


def _fitted(table: TrainingTable, options: SimpleNamespace) -> Model:
    settings = {
        "family": table.family,
        "penalty": _penalty(options),
        "standardize": options.standardize,
        "max_steps": options.max_steps,
    }
    if options.stream:
        X, y = Stream(table.batches), None
    else:
        check_room((table.rows, len(table.features)), 8, 4, way_out="Pass --stream.")
        X, y, settings["weights"], settings["offset"] = table.whole()
    if options.lam is not None:
        return fit(X, y, options.lam, **settings)
    folds = options.folds or "5"
    if folds != "loo" and not folds.isdecimal():
        raise ValueError(f"--folds must be a number or loo; got {folds!r}.")
    settings |= {"rule": options.rule, "metric": options.metric, "seed": options.seed}
    return fit_cv(
        X, y, cv=folds if folds == "loo" else int(folds), groups=table.group_labels(), **settings
    )


def run(options: SimpleNamespace) -> None:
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
        table = TrainingTable(options)
        model = _fitted(table, options)
        notes = {"target": table.target, "exposure": table.exposure, "assumed": table.assumed}
        model._context.notes.update(notes, spelling=asdict(table.file.spelling))
        if picture and model.cv:
            model.cv.plot(figure.subplots())
            figure.savefig(picture, format=picture.suffix[1:] or "png", dpi=120)
        if output:
            model.save(output)
    print_model(model, options.as_json, options.top)
