"""Read the `groups` argument, which labels rows that belong together, such as one patient's.

The rows of a group are not independent. So folds keep a group whole, resampling draws whole groups,
and standard errors are clustered by group. The fit itself ignores the groups.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data.inputs import Batch, Features, PerRow
from jaxreg.data.sources import Stream, rows_given
from jaxreg.data.targets import as_target, check_present
from jaxreg.tables.labels import refuse_lookalikes


def labels_at(groups: PerRow, position: np.ndarray, X: Features) -> np.ndarray:
    """Return the checked labels of the rows at these positions, which are all the rows in use."""
    labels = np.asarray(groups)

    # Counting a stream's rows costs a pass. That is skipped if its last row has the last label.
    ends_with_stream = isinstance(X, Stream) and labels.shape == (position[-1] + 1,)
    if not ends_with_stream and labels.shape != (rows_given(X),):
        raise ValueError(
            f"groups must have one label for each row of X; got shape {labels.shape}. "
            "To pass a column's name, X must be a data frame."
        )

    # `as_target` keeps a NaN in a list of text, which `np.asarray` turns into the label "nan".
    check_present(as_target(groups, len(labels))[position], position, "groups")
    return labels[position]


class Groups(NamedTuple):
    """The group of each row, as a number from 0 to `size` - 1."""

    number: np.ndarray  # Indexed by position in X as given. A row that was dropped has 0.
    size: int  # The number of groups.

    @classmethod
    def labelled(cls, groups: PerRow, position: np.ndarray, X: Features) -> "Groups":
        """Number the groups of the rows at these positions. A group with no such row is skipped."""
        labels = labels_at(groups, position, X)
        try:
            names, group_of_row = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise ValueError(
                "groups mixes labels of different types. Make them all text."
            ) from error
        refuse_lookalikes("groups", names.tolist())
        if len(names) < 2:
            raise ValueError(
                "groups holds only one label, so all the rows are in one group. Pass labels for "
                "many groups, or leave it out."
            )

        number = np.zeros(np.asarray(groups).size, int)
        number[position] = group_of_row
        return cls(number=number, size=len(names))

    def of(self, batch: Batch) -> np.ndarray:
        """Return the group number of each row of a batch."""
        return self.number[batch.position]
