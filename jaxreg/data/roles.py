"""Record which columns of a frame were the target, the weights, the offset and so on.

A *role* is a use for a column other than as a feature. After `fit(frame, "claims",
exposure="years")`, the model's `Roles` remembers both names. So `predict` and `score` can find the
exposure and the target in a new frame without being told again.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Literal, Self, TypeAlias

from jaxreg.data import by_name
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.tables.frames import Frame, is_frame, name_as_text, names_a_column, series_of
from jaxreg.tables.schema import Schema

Role: TypeAlias = Literal["weights", "offset", "exposure", "strata", "entry"]
# Where the values for a role came from: the name of a column, True if they were passed as an
# array, or False if the fit had none.
Origin: TypeAlias = str | bool


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What a fit took besides its features. Model files and pickles store these fields by name."""

    target: str | list[str] | None = None  # The column or columns of y, if y was given by name.
    event: str | None = None  # A Cox model's event column, if it was named apart from the time.
    event_value: str | None = None  # The value in that column which means that the event happened.
    weights: Origin = False
    weight_kind: str | None = None  # As the user gave it. See `weighting.py`.
    offset: Origin = False
    exposure: Origin = False
    strata: Origin = False
    entry: Origin = False
    stratum_names: list[str] | None = None
    # Whether the log of the exposure may be passed as the offset of new rows. That is allowed only
    # for a model with an exposure that comes from file format 1 or 2.
    offset_replaces_exposure: bool = False

    @classmethod
    def of(cls, X: Features, y: Targets, weight_kind: str | None, **given: PerRow) -> Self:
        """Return the roles in a fit call. `given` holds its per-row arguments, keyed by role."""
        origins = {role: _origin(X, value) for role, value in given.items()}
        target = _target_columns(X, y)
        return cls(target=target, weight_kind=weight_kind, **origins)  # type: ignore[arg-type]

    @property
    def outcome(self) -> list[str]:
        """The names of the columns that make up y, or [] if they are not known."""
        names = [self.target] if isinstance(self.target, str) else list(self.target or [])
        if self.event:
            names.append(self.event)
        return names

    @property
    def has_precisions(self) -> bool:
        """Whether the fit had weights that are inversely proportional to each row's variance."""
        return bool(self.weights) and self.weight_kind == "precision"

    def column(self, role: Role) -> str | None:
        """Return the name of the column that had this role in the fit, if any did."""
        origin: Origin = getattr(self, role)
        return origin if isinstance(origin, str) else None

    def name_in(self, X: Features, role: Role, given: PerRow, schema: Schema | None) -> str | None:
        """Return the name of the column that has this role in new rows X, or None if none does.

        `given` is the argument that the caller passed for the role. If it is None, the column is
        the one that the fit used.
        """
        if not is_frame(X):
            return None

        if given is None:
            name = self.column(role)
            if role == "weights" and name not in series_of(X):
                return None  # New rows need not have weights.
            return name

        if not names_a_column(X, given) or self._is_value_for_all_rows(X, role, given, schema):
            return None
        return name_as_text(given)

    def _is_value_for_all_rows(
        self, X: Frame, role: Role, given: PerRow, schema: Schema | None
    ) -> bool:
        """Return whether a scalar, as in `exposure=1`, is every row's value and not a name."""
        name = name_as_text(given)
        is_column = name in series_of(X)
        if role == "strata" and isinstance(given, str):
            return not is_column
        if role not in ("exposure", "strata", "weights") or not isinstance(given, Real):
            return False

        # Columns can be named by numbers too. A number is ambiguous if its column could be meant.
        is_feature = schema is None or any(column.name == name for column in schema.columns)
        has_other_use = is_feature or name in self.outcome
        could_have_role = name == self.column(role) or not has_other_use
        if is_column and could_have_role:
            raise ValueError(
                f"{role}={name} may mean that value for every row, or the column named {name}. "
                f"Pass numpy.full(len(X), {name}) for the value, or else the column itself."
            )
        return True


def _target_columns(X: Features, y: Targets) -> str | list[str] | None:
    """Return the column name, or the list of names, given as y, or None if y holds values."""
    if names_a_column(X, y):
        return name_as_text(y)
    return by_name.listed_names(X, y) or None


def _origin(X: Features, given: PerRow) -> Origin:
    """Return where an argument came from. A Series that is a column of X counts as its name."""
    name_or_values = by_name.name_or_values(X, given)
    if names_a_column(X, name_or_values):
        return name_as_text(name_or_values)
    return given is not None
