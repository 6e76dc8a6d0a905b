"""`Notes`: the facts about a fit that its numbers do not show, such as where it ran.

Most are kept only to be printed. The fields are also the record "notes" of a model file, and
pickles hold their names, so they cannot be renamed.
"""

from dataclasses import dataclass, field
from typing import Self

from jaxreg.model.archive import Header
from jaxreg.tables.files.cells import Spelling


@dataclass(frozen=True, kw_only=True)
class Notes:
    """How a model was fitted, and what was decided for the user along the way."""

    plan: str | None = None  # Where and by what method the fit ran, in words.
    chosen_penalty: str | None = None  # The penalty that cross-validation picked from a list.
    band_names: list[str] | None = None  # Under `Banded`, the groups that have a lam each.
    weights_are_ambiguous: bool = False  # They are integers, and `weight_kind` was not given.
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
