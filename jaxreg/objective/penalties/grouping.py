"""Which group each feature is in."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxreg.linalg.arrays import Array
from jaxreg.objective.penalties.named import Columns

Labels: TypeAlias = Sequence[Hashable] | np.ndarray | Mapping[str, Hashable] | None
LABELS = (
    "A label for each column of X, or in the fit calls a dict that names some. By default each "
    "column is a group, with all its indicators."
)


class Grouping(NamedTuple):
    names: list[Hashable]
    member_of: np.ndarray  # each feature's place among them

    @classmethod
    def of(cls, groups: Labels, n: int) -> "Grouping":
        """In sorted order of the labels. By default each feature is a group."""
        labels = np.arange(n) if groups is None else np.asarray(groups, object)
        if labels.shape != (n,) or any(
            np.ndim(label) or label != label or label is None for label in labels
        ):
            raise ValueError(
                f"groups must hold one label for each of X's {n} columns, such as [0, 0, 1], and "
                f"no gaps; got shape {labels.shape}. It does not list each group's columns."
            )
        try:
            names, index = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise ValueError(
                "groups mixes labels of different types. Make them all text."
            ) from error
        return cls(names=names.tolist(), member_of=index)

    @classmethod
    def of_columns(cls, groups: Labels, columns: Columns) -> "Grouping":
        """For a table, whose columns are the default groups. Named ones keep the table's order."""
        if groups is not None and not hasattr(groups, "items"):
            return cls.of(columns.widened(groups), len(columns.owners))
        given = columns.named({} if groups is None else groups)
        labels = [str(given.get(name, name)) for name in columns.owners]
        place = {name: at for at, name in enumerate(dict.fromkeys(labels))}
        return cls(names=list(place), member_of=np.array([place[label] for label in labels], int))

    def sums(self, values: Array) -> np.ndarray:
        """Within each group, along a last axis of features."""
        sums = np.zeros((len(self.names), *values.shape[:-1][::-1]))
        np.add.at(sums, self.member_of, values.T)
        return sums.T
