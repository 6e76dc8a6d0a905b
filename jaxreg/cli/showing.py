"""`jaxreg show`."""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from jaxreg.cli.report import check_outputs, drawn, print_model
from jaxreg.model import effects
from jaxreg.model.model import Model, load
from jaxreg.plots import predictions as plots
from jaxreg.tables.formulas.formula import label, left_side
from jaxreg.tables.formulas.schema import FormulaSchema

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEVEL = 0.95
_MOST_PANELS = 35  # more could not be read on one page


def _title(model: Model) -> str:
    context, target = model._context, model._context.roles.target
    if isinstance(context.schema, FormulaSchema) and not model.family.is_survival:
        left = left_side(
            context.schema.formula.text, [column.name for column in context.schema.columns]
        )
        target = " + ".join(map(label, left.terms)) if left else target
    if model.family.name == "binomial" and model.classes is not None:
        target = f"{target or 'y'} = {model.classes[1]}"
    subject = (
        "the hazard" if model.family.is_survival else target if isinstance(target, str) else "y"
    )
    return (
        f"Effects on {subject}: {model.family.name.replace('_', ' ')} model, {context.rows:,} rows"
    )


def _draw_effects(model: Model, figure: "Figure") -> None:
    schema, ratios = effects.columns_of(model._context), model.family.ratio_name is not None
    if not schema.columns or not (names := effects.by_size(model, schema)[:_MOST_PANELS]):
        raise ValueError("This model uses no column, and so has no effects to draw.")
    found = (effects.effect(model, schema, name, _LEVEL) for name in names)
    remark = "Other columns are at typical values"
    remark += ", and ratios are against those" * ratios + ".\nEach panel has its own scale."
    if rest := len(schema.columns) - len(names):
        remark += f" Not shown: {rest:,} column(s) with a smaller effect or none."
    plots.page([each._curves(ratios) for each in found], _title(model), remark, figure)


def run(options: SimpleNamespace) -> None:
    check_outputs([options.model], [options.effects])
    model = load(options.model)
    if options.effects:
        with drawn(options.effects) as figure:
            _draw_effects(model, figure)
    print_model(model, options.as_json, options.top)
