"""Write a model to a model file or a pickle, and read its parts back.

A model becomes a JSON header and named arrays, which `archive.py` zips. A prefix says whose field
an array is: "fit." the `Assessment`'s, "cv." the `CrossValidation`'s and "path." the `Path`'s.

A pickle of a model holds the bytes of its model file, so both go through the same upgrades and
checks. But a file may hold no code and no Python objects, so a pickle keeps three things beside
those bytes: the class labels, a user's own `Family`, and a formula that calls the user's code.

`model.py` calls this module, and builds a `Model` from the `Parts` that it returns.
"""

import io
import os
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from jaxreg.data.roles import Roles
from jaxreg.model import archive, file_schema, older_formats
from jaxreg.model.archive import Contents, Header, Refusal
from jaxreg.model.assessment import Assessment
from jaxreg.model.context import Context, Notes
from jaxreg.model.fitted import Fitted
from jaxreg.objective.families import BaseFamily, Family, from_record
from jaxreg.objective.status import Status
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.text import listing, replacing

# The fields of a `CrossValidation` and of a `Path` that are stored as arrays.
_CV_ARRAYS = (
    "lams", "mean", "se", "lam_min", "lam_1se", "penalty", "by_penalty", "blend", "scores",
    "predictions",
)  # fmt: skip
_PATH_ARRAYS = ("theta", "lams", "status", "residual", "dispersion")


class Parts(NamedTuple):
    """What was stored of a `Model`, once it has been upgraded and checked."""

    theta: np.ndarray
    lam: float | np.ndarray
    status: Status
    residual: float
    context: Context
    assessment: Assessment
    cv_fields: Header | None  # The arguments of its `CrossValidation`, by name.
    path_fields: Header | None  # The arguments of that cross-validation's `Path`.


# Writing.


def write_file(model: Fitted, path: str | os.PathLike) -> None:
    """Write a model file, or raise if the model holds something that such a file cannot."""
    context = model._context
    if context.classes is not None and context.classes.dtype == object:
        raise ValueError("These class labels cannot be saved. Fit with text or numbers as labels.")
    if isinstance(context.schema, FormulaSchema):
        context.schema.formula.check_listed()

    with replacing(path) as temporary, open(temporary, "wb") as stream:
        archive.write(stream, _contents_of(model))


def pickle_arguments(model: Fitted) -> tuple[object, ...]:
    """Return what a pickle holds of a model: the arguments of `read_pickle`."""
    family = model._context.family
    schema = model._context.schema
    contents = _contents_of(model)

    classes = contents.arrays.pop("classes", None)
    custom_family = family if isinstance(family, Family) else None
    formula = None
    if isinstance(schema, FormulaSchema) and schema.formula.unlisted():
        formula = contents.header.pop("formula") | {"scope": schema.formula.scope}

    stream = io.BytesIO()
    archive.write(stream, contents)
    arguments = (stream.getvalue(), classes, custom_family)
    return arguments if formula is None else (*arguments, formula)


def _contents_of(model: Fitted) -> Contents:
    return Contents(header=_header_of(model), arrays=_arrays_of(model))


def _header_of(model: Fitted) -> Header:
    """Return the JSON document, which `header_schema.Document` describes."""
    context = model._context
    schema = context.schema
    header: Header = {
        "family": context.family.name,
        "parameters": context.family.to_record(),
        "penalty": context.penalty,
        "standardize": context.standardize,
        "rows": context.rows,
        "schema": None if schema is None else [asdict(column) for column in schema.columns],
        "roles": asdict(context.roles),
        "notes": asdict(context.notes),
    }
    if isinstance(schema, FormulaSchema):
        header["formula"] = schema.record()

    cv = model.cv
    header["status"] = model.status.name
    header["cv"] = None if cv is None else {"metric": cv.metric, "method": cv.method}
    header["errors"] = model._assessment.errors
    return header


