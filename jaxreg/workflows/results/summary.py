"""A model in words."""

from typing import Protocol

import numpy as np

from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.status import Status
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.text import printable
from jaxreg.wording import either, option
from jaxreg.workflows.results.assessment import INTERCEPT, Assessment, Table
from jaxreg.workflows.results.bands import Bands
from jaxreg.workflows.results.context import Context

_MOST_COLUMNS = 12
_DIGITS = {"coef": 6, "unpenalized": 6, "se": 4, "z": 3, "p": 2, "lower": 4, "upper": 4}
_DIGITS["hazard ratio"] = 4
_SCALED = {True: " on standardized columns", None: " on standardized numbers", False: ""}
# Such a file holds no unpenalized estimate.
_FROM_FORMAT_2 = (
    "These errors are the spread of a penalized estimate, so the intervals may miss the true "
    "coefficient.\nFit the model again for intervals that cover it."
)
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
        a.reshape(len(a), -1)[chosen, np.arange(len(chosen))].mean() for a in (cv.mean, cv.se)
    )
    return float(mean), float(se)


def headline(model: Fitted) -> str:
    context, used = model._context, abs(model.theta.reshape(len(model.theta), -1)[1:]).sum(1) > 0
    parts = [context.family.name, context.penalty, f"lam {span(model.lam)}"]
    parts.append(f"{used.sum():,} of {len(used):,} features used")
    if model.cv is not None:
        parts.append(f"held-out {model.cv.metric} {held_out(model)[0]:.4g}")
    return ", ".join([*parts, model.status.name])


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def _cell(column: str, value: object) -> str:
    if column not in _DIGITS:
        return printable(value)
    return "" if value != value else f"{value:.{_DIGITS[column]}g}"


def _ratio(coef: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(coef))


def _table_with_errors(model: Fitted, top: int | None) -> list[str]:
    """The intercepts and the largest effects, in the order of the columns."""
    context, table = model._context, model.table()
    if context.family.couples_rows:  # the limits shown are the ratio's
        logs = {"hazard ratio": table["coef"]} | {end: table.pop(end) for end in ("lower", "upper")}
        table |= {name: _ratio(column) for name, column in logs.items()}
    effects = abs(model.theta.reshape(len(model.theta), -1)[1:]).max(1) * context.sd
    shown = np.zeros(len(model.theta), bool)
    shown[0], shown[np.argsort(-effects, kind="stable")[:top] + 1] = (
        not context.family.couples_rows,
        True,
    )
    places = np.flatnonzero(np.tile(shown, min(model.theta[0].size, _MOST_COLUMNS)))
    heads = [{"name": "feature", "lower": "2.5%", "upper": "97.5%"}.get(key, key) for key in table]
    lines = aligned([heads, *([_cell(k, a[at]) for k, a in table.items()] for at in places)])
    rest = len(table["name"]) - len(places) - context.family.couples_rows
    return [*lines, f"Not shown: {rest:,} more rows."] if rest else lines


def _trust(model: Fitted) -> list[str]:
    found = model._assessment
    figures = {"deviance": found.deviance, "df": found.df, "AIC": found.aic, "BIC": found.bic}
    known = [f"{name} {span(value, 6)}" for name, value in figures.items() if value is not None]
    lines = [", ".join(known)] * bool(known)
    if found.errors is not None:
        lines.append(f"standard errors: {printable(found.errors)}")
    if "weights" in model._context.notes:
        lines.append(f"AIC and BIC depend on what whole weights mean: pass {option('weight_kind')}")
    if found.unpenalized is not None:
        lines.append(
            "A penalty or a bound biases coef. The errors and limits are those of the unpenalized, "
            "unbounded fit,\nin which a category is compared with its first level. One with no "
            "estimate there has none."
        )
    elif np.any(model.lam) and found.covariance is not None and np.isfinite(found.covariance).any():
        lines.append(_FROM_FORMAT_2)
    return lines


