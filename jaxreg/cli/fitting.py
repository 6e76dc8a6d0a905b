"""`jaxreg fit`: turn the options and the file into a call of `fit` or `fit_cv`.

`training_table.py` reads the file. This module checks that the options agree with one another,
builds the family and the penalty from them, and saves and prints the model.
"""

from collections.abc import Collection
from contextlib import ExitStack
from types import SimpleNamespace

from jaxreg.cli.report import check_outputs, figure_saved_to, print_model
from jaxreg.cli.training_table import TrainingTable
from jaxreg.data.inputs import check_room
from jaxreg.data.sources import Stream
from jaxreg.model.model import Model
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.penalties import BasePenalty, as_penalty
from jaxreg.tables.text import replacing
from jaxreg.workflows.cv import fit_cv
from jaxreg.workflows.fit import fit
from jaxreg.workflows.progress import progress

_DEFAULT_FOLDS = "5"

_BYTES_PER_VALUE = 8  # float64
# A fit in memory must have room for this many copies of X, since the table is copied as it is
# fetched, encoded and fitted. The exact number is a rough allowance.
_COPIES_OF_X = 4


def run(options: SimpleNamespace) -> None:
    """Fit a model to `options.file`, write the files that were asked for, and print a summary."""
    _check_options_agree(options)
    if _defaults_to_no_penalty(options):
        options.lam = 0.0
    check_outputs([options.file], [options.output, options.plot])

    # The outputs are prepared first, so that a bad path is reported before a long fit. They
    # replace any existing files only if the whole block succeeds.
    with ExitStack() as outputs:
        model_path = None
        if options.output:
            model_path = outputs.enter_context(replacing(options.output))
        figure = None
        if options.plot:
            figure = outputs.enter_context(figure_saved_to(options.plot))

        with progress("Reading"):
            table = TrainingTable(options, for_standard_errors=_wants_standard_errors(options))
            arguments = _fit_arguments(table, options)
        model = _fit_model(arguments, options)
        model._context = table.record_in(model._context)

        if figure and model.cv:
            model.cv.plot(figure.subplots())
        if model_path:
            model.save(model_path)

    print_model(model, options.as_json, options.top)


# What the options ask for.


def _wants_standard_errors(options: SimpleNamespace) -> bool:
    return options.errors or options.covariance is not None


def _needs_cross_validation(options: SimpleNamespace) -> bool:
    """Return whether any option was given that has a meaning only in cross-validation."""
    has_several_penalties = "," in (options.penalty or "")
    # Groups have one other use, which is to cluster the standard errors.
    groups_are_for_folds = options.groups and not _wants_standard_errors(options)
    return bool(
        options.plot
        or options.folds
        or options.rule != "min"
        or options.metric != "deviance"
        or options.relax
        or options.scale_lam
        or has_several_penalties
        or groups_are_for_folds
    )


def _check_options_agree(options: SimpleNamespace) -> None:
    if options.lam is not None and _needs_cross_validation(options):
        raise ValueError(
            "--plot, --folds, --rule, --metric, --relax, --scale-lam, a choice of penalties, and "
            "--groups without --errors need cross-validation. Leave out --lam."
        )
    if options.stream and options.formula is not None:
        raise ValueError("--formula learns from all the rows at once, so leave out --stream.")


def _defaults_to_no_penalty(options: SimpleNamespace) -> bool:
    """Return whether standard errors are wanted, and no option suggests a penalty.

    A penalty biases the coefficients, so a request for standard errors alone means lam = 0.
    """
    names_a_penalty = options.lam is not None or options.penalty or options.l1_ratio is not None
    if names_a_penalty or _needs_cross_validation(options):
        return False
    return _wants_standard_errors(options)


# The penalty and the family.


def _given_options(options: SimpleNamespace, *names: str) -> dict[str, object]:
    """Return the values of those of the named options that the user gave."""
    given = {}
    for name in names:
        value = getattr(options, name)
        # A switch that was left out is False. A value of 0 was given, although it equals False.
        if value is not None and value is not False:
            given[name] = value
    return given


