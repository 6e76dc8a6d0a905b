"""The tables of coefficients that end a model's summary. There are three kinds.

1. The coefficients as the model holds them, from the largest effect down.
2. Their ratios, such as odds ratios, if the link is a log or a logit.
3. Standard errors, tests and confidence limits, if the model has a covariance.

Standard errors belong to the unpenalized fit. So a penalized model prints its own estimates in the
first two tables and that other fit in the third, and no row mixes the two. An unpenalized model
with standard errors needs only the third.

The size of a feature's effect is |coef| x sd. A position is an index into theta, with 0 for the
intercept. `top` is the most features that a table shows, and None means all.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from jaxreg.model.assessment import INTERCEPT, Table
from jaxreg.model.base_levels import Row
from jaxreg.model.coefficients import Coefficients
from jaxreg.objective.families.base import RELATIVITY, BaseFamily
from jaxreg.tables.text import printable
from jaxreg.wording import either

_Columns: TypeAlias = dict[str, list[str]]  # The cells of each column, under its head.

_MAX_OUTPUTS = 12  # More targets or classes than this would make a table too wide to read.
_LEVEL = 0.95
_LIMIT_HEADS = {"lower": "2.5%", "upper": "97.5%"}  # The percentiles at that level.

# Significant digits.
_COEF_DIGITS = 6
_ERROR_DIGITS = 4  # For standard errors and limits.
_RATIO_DIGITS = 4


def printed_tables(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """Yield the lines of all the tables that this model has, after a blank line."""
    assessment = coefficients.assessment
    yield ""
    if assessment.has_errors and assessment.unpenalized is None:
        yield from _error_table(coefficients, top)
    else:
        yield from _theta_table(coefficients, top)
        yield from _ratio_table(coefficients, top)
        if assessment.has_errors:
            yield ""
            yield (
                "A penalty or a bound biases the estimates above, so no standard errors are given "
                "for them."
            )
            yield "This is the same model, fitted with no penalty or bounds:"
            yield from _error_table(coefficients, top)
    yield from _note_on_interactions(coefficients)


# The three tables.


def _theta_table(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """Yield the intercept and the nonzero coefficients, from the largest effect down."""
    context = coefficients.context
    names = context.names
    theta = coefficients.theta.reshape(len(names) + 1, -1)
    nonzero = [position for position in _by_effect(theta, context.sd) if theta[position].any()]
    shown = nonzero[:top]

    rows = [["feature", *_output_heads(coefficients, if_single="coef"), "|coef| x sd"]]
    if context.family.has_intercept:
        rows.append([INTERCEPT, *_number_cells(theta[0, :_MAX_OUTPUTS], _COEF_DIGITS), ""])
    for position in shown:
        effect = abs(theta[position]).max() * context.sd[position - 1]
        cells = _number_cells(theta[position, :_MAX_OUTPUTS], _COEF_DIGITS)
        rows.append([printable(names[position - 1]), *cells, f"{effect:.3g}"])

    yield from aligned(rows)
    yield from not_shown(
        (len(nonzero) - len(shown), "smaller effect", "smaller effects"),
        (len(names) - len(nonzero), "coefficient that is 0", "coefficients that are 0"),
        (theta.shape[1] - _MAX_OUTPUTS, "more column", "more columns"),
    )


def _ratio_table(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """Yield exp(contrast): the ratio of a level to its base, or for one more unit of a number."""
    ratio_name = _ratio_name(coefficients.context.family)
    if ratio_name is None:
        return

    rows = coefficients.coding.rows
    log_ratios = coefficients.contrast_values
    has_ratio = _has_meaningful_ratio(rows)
    nonzero = [
        position
        for position in _by_effect(log_ratios, coefficients.context.sd)
        if has_ratio[position] and log_ratios[position].any()
    ]
    shown = nonzero[:top]
    if not shown:
        return

    shown_rows = [rows[position] for position in shown]
    columns = {"feature": [printable(row.feature.name) for row in shown_rows]}
    for output, head in enumerate(_output_heads(coefficients, if_single="")):
        columns[f"{head} {ratio_name}".strip()] = _ratio_cells(log_ratios[shown, output])
    columns |= _base_level_column(shown_rows)

    yield ""
    yield from _aligned_columns(columns)
    yield from not_shown(
        (len(nonzero) - len(shown), "ratio of a smaller effect", "ratios of smaller effects")
    )


def _error_table(coefficients: Coefficients, top: int | None) -> Iterator[str]:
    """Yield the tests of the intercept and of the largest effects, in the order of the features."""
    table = coefficients.table(_LEVEL)
    if "unpenalized" in table:
        table["coef"] = table["unpenalized"]
    coding = coefficients.coding
    rows_per_output = len(coding.rows)
    values = table["coef"].reshape(-1, rows_per_output).T
    output_count = values.shape[1]

    # A base level's contrast is all zeros, and gets no row.
    is_contrast = abs(coding.contrasts).sum(axis=1) > 0
    ranked = _by_effect(values, coefficients.context.sd)
    features = [position for position in ranked if is_contrast[position]]
    intercept = [0] if coefficients.has_intercept else []
    positions = np.array(intercept + sorted(features[:top]), int)

    # The table runs through the outputs in turn, and the same positions are shown for each.
    output_starts = rows_per_output * np.arange(min(output_count, _MAX_OUTPUTS))
    indices = (output_starts[:, None] + positions).ravel()
    shown = {name: column[indices] for name, column in table.items()}
    yield from _aligned_columns(_error_columns(coefficients, shown, indices % rows_per_output))

    row_count = (len(intercept) + len(features)) * output_count
    yield from not_shown((row_count - len(indices), "more row", "more rows"))
    if np.isnan(shown["se"]).any():
        yield (
            "A row has no standard error if the data cannot determine its coefficient, as for a "
            "level with no events."
        )


def _error_columns(coefficients: Coefficients, table: Table, positions: np.ndarray) -> _Columns:
    """Return the cells for some rows of `Coefficients.table`, which have these positions."""
    columns = {"feature": [printable(name) for name in table["name"]]}
    for key in ("class", "target"):
        if key in table:
            columns[key] = [printable(label) for label in table[key]]

    statistic = "z" if coefficients.assessment.dof is None else "t"
    columns["coef"] = _number_cells(table["coef"], _COEF_DIGITS)
    columns["se"] = _number_cells(table["se"], _ERROR_DIGITS)
    columns[statistic] = _number_cells(table["z"], digits=3)
    columns["p"] = _number_cells(table["p"], digits=2)

    rows = coefficients.coding.rows
    has_ratio = _has_meaningful_ratio(rows)[positions] & ~np.isnan(table["se"])
    columns |= _limit_columns(table, _ratio_name(coefficients.context.family), has_ratio)
    return columns | _base_level_column([rows[position] for position in positions])


def _limit_columns(table: Table, ratio_name: str | None, has_ratio: np.ndarray) -> _Columns:
    """Return the ratios with their limits or, if no row has a ratio, the limits of coef."""
    if ratio_name is not None and has_ratio.any():
        columns = {ratio_name: _ratio_cells(np.where(has_ratio, table["coef"], np.nan))}
        for key, head in _LIMIT_HEADS.items():
            columns[f"ratio {head}"] = _ratio_cells(np.where(has_ratio, table[key], np.nan))
        return columns

    # Under a link that has ratios, limits with no label could be taken for those of a ratio.
    prefix = "" if ratio_name is None else "coef "
    return {
        prefix + head: _number_cells(table[key], _ERROR_DIGITS)
        for key, head in _LIMIT_HEADS.items()
    }


def _note_on_interactions(coefficients: Coefficients) -> Iterator[str]:
    """Yield how to read the ratios, if the tables above include an interaction."""
    if coefficients.context.family.ratio_name is None:
        return
    is_interaction = np.array([row.feature.is_interaction for row in coefficients.coding.rows])
    if not is_interaction.any():
        return
    # A penalty may set every interaction to 0, but the unpenalized fit still has them.
    if not coefficients.assessment.has_errors and not coefficients.theta[is_interaction].any():
        return

    yield (
        "For a column in an interaction, its own row applies when the other columns are at their "
        "base level, or at 0."
    )
    advice = either("call effect(name)", "use show --effects")
    yield f"For its ratios at typical values of the other columns, {advice}."


# What goes into them.


def _by_effect(values: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the features' positions, largest effect first. `values` is (n + 1, outputs)."""
    effects = np.nan_to_num(abs(values[1:])).max(axis=1) * sd
    return np.argsort(-effects, kind="stable") + 1


