"""`Context`: what a model remembers of its training data and its options, apart from theta.

All the fits of a path share one context, which `workflows/reporting.py` makes. `new_rows.py` uses
it to encode new rows, and `storage.py` saves it. Pickles hold the names of its fields.
"""

from dataclasses import dataclass, field
from typing import Self

import jax
import numpy as np

from jaxreg.data.roles import Roles
from jaxreg.linalg.arrays import Array
from jaxreg.model import older_formats
from jaxreg.model.archive import Header
from jaxreg.objective.families import BaseFamily
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.schema import Schema, feature_names


@dataclass(frozen=True, kw_only=True)
class Notes:
    """How a model was fitted, and what was decided for the user along the way."""

    plan: str | None = None  # Where and by what method the fit ran, in words.
    chosen_penalty: str | None = None  # The penalty that cross-validation picked from a list.
    band_names: list[str] | None = None  # Under `Banded`, the groups that have a lam each.
    # The weights are integers whose kind could not be inferred, and `weight_kind` was not given.
    weights_are_ambiguous: bool = False
    delta_was_estimated: bool = False  # The Huber loss's delta came from the data.
    assumed: list[str] = field(default_factory=list)  # The command line's guesses, as sentences.
    spelling: Spelling | None = None  # How the command line's input file wrote its values.

    @classmethod
    def from_record(cls, record: Header) -> Self:
        """Return the notes that a model file holds as JSON."""
        fields = dict(record)
        if fields.get("spelling") is not None:
            fields["spelling"] = Spelling(**fields["spelling"])
        return cls(**fields)


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """The family, the features and the options that the fits to one data set share."""

    family: BaseFamily
    penalty: str  # Its name in words, such as "elastic net".
    standardize: bool | None  # None means that the features were scaled, except the indicators.
    rows: int  # The number of training rows of positive weight.
    sd: np.ndarray  # Each feature's standard deviation in training, of shape (n,).
    classes: np.ndarray | None  # The labels of a binomial or multinomial model.
    schema: Schema | None  # How a frame's columns become features. It is None if X was an array.
    roles: Roles  # Which columns were the target, the weights, the offset and so on.
    notes: Notes
    mean: np.ndarray | None = None  # Each feature's mean. File formats 1 and 2 lack it.

    def __setstate__(self, state: Header) -> None:
        """Restore a pickled context, which may date from versions 1 to 3 of the file format."""
        # Those versions have `offset` and a dict of notes, in place of `Roles` and `Notes`.
        if "roles" not in state:
            records = older_formats.roles_and_notes(
                old_notes=state.pop("notes", {}),
                had_offset=state.pop("offset"),
                has_means=state.get("mean") is not None,
            )
            state["roles"] = Roles(**records["roles"])
            state["notes"] = Notes.from_record(records["notes"])
        vars(self).update(state)

    @property
    def names(self) -> list[str]:
        """The names of the n features."""
        return feature_names(self.schema, len(self.sd))

    @property
    def output_kind(self) -> str:
        """What each column of a two-dimensional theta belongs to: a "class" or a "target"."""
        return "class" if self.family.n_outputs > 1 else "target"

    def outputs(self, theta: np.ndarray) -> np.ndarray:
        """Return a label for each column of a model's theta: its class, or its target's number."""
        if self.classes is not None and self.family.n_outputs > 1:
            return self.classes
        return np.arange(theta[0].size)

    def centred(self, theta: np.ndarray) -> np.ndarray:
        """Return the theta to predict from, for a theta of shape (fits, n + 1, ...).

        Only Cox's differs. It has no intercept, and predicts the risk relative to a row at the
        training means. A model from file format 1 or 2 has no means, and so is not centred.
        """
        if self.mean is None:
            return theta
        return self.family.centred(theta, self.mean)

    def inverse_link(self, eta: Array) -> Array:
        """Return the mean of y at each linear predictor. It is a JAX array only if eta is one."""
        if isinstance(eta, jax.Array):
            return self.family.mean(eta)
        with np.errstate(over="ignore"):
            # [()] makes a scalar of an array with no axes.
            return np.asarray(self.family.mean(eta), order="C")[()]
