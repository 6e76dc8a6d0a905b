"""The prediction across one column, with the others at typical values."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from jaxreg.model import mean_limits
from jaxreg.model.assessment import Table, tail
from jaxreg.model.context import Context
from jaxreg.model.new_rows import NewRows
from jaxreg.model.printed_tables import aligned
from jaxreg.model.summary import Fitted
from jaxreg.parameters import documented
from jaxreg.plots import predictions as plots
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.text import no_such_column, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 101
_ARRAY_REACH = 2  # sds from the mean. An array's range is not kept, since that would take a pass.
_ROWS_SHOWN = 30
_SAME_VARIANCE = 1e-5  # a relative difference that float32's rounding stays within


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Effect:
    """What `Model.effect` returns."""

    name: str
    _values: np.ndarray
    _figures: dict[str, np.ndarray]  # each of shape (values, targets or classes)
    _outputs: np.ndarray
    _output_kind: str | None  # "class" or "target", if there are many
    _discrete: bool
    _ratio_name: str | None
    _level: float
    _held_fixed: str = ""  # the columns that it interacts with, and their values
    _reference: str = ""  # the value that its ratios are against

    def table(self) -> Table:
        """Columns for `pandas.DataFrame`, with a row for each value, by target or class."""
        table = {"value": np.tile(self._values, len(self._outputs))}
        if self._output_kind is not None:
            table[self._output_kind] = np.repeat(self._outputs, len(self._values))
        return table | {key: figure.T.flatten() for key, figure in self._figures.items()}

    def _curves(self, ratios: bool) -> plots.Curves:
        if ratios and self._ratio_name is None:
            raise ValueError("Only a log or logit link has ratios. Leave out ratios=True.")
        figures, prefix = self._figures, "ratio_" * ratios
        band = f"{self._level:.0%} limits" + " with no penalty or bounds" * (
            "unpenalized" in figures
        )
        return plots.Curves(
            name=f"{self.name} at {self._held_fixed}" if self._held_fixed else self.name,
            values=self._values,
            discrete=self._discrete,
            outputs=list(map(str, self._outputs)),
            middle=figures["ratio" if ratios else "prediction"],
            lower=figures.get(f"{prefix}lower"),
            upper=figures.get(f"{prefix}upper"),
            band=band,
            ratio_name=self._ratio_name if ratios else None,
        )

    @documented(ratios="Draw the ratios, on a log scale, in place of the predictions.")
    def plot(self, ax: "Axes | None" = None, *, ratios: bool = False) -> "Axes":
        """Draw the effect with any band, and return the axes."""
        return plots.effect(self._curves(ratios), ax)

    def __repr__(self) -> str:
        table = self.table()
        step = 1 if self._discrete else math.ceil(len(table["value"]) / _ROWS_SHOWN)
        cells = (map(_in_words, column[::step][:_ROWS_SHOWN]) for column in table.values())
        rows = [[printable(self.name), *list(table)[1:]], *map(list, zip(*cells, strict=True))]
        lines = aligned(rows)
        if rest := len(table["value"]) + 1 - len(rows):
            lines.append(f"table() has {rest:,} more rows.")
        if self._held_fixed:
            lines.append(f"This is the effect at {self._held_fixed}. It differs at other values.")
        if self._reference:
            lines.append(f"Ratios are against {self._reference}.")
        if "unpenalized" in table:
            lines.append("All limits are those of the fit with no penalty or bounds.")
        return "\n".join(lines)


def _in_words(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else printable(value)


def _setting(column: Column, value: float | None) -> str:
    """As in "sex = female"."""
    return f"{printable(column.name)} = {_in_words(column.as_given(np.array([value], float))[0])}"


def _held_fixed(schema: Schema, varied: Column) -> str:
    """The typical values of the columns that share a term with this one."""
    terms = set(schema.terms_of(varied))
    others = (column for column in schema.columns if column is not varied)
    partners = (column for column in others if terms.intersection(schema.terms_of(column)))
    return ", ".join(_setting(column, column.typical) for column in partners)


def _array_column(name: str, mean: float, sd: float) -> Column:
    """A column of zeros and ones is known by its variance, which is mean (1 - mean)."""
    if sd > 0 and math.isclose(sd**2, mean * (1 - mean), rel_tol=_SAME_VARIANCE):
        return Column(name, "number", 0, values=[0.0, 1.0], typical=float(round(mean)))
    reach = _ARRAY_REACH * sd
    return Column(name, "number", 0, span=[mean - reach, mean + reach], typical=mean)


def columns_of(context: Context) -> Schema:
    """Those of the table. An array's are known by their means and sds."""
    schema = context.schema
    if schema is None and context.mean is not None:
        return Schema(list(map(_array_column, context.names, context.mean, context.sd)))
    if schema is None or any(column.typical is None for column in schema.columns):
        raise ValueError(
            "This model is from an older file, which lacks the columns' ranges and commonest "
            "levels. Fit it again to see its effects."
        )
    return schema


