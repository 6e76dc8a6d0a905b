"""Decide which rows each fold of a cross-validation trains on, and which it holds out.

`make_splits` turns the `cv` and `groups` arguments into one of two kinds of `Splits`:

- A `Partition` holds out every row exactly once, as k-fold cross-validation does. It is described
  by a fold number for each row, so least squares can sum up all the folds in one pass.
- `Pairs` are any other (train, test) sets of rows, such as those of a time series.

Neither copies any rows. Both say how many times each row of a batch is on one side of a fold, and
`fold_side` multiplies the weights by those counts. So the same code serves arrays and streams.

Folds are stratified where y allows it. A *stratum* in this module is a class, or whether a row has
an event (see `objective/folds.py`). It has nothing to do with the strata of a Cox model.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data import cluster
from jaxreg.data.dataset import Dataset
from jaxreg.data.groups import labels_at
from jaxreg.data.inputs import Batch, Features, Targets
from jaxreg.data.sources import Source, Stream, rows_given
from jaxreg.notices import warn
from jaxreg.objective import folds as default_folds
from jaxreg.tables.labels import refuse_lookalikes
from jaxreg.wording import option

# When a group suits several folds equally, it goes to the smallest. A fold's size enters the choice
# with this factor, which only needs to be small enough not to override the balance of the classes.
_TIE_BREAK = 1e-9


class Splitter(Protocol):
    """A cross-validation splitter, as in scikit-learn."""

    def split(
        self, X: Features, y: np.ndarray, groups: ArrayLike | None
    ) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


# What `cv` may be: a number of folds, "loo", a splitter, or (train, test) pairs of row numbers.
SplitRule: TypeAlias = int | str | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]
# Takes a fold's number, and returns how many times that fold holds out each row of one batch.
HeldOutCounts: TypeAlias = Callable[[int], np.ndarray]
# The sorted row numbers of a fold's training set and of its test set.
_Pair: TypeAlias = tuple[np.ndarray, np.ndarray]


class Partition(NamedTuple):
    """Folds in which each row is held out by exactly one fold, and trains all the others."""

    folds: int  # The number of folds.
    # Takes one pass over the batches, and yields each batch with the fold number of each row.
    labelled: Callable[[Iterable[Batch]], Iterator[tuple[Batch, np.ndarray]]]

    def counts(
        self, batches: Iterable[Batch], fold: int, train: bool
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch with a mask of the fold's training rows, or of its held-out rows."""
        for batch, fold_of_row in self.labelled(batches):
            is_held_out = fold_of_row == fold
            yield batch, ~is_held_out if train else is_held_out

    def held_out(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, HeldOutCounts]]:
        """Yield each batch with a function that marks the rows which a given fold holds out."""
        for batch, fold_of_row in self.labelled(batches):
            yield batch, partial(np.equal, fold_of_row)


class Pairs(NamedTuple):
    """Folds with any training and test sets. A row that is listed twice counts twice."""

    pairs: list[_Pair]

    @property
    def folds(self) -> int:
        """The number of folds."""
        return len(self.pairs)

    def counts(
        self, batches: Iterable[Batch], fold: int, train: bool
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield each batch with how often each row is in the fold's training set, or test set."""
        for batch in batches:
            yield batch, self._count(batch, fold, train)

    def held_out(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, HeldOutCounts]]:
        """Yield each batch with a function that counts its rows in a given fold's test set."""
        for batch in batches:
            yield batch, partial(self._count, batch, train=False)

    def _count(self, batch: Batch, fold: int, train: bool) -> np.ndarray:
        train_rows, test_rows = self.pairs[fold]
        rows = train_rows if train else test_rows
        # The rows are sorted, so the repeats of one position form a run.
        run_starts = rows.searchsorted(batch.position, "left")
        run_ends = rows.searchsorted(batch.position, "right")
        return run_ends - run_starts


Splits: TypeAlias = Partition | Pairs


def make_splits(data: Dataset, cv: SplitRule, seed: int) -> Splits:
    """Return the folds that `cv` asks for. The caller handles leave-one-out itself."""
    X, y, groups = data.given
    if not isinstance(cv, Integral):
        splits = cluster.together(data.mesh, lambda: _user_splits(cv, X, y, groups))
        cluster.agree(data.mesh, "their folds", lambda: (type(splits), splits.folds))
        _check_training_rows(data, splits)
        return splits

    n_folds = int(cv)
    if n_folds < 2:
        raise ValueError(f"{option('cv')} must be 2 folds or more; got {cv}.")
    _check_sizes(data, n_folds)
    if groups is None:
        return _random_folds(data, n_folds, seed)
    return _group_folds(data, groups, n_folds, seed)


