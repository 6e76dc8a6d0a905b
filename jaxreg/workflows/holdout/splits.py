"""Which rows each fold trains on, and which it holds out."""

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


class Splitter(Protocol):
    """As in scikit-learn."""

    def split(
        self, X: Features, y: np.ndarray, groups: ArrayLike | None
    ) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


# A number of folds, "loo", a splitter, or (train, test) pairs of row numbers.
SplitRule: TypeAlias = int | str | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]
_Counts: TypeAlias = Callable[[int], np.ndarray]  # how often a fold holds out each row of a batch


class Partition(NamedTuple):
    """Each row is held out by exactly one fold, and trains all the others."""

    folds: int
    labelled: Callable[[Iterable[Batch]], Iterator[tuple[Batch, np.ndarray]]]  # adds fold numbers

    def counts(
        self, batches: Iterable[Batch], fold: int, train: bool
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        return ((batch, (folds == fold) != train) for batch, folds in self.labelled(batches))

    def held_out(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, _Counts]]:
        return ((batch, partial(np.equal, folds)) for batch, folds in self.labelled(batches))


class Pairs(NamedTuple):
    """Any (train, test) indices. An index that is repeated counts as often."""

    pairs: list[tuple[np.ndarray, np.ndarray]]  # sorted

    @property
    def folds(self) -> int:
        return len(self.pairs)

    def counts(
        self, batches: Iterable[Batch], fold: int, train: bool
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        return ((batch, self._count(batch, fold, train)) for batch in batches)

    def held_out(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, _Counts]]:
        return ((batch, partial(self._count, batch, train=False)) for batch in batches)

    def _count(self, batch: Batch, fold: int, train: bool) -> np.ndarray:
        chosen = self.pairs[fold][0 if train else 1]
        return chosen.searchsorted(batch.position, "right") - chosen.searchsorted(batch.position)


Splits: TypeAlias = Partition | Pairs


def side(source: Source, splits: Splits, fold: int, train: bool) -> Source:
    """The fold's training or held-out rows, as weights on all the rows."""

    def batches() -> Iterator[Batch]:
        for batch, counts in splits.counts(source.batches(), fold, train):
            yield batch.scaled_by(counts)

    return Source(batches) if source.resident is None else Source.of(next(batches()))


def has_rows(data: Dataset, source: Source) -> bool:
    """Whether some row has weight. A stream is read no further than to the first such row."""
    return bool(data.total(any(batch.weights.any() for batch in source.batches())))


