"""An even sample of the rows, for figures that need many rows but not all."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Self

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Stream
from jaxreg.workflows.holdout.splits import Partition, Splits

# 50,000 residuals fix the coverage of a 95% interval to 0.1%, and 1,000 to 0.7%.
_MOST_ROWS = 50_000
_FEWEST_ROWS = 1000
_MOST_RESIDUALS = 2**23  # of all the targets (64 MB)
_MOST_KEPT_NUMBERS = 2**21  # of a stream's X and y (16 MB)
_GOLDEN = (5**0.5 - 1) / 2  # its multiples are spread evenly, whatever period the rows have


def share_of(rows: float, targets: int) -> float:
    """The part of so many rows whose residuals are wanted."""
    return float(np.clip(_MOST_RESIDUALS // targets, _FEWEST_ROWS, _MOST_ROWS) / rows)


def is_sampled(position: np.ndarray, share: float) -> np.ndarray:
    """A smaller share marks some of the rows that a larger one marks."""
    return np.asarray(position * _GOLDEN % 1 < share)


class KeptRows:
    """Some of a stream's rows with their folds, kept from the one pass that least squares makes."""

    def __init__(self, splits: Partition) -> None:
        self.splits = splits
        self.kept: list[tuple[Batch, np.ndarray]] | None = None
        self.share = 1.0  # `is_sampled` marks the kept rows at this share.

    @classmethod
    def for_single_pass(cls, data: Dataset, splits: Splits | None) -> Self | None:
        """None where the rows are at hand, or are read more than once in any case."""
        is_read_once = isinstance(data.given.X, Stream) and data.encoding.schema is None
        return (
            cls(splits)
            if is_read_once and data.plan.gram and isinstance(splits, Partition)
            else None
        )

    def held_out(self) -> Iterator[tuple[Batch, Callable[[int], np.ndarray]]]:
        """As `Partition.held_out`, for the kept rows."""
        assert self.kept is not None
        return ((batch, partial(np.equal, folds)) for batch, folds in self.kept)

    def recording(self) -> Partition:
        """The same folds. The first whole pass that they label leaves its sample here."""
        return self.splits._replace(labelled=self._labelled)

    def _labelled(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
        if self.kept is not None:
            yield from self.splits.labelled(batches)
            return
        kept: list[tuple[Batch, np.ndarray]] = []
        share, rows = 1.0, 0
        for batch, folds in self.splits.labelled(batches):
            kept += _thinned([(batch, folds)], share)
            rows += len(folds)
            # The length of the stream is not known, so the share is halved as it grows.
            while share * rows > _room_for(batch):
                share /= 2
                kept = _thinned(kept, share)
            yield batch, folds
        self.kept = kept
        self.share = share


def _room_for(batch: Batch) -> int:
    """How many such rows are kept at most. At least half as many are."""
    numbers = batch.X.shape[1] + batch.y.shape[1]
    return int(np.clip(_MOST_KEPT_NUMBERS // numbers, 2 * _FEWEST_ROWS, _MOST_ROWS))


def _thinned(parts: list[tuple[Batch, np.ndarray]], share: float) -> list[tuple[Batch, np.ndarray]]:
    """Copies of the sampled rows, since a stream may fill the same buffer again."""
    thinned = []
    for batch, folds in parts:
        rows = np.flatnonzero(is_sampled(batch.position, share))
        if len(rows):
            thinned.append((batch.pick(rows), folds[rows]))
    return thinned
