"""Rows that belong together, such as those of one patient."""

from typing import NamedTuple

import numpy as np

from jaxreg.data.inputs import Batch, Features, PerRow
from jaxreg.data.sources import Stream, rows_given
from jaxreg.data.targets import as_target, check_present
from jaxreg.tables.labels import refuse_lookalikes


def labels_at(groups: PerRow, position: np.ndarray, X: Features) -> np.ndarray:
    """Those of the rows that have weight, which lie at these positions in X."""
    labels = np.asarray(groups)
    # A Stream whose last row in use has the last label need not be read again to be counted.
    agrees = isinstance(X, Stream) and labels.shape == (position[-1] + 1,)
    if not agrees and labels.shape != (rows_given(X),):
        raise ValueError(
            f"groups must have one label for each row of X; got shape {labels.shape}. "
            "A column's name needs X to be a data frame."
        )
    check_present(as_target(groups, len(labels))[position], position, "groups")
    return labels[position]


class Groups(NamedTuple):
    number: np.ndarray  # of each row's group, by the row's place in the input
    size: int

    @classmethod
    def labelled(cls, groups: PerRow, position: np.ndarray, X: Features) -> "Groups":
        """The groups of the rows at those positions. One with no such row does not count."""
        labels = labels_at(groups, position, X)
        try:
            names, index = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise ValueError(
                "groups mixes labels of different types. Make them all text."
            ) from error
        refuse_lookalikes("groups", names.tolist())
        if len(names) < 2:
            raise ValueError("groups holds one label. It needs many, or leave it out.")
        number = np.zeros(np.asarray(groups).size, int)
        number[position] = index
        return cls(number=number, size=len(names))

    def of(self, batch: Batch) -> np.ndarray:
        return self.number[batch.position]
