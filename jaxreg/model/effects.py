"""The effect of one column: the prediction across its values, with the others at typical values.

A coefficient is hard to read if its column enters the model through a spline or an interaction. So
`effect` makes up rows that differ only in that column, and predicts them. Under a log or a logit
link it also gives ratios, exp(eta - eta at a reference value), such as odds ratios.

No training rows are needed. A model of a table keeps each column's range and typical value: the
commonest level of a category, or the mean or median of a number. For an array, both are made from
the column's mean and sd. `Model.effect` and `jaxreg show --effects` call this.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from jaxreg.model import mean_limits
from jaxreg.model.assessment import Table, check_level
from jaxreg.model.context import Context
from jaxreg.model.fitted import Fitted
from jaxreg.model.new_rows import NewRows
from jaxreg.model.printed_tables import aligned
from jaxreg.parameters import documented
from jaxreg.plots import predictions as plots
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.text import no_such_column, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A numeric column's range is cut into 100 equal steps, which is enough to draw a smooth curve.
_GRID_POINTS = 101
# The range of an array's column is not kept, since finding it would take another pass over X. Its
# effect is shown over this many sds on each side of its mean.
_ARRAY_RANGE_IN_SDS = 2
# Two variances count as equal within this relative difference, which covers float32's rounding.
_VARIANCE_TOLERANCE = 1e-5
_MAX_ROWS_PRINTED = 30  # About one screen.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Effect:
    """How the prediction changes across the column `name`, as `Model.effect` returns it.

    Print it for a short table, or call `table` or `plot`.
    """

    name: str
    _values: np.ndarray  # The column's values, as the user's table would hold them.
    _figures: dict[str, np.ndarray]  # The columns of `table`, each of shape (values, outputs).
    _outputs: np.ndarray  # A label for each target or class.
    _output_kind: str | None  # "class" or "target", if there are several.
    _discrete: bool  # Whether only these values make sense, and none between them.
    _ratio_name: str | None  # Such as "odds ratio". It is None if the link gives no ratios.
    _level: float
    _held_fixed: str = ""  # The columns that interact with this one, and their values, in words.
    _reference: str = ""  # The value that the ratios are relative to, in words.

    def table(self) -> Table:
        """Return the effect as a dict of columns, ready for `pandas.DataFrame`.

        There is a row for each `value` of the column, repeated for each target or class, with its
        `prediction`. A log or logit link adds `ratio`. If the fit was given `covariance=`, the
        confidence limits are `lower` and `upper`, and `ratio_lower` and `ratio_upper`. Under a
        penalty they belong to the model fitted without it, whose prediction is `unpenalized`.
        """
        table = {"value": np.tile(self._values, len(self._outputs))}
        if self._output_kind is not None:
            table[self._output_kind] = np.repeat(self._outputs, len(self._values))
        for key, figure in self._figures.items():
            table[key] = figure.T.flatten()
        return table

    @documented(ratios="Draw the ratios, on a log scale, in place of the predictions.")
    def plot(self, ax: "Axes | None" = None, *, ratios: bool = False) -> "Axes":
        """Draw the prediction against the column, with any confidence limits. Return the axes."""
        return plots.effect(self._curves(ratios), ax)

    def _curves(self, ratios: bool) -> plots.Curves:
        """Return what a plot shows: the predictions or the ratios, with their limits and labels."""
        if ratios and self._ratio_name is None:
            raise ValueError("Only a log or logit link has ratios. Leave out ratios=True.")

        band_label = f"{self._level:.0%} limits"
        if "unpenalized" in self._figures:
            band_label += " with no penalty or bounds"
        prefix = "ratio_" if ratios else ""
        return plots.Curves(
            name=f"{self.name} at {self._held_fixed}" if self._held_fixed else self.name,
            values=self._values,
            discrete=self._discrete,
            outputs=[str(output) for output in self._outputs],
            middle=self._figures["ratio" if ratios else "prediction"],
            lower=self._figures.get(f"{prefix}lower"),
            upper=self._figures.get(f"{prefix}upper"),
            band=band_label,
            ratio_name=self._ratio_name if ratios else None,
        )

    def __repr__(self) -> str:
        lines = self._table_lines()
        if self._held_fixed:
            lines.append(f"This is the effect at {self._held_fixed}. It differs at other values.")
        if self._reference:
            lines.append(f"Ratios are against {self._reference}.")
        if "unpenalized" in self._figures:
            lines.append(
                "The confidence limits come from the same model fitted with no penalty or bounds "
                "(the column unpenalized)."
            )
        return "\n".join(lines)

    def _table_lines(self) -> list[str]:
        """Return a short table: evenly spaced rows, or the first rows if the column is discrete."""
        table = self.table()
        row_count = len(table["value"])
        step = 1 if self._discrete else math.ceil(row_count / _MAX_ROWS_PRINTED)
        shown = range(0, row_count, step)[:_MAX_ROWS_PRINTED]

        heads = [printable(self.name), *list(table)[1:]]
        body = [[_formatted(column[row]) for column in table.values()] for row in shown]
        lines = aligned([heads, *body])
        if len(shown) < row_count:
            lines.append(f"table() has {row_count - len(shown):,} more rows.")
        return lines


def schema_with_ranges(context: Context) -> Schema:
    """Return the model's columns, with their ranges and typical values."""
    schema = context.schema
    if schema is None and context.mean is not None:
        moments = zip(context.names, context.mean, context.sd, strict=True)
        return Schema([_array_column(name, mean, sd) for name, mean, sd in moments])
    if schema is None or any(column.typical is None for column in schema.columns):
        raise ValueError(
            "This model is from an older file, which lacks the columns' ranges and commonest "
            "levels. Fit it again to see its effects."
        )
    return schema


