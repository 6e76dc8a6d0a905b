"""What all the fits to one data set share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Self

import jax
import numpy as np

from jaxreg.design.host_matrix import Stored
from jaxreg.linalg.programs import on_cpu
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
from jaxreg.tables.frames import is_frame
from jaxreg.tables.schema import Column, Schema, feature_names, positional
from jaxreg.workflows.data import inputs
from jaxreg.workflows.data.inputs import Features
from jaxreg.workflows.results.archive import Contents, Header, Refusal
from jaxreg.workflows.results.outcomes import warn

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
            raise ValueError("This model was fitted to a frame with text or dates. Pass a frame.")
        elif isinstance(X, jax.Array) and on_cpu():
            X = np.asarray(X)  # the same memory, and nothing to compile
        matrix = inputs.as_matrix(X)
        if matrix.shape[1] != len(self.sd):
            raise ValueError(
                f"X has {matrix.shape[1]} columns, but the model was fitted to {len(self.sd)}."
            )
        inputs.check_finite(matrix)
        return matrix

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
        labels = {} if self.classes is None else {"classes": self.classes}
        return Contents(header=header, arrays={"sd": self.sd, **labels})

    @classmethod
    def from_contents(cls, contents: Contents, own: Family | None) -> Self:
        header, arrays = contents
        columns = header["schema"]
        return cls(
            family=_family(header, own),
            penalty=header["penalty"],
            standardize=header["standardize"],
            offset=header["offset"],
            rows=header["rows"],
            sd=arrays["sd"],
            classes=arrays.get("classes"),
            schema=None if columns is None else Schema([Column(**column) for column in columns]),
            notes=header["notes"],
        )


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
