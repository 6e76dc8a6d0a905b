"""A model in words: the text of `Model.summary`, and the one line of its repr.

`describe` lists the sections of a summary. Each section is a function that yields its lines, or
yields nothing if it does not apply. `printed_tables.py` makes the tables of coefficients.

Names and labels come from the user's data or from a file, so every line goes through `printable`,
which escapes control codes.
"""

from collections.abc import Iterator

import numpy as np

from jaxreg.model.coefficients import Coefficients
from jaxreg.model.context import Context
from jaxreg.model.fitted import Fitted
from jaxreg.model.printed_tables import aligned, not_shown, printed_tables
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.schema import Column
from jaxreg.tables.text import printable
from jaxreg.wording import either, option

# What follows the penalty's name, for each value of `standardize`.
_STANDARDIZED = {
    True: " (all columns standardized)",
    None: " (numeric columns standardized)",
    False: "",
}
_BOUNDED_PREFIX = "bounded "  # The name of a penalty with bounds begins with this.
_MAX_COLUMNS_NAMED = 5  # This keeps the line on missing values short.
# Standardizing is advised once the columns' sds differ by this factor. A lower one would give the
# advice more often. The exact value is a tuning choice.
_UNEVEN_SD_RATIO = 100


def describe(model: Fitted, top: int | None) -> str:
    """Return `Model.summary`. Its tables show at most `top` features or groups."""
    context = model._context
    lines = [
        *_fit_lines(model),
        *_cross_validation_lines(model),
        *_family_lines(context),
        *_missing_value_lines(context),
        *_scale_advice_lines(model),
        *_goodness_of_fit_lines(model),
        *_standard_error_lines(model),
        *_group_lines(model, top),
        *printed_tables(Coefficients(context, model.theta, model._assessment), top),
    ]
    return "\n".join(printable(line) for line in lines)


def headline(model: Fitted) -> str:
    """Return the one line of a model's repr."""
    context = model._context
    parts = [context.family.name]
    if np.any(model.lam):
        parts.append(f"{context.penalty}, lam {value_or_range(model.lam)}")
    else:
        parts.append(_no_penalty(context))

    coef = model.theta.reshape(len(model.theta), -1)[1:]
    used = np.count_nonzero(coef.any(axis=1))
    parts.append(f"{used:,} of {len(coef):,} features used")

    if model.cv is not None:
        kind = "optimistic" if is_tuned(model) else "held-out"
        score, _ = held_out(model)
        parts.append(f"{kind} {model.cv.metric} {score:.4g}")
    parts.append(model.status.name)
    return printable(", ".join(parts))


# Facts and phrases that other modules use too.


def held_out(model: Fitted) -> tuple[float, float]:
    """Return the cross-validated score at the model's lam and its se, averaged over targets."""
    cv = model.cv
    assert cv is not None
    if model._bands is None:
        is_chosen = cv.lams[:, None] == model.lam
    else:
        # Each candidate is a vector with a lam for each group.
        is_chosen = (cv.lams == model.lam).all(axis=1)
    # There is one index into `cv.lams` for each target, or just one if the targets share a lam.
    chosen = np.atleast_1d(is_chosen.argmax(axis=0))

    def at_chosen_lam(figure: np.ndarray) -> float:
        by_target = figure.reshape(len(figure), -1)
        return float(np.nanmean(by_target[chosen, np.arange(len(chosen))]))

    return at_chosen_lam(cv.mean), at_chosen_lam(cv.se)


def is_tuned(model: Fitted) -> bool:
    """Return whether cross-validation gave the groups of a `Banded` penalty different lams.

    That search fits many lams to the same folds that give the score, so the score is optimistic.
    """
    bands = model._bands
    if model.cv is None or bands is None:
        return False
    return bool(np.ptp(bands.lams, axis=1).any())


def value_or_range(values: float | np.ndarray, digits: int = 4) -> str:
    """Return "least to greatest", or a single number if all the values are equal."""
    ends = sorted({np.min(values), np.max(values)})
    return " to ".join(f"{value:.{digits}g}" for value in ends)