def _ratio_name(family: BaseFamily) -> str | None:
    """Return what exp(coef) is called in a table, or None if the link gives it no meaning."""
    if family.ratio_name != RELATIVITY:
        return family.ratio_name
    # "Relativity" is the actuaries' word for a ratio of means. For counts, that is a rate ratio.
    return "mean ratio" if family.has_scale else "rate ratio"


def _has_meaningful_ratio(rows: list[Row]) -> np.ndarray:
    """Return for each row whether exp(contrast) is a ratio that can be read on its own.

    That excludes the intercept, and a level that stands in for it, since they compare nothing. It
    excludes the basis functions of a curve, which cannot change one at a time. And it excludes the
    columns that interact with a curve, whose ratios would hold only where the whole basis is 0.
    """
    factors_in_curves: set[str] = set()
    for feature, _ in rows:
        if feature.in_basis:
            factors_in_curves.update(feature.levels, feature.numbers)

    has_ratio = []
    for feature, base in rows:
        is_comparison = bool(base or feature.numbers)
        factors = {*feature.levels, *feature.numbers}
        involves_curve = feature.in_basis or not factors.isdisjoint(factors_in_curves)
        has_ratio.append(is_comparison and not involves_curve)
    return np.array(has_ratio)


def _output_heads(coefficients: Coefficients, if_single: str) -> list[str]:
    """Return a head for each target or class that is shown, or `if_single` if theta is a vector."""
    context = coefficients.context
    if coefficients.theta.ndim == 1:
        return [if_single]
    outputs = context.outputs(coefficients.theta)[:_MAX_OUTPUTS].tolist()
    if context.family.n_outputs > 1 and context.classes is not None:
        return [printable(label) for label in outputs]
    return [f"y{number}" for number in outputs]