def _refuse_unused(given: Collection[str], accepted: Collection[str], subject: str) -> None:
    """Raise an error if an option was given that `subject`, a penalty or family, does not take."""
    for name in given:
        if name not in accepted:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} does not apply to {subject}. Leave it out.")


def _penalty(options: SimpleNamespace) -> BasePenalty | list[BasePenalty]:
    """Return the penalty, or a list of penalties for cross-validation to choose among."""
    default = "l2" if options.l1_ratio is None else "elasticnet"
    names = options.penalty or default
    try:
        penalties = [as_penalty(name) for name in names.split(",")]
    except ValueError:
        # The original message offers penalty objects too, which exist only in Python.
        raise ValueError(
            "--penalty must be l2 (ridge), l1 (lasso), elasticnet, group, banded, mcp or scad."
        ) from None

    # A penalty's attributes are its parameters. Each option must suit at least one penalty.
    given = _given_options(options, "l1_ratio", "gamma", "joint")
    accepted = {name for penalty in penalties for name in vars(penalty)}
    _refuse_unused(given, accepted, f"--penalty {names}")

    configured = []
    for penalty in penalties:
        parameters = {name: value for name, value in given.items() if name in vars(penalty)}
        configured.append(penalty.set_params(**parameters))
    return configured if len(configured) > 1 else configured[0]


def _family(name: str, options: SimpleNamespace) -> str | BaseFamily:
    """Return the family's name, or a family object if an option sets one of its parameters."""
    given = _given_options(options, "dispersion", "ties")
    # This object serves only to show the family's parameters, so any number of classes will do.
    example = as_family(name, classes=2)
    _refuse_unused(given, vars(example), f"the {name} family")
    return type(example)(**given) if given else name


# The fit.


def _covariance(table: TrainingTable, options: SimpleNamespace) -> str | None:
    """Return the kind of standard errors to compute, or None if none are wanted."""
    if options.covariance is not None:
        return options.covariance
    if not options.errors:
        return None
    # Model-based standard errors can be far too small for clustered or overdispersed data.
    if options.groups or table.may_be_overdispersed():
        return "sandwich"
    return "model"


def _fit_arguments(table: TrainingTable, options: SimpleNamespace) -> dict:
    """Return the keyword arguments that `fit` and `fit_cv` share, including the data."""
    arguments = {
        "penalty": _penalty(options),
        "family": _family(table.family, options),
        "standardize": options.standardize,
        "weight_kind": options.weight_kind,
        "max_steps": options.max_steps,
        "formula": options.formula,
        "covariance": _covariance(table, options),
        "groups": table.group_numbers(),
        **table.strata_and_entry(),
    }
    if options.stream:
        # Each batch brings its own y, weights and offset.
        return arguments | {"X": Stream(table.batches), "y": None}

    shape = (table.rows, len(table.columns.features))
    check_room(shape, _BYTES_PER_VALUE, _COPIES_OF_X, way_out="Pass --stream.")
    X, y, weights, offset = table.whole()
    return arguments | {"X": X, "y": y, "weights": weights, "offset": offset}


def _parse_folds(text: str) -> int | str:
    """Return the value of --folds as the argument `cv` of `fit_cv`."""
    if text == "loo":
        return text
    if not text.isdecimal():
        raise ValueError(f"--folds must be a number or loo; got {text!r}.")
    return int(text)


def _fit_model(arguments: dict, options: SimpleNamespace) -> Model:
    """Fit at --lam if there is one, and otherwise choose lam by cross-validation."""
    if options.lam is not None:
        return fit(lam=options.lam, **arguments)
    return fit_cv(
        cv=_parse_folds(options.folds or _DEFAULT_FOLDS),
        rule=options.rule,
        metric=options.metric,
        seed=options.seed,
        relax=options.relax,
        scale_lam=options.scale_lam,
        **arguments,
    )