def penalty_in_words(penalty: PenaltyTerm) -> str:
    """Return the name that a model keeps for its penalty, such as "L1" or "bounded L2"."""
    traits = penalty.traits
    if not traits.elastic:
        return traits.name

    # An elastic net with only one of its two parts is named for that part.
    if not traits.selects:
        name = "L2"
    elif not penalty.l2.any():
        name = "L1"
    else:
        name = traits.name
    return _BOUNDED_PREFIX + name if traits.bounded else name


def scale_advice(sd: np.ndarray) -> str:
    """Return advice to standardize columns that have these sds, or "" if their scales are alike.

    A column with a small sd needs a large coefficient for the same effect, and so is shrunk more.
    """
    sd = sd[sd > 0]
    if len(sd) == 0 or sd.max() < _UNEVEN_SD_RATIO * sd.min():
        return ""
    cure = either("Try standardize=True.", "Leave out --no-standardize.")
    return (
        f"The columns' standard deviations run from {sd.min():.2g} to {sd.max():.2g}, so the "
        f"penalty falls mostly on the small ones. {cure}"
    )


# The sections of a summary, in order.


def _fit_lines(model: Fitted) -> Iterator[str]:
    context = model._context
    yield f"{context.family.name} model, {_penalty_and_lam(model)}"
    yield (
        f"{context.rows:,} rows, status {model.status.name}, "
        f"estimated relative error of the coefficients {model.residual:.1g}"
    )
    if isinstance(context.schema, FormulaSchema):
        yield f"formula {context.schema.formula.text}"
    if context.notes.plan is not None:
        yield f"fitted {context.notes.plan}"


def _penalty_and_lam(model: Fitted) -> str:
    context = model._context
    if not np.any(model.lam):
        return _no_penalty(context)

    lam = value_or_range(model.lam)
    # Under `Banded` the range is over the groups, which have a table of their own.
    if model._bands is None and np.ptp(model.lam) > 0:
        lam += _over_targets(np.size(model.lam))
    return f"{context.penalty} penalty{_STANDARDIZED[context.standardize]}, lam {lam}"


def _no_penalty(context: Context) -> str:
    """Return the words for a fit at lam 0, where any bounds still apply."""
    has_bounds = context.penalty.startswith(_BOUNDED_PREFIX)
    return "no penalty, with bounds" if has_bounds else "no penalty"


def _over_targets(count: int) -> str:
    return f" (range over {count:,} targets)"


def _cross_validation_lines(model: Fitted) -> Iterator[str]:
    """Yield the held-out score, and what cross-validation chose beside lam."""
    cv = model.cv
    if cv is None:
        return

    score, se = held_out(model)
    method = f"{cv.method} cross-validation"
    if is_tuned(model):
        yield f"optimistic {cv.metric} {score:.5g} ({method})"
        yield "The lams were tuned on these same folds. For an honest figure, score new rows."
    else:
        rounded_se = float(f"{se:.2g}")  # This prints as 470, and not as 4.7e+02.
        yield f"mean held-out {cv.metric} {score:.5g}, standard error {rounded_se:g} ({method})"

    chosen_penalty = model._context.notes.chosen_penalty
    if chosen_penalty is not None:
        yield f"cross-validation chose {chosen_penalty}"
    if cv.blend < 1:
        yield (
            f"relaxed: {cv.blend:.0%} penalized fit, {1 - cv.blend:.0%} unpenalized fit to the "
            "selected features"
        )


def _family_lines(context: Context) -> Iterator[str]:
    """Yield the family's parameter, and what its coefficients mean if that is not obvious."""
    family = context.family
    if family.likelihood_parameter:
        yield f"{family.parameter_name} {family.likelihood_parameter:.4g}"

    if family.is_survival:
        line = "coefficients are log hazard ratios"
        stratum_count = len(context.roles.stratum_names or [])
        if stratum_count > 1:
            line += f"; each of {stratum_count:,} strata has its own baseline hazard"
        yield line

    if family.name == "binomial" and context.classes is not None:
        other, event = context.classes.tolist()
        yield f"coefficients are log-odds of {event!r} against {other!r}"