def fold_side(source: Source, splits: Splits, fold: int, train: bool) -> Source:
    """Return a fold's training or held-out rows, as all the rows with weight 0 on the others."""

    def batches() -> Iterator[Batch]:
        for batch, counts in splits.counts(source.batches(), fold, train):
            yield batch.scaled_by(counts)

    if source.resident is None:
        return Source(batches)
    return Source.of(next(batches()))


def has_rows(data: Dataset, source: Source) -> bool:
    """Return whether any process has a row of positive weight. A stream stops at the first."""
    has_local_rows = any(batch.weights.any() for batch in source.batches())
    return bool(data.sum_over_processes(has_local_rows))


# A number of folds.


def _strata(data: Dataset, batch: Batch) -> np.ndarray:
    return np.asarray(default_folds.strata(data.family, batch.y))


def _random_folds(data: Dataset, n_folds: int, seed: int) -> Partition:
    """Return stratified random folds.

    A row's fold depends only on the seed and on how many rows of its stratum came before it. So
    nothing is stored, and a stream gets the same folds as an array, on every pass.
    """
    keys = default_folds.stratum_keys(data.family, seed)

    def labelled(batches: Iterable[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
        rows_seen: Counter[int] = Counter()
        for batch in batches:
            strata = _strata(data, batch)
            fold_of_row = np.empty(len(batch.y), int)
            for stratum in np.flatnonzero(np.bincount(strata)).tolist():
                rows = np.flatnonzero(strata == stratum)
                fold_of_row[rows] = default_folds.deal_folds(
                    rows_seen[stratum], len(rows), n_folds, keys[stratum]
                )
                rows_seen[stratum] += len(rows)
            yield batch, fold_of_row

        if data.source.resident is None:  # A stream's length is known only at the end of a pass.
            _check_enough_rows(rows_seen.total(), n_folds)

    return Partition(n_folds, labelled)


def _group_folds(data: Dataset, groups: ArrayLike, n_folds: int, seed: int) -> Partition:
    """Return stratified folds that keep each group whole, even one that spans processes."""
    position, strata = _positions_and_strata(data)
    labels = cluster.together(data.mesh, lambda: labels_at(groups, position, data.given.X))
    all_labels, all_strata = _concatenate_pairs(data.gather((labels, strata)))

    names, group_of_row = np.unique(all_labels, return_inverse=True)
    refuse_lookalikes("groups", names.tolist())
    if len(names) < n_folds:
        raise ValueError(
            f"{n_folds} folds need {n_folds} groups or more; there are {len(names)}. "
            f"Lower {option('cv')}."
        )

    sizes = np.zeros((len(names), all_strata.max() + 1))
    np.add.at(sizes, (group_of_row, all_strata), 1)
    fold_of_group = _assign_groups(sizes, n_folds, seed)

    fold_of_row = np.zeros(np.asarray(groups).size, int)
    fold_of_row[position] = fold_of_group[names.searchsorted(labels)]
    return _stored_partition(fold_of_row, n_folds)


def _positions_and_strata(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and the stratum of each of this process's rows, from one pass."""
    return _concatenate_pairs([(batch.position, _strata(data, batch)) for batch in data.batches()])


def _concatenate_pairs(pairs: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    firsts, seconds = zip(*pairs, strict=True)
    return np.concatenate(firsts), np.concatenate(seconds)


def _assign_groups(sizes: np.ndarray, n_folds: int, seed: int) -> np.ndarray:
    """Return a fold for each group. `sizes` counts the rows, with the shape (groups, strata).

    The assignment is greedy. The groups are taken largest first, in random order among equals, and
    each goes to the fold that so far has the least of the strata in that group.
    """
    n_groups, n_strata = sizes.shape
    shuffled = np.random.default_rng(seed).permutation(n_groups)
    largest_first = shuffled[np.argsort(-sizes[shuffled].sum(1), kind="stable")]

    # Rows count as fractions of their stratum, so a rare class matters as much as a common one.
    group_shares = sizes / sizes.sum(0).clip(1)
    fold_shares = np.zeros((n_folds, n_strata))
    fold_of_group = np.empty(n_groups, int)
    for group in largest_first:
        overlap = fold_shares @ group_shares[group]
        fold = (overlap + _TIE_BREAK * fold_shares.sum(1)).argmin()
        fold_of_group[group] = fold
        fold_shares[fold] += group_shares[group]
    return fold_of_group


def _stored_partition(fold_of_row: np.ndarray, n_folds: int) -> Partition:
    """Return the partition that looks up each row's fold by its position in X as given."""

    def labelled(batches: Iterable[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
        for batch in batches:
            if len(batch.y) and batch.position[-1] >= len(fold_of_row):
                raise ValueError(f"groups or cv cover {len(fold_of_row):,} rows, but X has more.")
            yield batch, fold_of_row[batch.position]

    return Partition(n_folds, labelled)


def _check_sizes(data: Dataset, n_folds: int) -> None:
    """Check that there are enough rows for the folds, where that is known before fitting."""
    if data.encoding.classes is not None and data.targets == 1:
        _check_class_sizes(data, data.encoding.classes, n_folds)
    elif data.source.resident is not None:
        rows = data.sum_over_processes(len(data.source.resident.y))
        _check_enough_rows(rows, n_folds)


def _check_enough_rows(rows: int, n_folds: int) -> None:
    if rows < n_folds:
        raise ValueError(
            f"{n_folds} folds need {n_folds} rows; there are {rows} sample(s). "
            f"Lower {option('cv')}."
        )


def _check_class_sizes(data: Dataset, classes: np.ndarray, n_folds: int) -> None:
    """Refuse a class with a single row, and warn of one with fewer rows than there are folds."""
    sizes = np.zeros(data.family.n_outputs + 1, int)
    proportions = 0
    for batch in data.batches():
        sizes += np.bincount(_strata(data, batch), minlength=len(sizes))
        proportions += int(np.count_nonzero(batch.y % 1))
    sizes = data.sum_over_processes(sizes)
    _check_enough_rows(sizes.sum(), n_folds)
    if data.sum_over_processes(proportions):  # A row with a proportion holds some of both classes.
        return

    rarest = sizes[: len(classes)].argmin()
    cause = f"The class {classes[rarest].item()!r} has only {sizes[rarest]} row(s)"
    if sizes[rarest] < 2:
        raise ValueError(f"{cause}, too rare to cross-validate. Merge or drop the class.")
    if sizes[rarest] < n_folds:
        warn(f"{cause}, so some of the {n_folds} folds hold out none of it.", UserWarning)


# The user's own folds.


def _user_splits(cv: SplitRule, X: Features, y: Targets, groups: ArrayLike | None) -> Splits:
    """Return the folds of a splitter or of (train, test) pairs, as a partition if they are one."""
    given = _given_pairs(cv, X, y, groups)
    rows = rows_given(X)
    pairs = [(_row_numbers(train, rows), _row_numbers(test, rows)) for train, test in given]
    if not pairs:
        raise ValueError("cv yields no (train, test) pairs. A generator can be used only once.")
    if not _is_partition(pairs, rows):
        return Pairs(pairs)

    fold_of_row = np.empty(rows, int)
    for fold, (_, test) in enumerate(pairs):
        fold_of_row[test] = fold
    return _stored_partition(fold_of_row, len(pairs))


def _given_pairs(
    cv: SplitRule, X: Features, y: Targets, groups: ArrayLike | None
) -> list[tuple[ArrayLike, ArrayLike]]:
    """Return the (train, test) pairs that `cv` holds or generates, not yet checked."""
    # A string has a `split` method too, and is iterable.
    if hasattr(cv, "split") and not isinstance(cv, str):
        if isinstance(X, Stream):
            raise ValueError("A splitter needs all the rows. For a Stream, pass a number of folds.")
        cv = cv.split(X, np.asarray(y), groups)
    elif isinstance(cv, str) or not isinstance(cv, Iterable):
        raise ValueError(
            f"cv must be a number of folds, 'loo', a splitter or (train, test) pairs; got {cv!r}."
        )
    elif groups is not None:
        raise ValueError("groups has no effect on (train, test) pairs. Leave one of them out.")

    try:
        return [(train, test) for train, test in cv]
    except TypeError as error:
        raise ValueError("cv must yield (train, test) pairs of row numbers.") from error


def _row_numbers(given: ArrayLike, rows: int) -> np.ndarray:
    """Return a training or test set, given as indices or as a mask, as sorted row numbers."""
    given = np.asarray(given)
    if given.dtype == bool and given.shape == (rows,):
        given = np.flatnonzero(given)
    if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
        raise ValueError("Each train and test set in cv must be a non-empty array of row numbers.")
    if given.min() < 0 or given.max() >= rows:
        raise ValueError(f"cv holds row numbers from {given.min()} to {given.max()}, outside X.")
    return np.sort(given)


def _is_partition(pairs: list[_Pair], rows: int) -> bool:
    """Return whether each row is tested exactly once, and each fold trains on all the rest."""
    all_rows = np.arange(rows)

    def cover_each_row_once(sets: list[np.ndarray]) -> bool:
        return np.array_equal(np.sort(np.concatenate(sets)), all_rows)

    if len(pairs) < 2 or not cover_each_row_once([test for _, test in pairs]):
        return False
    return all(cover_each_row_once([train, test]) for train, test in pairs)


def _check_training_rows(data: Dataset, splits: Splits) -> None:
    for fold in range(splits.folds):
        if not has_rows(data, fold_side(data.source, splits, fold, train=True)):
            raise ValueError(
                f"Fold {fold} has no training rows of positive weight. Use other folds."
            )
