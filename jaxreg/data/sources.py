"""Read the user's data as a `Source`: checked batches that can be read any number of times.

`read` is the entry point, and `workflows/reading.py` calls it. Data in memory are encoded once, as
a single `Batch`. A `Stream` or a memory map is read and encoded again on every pass, so that only a
few batches are in memory at a time. A solver makes many passes and assumes that all see the same
rows, so each pass over a stream is compared with the first by a checksum.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from scipy.sparse import vstack

from jaxreg.data import cluster, inputs, targets
from jaxreg.data.encoding import Adapt, Encoding, Raw, learn_encoding
from jaxreg.data.inputs import Batch, Features, Matrix, PerRow
from jaxreg.data.weighting import WeightSums
from jaxreg.design.host_matrix import densified
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, family_name
from jaxreg.parameters import documented
from jaxreg.tables.frames import is_frame

# A stream's batches are cut or joined to a size that suits BLAS. These values trade the memory of a
# batch against the overhead of many batches, and are tuning choices.
# A batch holds up to about this many numbers, which is 8 MB in float64.
_BATCH_NUMBERS = 2**20
# A narrower row counts as this wide, to leave room for the vectors that are made for each row.
_MIN_ROW_WIDTH = 64
# A batch may always have this many rows, however wide they are.
_MIN_BATCH_ROWS = 1024
# Batches are joined if they are at least this many times smaller than the full size.
_SMALL_BATCH_RATIO = 4
# A memory map is read this many numbers at a time.
_MEMMAP_NUMBERS = 4 * _BATCH_NUMBERS


@documented(batches="A function that starts the batches afresh each time it is called.")
class Stream:
    """Rows that are read again for each pass. It stands for X and y in the `fit` calls.

    `batches()` yields `(X, y)`, `(X, y, weights)` or `(X, y, weights, offset)`. Batches may be of
    any size, and each call must yield the same rows in the same order.

    >>> stream = Stream(lambda: ((np.full((2, 1), i), [i, i]) for i in range(3)))
    """

    def __init__(self, batches: Callable[[], Iterable[tuple]]) -> None:
        if not callable(batches):
            raise TypeError(
                "Stream needs a function that starts the batches afresh, since solvers read them "
                "more than once. Pass Stream(lambda: iter(batches)), or a generator function."
            )
        self.batches = batches


def count_rows(X: Features) -> int | None:
    """Return the number of rows in X, or None for a stream, which would have to be read."""
    if isinstance(X, Stream):
        return None
    if hasattr(X, "shape"):
        return X.shape[0]
    return len(X)  # type: ignore[arg-type]


def rows_given(X: Features) -> int:
    """Return the number of rows in X, with those of weight 0. A stream is read to count them."""
    if isinstance(X, Stream):
        return sum(count_rows(batch[0]) or 0 for batch in X.batches())
    return count_rows(X) or 0


class Source(NamedTuple):
    """The checked rows that this process holds, whether they are in memory or streamed."""

    batches: Callable[[], Iterable[Batch]]  # Each call starts a new pass over the rows.
    resident: Batch | None = None  # All the rows, if they are in memory.
    # Returns the sums of a stream's weights, once a complete pass has recorded them.
    recorded_weight_sums: Callable[[], WeightSums | None] = lambda: None

    @classmethod
    def of(cls, batch: Batch) -> "Source":
        """Return the source of rows that are in memory."""
        return cls(lambda: [batch], batch)

    @property
    def weights(self) -> np.ndarray:
        """The weight of each row. The rows must be in memory."""
        assert self.resident is not None
        return self.resident.weights

    def weight_sums(self) -> WeightSums:
        """Return the sums of the weights. That takes a pass, unless an earlier one has them."""
        recorded = self.recorded_weight_sums()
        if recorded is not None:
            return recorded
        return WeightSums.added([WeightSums.of(batch) for batch in self.batches()])

    def map(self, change: Callable[[Batch], Batch]) -> "Source":
        """Return a source of changed batches. A stream applies the change again on each pass."""
        if self.resident is not None:
            return Source.of(change(self.resident))
        return Source(lambda: map(change, self.batches()))


def read(
    X: Features,
    y: PerRow,
    weights: PerRow,
    offset: PerRow,
    family: str | BaseFamily,
    dtype: np.dtype,
    mesh: Mesh | None,
    adapt: Adapt,
    target_names: list[str],
) -> tuple[Source, Encoding]:
    """Return a fit call's rows as a source of checked numbers, and the encoding that made them.

    `target_names` holds the names of y's columns for messages, or is empty if they have none.
    """
    family = family_name(family)

    if isinstance(X, np.memmap) and X.ndim == 2 and not cluster.spans_processes(mesh):
        return _read_stream(_memmap_as_stream(X, y, weights, offset), family, dtype, adapt)

    if isinstance(X, Stream):
        if y is not None or weights is not None or offset is not None:
            # In fit(stream, 0.1), the lam has landed in y's place.
            cure = "Leave them out." if y is None else "Pass lam or lams by name."
            raise ValueError(f"A Stream yields y, weights and offset itself. {cure}")
        if cluster.spans_processes(mesh):
            raise ValueError("A Stream is read by one process. Across machines, pass arrays.")
        return _read_stream(X, family, dtype, adapt)

    raw = cluster.together(mesh, lambda: Raw.of(0, X, y, weights, offset, target_names))
    encoding = learn_encoding([raw], family, dtype, mesh, adapt)
    batch = cluster.together(mesh, lambda: encoding.batch(raw))
    return Source.of(batch), encoding


def _read_stream(
    stream: Stream, family: str | BaseFamily, dtype: np.dtype, adapt: Adapt
) -> tuple[Source, Encoding]:
    """Learn a stream's encoding, and return a source that encodes it afresh on each pass."""
    reader = _StreamReader(stream)
    first = reader.peek()

    # Classes and categories must be collected from every row. For plain numbers the first batch
    # is enough, which lets least squares finish in a single pass.
    needs_all_rows = targets.has_classes(family) or is_frame(first.X)
    raws = reader.raws() if needs_all_rows else [first]
    encoding = learn_encoding(raws, family, dtype, None, adapt)

    source = Source(
        batches=lambda: reader.batches(encoding),
        recorded_weight_sums=lambda: reader.weight_sums,
    )
    return source, encoding


