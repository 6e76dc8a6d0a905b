"""What a penalty needs to know of a table, to resolve arguments that are given by column.

The fit calls supply a `Columns`, so that penalties need not know how tables are encoded.
"""

from collections.abc import Mapping
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

T = TypeVar("T")

# One number for all the columns, one for each, or a dict by column name. None is the default.
PerColumn: TypeAlias = ArrayLike | Mapping[str, float] | None


class Columns(Protocol):
    """How the columns of a table became features.

    One column may become several features, as a categorical column becomes its indicators. Users
    may give a penalty's arguments by column, whereas solvers need them by feature.
    """

    @property
    def names(self) -> list[str]:
        """The name of each feature."""

    @property
    def owners(self) -> list[str]:
        """For each feature, the name of the column that it came from."""

    def widened(self, values: T) -> T | np.ndarray:
        """Repeat one value for each column into one for each feature. Leave other shapes alone."""

    def named(self, values: object) -> dict[str, object]:
        """Return a mapping as a dict by column name, and raise if a key is not a column."""

    def per_feature(self, values: PerColumn, default: float) -> PerColumn:
        """Do as `widened` does, but also take a dict. Columns that it omits get the default."""
