"""A check that pandas arguments list their rows in the same order.

jaxreg pairs the rows of X, y and the weights by position, whereas pandas pairs them by label. A
user who sorted only one of them would otherwise get a wrong fit with no warning.
"""

from itertools import combinations
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import Index


def check_aligned(**arguments: object) -> None:
    """Raise a ValueError if two of the arguments are pandas objects whose indexes differ.

    Indexes of different lengths pass, since the checks of shapes give a better message for them.
    """
    indexes: dict[str, Index] = {}
    for name, value in arguments.items():
        index = getattr(value, "index", None)
        # Testing for `isin` tells a pandas index from a list's `index` method, with no import.
        if hasattr(index, "isin"):
            indexes[name] = index

    for first, second in combinations(indexes, 2):
        _check_pair(first, indexes[first], second, indexes[second])


def _check_pair(name: str, index: "Index", other_name: str, other_index: "Index") -> None:
    """Raise a ValueError that says how two indexes of the same length differ, if they do."""
    if len(index) != len(other_index) or index.equals(other_index):
        return

    has_same_labels = index.nlevels == other_index.nlevels and index.isin(other_index).all()
    if has_same_labels:
        fault = f"the labels of {name}'s index in another order"
        cure = f"Pass {other_name}.loc[{name}.index]"
    else:
        fault = f"other labels than {name}'s"
        cure = "Keep the labels that both hold"
    raise ValueError(
        f"The index of {other_name} holds {fault}, and rows are paired by position. "
        f"{cure} to pair them by label, or pass {other_name}.to_numpy() if the positions are right."
    )
