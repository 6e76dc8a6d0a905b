"""What the commands print and draw."""

import json
import pathlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.extras import require
from jaxreg.model.model import Model
from jaxreg.model.summary import held_out, is_tuned
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.text import printable, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOTS_AN_INCH = 150


def note(text: str) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)


def check_outputs(inputs: list[pathlib.Path], outputs: list[pathlib.Path | None]) -> None:
    seen = [path.resolve() for path in inputs]
    for path in filter(None, outputs):
        if path.resolve() in seen:
            raise ValueError(
                f"Writing {str(path)!r} would overwrite a file in use. Choose another name."
            )
        seen.append(path.resolve())


@contextmanager
def drawn(path: pathlib.Path) -> Iterator["Figure"]:
    """A figure that is saved there if the block succeeds."""
    figure = require("matplotlib.figure", "plots").Figure(layout="constrained")
    with replacing(path) as temporary:
        yield figure
        figure.savefig(temporary, format=path.suffix[1:] or "png", dpi=_DOTS_AN_INCH)


def print_json(document: Mapping[str, object]) -> None:
    text = json.dumps(document, default=lambda value: np.asarray(value).tolist())
    # JSON has no NaN or infinity, so they become null.
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1))


def print_model(model: Model, as_json: bool, top: int) -> None:
    context, schema, cv = model._context, model._context.schema, model.cv
    if not as_json:
        lines = [printable(line) for line in context.notes.assumed]
        print("\n".join([*lines, *[""] * bool(lines), model.summary(top)]))
        return
    document = {
        "target": context.roles.target,
        "family": context.family.name,
        "penalty": context.penalty,
        "standardize": context.standardize,
        "rows": context.rows,
        "lam": model.lam,
        "groups": context.notes.band_names,
        "group_df": model._assessment.group_df,
        "dispersion": model.dispersion,
        "status": model.status.name,
        "residual": model.residual,
        "classes": model.classes,
        "intercept": model.intercept,
        "coef": dict(zip(model.feature_names, model.coef, strict=True)),
        "formula": schema.formula.text if isinstance(schema, FormulaSchema) else None,
        **{name: getattr(model, name) for name in ("deviance", "df", "aic", "bic")},
        "errors": model._assessment.errors,
        "table": None if model.covariance is None else model.table(),
        "cv": cv
        and {
            "method": cv.method,
            "metric": cv.metric,
            **dict(zip(("mean", "se"), held_out(model), strict=True)),
            "optimistic": is_tuned(model),
            "lam_min": cv.lam_min,
            "lam_1se": cv.lam_1se,
        },
        "assumed": context.notes.assumed,
    }
    print_json(document)