def _table(model: Fitted, top: int | None) -> list[str]:
    context, theta = model._context, model.theta.reshape(len(model.theta), -1)
    effects = abs(theta[1:]).max(1) * context.sd
    order = [j for j in np.argsort(-effects, kind="stable") if theta[j + 1].any()]
    heads = ["coef"] if model.theta.ndim == 1 else [f"y{k}" for k in range(theta.shape[1])]
    if context.classes is not None and context.family.n_outputs > 1:
        heads = context.classes.tolist()
    names, shown = context.names, theta[:, :_MOST_COLUMNS]
    if context.family.couples_rows:
        heads, shown = [*heads, "hazard ratio"], np.c_[shown, _ratio(shown)]
    rows = [["feature", *map(printable, heads[:_MOST_COLUMNS]), "|coef| x sd"]]
    if not context.family.couples_rows:
        rows.append([INTERCEPT, *(f"{v:.6g}" for v in shown[0]), ""])
    for j in order[:top]:
        rows.append([printable(names[j]), *(f"{v:.6g}" for v in shown[j + 1]), f"{effects[j]:.3g}"])
    lines = aligned(rows)
    left_out = {
        "smaller effects": len(order) - len(order[:top]),
        "coefficients of 0": len(names) - len(order),
        "more columns": max(theta.shape[1] - _MOST_COLUMNS, 0),
    }
    omitted = ", ".join(f"{count:,} {what}" for what, count in left_out.items() if count)
    return [*lines, f"Not shown: {omitted}."] if omitted else lines


def _groups(model: Fitted, top: int | None) -> list[str]:
    if (bands := model._bands) is None:
        return []
    rows, lines = bands.rows(top), [""]
    if model.cv is not None and np.ptp(bands.lams, axis=1).any():
        lines.insert(0, "The lams were tuned on these folds, so the held-out score is hopeful.")
    elif model.cv is not None and np.ptp(model.cv.lam_min, axis=0).any():
        lines.insert(0, "One lam is within a standard error of a lam for each group.")
    elif model.cv is not None and len(bands.names) > 1:
        lines.insert(0, "A lam for each group did no better than chance, so they share one.")
    rest = len(bands.names) + 1 - len(rows)
    return [*lines, *aligned(rows), *[f"Not shown: {rest:,} more groups."] * bool(rest)]


def describe(model: Fitted, top: int | None) -> str:
    context, cv = model._context, model.cv
    scaled = _SCALED[context.standardize]
    lines = [
        f"{context.family.name} model, {context.penalty} penalty{scaled}, lam {span(model.lam)}",
        f"{context.rows:,} rows, status {model.status.name}, residual {model.residual:.1g}",
    ]
    if isinstance(context.schema, FormulaSchema):
        lines.append(f"formula {printable(context.schema.formula.text)}")
    if "plan" in context.notes:
        lines.append(f"fitted {printable(context.notes['plan'])}")
    if cv is not None:
        mean, se = held_out(model)
        lines.append(f"held-out {cv.metric} {mean:.5g} +/- {se:.2g} ({cv.method})")
    if "chosen" in context.notes:
        lines.append(f"cross-validation chose {printable(context.notes['chosen'])}")
    if cv is not None and cv.blend < 1:
        lines.append(f"relaxed: {cv.blend:.0%} of the penalized fit, and the rest from its refit")
    if dispersion := getattr(context.family, "dispersion", None):
        lines.append(f"dispersion {dispersion:.4g}")
    if context.family.couples_rows:
        strata = len(context.notes.get("stratum_names", []))
        within = f", within {strata:,} strata" * (strata > 1)
        lines.append(f"coefficients are logs of hazard ratios{within}")
    if context.family.name == "binomial" and context.classes is not None:
        other, event = map(repr, context.classes.tolist())
        lines.append(f"coefficients are log-odds of {event} against {other}")
    filled = [c for c in context.schema.columns if c.missing] if context.schema else []
    for what, columns in (
        ("missing numbers filled with the training mean", [c for c in filled if c.levels is None]),
        ("missing categories kept as a level", [c for c in filled if c.levels is not None]),
    ):
        if columns:
            counts = ", ".join(f"{printable(c.name)} {c.missing:,}" for c in columns[:5])
            more = ", ..." * (len(columns) > 5)
            lines.append(f"{sum(c.missing for c in columns):,} {what} ({counts}{more})")
    one_lam = model._bands is None and np.any(model.lam)
    if context.standardize is False and one_lam and (advice := scale_advice(context.sd)):
        lines.append(advice)
    table = _table if model._assessment.covariance is None else _table_with_errors
    return "\n".join([*lines, *_trust(model), *_groups(model, top), "", *table(model, top)])


def penalty_in_words(penalty: PenaltyTerm) -> str:
    traits = penalty.traits
    if not traits.elastic:
        return traits.name
    kind = "L2" if not traits.selects else traits.name if penalty.l2.any() else "L1"
    return "bounded " * traits.bounded + kind
