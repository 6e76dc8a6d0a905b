"""A model in words."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from jaxreg.model.assessment import Assessment, Table
from jaxreg.model.bands import Bands
from jaxreg.model.coefficients import Coefficients
from jaxreg.model.context import Context
from jaxreg.model.printed_tables import aligned, printed_tables
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.status import Status
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.text import printable
from jaxreg.wording import either, option

_SCALED = {True: " on standardized columns", None: " on standardized numbers", False: ""}
# Such a file holds no unpenalized estimate.
_FROM_FORMAT_2 = (
    "These errors are the spread of a penalized estimate, so the intervals may miss the truth.",
    "Fit the model again for intervals that cover it.",
)
_BOUNDED = "bounded "  # how the name of a penalty with bounds begins
_MOST_NAMED = 5  # columns with gaps
_UNEVEN = 100  # columns whose scales differ so many times are penalized very unequally


def scale_advice(sd: np.ndarray) -> str:
    """For the sd of columns that are penalized as they stand. It is empty if they are alike."""
    sd = sd[sd > 0]
    if not len(sd) or sd.max() < _UNEVEN * sd.min():
        return ""
    return (
        f"The columns' standard deviations run from {sd.min():.2g} to {sd.max():.2g}, so the "
        "penalty falls mostly on the small ones. "
    ) + either("Try standardize=True.", "Leave out --no-standardize.")


class Scores(Protocol):
    lams: np.ndarray
    mean: np.ndarray
    se: np.ndarray
    lam_min: float | np.ndarray
    metric: str
    method: str
    blend: float


class Fitted(Protocol):
    """What is described of a `Model`."""

    theta: np.ndarray
    lam: float | np.ndarray
    status: Status
    residual: float
    _context: Context
    _assessment: Assessment

    @property
    def cv(self) -> Scores | None: ...

    @property
    def _bands(self) -> Bands | None: ...

    def table(self) -> Table: ...


def span(lam: float | np.ndarray, digits: int = 4) -> str:
    return " to ".join(f"{value:.{digits}g}" for value in sorted({np.min(lam), np.max(lam)}))


def held_out(model: Fitted) -> tuple[float, float]:
    """The cross-validated score at the model's lam and its se, averaged over targets."""
    cv = model.cv
    assert cv is not None
    used = cv.lams[:, None] == model.lam if model._bands is None else (cv.lams == model.lam).all(1)
    chosen = np.atleast_1d(used.argmax(0))
    mean, se = (
        np.nanmean(a.reshape(len(a), -1)[chosen, np.arange(len(chosen))]) for a in (cv.mean, cv.se)
    )
    return float(mean), float(se)


def is_tuned(model: Fitted) -> bool:
    """Whether a lam for each group was searched for on the folds that gave the score."""
    bands = model._bands
    return model.cv is not None and bands is not None and bool(np.ptp(bands.lams, axis=1).any())


def _no_penalty(context: Context) -> str:
    return "no penalty, with bounds" if context.penalty.startswith(_BOUNDED) else "no penalty"


def headline(model: Fitted) -> str:
    context = model._context
    used = np.count_nonzero(model.theta.reshape(len(model.theta), -1)[1:].any(1))
    penalty = f"{context.penalty}, lam {span(model.lam)}"
    parts = [context.family.name, penalty if np.any(model.lam) else _no_penalty(context)]
    parts.append(f"{used:,} of {len(model.theta) - 1:,} features used")
    if model.cv is not None:
        kind = "optimistic" if is_tuned(model) else "held-out"
        parts.append(f"{kind} {model.cv.metric} {held_out(model)[0]:.4g}")
    return printable(", ".join([*parts, model.status.name]))


def _how_it_was_fitted(model: Fitted) -> Iterator[str]:
    context = model._context
    penalty = f"{context.penalty} penalty{_SCALED[context.standardize]}, lam {span(model.lam)}"
    yield f"{context.family.name} model, {penalty if np.any(model.lam) else _no_penalty(context)}"
    yield f"{context.rows:,} rows, status {model.status.name}, residual {model.residual:.1g}"
    if isinstance(context.schema, FormulaSchema):
        yield f"formula {context.schema.formula.text}"
    if context.notes.plan is not None:
        yield f"fitted {context.notes.plan}"


