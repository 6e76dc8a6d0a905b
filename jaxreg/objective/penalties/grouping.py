"""The group of each feature, from the labels that the user gives to `GroupLasso` or `Banded`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxreg.linalg.arrays import Array
from jaxreg.objective.penalties.columns import Columns

Labels: TypeAlias = Sequence[Hashable] | np.ndarray | Mapping[str, Hashable] | None
LABELS_DOC = (
    "A label for each column of X, such as [0, 0, 1]. Columns with the same label form a group. "
    "The fit calls also take a dict from the names of some columns to their labels. By default "
    "each column is its own group, which for a categorical column holds all its indicators."
)


class Grouping(NamedTuple):
    """A partition of the features into named groups."""

    names: list[Hashable]  # the label of each group
    member_of: np.ndarray  # for each feature, the position of its group in `names`

    @classmethod
    def of(cls, groups: Labels, n: int) -> "Grouping":
        """Group n features by their labels, with the groups in sorted order of the labels.

        With no labels, each feature is its own group.
        """
        labels = np.arange(n) if groups is None else np.asarray(groups, object)
        if labels.shape != (n,) or not all(map(_is_label, labels)):
            raise ValueError(
                f"groups must hold one label for each of X's {n} columns, such as [0, 0, 1], and "
                f"no gaps; got shape {labels.shape}. It does not list each group's columns."
            )

        try:
            names, member_of = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise ValueError(
                "groups mixes labels of different types. Make them all text."
            ) from error
        return cls(names=names.tolist(), member_of=member_of)

    @classmethod
    def of_columns(cls, groups: Labels, columns: Columns) -> "Grouping":
        """Group the features of a table, where one column may have become several features.

        A sequence of labels is treated as in `of`. With None or a dict, a column that is given no
        label is labelled by its name, and the groups are in the order of the table.
        """
        is_sequence = groups is not None and not hasattr(groups, "items")
        if is_sequence:
            return cls.of(columns.widened(groups), len(columns.owners))

        label_by_column = columns.named({} if groups is None else groups)
        labels = [str(label_by_column.get(column, column)) for column in columns.owners]
        names = dict.fromkeys(labels)  # without repeats, in order of first appearance
        position = {name: i for i, name in enumerate(names)}
        member_of = np.array([position[label] for label in labels], int)
        return cls(names=list(names), member_of=member_of)

    def sums(self, values: Array) -> np.ndarray:
        """Sum within each group, which turns the shape (..., features) into (..., groups)."""
        # `np.add.at` indexes the first axis, so the work is done on the transpose.
        by_feature = values.T
        by_group = np.zeros((len(self.names), *by_feature.shape[1:]))
        np.add.at(by_group, self.member_of, by_feature)
        return by_group.T


def _is_label(value: Hashable) -> bool:
    """Return whether a value can name a group, as a list, None or NaN cannot."""
    if value is None or np.ndim(value):  # type: ignore[arg-type]
        return False
    # NaN differs from itself, and a comparison with pandas' NA gives NA, which is no truth value.
    equals_itself = value == value
    return isinstance(equals_itself, bool | np.bool_) and bool(equals_itself)