def _missing_value_lines(context: Context) -> Iterator[str]:
    if context.schema is None:
        return
    incomplete = [column for column in context.schema.columns if column.missing]
    numeric = [column for column in incomplete if column.levels is None]
    categorical = [column for column in incomplete if column.levels is not None]
    if numeric:
        yield _count_missing(numeric, "missing numbers filled with the training mean")
    if categorical:
        yield _count_missing(categorical, "missing categories kept as a level")


def _count_missing(columns: list[Column], what: str) -> str:
    """Return the total of these columns' missing values, then `what`, then each column's count."""
    total = sum(column.missing for column in columns)
    counts = [f"{column.name} {column.missing:,}" for column in columns[:_MAX_COLUMNS_NAMED]]
    if len(columns) > _MAX_COLUMNS_NAMED:
        counts.append("...")
    return f"{total:,} {what} ({', '.join(counts)})"


def _scale_advice_lines(model: Fitted) -> Iterator[str]:
    context = model._context
    columns_share_a_lam = model._bands is None and np.any(model.lam)
    if context.standardize is False and columns_share_a_lam:
        advice = scale_advice(context.sd)
        if advice:
            yield advice


def _goodness_of_fit_lines(model: Fitted) -> Iterator[str]:
    assessment = model._assessment
    criteria = {
        "total training deviance": assessment.deviance,
        "effective df": assessment.df,
        "AIC": assessment.aic,
        "BIC": assessment.bic,
    }
    least_squares = {"R^2": assessment.r_squared, "residual sd": assessment.residual_sd}
    yield from _line_of_figures(criteria, digits=6)
    yield from _line_of_figures(least_squares, digits=4)


def _line_of_figures(figures: dict[str, np.ndarray | None], digits: int) -> Iterator[str]:
    """Yield one line with those of the figures that are known. Each has a value for each target."""
    parts = []
    suffix = ""
    for name, figure in figures.items():
        if figure is None:
            continue
        values = np.ravel(figure)
        known = values[~np.isnan(values)]
        if len(known) == 0:
            continue
        parts.append(f"{name} {value_or_range(known, digits)}")
        if known.min() < known.max():
            suffix = _over_targets(len(values))

    if parts:
        yield ", ".join(parts) + suffix


def _standard_error_lines(model: Fitted) -> Iterator[str]:
    """Yield the kind of standard errors, and any caveat on them or on the information criteria."""
    assessment = model._assessment
    if assessment.errors is not None:
        yield f"standard errors: {assessment.errors}"
    if model._context.notes.weights_are_ambiguous:
        yield (
            "AIC and BIC are not shown, since integer weights can mean several things. "
            f"Pass {option('weight_kind')}."
        )

    # Only a file of format 2 has standard errors under a penalty with no unpenalized estimate.
    if assessment.has_errors and assessment.unpenalized is None and np.any(model.lam):
        yield (
            "These standard errors are the spread of a penalized estimate, so the intervals may "
            "miss the true values."
        )
        yield "Fit the model again for intervals that cover them."


def _group_lines(model: Fitted, top: int | None) -> Iterator[str]:
    """Under `Banded`, yield each group's lam, and the reason if the groups all got the same one."""
    bands = model._bands
    if bands is None:
        return

    if model.cv is not None and not is_tuned(model):
        best_lams_differ = np.ptp(model.cv.lam_min, axis=0).any()
        if best_lams_differ:
            yield (
                "A single lam scored within one standard error of separate lams, so all the "
                "groups share it."
            )
        elif len(bands.names) > 1:
            yield (
                "Separate lams improved the score by no more than chance could, so all the groups "
                "share one lam."
            )

    heads, *body = bands.table_rows(top)
    yield ""
    yield from aligned([heads, *body])
    yield from not_shown((len(bands.names) - len(body), "more group", "more groups"))
