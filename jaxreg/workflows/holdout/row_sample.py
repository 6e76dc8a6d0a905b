"""Choose an evenly spread sample of the rows, whose held-out residuals give prediction intervals.

An interval needs a quantile of the residuals, and a sample estimates that well enough. The row at
position i is in the sample if

    (i * phi) mod 1 < share,    where phi = 0.618... is the golden ratio less 1.

The multiples of phi fill [0, 1) evenly, so the sample has about that share of the rows, whatever
periodic pattern they have. The rule needs no seed and no count of the rows, so it suits a stream.

Least squares cross-validates a stream in a single pass. `KeptRows` stores the sample during that
pass, so that the residuals need no second one.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Self, TypeAlias

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Stream
from jaxreg.workflows.holdout.splits import HeldOutCounts, Partition, Splits

# From k residuals, the coverage of a 95% interval has a standard error of sqrt(0.95 * 0.05 / k).
# That is 0.1% for the largest sample, and 0.7% for the smallest.
_MAX_ROWS = 50_000
_FEWEST_ROWS = 1000
# With many targets the sample shrinks towards _FEWEST_ROWS, to keep their residuals within 64 MB.
_MAX_RESIDUALS = 2**23
# With wide rows a stream's sample shrinks likewise, to keep its X and y within 16 MB.
_MAX_KEPT_NUMBERS = 2**21

_PHI = (5**0.5 - 1) / 2

# A batch, with the fold number of each of its rows.
_Labelled: TypeAlias = tuple[Batch, np.ndarray]


def share_of(rows: float, targets: int) -> float:
    """Return the share of the rows to sample. A share of 1 or more takes them all."""
    wanted = np.clip(_MAX_RESIDUALS // targets, _FEWEST_ROWS, _MAX_ROWS)
    return float(wanted / rows)


def is_sampled(position: np.ndarray, share: float) -> np.ndarray:
    """Return a mask of the sampled rows. A smaller share gives a subset of a larger one's rows."""
    return np.asarray((position * _PHI) % 1 < share)


class KeptRows:
    """A sample of a stream's rows with their folds, stored during the first pass over the folds."""

    def __init__(self, splits: Partition) -> None:
        self.splits = splits
        self.kept: list[_Labelled] | None = None  # None until a pass is complete.
        self.share = 1.0  # The kept rows are those that `is_sampled` marks at this share.

    @classmethod
    def for_single_pass(cls, data: Dataset, splits: Splits | None) -> Self | None:
        """Return an empty store if the data are a stream that is read only once, or else None."""
        # A stream of frames has been read once already, to learn its schema.
        is_stream_of_arrays = isinstance(data.given.X, Stream) and data.encoding.schema is None
        if is_stream_of_arrays and data.plan.gram and isinstance(splits, Partition):
            return cls(splits)
        return None

    def recording(self) -> Partition:
        """Return the same folds, but such that their first complete pass stores its sample here."""
        return self.splits._replace(labelled=self._label_and_record)

    def held_out(self) -> Iterator[tuple[Batch, HeldOutCounts]]:
        """Return what `Partition.held_out` yields, but for the kept rows only."""
        assert self.kept is not None
        return ((batch, partial(np.equal, fold_of_row)) for batch, fold_of_row in self.kept)

    def _label_and_record(self, batches: Iterable[Batch]) -> Iterator[_Labelled]:
        """Yield what `Partition.labelled` does, and store the sample if there is none yet."""
        if self.kept is not None:
            yield from self.splits.labelled(batches)
            return

        kept: list[_Labelled] = []
        share = 1.0
        rows_seen = 0
        for batch, fold_of_row in self.splits.labelled(batches):
            kept += _sampled([(batch, fold_of_row)], share)
            rows_seen += len(fold_of_row)
            # The stream's length is not known, so the share is halved whenever the store is full.
            while share * rows_seen > _capacity(batch):
                share /= 2
                kept = _sampled(kept, share)
            yield batch, fold_of_row

        self.kept = kept
        self.share = share


def _capacity(batch: Batch) -> int:
    """Return the most rows of this width to keep. Even half of that is a large enough sample."""
    row_width = batch.X.shape[1] + batch.y.shape[1]
    return int(np.clip(_MAX_KEPT_NUMBERS // row_width, 2 * _FEWEST_ROWS, _MAX_ROWS))


def _sampled(parts: list[_Labelled], share: float) -> list[_Labelled]:
    """Return the sampled rows as copies, since a stream may fill the same buffer again."""
    sample = []
    for batch, fold_of_row in parts:
        rows = np.flatnonzero(is_sampled(batch.position, share))
        if len(rows):
            sample.append((batch.pick(rows), fold_of_row[rows]))
    return sample