def _array_column(name: str, mean: float, sd: float) -> Column:
    """Describe a column of an array, of which the model knows only the mean and the sd."""
    # A column of zeros and ones has the variance mean (1 - mean).
    is_binary = sd > 0 and math.isclose(sd**2, mean * (1 - mean), rel_tol=_VARIANCE_TOLERANCE)
    if is_binary:
        return Column(name, "number", missing=0, values=[0.0, 1.0], typical=float(round(mean)))

    half_range = _ARRAY_RANGE_IN_SDS * sd
    span = [mean - half_range, mean + half_range]
    return Column(name, "number", missing=0, span=span, typical=mean)


def columns_by_effect_size(model: Fitted, schema: Schema) -> list[str]:
    """Return the names of the columns that have an effect, from the largest effect down.

    A column's size is the sum of its features' (coef x sd)^2, so a rare level counts for little.
    """
    scaled_coef = model.theta[1:].T * model._context.sd
    squares = scaled_coef.reshape(-1, len(schema.names)) ** 2

    sizes = {}
    for column in schema.columns:
        size = sum(squares[:, schema.features[term]].sum() for term in schema.terms_of(column))
        if size:
            sizes[column.name] = size
    return sorted(sizes, key=lambda name: -sizes[name])


def effect(model: Fitted, schema: Schema, name: str, level: float) -> Effect:
    """Return the effect of the named column. `schema` is the model's `schema_with_ranges`."""
    check_level(level)
    context = model._context
    column = _column_named(schema, name)

    # There is a row for each point of the grid, and a last row at the column's typical value. That
    # last row is only a reference for the ratios, and is dropped from the result.
    grid = column.grid(_GRID_POINTS)
    values = np.r_[grid, column.typical]
    matrix: np.ndarray | csr_array = schema.along(column, values)
    rows = NewRows(matrix=matrix, corrections=[], axes=matrix.shape[:1], offset=None)

    eta = rows.eta(context, model.theta)
    limits = _confidence_limits(model, rows, level)
    figures = {"prediction": np.asarray(context.inverse_link(eta))} | limits

    reference_in_words = ""
    if context.family.ratio_name is not None:
        reference = _reference_row(column, values, limits)
        reference_in_words = _column_and_value(column, values[reference])
        log_ratios = {"ratio": eta - eta[reference]}
        if limits:
            log_ratios |= _log_ratio_limits(model, rows, reference, level)
        with np.errstate(over="ignore"):
            figures |= {key: np.exp(logs) for key, logs in log_ratios.items()}

    return Effect(
        name=name,
        _values=column.as_given(grid),
        _figures={key: figure[: len(grid)] for key, figure in figures.items()},
        _outputs=context.outputs(model.theta),
        _output_kind=context.output_kind if model.theta.ndim > 1 else None,
        _discrete=column.discrete,
        _ratio_name=context.family.ratio_name,
        _level=level,
        _held_fixed=_interacting_columns(schema, column),
        _reference=reference_in_words,
    )


