"""`Bands`: the lam and the degrees of freedom of each group of features, under `Banded`.

That penalty is a ridge with a separate lam for each group, or band. A model's summary prints these
figures, and `CrossValidation.plot` draws them.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.tables.text import printable


class Bands(NamedTuple):
    """The groups of a banded model."""

    names: list[str]
    lams: np.ndarray  # Of shape (targets, groups), or (1, groups) if the targets share them.
    df: np.ndarray | None  # Shaped as `lams`, or None if it was not computed.

    def most_important(self, top: int | None) -> np.ndarray:
        """Return the indices of the `top` groups that matter most, sorted by index.

        These have the most degrees of freedom or, if those are not known, the smallest lams.
        """
        importance = -np.median(self.lams, axis=0) if self.df is None else self.df.mean(axis=0)
        ranking = np.argsort(-importance, kind="stable")
        return np.sort(ranking[:top])

    def table_rows(self, top: int | None) -> list[list[str]]:
        """Return the cells of a printed table: its heads, then a row for each of `top` groups."""
        figures = {"lam": self.lams}
        if self.df is not None:
            figures["df"] = self.df

        rows = [["group", *figures]]
        for group in self.most_important(top):
            cells = [_median_and_range(values[:, group]) for values in figures.values()]
            rows.append([printable(self.names[group]), *cells])
        return rows


def _median_and_range(values: np.ndarray) -> str:
    """Return the targets' values as "median (least to greatest)", or as one number if all agree."""
    least, median, greatest = (f"{value:.3g}" for value in np.quantile(values, [0, 0.5, 1]))
    return median if least == greatest else f"{median} ({least} to {greatest})"
