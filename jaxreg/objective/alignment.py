"""Rows are paired by position, which pandas users may not expect."""

from itertools import combinations
from typing import TYPE_CHECKING

from jaxreg.objective.notices import warn

if TYPE_CHECKING:
    from pandas import Index

_MOST = 0.9  # a share of labels that one index is unlikely to have in common with another by chance


def check_aligned(**given: object) -> None:
    """Refuse two pandas objects whose indexes hold the same labels in different orders."""
    indexes = {name: getattr(value, "index", None) for name, value in given.items()}
    labelled: list[tuple[str, Index]] = [
        pair for pair in indexes.items() if hasattr(pair[1], "isin")
    ]
    for (name, index), (other, second) in combinations(labelled, 2):
        if index.nlevels != second.nlevels or len(index) != len(second) or index.equals(second):
            continue
        shared = min(index.isin(second).mean(), second.isin(index).mean())
        message = (
            f"The index of {other} holds {'the' if shared == 1 else 'most'} labels of {name}'s "
            f"index in another order, and rows are paired by position. "
            f"Pass {other}.loc[{name}.index] to pair them by label, "
            f"or {other}.to_numpy() if the positions are right."
        )
        if shared == 1:
            raise ValueError(message)
        in_order = index.is_monotonic_increasing and second.is_monotonic_increasing
        if shared > _MOST and not in_order:
            warn(message, UserWarning)