def _arrays_of(model: Fitted) -> dict[str, np.ndarray]:
    """Return the arrays by name. A field that is None is left out."""
    arrays: Header = {
        "sd": model._context.sd,
        "mean": model._context.mean,
        "classes": model._context.classes,
        "theta": model.theta,
        "lam": model.lam,
        "residual": model.residual,
    }
    for name, array in model._assessment.arrays().items():
        arrays[f"fit.{name}"] = array

    cv = model.cv
    if cv is not None:
        arrays |= {f"cv.{name}": getattr(cv, name) for name in _CV_ARRAYS}
        if cv.path is not None:
            arrays |= {f"path.{name}": getattr(cv.path, name) for name in _PATH_ARRAYS}
    return {name: array for name, array in arrays.items() if array is not None}


# Reading.


def read_file(path: str | os.PathLike, custom_family: Family | None) -> Parts:
    """Return the parts of the model in a model file."""
    with open(path, "rb") as stream, archive.reading(stream, repr(os.fspath(path))) as contents:
        return _parts_of(contents, custom_family, pickled_formula=None)


def read_pickle(
    file: bytes, classes: np.ndarray | None, custom_family: Family | None, formula: Header | None
) -> Parts:
    """Return the parts of a model from what `pickle_arguments` made of it."""
    with archive.reading(io.BytesIO(file), "This pickle") as contents:
        if classes is not None:
            contents.arrays["classes"] = classes
        return _parts_of(contents, custom_family, formula)


def _parts_of(
    contents: Contents, custom_family: Family | None, pickled_formula: Header | None
) -> Parts:
    """Return the parts of a model, after upgrading and checking a file's contents."""
    contents = older_formats.upgraded(contents)
    header, arrays = contents

    # The header must be valid to give a context, which then says what shapes the arrays must have.
    file_schema.check_header(header)
    context = Context(
        family=_family_of(header, custom_family),
        penalty=header["penalty"],
        standardize=header["standardize"],
        rows=header["rows"],
        sd=arrays["sd"],
        classes=arrays.get("classes"),
        schema=_schema_of(header, pickled_formula),
        roles=Roles(**header["roles"]),
        notes=Notes.from_record(header["notes"]),
        mean=arrays.get("mean"),
    )
    file_schema.check_model(contents, context)

    return Parts(
        theta=arrays["theta"],
        lam=arrays["lam"],
        status=Status[header["status"]],
        residual=float(arrays["residual"]),
        context=context,
        assessment=Assessment(**_with_prefix(arrays, "fit."), errors=header.get("errors")),
        cv_fields=None if header["cv"] is None else _with_prefix(arrays, "cv.") | header["cv"],
        path_fields=_with_prefix(arrays, "path.") if "path.theta" in arrays else None,
    )


def _with_prefix(arrays: dict[str, np.ndarray], prefix: str) -> Header:
    """Return the arrays whose names have this prefix, each under the rest of its name.

    An older file lacks some of a class's fields, which then keep their defaults.
    """
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def _family_of(header: Header, custom_family: Family | None) -> BaseFamily:
    """Return the built-in family that the header names, or else the one that the user passed."""
    name = header["family"]
    if name == "custom":
        if not isinstance(custom_family, Family):
            raise Refusal(
                "This model uses a family of your own, and a model file holds no code. "
                "Supply it again: jaxreg.load(path, family=Family(loss, mean=...))."
            )
        return custom_family

    if custom_family is not None:
        raise Refusal(f"This model's family is {name}. Leave out family=.")
    return from_record(name, header["parameters"])


def _schema_of(header: Header, pickled_formula: Header | None) -> Schema | None:
    """Return how a frame's columns become features, or None if the model was fitted to an array.

    A formula is evaluated as code. One from a pickle is trusted, since a pickle can run any code
    anyway. One from a file may call only the transforms that jaxreg lists as safe.
    """
    if header["schema"] is None:
        return None
    columns = [Column(**column) for column in header["schema"]]
    if pickled_formula is not None:
        return FormulaSchema.restored(columns, pickled_formula, pickled_formula["scope"])
    if "formula" not in header:
        return Schema(columns)

    schema = FormulaSchema.restored(columns, header["formula"], {})
    unlisted = schema.formula.unlisted()
    if unlisted:
        raise Refusal(
            f"This model file's formula holds {listing(unlisted)}, which is not among the listed "
            "transforms and could run code. jaxreg writes no such file: fit the model again."
        )
    schema.check_restored()
    return schema
