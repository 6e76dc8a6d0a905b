"""The tables of a summary. No row holds figures from two fits."""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxreg.model.assessment import INTERCEPT, Table
from jaxreg.model.base_levels import Row
from jaxreg.model.coefficients import Coefficients
from jaxreg.objective.families.base import RELATIVITY, BaseFamily
from jaxreg.tables.text import printable

_MOST_COLUMNS = 12  # targets or classes
_LEVEL = 0.95
_LIMITS = {"2.5%": "lower", "97.5%": "upper"}
_RATIO_DIGITS = 4


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def printed_tables(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """Those of the model's own fit, and then that of the fit which has the errors."""
    found = coefficients.found
    yield ""
    if found.has_errors and found.unpenalized is None:
        yield from _errors(coefficients, top)
    else:
        yield from _theta(coefficients, top)
        yield from _ratios(coefficients, top)
    if found.has_errors and found.unpenalized is not None:
        yield ""
        yield "A penalty or a bound biases the estimates above, so they have no errors."
        yield "This is the same model, fitted with no penalty or bounds:"
        yield from _errors(coefficients, top)
    yield from _on_interactions(coefficients)


def _numbers(values: Iterable[float], digits: int) -> list[str]:
    return ["" if np.isnan(value) else f"{value:.{digits}g}" for value in values]


def _exponentials(logs: np.ndarray) -> list[str]:
    with np.errstate(over="ignore"):
        return _numbers(np.exp(logs), _RATIO_DIGITS)


def _not_shown(counts: dict[str, int]) -> Iterator[str]:
    if omitted := [f"{count:,} {what}" for what, count in counts.items() if count]:
        yield f"Not shown: {', '.join(omitted)}."


def _by_effect(values: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The places of the features in theta, from the largest |coef| x sd down."""
    effects = np.nan_to_num(abs(values[1:])).max(1) * sd
    return np.argsort(-effects, kind="stable") + 1


def _ratio_name(family: BaseFamily) -> str | None:
    if family.ratio_name != RELATIVITY:
        return family.ratio_name
    return "mean ratio" if family.has_scale else "rate ratio"


def _have_ratios(rows: list[Row]) -> np.ndarray:
    """For each row, whether its exponential is a ratio that means something.

    An intercept has none, nor has a level that stands in for it. Nor has a column of a curve, or
    one that interacts with a curve: its ratio would hold where the curve's basis is 0.
    """
    in_curves: set[str] = set()
    for row in rows:
        if row.feature.in_basis:
            in_curves |= {*row.feature.levels, *row.feature.numbers}
    marks = []
    for feature, base in rows:
        parts = {*feature.levels, *feature.numbers}
        is_contrast = bool(base or feature.numbers)
        marks.append(is_contrast and not feature.in_basis and parts.isdisjoint(in_curves))
    return np.array(marks)


def _heads(coefficients: Coefficients, only: str) -> list[str]:
    """One for each column of theta that is shown."""
    context = coefficients.context
    if coefficients.theta.ndim == 1:
        return [only]
    outputs = context.outputs(coefficients.theta)[:_MOST_COLUMNS].tolist()
    if context.family.n_outputs > 1 and context.classes is not None:
        return [printable(label) for label in outputs]
    return [f"y{number}" for number in outputs]


def _theta(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """The coefficients as the model holds them, from the largest effect down."""
    context = coefficients.context
    names = context.names
    theta = coefficients.theta.reshape(len(names) + 1, -1)
    used = [at for at in _by_effect(theta, context.sd) if theta[at].any()]
    rows = [["feature", *_heads(coefficients, "coef"), "|coef| x sd"]]
    if context.family.has_intercept:
        rows.append([INTERCEPT, *_numbers(theta[0, :_MOST_COLUMNS], 6), ""])
    for at in used[:top]:
        effect = abs(theta[at]).max() * context.sd[at - 1]
        cells = _numbers(theta[at, :_MOST_COLUMNS], 6)
        rows.append([printable(names[at - 1]), *cells, f"{effect:.3g}"])
    yield from aligned(rows)
    yield from _not_shown(
        {
            "smaller effects": len(used) - len(used[:top]),
            "coefficients of 0": len(names) - len(used),
            "more columns": max(theta.shape[1] - _MOST_COLUMNS, 0),
        }
    )


def _against(rows: list[Row]) -> dict[str, list[str]]:
    """The column of base levels, if any row has one."""
    bases = [printable(", ".join(row.base.values())) for row in rows]
    return {"against": bases} if any(bases) else {}


def _lines(columns: dict[str, list[str]]) -> list[str]:
    return aligned([list(columns), *map(list, zip(*columns.values(), strict=True))])


def _ratios(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """The model's own ratios, for a level against its base or for one more unit of a number."""
    ratio_name = _ratio_name(coefficients.context.family)
    if ratio_name is None:
        return
    rows = coefficients.coding.rows
    logs = coefficients.contrasts
    ordered = _by_effect(logs, coefficients.context.sd)
    has_ratio = _have_ratios(rows)
    used = [at for at in ordered if has_ratio[at] and logs[at].any()]
    shown = used[:top]
    if not shown:
        return
    columns = {"feature": [printable(rows[at].feature.name) for at in shown]}
    for output, head in enumerate(_heads(coefficients, only="")):
        columns[f"{head} {ratio_name}".strip()] = _exponentials(logs[shown, output])
    yield ""
    yield from _lines(columns | _against([rows[at] for at in shown]))
    yield from _not_shown({"ratios of smaller effects": len(used) - len(shown)})


def _errors(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """The intercepts and the largest effects, in the order of the columns. A base has no row."""
    table = coefficients.table(_LEVEL)
    table["coef"] = table.get("unpenalized", table["coef"])
    coding = coefficients.coding
    size = len(coding.rows)
    values = table["coef"].reshape(-1, size).T
    is_contrast = abs(coding.contrasts).sum(1) > 0
    features = [at for at in _by_effect(values, coefficients.context.sd) if is_contrast[at]]
    intercept = [0] if coefficients.has_intercept else []
    shown = np.array(intercept + sorted(features[:top]), int)
    outputs = min(values.shape[1], _MOST_COLUMNS)
    places = (size * np.arange(outputs)[:, None] + shown).ravel()
    part = {name: column[places] for name, column in table.items()}
    yield from _lines(_error_columns(coefficients, part, places % size))
    rest = (len(intercept) + len(features)) * values.shape[1] - len(places)
    yield from _not_shown({"more rows": rest})
    if np.isnan(part["se"]).any():
        yield "A row has no error if the data cannot decide it, as for a level with no events."


def _error_columns(
    coefficients: Coefficients, table: Table, places: np.ndarray
) -> dict[str, list[str]]:
    """For some rows of the table, whose contrasts lie at these places."""
    rows = coefficients.coding.rows
    columns = {"feature": list(map(printable, table["name"]))}
    columns |= {
        key: list(map(printable, table[key])) for key in ("class", "target") if key in table
    }
    columns["coef"] = _numbers(table["coef"], 6)
    columns["se"] = _numbers(table["se"], 4)
    columns["z" if coefficients.found.dof is None else "t"] = _numbers(table["z"], 3)
    columns["p"] = _numbers(table["p"], 2)
    ratio_name = _ratio_name(coefficients.context.family)
    has_ratio = _have_ratios(rows)[places] & ~np.isnan(table["se"])
    if ratio_name is None or not has_ratio.any():
        # Under such a link, limits with no label would be taken for those of a ratio.
        label = "" if ratio_name is None else "coef "
        columns |= {label + head: _numbers(table[key], 4) for head, key in _LIMITS.items()}
    else:
        for head, key in ({ratio_name: "coef"} | _LIMITS).items():
            columns[head] = _exponentials(np.where(has_ratio, table[key], np.nan))
    return columns | _against([rows[at] for at in places])


def _on_interactions(coefficients: Coefficients) -> Iterator[str]:
    if coefficients.context.family.ratio_name is None:
        return
    rows = coefficients.coding.rows
    if any(len(row.feature.levels) + len(row.feature.numbers) > 1 for row in rows):
        yield "Where columns interact, the row of one holds with the others at their base or at 0."
        yield "For its ratios at typical values of the others, see its effect."
