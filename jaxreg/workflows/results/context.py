"""What all the fits to one data set share."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from typing import Self

import jax
import numpy as np

from jaxreg.design.host_matrix import Stored
from jaxreg.design.predictor import predictor
from jaxreg.linalg.programs import on_cpu
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import (
    BaseFamily,
    Cox,
    Family,
    Huber,
    Multinomial,
    NegativeBinomial,
    Tweedie,
    as_family,
)
from jaxreg.objective.problem import as_offset
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import is_frame
from jaxreg.tables.schema import Column, Schema, feature_names, positional
from jaxreg.tables.text import listing
from jaxreg.workflows.data import by_name, inputs
from jaxreg.workflows.data.inputs import Features, PerRow
from jaxreg.workflows.results.archive import Contents, Header, Refusal
from jaxreg.workflows.results.outcomes import warn

_LARGEST_EXPONENT = 700  # that float64 can hold
_WITH_PARAMETERS: dict[str, Callable[..., BaseFamily]] = {
    "huber": Huber,
    "tweedie": Tweedie,
    "multinomial": Multinomial,
    "negative_binomial": NegativeBinomial,
    "cox": Cox,
}


@dataclass(frozen=True, eq=False)
class Context:
    family: BaseFamily
    penalty: str
    standardize: bool
    offset: bool
    rows: int
    sd: np.ndarray  # of each feature
    classes: np.ndarray | None
    schema: Schema | None
    notes: Header = field(default_factory=dict)  # the plan; how the command line read its table

    @property
    def names(self) -> list[str]:
        return feature_names(self.schema, len(self.sd))

    def matrix(self, X: Features) -> Stored | jax.Array:
        """New rows as the numbers that the coefficients apply to."""
        schema = self.schema
        if is_frame(X):
            schema = schema or positional(X)
            X = schema.encode(X, unseen=lambda message: warn(message, UserWarning))[0]
        elif schema is not None and not schema.numeric:
            raise ValueError("This model was fitted with text, dates or a formula. Pass a frame.")
        elif isinstance(X, jax.Array) and on_cpu():
            X = np.asarray(X)  # the same memory, and nothing to compile
        matrix = inputs.as_matrix(X)
        if matrix.shape[1] != len(self.sd):
            raise ValueError(
                f"X has {matrix.shape[1]} columns, but the model was fitted to {len(self.sd)}."
            )
        inputs.check_finite(matrix)
        return matrix

    def predictors(self, theta: np.ndarray, X: Features, offset: PerRow) -> np.ndarray:
        """eta for new rows, of shape (rows, fits, ...) where theta has (fits, n + 1, ...)."""
        check_aligned(X=X, offset=offset)
        if offset is None and is_frame(X):
            offset = self.notes.get("offset")
        rest, [offset] = by_name.split_off(X, offset)
        X = rest if self.schema is None else X  # a formula may use the offset's column too
        if self.offset and offset is None:
            raise ValueError(
                "This model was fitted with an offset. Pass offset= for these rows too."
            )
        # JAX would round theta to float32. Leaving its flag alone otherwise saves time.
        with jax.enable_x64(True) if isinstance(X, jax.Array) else nullcontext():
            eta = np.asarray(predictor(self.matrix(X), np.moveaxis(theta, 1, -1)))
        if offset is None:
            return eta
        shift = as_offset(inputs.numbers("offset", offset), len(eta), theta.shape[2:])
        assert shift is not None
        inputs.complain("offset", shift, ~np.isfinite(shift), "Offsets must be finite.")
        return eta + (shift[:, None] if eta.ndim == 3 else shift)

    def means(self, eta: np.ndarray) -> np.ndarray:
        if self.family.couples_rows and (abs(eta) > _LARGEST_EXPONENT).any():
            warn(
                "Some relative risks are too large or too small to hold, since they are relative "
                "to a row of zeros. Subtract their means from columns such as years.",
                UserWarning,
            )
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(self.family.mean(eta))

    def contents(self) -> Contents:
        """Its part of a model file."""
        header = {
            "family": self.family.name,
            "parameters": vars(self.family) if self.family.name in _WITH_PARAMETERS else {},
            "penalty": self.penalty,
            "standardize": self.standardize,
            "offset": self.offset,
            "rows": self.rows,
            "schema": self.schema and [asdict(column) for column in self.schema.columns],
            "notes": self.notes,
        }
        if isinstance(self.schema, FormulaSchema):
            header["formula"] = self.schema.record()
        labels = {} if self.classes is None else {"classes": self.classes}
        return Contents(header=header, arrays={"sd": self.sd, **labels})

    @classmethod
    def from_contents(cls, contents: Contents, own: Family | None, formula: Header | None) -> Self:
        """`formula` comes from a pickle, and may hold code. One from the file may not."""
        header, arrays = contents
        return cls(
            family=_family(header, own),
            penalty=header["penalty"],
            standardize=header["standardize"],
            offset=header["offset"],
            rows=header["rows"],
            sd=arrays["sd"],
            classes=arrays.get("classes"),
            schema=_schema(header, formula),
            notes=header["notes"],
        )


def _schema(header: Header, trusted: Header | None) -> Schema | None:
    if header["schema"] is None:
        return None
    columns = [Column(**column) for column in header["schema"]]
    if trusted is not None:
        return FormulaSchema.restored(columns, trusted, trusted["scope"])
    if "formula" not in header:
        return Schema(columns)
    schema = FormulaSchema.restored(columns, header["formula"], {})
    if unlisted := schema.formula.unlisted():
        raise Refusal(
            f"This model file's formula holds {listing(unlisted)}, which is not among the listed "
            "transforms and could run code. jaxreg writes no such file: fit the model again."
        )
    return schema


def _family(header: Header, own: Family | None) -> BaseFamily:
    name = header["family"]
    if name == "custom" and not isinstance(own, Family):
        raise Refusal(
            "This model uses a family of your own, and a model file holds no code. "
            "Supply it again: jaxreg.load(path, family=Family(loss, mean=...))."
        )
    if name != "custom" and own is not None:
        raise Refusal(f"This model's family is {name}. Leave out family=.")
    if name in _WITH_PARAMETERS:
        return _WITH_PARAMETERS[name](**header["parameters"])
    return own or as_family(name)
