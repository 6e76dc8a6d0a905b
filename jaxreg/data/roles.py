"""What a fit took beside its features, and how new rows supply the same."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal, Self, TypeAlias

from jaxreg.data import by_name
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.tables.frames import Frame, is_frame, names_a_column, series_of, spelled
from jaxreg.tables.schema import Schema

Role: TypeAlias = Literal["weights", "offset", "exposure", "strata", "entry"]
# The name of the column that had a role, True if the fit was given values, or False if none had.
Origin: TypeAlias = str | bool


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The one record of these, for fitting, predicting, scoring and saving."""

    target: str | list[str] | None = None  # the column or columns of y, if it was named
    event: str | None = None  # Cox's, if it was named apart from the time
    event_value: str | None = None  # the value in that column which is the event
    weights: Origin = False
    weight_kind: str | None = None  # as it was given
    offset: Origin = False
    exposure: Origin = False
    strata: Origin = False
    entry: Origin = False
    stratum_names: list[str] | None = None
    # Formats 1 and 2 had no exposure=, so their models may be given its log as the offset.
    offset_replaces_exposure: bool = False

    @classmethod
    def of(cls, X: Features, y: Targets, weight_kind: str | None, **given: PerRow) -> Self:
        """From a fit call's arguments, which `given` holds by their roles."""
        target = spelled(y) if names_a_column(X, y) else by_name.listed_names(X, y) or None
        origins = {role: _origin(X, value) for role, value in given.items()}
        return cls(target=target, weight_kind=weight_kind, **origins)  # type: ignore[arg-type]

    @property
    def outcome(self) -> list[str]:
        """The columns that make up y, if they are known."""
        names = [self.target] if isinstance(self.target, str) else self.target or []
        return names + ([self.event] if self.event else [])

    @property
    def has_precisions(self) -> bool:
        return bool(self.weights) and self.weight_kind == "precision"

    def column(self, role: Role) -> str | None:
        """The name of the column that had that role."""
        origin: Origin = getattr(self, role)
        return origin if isinstance(origin, str) else None

    def name_in(self, X: Features, role: Role, given: PerRow, schema: Schema | None) -> str | None:
        """The column of new rows that has that role: the one named, or else the fit's."""
        if not is_frame(X):
            return None
        if given is None:
            # Rows that are only predicted or scored need not have weights.
            optional = role == "weights" and self.column(role) not in series_of(X)
            return None if optional else self.column(role)
        if not names_a_column(X, given) or self._serves_all_rows(X, role, given, schema):
            return None
        return spelled(given)

    def _serves_all_rows(self, X: Frame, role: Role, given: PerRow, schema: Schema | None) -> bool:
        """Whether a single value is that of every row, and no column's name."""
        name = spelled(given)
        is_column = name in series_of(X)
        if role == "strata" and isinstance(given, str):
            return not is_column
        if role not in ("exposure", "strata", "weights") or not isinstance(given, Real):
            return False
        is_feature = schema is None or any(column.name == name for column in schema.columns)
        has_other_role = is_feature or name in self.outcome
        if is_column and (name == self.column(role) or not has_other_role):
            raise ValueError(
                f"{role}={name} may be that value for every row, or the column named {name}. "
                f"Pass numpy.full(len(X), {name}) for the first, or the column itself."
            )
        return True


def _origin(X: Features, given: PerRow) -> Origin:
    """A Series that is one of X's columns counts as its name."""
    named = by_name.name_or_values(X, given)
    return spelled(named) if names_a_column(X, named) else given is not None
