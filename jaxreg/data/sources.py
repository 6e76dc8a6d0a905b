"""The user's data as batches, whether it is held in memory or streamed."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from scipy.sparse import vstack

from jaxreg.data import cluster, inputs, targets
from jaxreg.data.encoding import Adapt, Encoding, Raw, learned
from jaxreg.data.inputs import Batch, Features, Matrix, PerRow
from jaxreg.data.weighting import WeightSums
from jaxreg.design.host_matrix import densified
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, family_name
from jaxreg.parameters import documented
from jaxreg.tables.frames import is_frame

_CHUNK_NUMBERS = 2**20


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
                "more than once: Stream(lambda: iter(batches)), or a generator function."
            )
        self.batches = batches


def count_rows(X: Features) -> int | None:
    """None for a stream."""
    return None if isinstance(X, Stream) else X.shape[0] if hasattr(X, "shape") else len(X)  # type: ignore[arg-type]


def rows_given(X: Features) -> int:
    """With those of weight 0. A Stream is read to count them."""
    parts = (batch[0] for batch in X.batches()) if isinstance(X, Stream) else [X]
    return sum(count_rows(part) or 0 for part in parts)


class Source(NamedTuple):
    batches: Callable[[], Iterable[Batch]]
    resident: Batch | None = None  # all the rows, if they are in memory
    last_pass: Callable[[], WeightSums | None] = lambda: None  # what a stream has noted

    def weight_sums(self) -> WeightSums:
        return self.last_pass() or WeightSums.added(list(map(WeightSums.of, self.batches())))

    @classmethod
    def of(cls, batch: Batch) -> "Source":
        return cls(lambda: [batch], batch)

    @property
    def weights(self) -> np.ndarray:
        """Those of rows that are in memory."""
        assert self.resident is not None
        return self.resident.weights

    def map(self, change: Callable[[Batch], Batch]) -> "Source":
        if self.resident is not None:
            return Source.of(change(self.resident))
        return Source(lambda: map(change, self.batches()))


class _Passes:
    """Reads a Stream, and checks that each pass matches the first."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.expected = stream, None
        self.opened: Iterator[Raw] | None = None
        self.weight_sums: WeightSums | None = None

    def raws(self) -> Iterator[Raw]:
        if self.opened is not None:
            opened, self.opened = self.opened, None
            yield from opened
            return
        start, empty = 0, True
        for item in self.stream.batches():
            if not isinstance(item, tuple | list) or not 2 <= len(item) <= 4:
                raise ValueError("A Stream must yield (X, y), with weights and offset if needed.")
            raw = Raw.of(start, *item)
            start += len(raw.y)
            if raw.weights.any():
                empty = False
                yield raw
        if empty:
            raise ValueError(
                "The stream came back empty, or with all weights zero. `batches` must start "
                "afresh on each call: an iterator that was made outside it is used up by one pass."
            )

    def peek(self) -> Raw:
        raws = self.raws()
        first = next(raws)
        self.opened = itertools.chain([first], raws)
        return first

    def batches(self, encoding: Encoding) -> Iterator[Batch]:
        """Dense batches of a size that suits BLAS."""
        size, rows, digest = max(_CHUNK_NUMBERS // max(encoding.features, 64), 1024), 0, 0
        waiting: list[Batch] = []
        sums: list[WeightSums] = []
        for whole in map(encoding.batch, self.raws()):
            if self.weight_sums is None:
                sums = [WeightSums.added([*sums, WeightSums.of(whole)])]
            for start in range(0, len(whole.y), size):
                batch = whole.pick(slice(start, start + size))
                batch = batch._replace(X=np.ascontiguousarray(densified(batch.X)))
                if not np.isfinite(batch.X.sum()):
                    inputs.check_finite(batch.X, batch.position)
                rows, digest = rows + len(batch.y), zlib.crc32(_row_digests(batch), digest)
                if len(batch.y) > size // 4 and not waiting:
                    yield batch
                    continue
                # A copy, since the stream may fill the same buffer again.
                waiting.append(batch.pick(np.arange(len(batch.y))))
                if batch.position[-1] - waiting[0].position[0] > size // 4:
                    yield _joined(waiting)
                    waiting = []
        if waiting:
            yield _joined(waiting)
        self.weight_sums = self.weight_sums or sums[0]
        self.expected = self.expected or (rows, digest)  # type: ignore[assignment]
        if self.expected != (rows, digest):
            raise ValueError(
                f"The stream came back different on a later pass ({rows:,} rows). Each call to "
                "`batches` must yield the same rows in the same order: fix any seed or shuffle."
            )


def _row_digests(batch: Batch) -> bytes:
    """Sums of bit patterns, which are exact however the rows are batched."""
    parts = (np.ascontiguousarray(a).reshape(len(a), -1) for a in batch[:4] if a is not None)
    return np.sum([a.view(f"u{a.itemsize}").sum(1, dtype=np.uint64) for a in parts], 0).tobytes()


def _joined(batches: list[Batch]) -> Batch:
    def join(parts: tuple) -> Matrix | None:
        stack = vstack if inputs.is_sparse(parts[0]) else np.concatenate
        return None if parts[0] is None else stack(parts)

    return Batch._make(map(join, zip(*batches, strict=True)))


def _from_memmap(X: np.memmap, *others: object) -> Stream:
    size = max(4 * _CHUNK_NUMBERS // max(X.shape[1], 1), 1)
    parts = [None if part is None else np.asarray(part) for part in (X, *others)]
    for name, part in zip(("y", "weights", "offset"), parts[1:], strict=True):
        if part is not None and part.shape[:1] != X.shape[:1]:
            raise ValueError(f"{name} must have {len(X)} rows to match X; got shape {part.shape}.")
    return Stream(
        lambda: (
            [None if part is None else part[start : start + size] for part in parts]  # type: ignore[misc]
            for start in range(0, len(X), size)
        )
    )


def read(
    X: Features,
    y: PerRow,
    weights: PerRow,
    offset: PerRow,
    family: str | BaseFamily,
    dtype: np.dtype,
    mesh: Mesh | None,
    adapt: Adapt,
) -> tuple[Source, Encoding]:
    family = family_name(family)
    if isinstance(X, np.memmap) and X.ndim == 2 and not cluster.spans_processes(mesh):
        check_aligned(y=y, weights=weights, offset=offset)
        X, y, weights, offset = _from_memmap(X, y, weights, offset), None, None, None
    if not isinstance(X, Stream):
        raws = (Raw.of(0, X, y, weights, offset) for _ in range(1))
        first, second = itertools.tee(raws)
        encoding = learned(first, family, dtype, mesh, adapt)
        return Source.of(cluster.together(mesh, lambda: encoding.batch(next(second)))), encoding
    if not (y is None and weights is None and offset is None):
        cure = "Leave them out." if y is None else "Pass lam or lams by name."
        raise ValueError(f"A Stream yields y, weights and offset itself. {cure}")
    if cluster.spans_processes(mesh):
        raise ValueError("A Stream is read by one process. Across machines, pass arrays.")
    passes = _Passes(X)
    head = passes.peek()
    # Plain numbers need no survey, which saves least squares a second pass.
    surveyed = passes.raws() if targets.has_classes(family) or is_frame(head.X) else [head]
    encoding = learned(surveyed, family, dtype, None, adapt)
    return Source(lambda: passes.batches(encoding), last_pass=lambda: passes.weight_sums), encoding
