"""The prediction across one column, with the others at typical values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from jaxreg.parameters import documented
from jaxreg.plots import predictions as plots
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.text import no_such_column, printable
from jaxreg.workflows.results import mean_limits, summary
from jaxreg.workflows.results.assessment import Table, tail
from jaxreg.workflows.results.context import Context
from jaxreg.workflows.results.new_rows import NewRows
from jaxreg.workflows.results.summary import Fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 101
_ARRAY_REACH = 2  # sds from the mean. An array's range is not kept, since that would take a pass.
_ROWS_SHOWN = 30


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
            name=self.name,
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
        step = -(-len(table["value"]) // _ROWS_SHOWN) if not self._discrete else 1
        cells = (
            [
                f"{v:.4g}" if isinstance(v, float) else printable(v)
                for v in column[::step][:_ROWS_SHOWN]
            ]
            for column in table.values()
        )
        rows = [[printable(self.name), *list(table)[1:]], *map(list, zip(*cells, strict=True))]
        rest = len(table["value"]) + 1 - len(rows)
        return "\n".join(summary.aligned(rows) + [f"table() has {rest:,} more rows."] * bool(rest))


def columns_of(context: Context) -> Schema:
    """Those of the table. An array's are known by their means and sds."""
    schema = context.schema
    if schema is None and context.mean is not None:
        columns = zip(context.names, context.mean, _ARRAY_REACH * context.sd, strict=True)
        return Schema(
            [Column(n, "number", 0, span=[m - r, m + r], typical=m) for n, m, r in columns]
        )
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
    model: Fitted, rows: NewRows, eta: np.ndarray, level: float | None
) -> dict[str, np.ndarray]:
    """Against the last row, which is the typical one."""
    found = {"ratio": eta - eta[-1]}
    if level is not None:
        band, typical = mean_limits.Band.of(model, level), rows.dense(slice(-1, None))
        parts = [band.at(rows.dense(part) - typical) for part in mean_limits.blocks(model, rows)]
        change, variance = np.concatenate(parts, 1)
        reach = band.reach * variance**0.5
        found |= {"ratio_lower": change - reach, "ratio_upper": change + reach}
    with np.errstate(over="ignore"):
        return {key: np.exp(logs) for key, logs in found.items()}


def effect(model: Fitted, schema: Schema, name: str, level: float) -> Effect:
    """`schema` is from `columns_of`."""
    context, _ = model._context, tail(level)
    if (column := next((each for each in schema.columns if each.name == name), None)) is None:
        raise no_such_column(name, [each.name for each in schema.columns])
    values = column.grid(_POINTS)
    matrix: np.ndarray | csr_array = schema.along(column, np.r_[values, column.typical])
    rows = NewRows(matrix=matrix, corrections=[], axes=matrix.shape[:1], offset=None)
    eta = rows.predictors(context.centred(model.theta[None]))[0]
    figures, banded = (
        {"prediction": np.asarray(context.means(eta))},
        not mean_limits.lack_of_covariance(model),
    )
    if banded:
        lower, middle, upper = mean_limits.of_mean(model, rows, level)
        figures |= {} if model._assessment.unpenalized is None else {"unpenalized": middle}
        figures |= {"lower": lower, "upper": upper}
    if context.family.ratio_name is not None:
        figures |= _ratios(model, rows, eta, level if banded else None)
    many = "class" if context.family.n_outputs > 1 else "target"
    return Effect(
        name=name,
        _values=column.as_given(values),
        _figures={key: figure[:-1] for key, figure in figures.items()},
        _outputs=context.outputs(model.theta),
        _output_kind=many if model.theta.ndim > 1 else None,
        _discrete=column.discrete,
        _ratio_name=context.family.ratio_name,
        _level=level,
    )
