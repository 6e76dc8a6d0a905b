"""Rows are paired by position, which pandas users may not expect."""

from itertools import combinations
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import Index


def check_aligned(**given: object) -> None:
    """Refuse two pandas objects whose indexes differ."""
    indexes = {name: getattr(value, "index", None) for name, value in given.items()}
    labelled: list[tuple[str, Index]] = [
        pair for pair in indexes.items() if hasattr(pair[1], "isin")
    ]
    for (name, index), (other, second) in combinations(labelled, 2):
        if len(index) != len(second) or index.equals(second):
            continue
        same = index.nlevels == second.nlevels and index.isin(second).all()
        fault = "the labels of {}'s index in another order" if same else "other labels than {}'s"
        cure = f"Pass {other}.loc[{name}.index]" if same else "Keep the labels that both hold"
        raise ValueError(
            f"The index of {other} holds {fault.format(name)}, and rows are paired by position. "
            f"{cure} to pair them by label, or pass {other}.to_numpy() if the positions are right."
        )
