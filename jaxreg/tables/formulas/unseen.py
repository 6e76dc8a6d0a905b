"""Predictions for rows whose label was unseen in training, under a formula.

Such a row gets the average of the features that it would have at each known level. For a plain
category that is the same for all rows. In a term such as `region:income` it depends on the row's
other columns, so the term is evaluated again at each level.

X is first made with the first level in the place of each unseen label. This module then returns the
difference from the average, as `Correction`s. That class explains "cases" and "empty" levels.
`FormulaSchema.for_new_rows` is the caller.
"""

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

# Cases times levels may be a great many rows. They are evaluated in batches, to bound the memory.
_ROWS_PER_BATCH = 2**17


class Unseen(NamedTuple):
    """Where one column holds unseen labels, and the levels over which to average there."""

    rows: np.ndarray  # a mask of the rows with an unseen label
    levels: "Series"
    column: Column

    @property
    def levels_with_events(self) -> "Series":
        return self.levels[self.column.has_events(len(self.levels))]


def corrections(
    evaluator: Evaluator,
    features: dict[str, np.ndarray],
    data: "DataFrame",
    X: np.ndarray | csr_array,
    unseen: dict[str, Unseen],
) -> Iterator[Correction]:
    """Yield a correction for each term, and each set of its columns that are unseen together.

    X holds the features of `data`, and `features` has each term's indices in X. The keys of
    `unseen` are the aliases of columns.
    """
    for term in evaluator.formula.terms:
        aliases = evaluator.aliases(term)
        unseen_in_term = {alias: unseen[alias] for alias in aliases if alias in unseen}
        if term == INTERCEPT or not unseen_in_term:
            continue

        in_term = np.isin(np.arange(X.shape[1]), features[label(term)])
        for rows, varied in _rows_by_unseen_columns(unseen_in_term):
            # Rows that agree in the term's columns are one case. Only the first is evaluated.
            groups = data.iloc[rows].groupby(aliases, observed=True, sort=False)
            case_of_row = groups.ngroup().to_numpy()
            _, first_of_case = np.unique(case_of_row, return_index=True)
            case_rows = rows[first_of_case]

            average, to_empty = _averages(evaluator, data.iloc[case_rows], varied)
            ones = np.ones(len(rows))
            share_with_events = math.prod(1 - each.column.empty_share for each in varied.values())
            yield Correction(
                pick=csr_array((ones, (rows, case_of_row)), shape=(len(data), len(case_rows))),
                change=csr_array((average - csr_array(X[case_rows])) * in_term),
                to_empty=csr_array(to_empty * in_term),
                empty_share=1 - share_with_events,
            )


def _rows_by_unseen_columns(
    unseen: dict[str, Unseen],
) -> Iterator[tuple[np.ndarray, dict[str, Unseen]]]:
    """Yield the indices of rows that have unseen labels in the same columns, and those columns.

    For the term a:b, there may be rows with an unseen a, rows with an unseen b, and rows with both.
    """
    masks = [column.rows for column in unseen.values()]  # (columns, rows)
    patterns, pattern_of_row = np.unique(masks, axis=1, return_inverse=True)
    for index, pattern in enumerate(patterns.T):
        if pattern.any():
            aliases = [alias for alias, is_unseen in zip(unseen, pattern, strict=True) if is_unseen]
            rows = np.flatnonzero(pattern_of_row == index)
            yield rows, {alias: unseen[alias] for alias in aliases}


def _averages(
    evaluator: Evaluator, cases: "DataFrame", varied: dict[str, Unseen]
) -> tuple[csr_array, csr_array]:
    """Return each case's average features over the non-empty levels, and `Correction.to_empty`.

    The second is the average over the empty levels minus the first. Both have the shape
    (cases, features).
    """
    nonempty_levels = {alias: unseen.levels_with_events for alias, unseen in varied.items()}
    nonempty_average = _average_features(evaluator, cases, nonempty_levels)

    all_levels = {alias: unseen.levels for alias, unseen in varied.items()}
    nonempty_shares = (len(nonempty_levels[alias]) / len(all_levels[alias]) for alias in varied)
    empty_fraction = 1 - math.prod(nonempty_shares)
    if not empty_fraction:
        return nonempty_average, csr_array(nonempty_average.shape)

    # If a fraction f of the combinations of levels is empty, overall = (1 - f) nonempty + f empty.
    overall_average = _average_features(evaluator, cases, all_levels)
    return nonempty_average, (overall_average - nonempty_average) / empty_fraction


def _average_features(
    evaluator: Evaluator, cases: "DataFrame", varied: dict[str, "Series"]
) -> csr_array:
    """Return each case's features, averaged over all combinations of the varied columns' levels."""
    level_counts = [len(levels) for levels in varied.values()]
    combinations = math.prod(level_counts)
    grid_shape = (len(cases), *level_counts)
    grid_size = len(cases) * combinations

    total = None
    for start in range(0, grid_size, _ROWS_PER_BATCH):
        # Each point of the grid is a case and a level of each varied column. It becomes one row.
        points = np.arange(start, min(start + _ROWS_PER_BATCH, grid_size))
        case_indices, *level_indices = np.unravel_index(points, grid_shape)
        rows = cases.iloc[case_indices].reset_index(drop=True)
        for (alias, levels), indices in zip(varied.items(), level_indices, strict=True):
            rows[alias] = levels.iloc[indices].reset_index(drop=True)

        # Multiplying by this matrix adds each row's share to the average of its case.
        shares = np.full(len(points), 1 / combinations)
        shape = (len(cases), len(points))
        averaging = csr_array((shares, (case_indices, points - start)), shape=shape)
        part = averaging @ csr_array(evaluator.of(rows).X)
        total = part if total is None else total + part
    return csr_array(total)