def _validation(model: Fitted) -> Iterator[str]:
    cv = model.cv
    if cv is None:
        return
    mean, se = held_out(model)
    if is_tuned(model):
        yield f"optimistic {cv.metric} {mean:.5g} ({cv.method})"
        yield "The lams were tuned on these same folds. For an honest figure, score new rows."
    else:
        yield f"held-out {cv.metric} {mean:.5g} +/- {se:.2g} ({cv.method})"
    if model._context.notes.chosen_penalty is not None:
        yield f"cross-validation chose {model._context.notes.chosen_penalty}"
    if cv.blend < 1:
        yield f"relaxed: {cv.blend:.0%} of the penalized fit, and the rest from its refit"


def _family(context: Context) -> Iterator[str]:
    if dispersion := context.family.likelihood_parameter:
        yield f"dispersion {dispersion:.4g}"
    if context.family.is_survival:
        strata = len(context.roles.stratum_names or [])
        within = f", within {strata:,} strata" if strata > 1 else ""
        yield f"coefficients add to the log of the hazard{within}"
    if context.family.name == "binomial" and context.classes is not None:
        other, event = context.classes.tolist()
        yield f"coefficients are log-odds of {event!r} against {other!r}"


def _gaps(context: Context) -> Iterator[str]:
    filled = [c for c in context.schema.columns if c.missing] if context.schema else []
    for what, columns in (
        ("missing numbers filled with the training mean", [c for c in filled if c.levels is None]),
        ("missing categories kept as a level", [c for c in filled if c.levels is not None]),
    ):
        if columns:
            counts = ", ".join(f"{c.name} {c.missing:,}" for c in columns[:_MOST_NAMED])
            more = ", ..." if len(columns) > _MOST_NAMED else ""
            yield f"{sum(c.missing for c in columns):,} {what} ({counts}{more})"


def _advice(model: Fitted) -> Iterator[str]:
    context = model._context
    has_one_lam = model._bands is None and np.any(model.lam)
    if context.standardize is False and has_one_lam and (advice := scale_advice(context.sd)):
        yield advice


def _figures(figures: dict[str, np.ndarray | None], digits: int) -> Iterator[str]:
    """One line for those that are known. Those of many targets are given by their range."""
    known = {name: np.ravel(value) for name, value in figures.items() if value is not None}
    numbers = {name: values[~np.isnan(values)] for name, values in known.items()}
    parts = [f"{name} {span(values, digits)}" for name, values in numbers.items() if len(values)]
    if parts:
        yield ", ".join(parts)


def _trust(model: Fitted) -> Iterator[str]:
    found = model._assessment
    criteria = {"deviance": found.deviance, "df": found.df, "AIC": found.aic, "BIC": found.bic}
    yield from _figures(criteria, digits=6)
    yield from _figures({"R^2": found.r_squared, "residual sd": found.residual_sd}, digits=4)
    if found.errors is not None:
        yield f"standard errors: {found.errors}"
    if model._context.notes.weights_are_ambiguous:
        yield f"AIC and BIC depend on what whole weights mean: pass {option('weight_kind')}"
    if found.has_errors and found.unpenalized is None and np.any(model.lam):
        yield from _FROM_FORMAT_2


def _groups(model: Fitted, top: int | None) -> Iterator[str]:
    bands = model._bands
    if bands is None:
        return
    if model.cv is not None and not is_tuned(model):
        if np.ptp(model.cv.lam_min, axis=0).any():
            yield "One lam is within a standard error of a lam for each group."
        elif len(bands.names) > 1:
            yield "A lam for each group did no better than chance, so they share one."
    rows = bands.rows(top)
    yield ""
    yield from aligned(rows)
    if rest := len(bands.names) + 1 - len(rows):
        yield f"Not shown: {rest:,} more groups."


def describe(model: Fitted, top: int | None) -> str:
    context = model._context
    lines = [
        *_how_it_was_fitted(model),
        *_validation(model),
        *_family(context),
        *_gaps(context),
        *_advice(model),
        *_trust(model),
        *_groups(model, top),
        *printed_tables(Coefficients(context, model.theta, model._assessment), top),
    ]
    return "\n".join(map(printable, lines))


def penalty_in_words(penalty: PenaltyTerm) -> str:
    traits = penalty.traits
    if not traits.elastic:
        return traits.name
    kind = "L2" if not traits.selects else traits.name if penalty.l2.any() else "L1"
    return _BOUNDED * traits.bounded + kind