def by_size(model: Fitted, schema: Schema) -> list[str]:
    """The columns that have an effect, by coef x sd, so that a rare level counts for little."""
    squares = (model.theta[1:].T * model._context.sd).reshape(-1, len(schema.names)) ** 2
    sizes = {
        column.name: sum(
            squares[:, schema.features[term]].sum() for term in schema.terms_of(column)
        )
        for column in schema.columns
    }
    return sorted((name for name in sizes if sizes[name]), key=lambda name: -sizes[name])


def _ratios(
    model: Fitted, rows: NewRows, eta: np.ndarray, reference: int, level: float | None
) -> dict[str, np.ndarray]:
    """Against the row at that place."""
    found = {"ratio": eta - eta[reference]}
    if level is not None:
        band = mean_limits.Band.of(model, level)
        base = rows.dense(slice(reference, reference + 1))
        parts = [band.at(rows.dense(part) - base) for part in mean_limits.blocks(model, rows)]
        change, variance = np.concatenate(parts, 1)
        reach = band.reach * variance**0.5
        found |= {"ratio_lower": change - reach, "ratio_upper": change + reach}
    with np.errstate(over="ignore"):
        return {key: np.exp(logs) for key, logs in found.items()}


def _limits(model: Fitted, rows: NewRows, level: float) -> dict[str, np.ndarray]:
    if mean_limits.lack_of_covariance(model):
        return {}
    lower, middle, upper = mean_limits.of_mean(model, rows, level)
    limits = {"lower": lower, "upper": upper}
    return limits if model._assessment.unpenalized is None else {"unpenalized": middle} | limits


def _reference(column: Column, values: np.ndarray, limits: dict[str, np.ndarray]) -> int:
    """The last of the values, which is the typical one, unless it lacks an estimate.

    Then it is the first that has one. A level lacks one if it has no events, or if it has no
    limits where others do.
    """
    has_estimate = np.ones(len(values), bool)
    if column.empty_levels:
        grid = values[:-1]
        has_estimate = ~np.isin(values, grid[~column.has_events(len(grid))])
    if limits and np.isfinite(limits["lower"]).all(1).any():
        has_estimate &= ~np.isnan(limits["lower"]).any(1)
    if has_estimate[-1] or not has_estimate.any():
        return len(values) - 1
    return int(has_estimate.argmax())


def effect(model: Fitted, schema: Schema, name: str, level: float) -> Effect:
    """`schema` is from `columns_of`."""
    tail(level)
    context = model._context
    if (column := next((each for each in schema.columns if each.name == name), None)) is None:
        raise no_such_column(name, [each.name for each in schema.columns])
    grid = column.grid(_POINTS)
    values = np.r_[grid, column.typical]
    matrix: np.ndarray | csr_array = schema.along(column, values)
    rows = NewRows(matrix=matrix, corrections=[], axes=matrix.shape[:1], offset=None)
    eta = rows.predictors(context.centred(model.theta[None]))[0]
    limits = _limits(model, rows, level)
    figures = {"prediction": np.asarray(context.means(eta))} | limits
    reference = _reference(column, values, limits)
    has_ratios = context.family.ratio_name is not None
    if has_ratios:
        figures |= _ratios(model, rows, eta, reference, level if limits else None)
    many = "class" if context.family.n_outputs > 1 else "target"
    return Effect(
        name=name,
        _values=column.as_given(grid),
        _figures={key: figure[: len(grid)] for key, figure in figures.items()},
        _outputs=context.outputs(model.theta),
        _output_kind=many if model.theta.ndim > 1 else None,
        _discrete=column.discrete,
        _ratio_name=context.family.ratio_name,
        _level=level,
        _held_fixed=_held_fixed(schema, column),
        _reference=_setting(column, values[reference]) if has_ratios else "",
    )
