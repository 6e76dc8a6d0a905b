"""What the commands print and draw. Results go to stdout, and notes about them to stderr."""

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

# The resolution of saved pictures, which trades sharpness against the size of the file.
_DOTS_PER_INCH = 150


def note(text: str) -> None:
    """Print a remark on stderr, where it does not mix with results that are piped elsewhere."""
    print(f"note: {printable(text)}", file=sys.stderr)


def check_outputs(inputs: list[pathlib.Path], outputs: list[pathlib.Path | None]) -> None:
    """Raise an error if an output would overwrite an input or another output."""
    in_use = [path.resolve() for path in inputs]
    for path in outputs:
        if path is None:
            continue
        if path.resolve() in in_use:
            raise ValueError(
                f"Writing {str(path)!r} would overwrite a file in use. Choose another name."
            )
        in_use.append(path.resolve())


@contextmanager
def figure_saved_to(path: pathlib.Path) -> Iterator["Figure"]:
    """Yield an empty figure, and save it to `path` if the block succeeds."""
    figure = require("matplotlib.figure", "plots").Figure(layout="constrained")
    picture_format = path.suffix.removeprefix(".") or "png"
    with replacing(path) as temporary:
        yield figure
        figure.savefig(temporary, format=picture_format, dpi=_DOTS_PER_INCH)


def print_json(document: Mapping[str, object]) -> None:
    """Print a document as strict JSON, with lists for arrays and null for NaN or infinity."""
    # Python writes NaN and Infinity, which JSON does not allow. Reading the text back is a simple
    # way to replace them at any depth.
    text = json.dumps(document, default=lambda value: np.asarray(value).tolist())
    strict = json.loads(text, parse_constant=lambda _: None)
    print(json.dumps(strict, indent=1))


def print_model(model: Model, as_json: bool, top: int) -> None:
    """Print what was assumed about the training file, and the model with `top` coefficients."""
    if as_json:
        print_json(_model_document(model))
        return

    lines = [printable(line) for line in model._context.notes.assumed]
    if lines:
        lines.append("")
    lines.append(model.summary(top))
    print("\n".join(lines))


def _model_document(model: Model) -> dict[str, object]:
    """Return what `fit --json` and `show --json` print. Users' programs rely on these keys."""
    context = model._context
    schema = context.schema
    return {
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
        "deviance": model.deviance,
        "df": model.df,
        "aic": model.aic,
        "bic": model.bic,
        "errors": model._assessment.errors,
        "table": None if model.covariance is None else model.table(),
        "cv": _cross_validation_document(model),
        "assumed": context.notes.assumed,
    }


def _cross_validation_document(model: Model) -> dict[str, object] | None:
    """Return the "cv" entry of the JSON, which is None if lam was not cross-validated."""
    cv = model.cv
    if cv is None:
        return None

    mean, standard_error = held_out(model)
    return {
        "method": cv.method,
        "metric": cv.metric,
        "mean": mean,
        "se": standard_error,
        "optimistic": is_tuned(model),
        "lam_min": cv.lam_min,
        "lam_1se": cv.lam_1se,
    }
