"""Each group's lam and degrees of freedom in a banded model."""

from typing import NamedTuple

import numpy as np

from jaxreg.tables.text import printable


class Bands(NamedTuple):
    names: list[str]
    lams: np.ndarray  # (targets, groups), with one row if the targets share them
    df: np.ndarray | None  # the same, or None if they would have taken too long

    def largest(self, top: int | None) -> np.ndarray:
        """The groups that matter most, in their own order."""
        size = -np.median(self.lams, 0) if self.df is None else self.df.mean(0)
        return np.sort(np.argsort(-size, kind="stable")[:top])

    def rows(self, top: int | None) -> list[list[str]]:
        """As the cells of a table. Many targets are given by their median and range."""

        def cell(values: np.ndarray) -> str:
            low, middle, high = (f"{v:.3g}" for v in np.quantile(values, [0, 0.5, 1]))
            return middle if low == high else f"{middle} ({low} to {high})"

        columns = {"lam": self.lams} | ({} if self.df is None else {"df": self.df})
        return [
            ["group", *columns],
            *(
                [printable(self.names[at]), *(cell(a[:, at]) for a in columns.values())]
                for at in self.largest(top)
            ),
        ]