def _column_named(schema: Schema, name: str) -> Column:
    for column in schema.columns:
        if column.name == name:
            return column
    raise no_such_column(name, [column.name for column in schema.columns])


def _confidence_limits(model: Fitted, rows: NewRows, level: float) -> Table:
    """Return the limits of each row's mean, or no columns if the model has no usable covariance."""
    if mean_limits.why_unavailable(model):
        return {}
    lower, unpenalized, upper = mean_limits.limits_and_estimate(model, rows, level)
    if model._assessment.unpenalized is None:
        return {"lower": lower, "upper": upper}
    return {"unpenalized": unpenalized, "lower": lower, "upper": upper}


def _reference_row(column: Column, values: np.ndarray, limits: Table) -> int:
    """Return the index in `values` that the ratios are relative to.

    That is usually the last index, which holds the typical value. But a ratio against a value with
    no estimate means nothing, so in that case the first value that has one is taken. A level has no
    estimate if it has no events, or if it has no confidence limits where other levels do.
    """
    has_estimate = np.ones(len(values), bool)
    if column.empty_levels:
        levels = values[:-1]
        levels_without_events = levels[~column.has_events(len(levels))]
        has_estimate = ~np.isin(values, levels_without_events)

    if limits:
        some_row_has_limits = np.isfinite(limits["lower"]).all(axis=1).any()
        if some_row_has_limits:
            has_estimate &= ~np.isnan(limits["lower"]).any(axis=1)

    if has_estimate[-1] or not has_estimate.any():
        return len(values) - 1
    return int(has_estimate.argmax())


def _log_ratio_limits(model: Fitted, rows: NewRows, reference: int, level: float) -> Table:
    """Return the confidence limits of each row's eta minus the eta of the reference row."""
    band = mean_limits.ConfidenceBand.of(model, level)
    reference_row = rows.with_ones(slice(reference, reference + 1))
    blocks = [
        band.eta_and_variance(rows.with_ones(block) - reference_row)
        for block in mean_limits.row_blocks(model, rows)
    ]
    difference, variance = np.concatenate(blocks, axis=1)

    half_width = band.critical_value * variance**0.5
    return {"ratio_lower": difference - half_width, "ratio_upper": difference + half_width}


def _interacting_columns(schema: Schema, varied: Column) -> str:
    """Return in words the columns that share a term with this one, at their typical values."""
    terms = set(schema.terms_of(varied))
    settings = [
        _column_and_value(column, column.typical)
        for column in schema.columns
        if column is not varied and terms.intersection(schema.terms_of(column))
    ]
    return ", ".join(settings)


def _column_and_value(column: Column, value: float | None) -> str:
    """Return a text such as "sex = female". A category's value is the index of its level."""
    as_given = column.as_given(np.array([value], float))[0]
    return f"{printable(column.name)} = {_formatted(as_given)}"


def _formatted(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else printable(value)
