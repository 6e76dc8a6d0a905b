"""A term's features for a row with an unseen label: their average over the column's levels."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxreg.tables.formulas.evaluation import Evaluator
from jaxreg.tables.formulas.formula import INTERCEPT, label
from jaxreg.tables.schema import Column, Correction

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_ROWS_AT_ONCE = 2**17


class Unseen(NamedTuple):
    rows: np.ndarray  # a mask. Those rows hold the first level for now.
    levels: "Series"
    column: Column

    @property
    def levels_with_events(self) -> "Series":
        return self.levels[self.column.has_events(len(self.levels))]


def _averaged(evaluator: Evaluator, cases: "DataFrame", varied: dict[str, "Series"]) -> csr_array:
    """Each case's features, averaged over all the combinations of the varied columns' levels."""
    sizes = [len(levels) for levels in varied.values()]
    count, total = math.prod(sizes), None
    for start in range(0, len(cases) * count, _ROWS_AT_ONCE):
        at = np.arange(start, min(start + _ROWS_AT_ONCE, len(cases) * count))
        case, *places = np.unravel_index(at, (len(cases), *sizes))
        rows = cases.iloc[case].reset_index(drop=True)
        for (name, levels), place in zip(varied.items(), places, strict=True):
            rows[name] = levels.iloc[place].reset_index(drop=True)
        shares = csr_array((np.full(len(at), 1 / count), (case, at - start)), (len(cases), len(at)))
        part = shares @ csr_array(evaluator.of(rows).X)
        total = part if total is None else total + part
    return csr_array(total)


def _averages(
    evaluator: Evaluator, cases: "DataFrame", varied: dict[str, Unseen]
) -> tuple[csr_array, csr_array]:
    """Each case's average over the levels that have events, and the way to that of the others."""
    kept = {name: unseen.levels_with_events for name, unseen in varied.items()}
    with_events = _averaged(evaluator, cases, kept)
    empty_part = 1 - math.prod(len(kept[name]) / len(varied[name].levels) for name in varied)
    if not empty_part:
        return with_events, csr_array(with_events.shape)
    whole = _averaged(evaluator, cases, {name: unseen.levels for name, unseen in varied.items()})
    return with_events, (whole - with_events) / empty_part


def corrections(
    evaluator: Evaluator,
    features: dict[str, np.ndarray],
    data: "DataFrame",
    X: np.ndarray | csr_array,
    unseen: dict[str, Unseen],
) -> Iterator[Correction]:
    """`X` holds the features of `data`, and `features` each term's places in it."""
    for term in evaluator.formula.terms:
        names = evaluator.aliases(term)
        if term == INTERCEPT or not (open_ := [name for name in names if name in unseen]):
            continue
        own = np.isin(np.arange(X.shape[1]), features[label(term)])
        patterns, which = np.unique([unseen[n].rows for n in open_], axis=1, return_inverse=True)
        for number in np.flatnonzero(patterns.any(0)):
            rows = np.flatnonzero(which == number)
            # Rows that agree in the term's columns are one case.
            case = data.iloc[rows].groupby(names, observed=True, sort=False).ngroup().to_numpy()
            first = rows[np.unique(case, return_index=True)[1]]
            varied = {n: unseen[n] for n in np.array(open_)[patterns[:, number]].tolist()}
            average, to_empty = _averages(evaluator, data.iloc[first], varied)
            yield Correction(
                pick=csr_array((np.ones(len(rows)), (rows, case)), (len(data), len(first))),
                change=csr_array((average - csr_array(X[first])) * own),
                to_empty=csr_array(to_empty * own),
                empty_share=1 - math.prod(1 - each.column.empty_share for each in varied.values()),
            )
