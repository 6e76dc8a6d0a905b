"""The model file: a zip of one JSON document and NumPy arrays. See docs/model-file.md."""

import json
import os
import zipfile
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np

from jaxreg.objective.families import BaseFamily, Family, Huber, Multinomial, Tweedie, as_family
from jaxreg.solvers.results import Status
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.text import replacing
from jaxreg.workflows.model import Context, CrossValidation, Model, Path

VERSION = 1
_WITH_PARAMETERS: dict[str, Any] = {"huber": Huber, "tweedie": Tweedie, "multinomial": Multinomial}
_CV_ARRAYS = ("lams", "mean", "se", "lam_min", "lam_1se")
_PATH_ARRAYS = ("theta", "lams", "status", "residual")


def save(model: Model, path: str | os.PathLike) -> None:
    context, cv, family = model._context, model.cv, model._context.family
    header = {
        "format": "jaxreg",
        "version": VERSION,
        "family": family.name,
        "parameters": vars(family) if family.name in _WITH_PARAMETERS else {},
        "penalty": context.penalty,
        "standardize": context.standardize,
        "offset": context.offset,
        "rows": context.rows,
        "status": model.status.name,
        "schema": context.schema and [asdict(column) for column in context.schema.columns],
        "notes": context.notes,
        "cv": cv and {"metric": cv.metric, "method": cv.method},
    }
    arrays = {"theta": model.theta, "lam": model.lam, "residual": model.residual, "sd": context.sd}
    if context.classes is not None:
        arrays["classes"] = context.classes
        if context.classes.dtype == object:
            raise ValueError(
                "These class labels cannot be saved. Fit with text or numbers as labels."
            )
    if cv is not None:
        arrays |= {f"cv.{name}": getattr(cv, name) for name in _CV_ARRAYS}
        if cv.path is not None:
            arrays |= {f"path.{name}": getattr(cv.path, name) for name in _PATH_ARRAYS}
    header["arrays"] = list(arrays)
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as file,
    ):
        file.writestr("model.json", json.dumps(header, indent=1))
        for name, array in arrays.items():
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


class _Refusal(ValueError):
    """A sound file that cannot be opened as asked."""


def _family(header: dict[str, Any], own: Family | None) -> BaseFamily:
    name = header["family"]
    if name == "custom" and not isinstance(own, Family):
        raise _Refusal(
            "This model uses a family of your own, and a model file holds no code. "
            "Supply it again: jaxreg.load(path, family=Family(loss, mean=...))."
        )
    if name != "custom" and own is not None:
        raise _Refusal(f"This model's family is {name}. Leave out family=.")
    if name in _WITH_PARAMETERS:
        return _WITH_PARAMETERS[name](**header["parameters"])
    return own or as_family(name)


def _read(file: zipfile.ZipFile, family: Family | None) -> Model:
    header = json.loads(file.read("model.json"))
    if header["format"] != "jaxreg" or file.testzip() is not None:
        raise ValueError("its contents fail their checks")
    if header["version"] > VERSION:
        raise _Refusal(
            f"This model file has format version {header['version']}, which is newer than the "
            f"version {VERSION} that this jaxreg reads. Upgrade jaxreg."
        )
    # [()] makes a scalar of an array with no axes.
    arrays: dict[str, Any] = {
        name: np.lib.format.read_array(file.open(f"{name}.npy"), allow_pickle=False)[()]
        for name in header["arrays"]
    }
    schema = None if header["schema"] is None else Schema([Column(**c) for c in header["schema"]])
    context = Context(
        _family(header, family), header["penalty"], header["standardize"], header["offset"],
        header["rows"], arrays["sd"], arrays.get("classes"), schema, header["notes"],
    )  # fmt: skip
    if len(arrays["theta"]) != len(context.names) + 1:
        raise ValueError("its coefficients do not match its columns")
    cv = path = None
    if "path.theta" in arrays:
        path = Path(**{name: arrays[f"path.{name}"] for name in _PATH_ARRAYS}, _context=context)
    if header["cv"] is not None:
        scores = {name: arrays[f"cv.{name}"] for name in _CV_ARRAYS}
        cv = CrossValidation(**scores, **header["cv"], path=path)
    status, residual = Status[header["status"]], float(arrays["residual"])
    return Model(arrays["theta"], arrays["lam"], status, residual, context, cv)


def load(path: str | os.PathLike, *, family: Family | None = None) -> Model:
    """Read a file written by `Model.save`. A family of your own must be passed again."""
    with open(path, "rb") as raw:
        try:
            with zipfile.ZipFile(raw) as file:
                return _read(file, family)
        except _Refusal as error:
            raise ValueError(str(error)) from None
        except (
            zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError, OSError,
            RuntimeError,
        ) as error:  # fmt: skip
            raise ValueError(
                f"{os.fspath(path)!r} is damaged, or is not a jaxreg model file ({error}). "
                "Restore it from a copy, or save the model again."
            ) from error