def _base_level_column(rows: list[Row]) -> _Columns:
    """Return the column of base levels, or no column if no row has a base level."""
    bases = [printable(", ".join(row.base.values())) for row in rows]
    return {"base level": bases} if any(bases) else {}


# Formatting.


def _number_cells(values: Iterable[float], digits: int) -> list[str]:
    return ["" if np.isnan(value) else f"{value:.{digits}g}" for value in values]


def _ratio_cells(log_ratios: np.ndarray) -> list[str]:
    with np.errstate(over="ignore"):
        return _number_cells(np.exp(log_ratios), _RATIO_DIGITS)


def aligned(rows: list[list[str]]) -> list[str]:
    """Return a line for each row of cells. The first column is flush left, and the rest right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for first, *others in rows:
        cells = [first.ljust(widths[0])]
        cells += [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines


def _aligned_columns(columns: _Columns) -> list[str]:
    heads = list(columns)
    body = [list(row) for row in zip(*columns.values(), strict=True)]
    return aligned([heads, *body])


def not_shown(*omissions: tuple[int, str, str]) -> Iterator[str]:
    """Yield a line that counts what a table left out, given each (count, singular, plural)."""
    parts = [
        f"{count:,} {singular if count == 1 else plural}"
        for count, singular, plural in omissions
        if count > 0
    ]
    if parts:
        yield f"Not shown: {', '.join(parts)}."
