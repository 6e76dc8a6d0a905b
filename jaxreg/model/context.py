"""What all the fits to one data set share."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.data import exposure as exposures
from jaxreg.data import inputs, strata
from jaxreg.data.inputs import Features, PerRow
from jaxreg.data.roles import Role, Roles
from jaxreg.design.host_matrix import Stored
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import has_fast_float64, on_cpu
from jaxreg.model import older_formats
from jaxreg.model.archive import Contents, Header, Refusal
from jaxreg.model.new_rows import NewRows, in_float64_beside
from jaxreg.model.notes import Notes
from jaxreg.notices import warn
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.cost import linear_predictor
from jaxreg.objective.families import BaseFamily, Family, from_record
from jaxreg.objective.problem import as_array, as_offset, leading_axes
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import column_values, is_frame, without_columns
from jaxreg.tables.schema import Column, Correction, Schema, feature_names, positional
from jaxreg.tables.text import listing


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    family: BaseFamily
    penalty: str
    standardize: bool | None
    rows: int
    sd: np.ndarray  # of each feature
    classes: np.ndarray | None
    schema: Schema | None
    roles: Roles
    notes: Notes
    mean: np.ndarray | None = None  # of each feature. Formats 1 and 2 lack it.

    def __setstate__(self, state: Header) -> None:
        """A pickle of a `Path`, or of a model in format 1, holds the fields that it had then."""
        if "roles" not in state:
            old = state.pop("notes", {}), state.pop("offset"), state.get("mean") is not None
            records = older_formats.roles_and_notes(*old)
            state |= {"roles": Roles(**records["roles"]), "notes": Notes.of(records["notes"])}
        vars(self).update(state)

    @property
    def names(self) -> list[str]:
        return feature_names(self.schema, len(self.sd))

    def outputs(self, theta: np.ndarray) -> np.ndarray:
        """One for each column of a model's theta: its class, or its target's number."""
        if self.classes is not None and self.family.n_outputs > 1:
            return self.classes
        return np.arange(theta[0].size)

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

    def columns(self, X: Features, **given: PerRow) -> tuple[Features, list[PerRow]]:
        """X, and the values of each role. One that is None comes from the fit's own column."""
        check_aligned(X=X, **given)
        if not is_frame(X):
            return X, list(given.values())
        names, values = [], list[PerRow]()
        for role, value in given.items():
            name = self.roles.name_in(X, cast(Role, role), value, self.schema)
            values.append(value if name is None else column_values(X, name))
            names += [] if name is None else [name]
        # A model of an array takes all the other columns for its features, in their order.
        return without_columns(X, names) if self.schema is None else X, values

    def shifts(
        self, X: Features, offset: PerRow, exposure: PerRow
    ) -> tuple[Features, PerRow, PerRow]:
        """X, the offset and the exposure. New rows need those that the fit had."""
        roles = self.roles
        if exposure is not None and not roles.exposure:
            raise ValueError("This model was fitted with no exposure. Leave out exposure=.")
        if offset is not None and exposure is None and roles.offset_replaces_exposure:
            X, [offset] = self.columns(X, offset=offset)
            return X, offset, None
        if offset is not None and roles.exposure and not roles.offset:
            raise ValueError(
                "This model was fitted with an exposure and no offset. Leave out offset=. To "
                "change the exposure, pass exposure=, which is no log."
            )
        X, [offset, exposure] = self.columns(X, offset=offset, exposure=exposure)
        for name, needed, found in (
            ("offset", roles.offset, offset),
            ("exposure", roles.exposure, exposure),
        ):
            if needed and found is None:
                raise ValueError(
                    f"This model was fitted with an {name}. Pass {name}= for these rows too."
                )
        return X, offset, exposure

    def strata_of(self, given: PerRow, rows: int, position: np.ndarray) -> np.ndarray | None:
        """The number of the stratum of each row at those positions, if the model has strata."""
        names = self.roles.stratum_names
        if (names is None) != (given is None):
            cure = "no strata. Leave out strata=" if names is None else "strata. Pass strata= too"
            raise ValueError(f"This model was fitted with {cure}.")
        if names is None:
            return None
        given = np.full(rows, given, object) if np.isscalar(given) else given
        return strata.numbered(strata.labels_of(given, rows, position), names, position)

    def _with_shifts(
        self, X: Features, offset: PerRow, exposure: PerRow, columns: tuple[int, ...]
    ) -> NewRows:
        with in_float64_beside(X):
            matrix, corrections, axes = self._matrix(X)
        shift: Array | None = None
        if offset is not None:
            shift = given = inputs.numbers("offset", offset)
            inputs.complain("offset", given, ~np.isfinite(given), "Offsets must be finite.")
        exposed = None if exposure is None else exposures.to_predict(exposure, axes)
        if exposed is not None:
            with np.errstate(divide="ignore"):  # an exposure of 0 makes eta minus infinity
                shift = exposures.added(exposed, shift)
        whole = None if shift is None else np.asarray(as_offset(shift, axes, columns))
        return NewRows(
            matrix=matrix, corrections=corrections, axes=axes, offset=whole, exposure=exposed
        )

    def new_rows(self, X: Features, offset: PerRow, exposure: PerRow, theta: np.ndarray) -> NewRows:
        """For a model with that theta."""
        X, offset, exposure = self.shifts(X, offset, exposure)
        if inputs.holds_tracers(X, offset, exposure):
            raise TypeError("Only predict and classify work under jit, vmap or grad.")
        return self._with_shifts(X, offset, exposure, theta.shape[1:])

    def centred(self, theta: np.ndarray) -> np.ndarray:
        """Return the theta to predict from. Formats 1 and 2 have no means to centre it on."""
        return theta if self.mean is None else self.family.centred(theta, self.mean)

    def predictors(self, theta: np.ndarray, X: Features, offset: PerRow, exposure: PerRow) -> Array:
        """eta for new rows, with the axes (fits, X's leading ones, any targets or classes).

        theta has the axes (fits, n + 1, any targets or classes).
        """
        theta, (X, offset, exposure) = self.centred(theta), self.shifts(X, offset, exposure)
        if not inputs.holds_tracers(X, offset, exposure):
            rows = self._with_shifts(X, offset, exposure, theta.shape[2:])
            return rows.predictors(theta).reshape(len(theta), *rows.axes, *theta.shape[2:])
        if exposure is not None:
            values = jnp.broadcast_to(as_array("exposure", exposure), np.shape(X)[:-1])  # type: ignore[call-overload, arg-type]
            offset = exposures.added(values, None if offset is None else as_array("offset", offset))  # type: ignore[arg-type]
        return self._traced_predictors(theta, X, offset)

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
            "parameters": self.family.to_record(),
            "penalty": self.penalty,
            "standardize": self.standardize,
            "rows": self.rows,
            "schema": self.schema and [asdict(column) for column in self.schema.columns],
            "roles": asdict(self.roles),
            "notes": asdict(self.notes),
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
            rows=header["rows"],
            sd=arrays["sd"],
            classes=arrays.get("classes"),
            schema=_schema(header, formula),
            roles=Roles(**header["roles"]),
            notes=Notes.of(header["notes"]),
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
    return own or from_record(name, header["parameters"])
