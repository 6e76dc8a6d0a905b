"""Rows that belong together, such as those of one patient."""

from typing import NamedTuple

import numpy as np

from jaxreg.tables.labels import refuse_lookalikes
from jaxreg.workflows.data.inputs import Batch, PerRow
from jaxreg.workflows.data.targets import as_target, check_present


def labels_in_use(groups: PerRow, rows: int | None, batch: Batch | None) -> tuple[np.ndarray, ...]:
    """The numbers of the rows that have weight, and their labels. A stream has no `batch`."""
    labels = np.asarray(groups)
    if labels.ndim != 1 or (rows is not None and len(labels) != rows):
        raise ValueError(
            f"groups must have one label for each row of X; got shape {labels.shape}. "
            "A column's name needs X to be a data frame."
        )
    position = np.arange(len(labels)) if batch is None else batch.position
    check_present(as_target(groups, len(labels))[position], position, "groups")
    return position, labels[position]


class Groups(NamedTuple):
    number: np.ndarray  # of each row's group, by the row's place in the input
    size: int

    @classmethod
    def labelled(cls, groups: PerRow, rows: int | None, batch: Batch | None) -> "Groups":
        position, labels = labels_in_use(groups, rows, batch)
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
        if batch.position[-1] >= len(self.number):
            raise ValueError(f"groups covers {len(self.number):,} rows, but X has more.")
        return self.number[batch.position]
