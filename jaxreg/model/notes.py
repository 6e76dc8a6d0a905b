"""What a model remembers of how it was fitted, beside its numbers and its roles."""

from dataclasses import dataclass, field
from typing import Self

from jaxreg.model.archive import Header
from jaxreg.tables.files.cells import Spelling


@dataclass(frozen=True, kw_only=True)
class Notes:
    plan: str | None = None  # where and how the fit ran
    chosen_penalty: str | None = None  # the one that cross-validation picked from a list
    band_names: list[str] | None = None  # the groups that have a lam each
    weights_are_ambiguous: bool = False  # they are whole numbers, and their kind was not given
    delta_was_estimated: bool = False  # Huber's
    assumed: list[str] = field(default_factory=list)  # what the command line guessed
    spelling: Spelling | None = None  # how the command line's file wrote its values

    @classmethod
    def of(cls, record: Header) -> Self:
        """From its part of a model file."""
        spelling = record.get("spelling")
        fields: Header = record | {"spelling": None if spelling is None else Spelling(**spelling)}
        return cls(**fields)