def _by_position(folds: np.ndarray, count: int) -> Partition:
    def labelled(batches: Iterable[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
        for batch in batches:
            if len(batch.y) and batch.position[-1] >= len(folds):
                raise ValueError(f"groups or cv cover {len(folds):,} rows, but X has more.")
            yield batch, folds[batch.position]

    return Partition(count, labelled)


def _strata(data: Dataset, batch: Batch) -> np.ndarray:
    return np.asarray(default_folds.strata(data.family, batch.y))


def _rows_in_use(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The position and the stratum of each row that has weight, from one pass."""
    found = [(batch.position, _strata(data, batch)) for batch in data.batches()]
    position, strata = map(np.concatenate, zip(*found, strict=True))
    return position, strata


def _check_enough_rows(rows: int, count: int) -> None:
    if rows < count:
        raise ValueError(
            f"{count} folds need {count} rows; there are {rows} sample(s). Lower {option('cv')}."
        )


def _dealt(data: Dataset, count: int, seed: int) -> Partition:
    keys = default_folds.stratum_keys(data.family, seed)

    def labelled(batches: Iterable[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
        seen: Counter[int] = Counter()
        for batch in batches:
            strata, folds = _strata(data, batch), np.empty(len(batch.y), int)
            for stratum in np.flatnonzero(np.bincount(strata)).tolist():
                rows = np.flatnonzero(strata == stratum)
                folds[rows] = default_folds.dealt(seen[stratum], len(rows), count, keys[stratum])
                seen[stratum] += len(rows)
            yield batch, folds
        if data.source.resident is None:  # A stream's length is known only now.
            _check_enough_rows(seen.total(), count)

    return Partition(count, labelled)


def _grouped(data: Dataset, groups: ArrayLike, count: int, seed: int) -> Partition:
    """Whole groups go, largest first, to the fold that has the least of their classes."""
    position, strata = _rows_in_use(data)
    labels = cluster.together(data.mesh, lambda: labels_at(groups, position, data.given.X))
    everyone = [np.concatenate(part) for part in zip(*data.gather((labels, strata)), strict=True)]
    names, index = np.unique(everyone[0], return_inverse=True)
    refuse_lookalikes("groups", names.tolist())
    if len(names) < count:
        raise ValueError(
            f"{count} folds need {count} groups or more; there are {len(names)}. "
            f"Lower {option('cv')}."
        )
    sizes = np.zeros((len(names), everyone[1].max() + 1))
    np.add.at(sizes, (index, everyone[1]), 1)
    order = np.random.default_rng(seed).permutation(len(names))
    order = order[np.argsort(-sizes[order].sum(1), kind="stable")]
    shares, held = sizes / sizes.sum(0).clip(1), np.zeros((count, sizes.shape[1]))
    chosen = np.empty(len(names), int)
    for group in order:
        chosen[group] = (held @ shares[group] + 1e-9 * held.sum(1)).argmin()
        held[chosen[group]] += shares[group]
    folds = np.zeros(np.asarray(groups).size, int)
    folds[position] = chosen[names.searchsorted(labels)]
    return _by_position(folds, count)


def _indices(given: ArrayLike, rows: int) -> np.ndarray:
    given = np.asarray(given)
    if given.dtype == bool and given.ndim == 1 and len(given) == rows:
        given = np.flatnonzero(given)
    if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
        raise ValueError("Each train and test set in cv must be a non-empty array of row numbers.")
    if given.min() < 0 or given.max() >= rows:
        raise ValueError(f"cv holds row numbers from {given.min()} to {given.max()}, outside X.")
    return np.sort(given)


def _listed(cv: SplitRule, X: Features, y: Targets, groups: ArrayLike | None) -> Splits:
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
        given = [(train, test) for train, test in cv]
    except TypeError as error:
        raise ValueError("cv must yield (train, test) pairs of row numbers.") from error
    rows = rows_given(X)
    pairs = [(_indices(train, rows), _indices(test, rows)) for train, test in given]
    if not pairs:
        raise ValueError("cv yields no (train, test) pairs. A generator can be used only once.")
    every = np.arange(rows)
    covers = [[test for _, test in pairs], *pairs]
    if len(pairs) < 2 or not all(np.array_equal(np.sort(np.concatenate(c)), every) for c in covers):
        return Pairs(pairs)
    folds = np.empty(len(every), int)
    for fold, (_, test) in enumerate(pairs):
        folds[test] = fold
    return _by_position(folds, len(pairs))


def _check_classes(data: Dataset, classes: np.ndarray, count: int) -> None:
    """Each class of a single target should have a row for each fold."""
    sizes = np.zeros(data.family.n_outputs + 1, int)
    proportions = 0
    for batch in data.batches():
        sizes += np.bincount(_strata(data, batch), minlength=len(sizes))
        proportions += int(np.count_nonzero(batch.y % 1))
    sizes = data.total(sizes)
    _check_enough_rows(sizes.sum(), count)
    if data.total(proportions):
        return
    rarest = sizes[: len(classes)].argmin()
    text = f"The class {classes[rarest].item()!r} has only {sizes[rarest]} row(s)"
    if sizes[rarest] < 2:
        raise ValueError(f"{text}, too rare to cross-validate. Merge or drop the class.")
    if sizes[rarest] < count:
        warn(f"{text}, so some of the {count} folds hold out none of it.", UserWarning)


def _check_sizes(data: Dataset, count: int) -> None:
    if data.encoding.classes is not None and data.targets == 1:
        _check_classes(data, data.encoding.classes, count)
    elif data.source.resident is not None:
        _check_enough_rows(data.total(len(data.source.resident.y)), count)


def _check_training_rows(data: Dataset, splits: Splits) -> None:
    for fold in range(splits.folds):
        if not has_rows(data, side(data.source, splits, fold, train=True)):
            raise ValueError(
                f"Fold {fold} has no training rows of positive weight. Use other folds."
            )


def make_splits(data: Dataset, cv: SplitRule, seed: int) -> Splits:
    X, y, groups = data.given
    if not isinstance(cv, Integral):
        splits = cluster.together(data.mesh, lambda: _listed(cv, X, y, groups))
        cluster.agree(data.mesh, "their folds", lambda: (type(splits), splits.folds))
        _check_training_rows(data, splits)
        return splits
    count = int(cv)
    if count < 2:
        raise ValueError(f"{option('cv')} must be 2 folds or more; got {cv}.")
    _check_sizes(data, count)
    return _dealt(data, count, seed) if groups is None else _grouped(data, groups, count, seed)
