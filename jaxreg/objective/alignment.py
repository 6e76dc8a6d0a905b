"""Rows are paired by position, which pandas users may not expect."""

from itertools import combinations
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import Index


def check_aligned(**given: object) -> None:
    """Refuse two pandas objects whose indexes hold the same labels in different orders."""
    indexes = {name: getattr(value, "index", None) for name, value in given.items()}
    labelled: list[tuple[str, Index]] = [
        pair for pair in indexes.items() if hasattr(pair[1], "isin")
    ]
    for (name, index), (other, second) in combinations(labelled, 2):
        alike = index.nlevels == second.nlevels and len(index) == len(second)
        if (
            alike
            and not index.equals(second)
            and index.isin(second).all()
            and second.isin(index).all()
        ):
            raise ValueError(
                f"The index of {other} holds the labels of {name}'s index in another order, and "
                f"rows are paired by position. Pass {other}.loc[{name}.index] to pair them by "
                f"label, or {other}.to_numpy() if the positions are right."
            )
