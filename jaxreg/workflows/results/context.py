"""What all the fits to one data set share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Self

import jax
import numpy as np

from jaxreg.design.host_matrix import Stored
from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array, fetched
from jaxreg.linalg.programs import beside, has_fast_float64, on_cpu
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.cost import linear_predictor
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
from jaxreg.objective.problem import as_array, as_offset, leading_axes
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import is_frame
from jaxreg.tables.schema import Column, Correction, Schema, feature_names, positional
from jaxreg.tables.text import listing
from jaxreg.workflows.data import by_name, inputs
from jaxreg.workflows.data.inputs import Features, PerRow
from jaxreg.workflows.results.archive import Contents, Header, Refusal
from jaxreg.workflows.results.outcomes import warn

_WITH_PARAMETERS: dict[str, Callable[..., BaseFamily]] = {
    "huber": Huber,
    "tweedie": Tweedie,
    "multinomial": Multinomial,
    "negative_binomial": NegativeBinomial,
    "cox": Cox,
}


@contextmanager
def _in_float64_beside(X: Features) -> Iterator[None]:
    """For a device array, to which JAX would give theta in float32, or trace under a `jit`."""
    if not isinstance(X, jax.Array):  # leaving JAX's flags alone saves time
        yield
        return
    with jax.enable_x64(True), jax.core.eval_context(), beside(X):
        yield


@dataclass(frozen=True, eq=False)
class Context:
    family: BaseFamily
    penalty: str
    standardize: bool | None
    offset: bool
    rows: int
    sd: np.ndarray  # of each feature
    classes: np.ndarray | None
    schema: Schema | None
    notes: Header = field(default_factory=dict)  # the plan; how the command line read its table
    mean: np.ndarray | None = None  # of each feature. Formats 1 and 2 lack it.

    @property
    def names(self) -> list[str]:
        return feature_names(self.schema, len(self.sd))

    def _matrix(self, X: Features) -> tuple[Stored | jax.Array, list[Correction], tuple[int, ...]]:
        """New rows as the numbers that the coefficients apply to, and the axes that they lay on."""
        schema, corrections = self.schema, list[Correction]()
        if is_frame(X):
            schema = schema or positional(X)
            X, corrections = schema.for_new_rows(X, lambda message: warn(message, UserWarning))
        elif schema is not None and not schema.numeric:
            raise ValueError("This model was fitted with text, dates or a formula. Pass a frame.")
        elif schema is not None and getattr(X, "ndim", 0) == 1 and hasattr(X, "keys"):
            raise ValueError(
                "X is a Series, and a frame's model matches columns by name. Pass a frame of one "
                "row, as in frame.iloc[[i]]."
            )
        elif isinstance(X, jax.Array) and (on_cpu() or not has_fast_float64()):
            X = np.asarray(X)  # on a CPU this is the same memory, and nothing is compiled
        array = inputs.as_features(X)
        rows = leading_axes(array.shape, len(self.sd))
        matrix = array if len(rows) == 1 else array.reshape(math.prod(rows), len(self.sd))
        inputs.check_finite(matrix)
        return matrix, corrections, rows

    def predictors(self, theta: np.ndarray, X: Features, offset: PerRow) -> Array:
        """eta for new rows, with the axes (fits, X's leading ones, any targets or classes).

        theta has the axes (fits, n + 1, any targets or classes).
        """
        check_aligned(X=X, offset=offset)
        if offset is None and is_frame(X):
            offset = self.notes.get("offset")
        rest, [offset] = by_name.split_off(X, offset)
        X = rest if self.schema is None else X  # a formula may use the offset's column too
        if self.offset and offset is None:
            raise ValueError(
                "This model was fitted with an offset. Pass offset= for these rows too."
            )
        if self.family.couples_rows and self.mean is not None:  # risks are relative to the means
            theta = np.c_[-theta[:, 1:] @ self.mean, theta[:, 1:]]
        if inputs.holds_tracers(X, offset):
            return self._traced_predictors(theta, X, offset)
        with _in_float64_beside(X):
            matrix, corrections, rows = self._matrix(X)
            eta = predictor(matrix, np.moveaxis(theta, 1, -1))
        for pick, change in corrections:
            coef = np.moveaxis(theta, 1, 0)[1:].reshape(len(self.sd), -1)
            eta = eta + (pick @ (change @ coef)).reshape(eta.shape)
        eta = (fetched(eta) if isinstance(eta, jax.Array) else eta).swapaxes(0, 1)
        if offset is not None:
            shift = as_offset(inputs.numbers("offset", offset), rows, theta.shape[2:])
            assert shift is not None
            inputs.complain("offset", shift, ~np.isfinite(shift), "Offsets must be finite.")
            eta = eta + (shift if eta.ndim == 3 else shift[:, 0])
        return eta.reshape(len(theta), *rows, *theta.shape[2:])

    def _traced_predictors(self, theta: np.ndarray, X: Features, offset: PerRow) -> jax.Array:
        if self.schema is not None or is_frame(X):
            raise TypeError(
                "A model of a frame finds its columns by name, which jit, vmap and grad cannot "
                "follow. Fit it on arrays, or call jaxreg.predict(model.theta, X, "
                "family=model.family) on an array with the columns of model.feature_names."
            )
        each = partial(linear_predictor, X=X, family=self.family, offset=offset)  # type: ignore[arg-type]
        return jax.vmap(each)(as_array("theta", theta))

    def means(self, eta: Array) -> Array:
        if isinstance(eta, jax.Array):
            return self.family.mean(eta)
        with np.errstate(over="ignore"):
            return np.asarray(self.family.mean(eta), order="C")[()]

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
        arrays = {"sd": self.sd, "mean": self.mean, "classes": self.classes}
        return Contents(header=header, arrays={k: a for k, a in arrays.items() if a is not None})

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
            mean=arrays.get("mean"),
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
    schema.check_sound()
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
