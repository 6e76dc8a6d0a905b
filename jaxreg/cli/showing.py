"""`jaxreg show`: print a saved model, and draw a page with the effect of each column.

An effect is how the prediction changes with one column, while the others stay at typical values.
`model/effects.py` computes the effects, and `plots/predictions.py` lays out the page.
"""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from jaxreg.cli.report import check_outputs, figure_saved_to, print_model
from jaxreg.model import effects
from jaxreg.model.model import Model, load
from jaxreg.plots import predictions as plots
from jaxreg.tables.formulas.formula import label, left_side
from jaxreg.tables.formulas.schema import FormulaSchema

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONFIDENCE_LEVEL = 0.95

# More panels than this could not be read on one page.
_MAX_PANELS = 35


def run(options: SimpleNamespace) -> None:
    """Print the model in `options.model`, and draw its effects if --effects was given."""
    check_outputs([options.model], [options.effects])
    model = load(options.model)
    if options.effects:
        with figure_saved_to(options.effects) as figure:
            _draw_effects(model, figure)
    print_model(model, options.as_json, options.top)


def _draw_effects(model: Model, figure: "Figure") -> None:
    """Draw a panel for each of the columns with the largest effects."""
    schema = effects.schema_with_ranges(model._context)
    names = effects.columns_by_effect_size(model, schema)[:_MAX_PANELS] if schema.columns else []
    if not names:
        raise ValueError("This model uses no column, and so has no effects to draw.")

    # Some families have effects that are best read as ratios, such as odds or hazard ratios.
    as_ratios = model.family.ratio_name is not None
    panels = []
    for name in names:
        effect = effects.effect(model, schema, name, _CONFIDENCE_LEVEL)
        panels.append(effect._curves(as_ratios))

    caption = _caption(as_ratios, columns_not_shown=len(schema.columns) - len(names))
    plots.page(panels, _title(model), caption, figure)


def _title(model: Model) -> str:
    family = model.family.name.replace("_", " ")
    return f"Effects on {_predicted_quantity(model)}: {family} model, {model._context.rows:,} rows"


def _predicted_quantity(model: Model) -> str:
    """Return what the model predicts, such as "log(price)", "sold = yes" or "the hazard"."""
    if model.family.is_survival:
        return "the hazard"

    target = model._context.roles.target
    schema = model._context.schema
    if isinstance(schema, FormulaSchema):
        column_names = [column.name for column in schema.columns]
        left = left_side(schema.formula.text, column_names)
        if left:
            target = " + ".join(label(term) for term in left.terms)

    if model.family.name == "binomial" and model.classes is not None:
        return f"{target or 'y'} = {model.classes[1]}"
    return target if isinstance(target, str) else "y"


def _caption(as_ratios: bool, columns_not_shown: int) -> str:
    caption = "Other columns are at typical values"
    if as_ratios:
        caption += ", and ratios are against those"
    caption += ".\nEach panel has its own scale."
    if columns_not_shown:
        caption += f" Not shown: {columns_not_shown:,} column(s) with a smaller effect or none."
    return caption
