"""`jaxreg fit`."""

from collections.abc import Collection
from contextlib import ExitStack
from types import SimpleNamespace

from jaxreg.cli.reading import TrainingTable
from jaxreg.cli.report import check_outputs, drawn, print_model
from jaxreg.data.inputs import check_room
from jaxreg.data.sources import Stream
from jaxreg.model.model import Model
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.penalties import BasePenalty, as_penalty
from jaxreg.tables.text import replacing
from jaxreg.workflows.cv import fit_cv
from jaxreg.workflows.fit import fit
from jaxreg.workflows.progress import progress


def _given(options: SimpleNamespace, *names: str) -> dict[str, object]:
    values = {name: getattr(options, name) for name in names}
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }


def _unused(given: dict[str, object], taken: Collection[str], owner: str) -> None:
    for name in given.keys() - taken:
        raise ValueError(f"--{name.replace('_', '-')} does not apply to {owner}. Leave it out.")


def _penalties(options: SimpleNamespace) -> list[BasePenalty]:
    names = options.penalty or ("l2" if options.l1_ratio is None else "elasticnet")
    try:
        penalties = list(map(as_penalty, names.split(",")))
    except ValueError:
        raise ValueError(
            "--penalty must be l2 (ridge), l1 (lasso), elasticnet, group, banded, mcp or scad."
        ) from None
    given = _given(options, "l1_ratio", "gamma", "joint")
    _unused(given, {name for each in penalties for name in vars(each)}, f"--penalty {names}")
    return [
        each.set_params(**{k: given[k] for k in given.keys() & vars(each)}) for each in penalties
    ]


def _family(name: str, options: SimpleNamespace) -> str | BaseFamily:
    given, family = _given(options, "dispersion", "ties"), as_family(name, classes=2)
    _unused(given, vars(family), f"the {name} family")
    return type(family)(**given) if given else name


def _wants_errors(options: SimpleNamespace) -> bool:
    return options.errors or options.covariance is not None


def _covariance(table: TrainingTable, options: SimpleNamespace) -> str | None:
    """The model's own errors are far too small for rows in groups, or for overdispersed counts."""
    if options.covariance is not None or not options.errors:
        return options.covariance
    return "sandwich" if options.groups or table.may_be_overdispersed() else "model"


def _arguments(table: TrainingTable, options: SimpleNamespace) -> dict:
    """Those that `fit` and `fit_cv` share."""
    penalties = _penalties(options)
    settings = {
        "family": _family(table.family, options),
        "penalty": penalties if len(penalties) > 1 else penalties[0],
        "standardize": options.standardize,
        "weight_kind": options.weight_kind,
        "max_steps": options.max_steps,
        "formula": options.formula,
        "covariance": _covariance(table, options),
        "groups": table.group_labels(),
        **table.periods(),
    }
    if options.stream:
        X, y = Stream(table.batches), None
    else:
        check_room((table.rows, len(table.features)), 8, 4, way_out="Pass --stream.")
        X, y, settings["weights"], settings["offset"] = table.whole()
    return {"X": X, "y": y, **settings}


def _fitted(settings: dict, options: SimpleNamespace) -> Model:
    if options.lam is not None:
        return fit(lam=options.lam, **settings)
    folds = options.folds or "5"
    if folds != "loo" and not folds.isdecimal():
        raise ValueError(f"--folds must be a number or loo; got {folds!r}.")
    settings |= {"rule": options.rule, "metric": options.metric, "seed": options.seed}
    settings |= {"relax": options.relax, "scale_lam": options.scale_lam}
    return fit_cv(cv=folds if folds == "loo" else int(folds), **settings)


def run(options: SimpleNamespace) -> None:
    for_folds = (
        options.plot,
        options.folds,
        options.groups and not _wants_errors(options),
        options.rule != "min",
        options.metric != "deviance",
        options.relax or options.scale_lam or "," in (options.penalty or ""),
    )
    if options.lam is not None and any(for_folds):
        raise ValueError(
            "--plot, --folds, --rule, --metric, --relax, --scale-lam, a choice of penalties, and "
            "--groups without --errors need cross-validation. Leave out --lam."
        )
    if options.lam is None and _wants_errors(options) and not any(for_folds):
        options.lam = None if options.penalty or options.l1_ratio is not None else 0.0
    if options.stream and options.formula is not None:
        raise ValueError("--formula learns from all the rows at once, so leave out --stream.")
    check_outputs([options.file], [options.output, options.plot])
    with ExitStack() as stack:  # outputs take their places only if all goes well
        output = options.output and stack.enter_context(replacing(options.output))
        figure = options.plot and stack.enter_context(drawn(options.plot))
        with progress("Reading"):
            table = TrainingTable(options, complete_rows=_wants_errors(options))
            arguments = _arguments(table, options)
        model = _fitted(arguments, options)
        model._context = table.remembered(model._context)
        if figure and model.cv:
            model.cv.plot(figure.subplots())
        if output:
            model.save(output)
    print_model(model, options.as_json, options.top)