def _memmap_as_stream(X: np.memmap, y: PerRow, weights: PerRow, offset: PerRow) -> Stream:
    """Return a stream of slices of a memory map, so that it is never all in memory."""
    check_aligned(y=y, weights=weights, offset=offset)
    arrays = [None if part is None else np.asarray(part) for part in (X, y, weights, offset)]
    for name, array in zip(("y", "weights", "offset"), arrays[1:], strict=True):
        if array is not None and array.shape[:1] != X.shape[:1]:
            raise ValueError(f"{name} must have {len(X)} rows to match X; got shape {array.shape}.")

    size = max(_MEMMAP_NUMBERS // max(X.shape[1], 1), 1)

    def slices() -> Iterator[tuple]:
        for start in range(0, len(X), size):
            rows = slice(start, start + size)
            yield tuple(None if array is None else array[rows] for array in arrays)

    return Stream(slices)


@dataclass
class _PassTotals:
    """What has been read so far in one pass over a stream."""

    rows: int = 0
    checksum: int = 0
    weight_sums: WeightSums | None = None

    def add_rows(self, batch: Batch) -> None:
        self.rows += len(batch.y)
        self.checksum = zlib.crc32(_row_hashes(batch), self.checksum)

    def add_weights(self, batch: Batch) -> None:
        earlier = [] if self.weight_sums is None else [self.weight_sums]
        self.weight_sums = WeightSums.added([*earlier, WeightSums.of(batch)])


class _StreamReader:
    """Makes passes over a `Stream`, and checks that each one matches the first."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._first_pass: _PassTotals | None = None  # Set when a pass is first completed.
        self._peeked_pass: Iterator[Raw] | None = None  # A pass that `peek` has started.

    @property
    def weight_sums(self) -> WeightSums | None:
        """The sums of the weights, or None until a pass is complete."""
        return None if self._first_pass is None else self._first_pass.weight_sums

    def peek(self) -> Raw:
        """Return the first batch. The next pass carries on from it, and does not start again."""
        raws = self.raws()
        first = next(raws)
        self._peeked_pass = itertools.chain([first], raws)
        return first

    def raws(self) -> Iterator[Raw]:
        """Make one pass, and yield the batches as given, except those with no positive weight."""
        if self._peeked_pass is not None:
            peeked_pass = self._peeked_pass
            self._peeked_pass = None
            yield from peeked_pass
            return

        start = 0
        is_empty = True
        for arguments in self._stream.batches():
            if not isinstance(arguments, tuple | list) or not 2 <= len(arguments) <= 4:
                raise ValueError("A Stream must yield (X, y), with weights and offset if needed.")
            raw = Raw.of(start, *arguments)
            start += len(raw.y)
            if raw.weights.any():
                is_empty = False
                yield raw

        if is_empty:
            raise ValueError(
                "The stream came back empty, or with all weights zero. `batches` must start "
                "afresh on each call: an iterator that was made outside it is used up by one pass."
            )

    def batches(self, encoding: Encoding) -> Iterator[Batch]:
        """Make one pass, and yield encoded, dense batches of a size that suits BLAS."""
        row_width = max(encoding.features, _MIN_ROW_WIDTH)
        size = max(_BATCH_NUMBERS // row_width, _MIN_BATCH_ROWS)

        totals = _PassTotals()
        pieces = self._dense_pieces(encoding, size, totals)
        yield from _join_small_batches(pieces, size // _SMALL_BATCH_RATIO)
        self._check_matches_first_pass(totals)

    def _dense_pieces(self, encoding: Encoding, size: int, totals: _PassTotals) -> Iterator[Batch]:
        """Yield the encoded rows in pieces of at most `size` rows, and add them to `totals`."""
        for batch in map(encoding.batch, self.raws()):
            if self._first_pass is None:
                totals.add_weights(batch)
            for start in range(0, len(batch.y), size):
                piece = batch.pick(slice(start, start + size))
                piece = piece._replace(X=np.ascontiguousarray(densified(piece.X)))
                if not np.isfinite(piece.X.sum()):  # The sum is cheaper than the full check.
                    inputs.check_finite(piece.X, piece.position)
                totals.add_rows(piece)
                yield piece

    def _check_matches_first_pass(self, totals: _PassTotals) -> None:
        if self._first_pass is None:
            self._first_pass = totals
        elif totals.rows != self._first_pass.rows or totals.checksum != self._first_pass.checksum:
            raise ValueError(
                f"The stream came back different on a later pass ({totals.rows:,} rows). Each call "
                "to `batches` must yield the same rows in the same order: fix any seed or shuffle."
            )


def _row_hashes(batch: Batch) -> bytes:
    """Return 8 bytes for each row: the sum of the bit patterns of its numbers, modulo 2^64.

    Sums of integers are exact, so the result does not depend on how the rows are batched.
    """
    sums = []
    for values in (batch.X, batch.y, batch.weights, batch.offset):
        if values is not None:
            by_row = np.ascontiguousarray(values).reshape(len(values), -1)
            bit_patterns = by_row.view(f"u{by_row.itemsize}")
            sums.append(bit_patterns.sum(1, dtype=np.uint64))
    return np.sum(sums, 0).tobytes()


def _join_small_batches(batches: Iterable[Batch], small: int) -> Iterator[Batch]:
    """Yield the same rows in order, with batches of up to `small` rows joined to later ones."""
    waiting: list[Batch] = []
    for batch in batches:
        if len(batch.y) > small and not waiting:
            yield batch
            continue

        # Indexing makes a copy, which is needed because the stream may fill the same buffer again.
        waiting.append(batch.pick(np.arange(len(batch.y))))
        rows_spanned = batch.position[-1] - waiting[0].position[0]
        if rows_spanned > small:
            yield _concatenate(waiting)
            waiting = []

    if waiting:
        yield _concatenate(waiting)


def _concatenate(batches: list[Batch]) -> Batch:
    def concatenate_field(parts: tuple) -> Matrix | None:
        if parts[0] is None:
            return None
        return vstack(parts) if inputs.is_sparse(parts[0]) else np.concatenate(parts)

    fields = zip(*batches, strict=True)
    return Batch._make(concatenate_field(parts) for parts in fields)
