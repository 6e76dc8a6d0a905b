"""The user's data as checked batches of numbers, whether it is held in memory or streamed."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh
from scipy.sparse import csr_array, vstack

from jaxreg.design.host_matrix import densified
from jaxreg.linalg.arrays import refuse_jax_sparse
from jaxreg.linalg.programs import has_room
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, as_family, family_name
from jaxreg.objective.problem import as_offset, check_offset_counts, check_y_columns
from jaxreg.parameters import documented
from jaxreg.tables.frames import Frame, is_frame
from jaxreg.tables.schema import Schema, feature_names
from jaxreg.tables.survey import Survey
from jaxreg.tables.suspects import TARGET, has_total
from jaxreg.workflows.data import by_name, cluster, inputs, targets
from jaxreg.workflows.data.inputs import Batch, Features, Matrix, PerRow
from jaxreg.workflows.data.weighting import WeightSums

T = TypeVar("T", bound=Matrix | None)

_CHUNK_NUMBERS = 2**20
_COLUMNS_SUMMED = 20

# Turns the schema that was learned into the one that is used.
Adapt: TypeAlias = Callable[[Schema], Schema]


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


class _Raw(NamedTuple):
    """One batch as it was given, with its shapes checked."""

    X: Matrix | Frame
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None
    position: np.ndarray

    @classmethod
    def of(
        cls, start: int, X: Features, y: PerRow, weights: PerRow = None, offset: PerRow = None
    ) -> "_Raw":
        check_aligned(X=X, y=y, weights=weights, offset=offset)
        X, (y, weights, offset) = by_name.split_off(X, y, weights, offset)
        if is_frame(X):
            if not start:
                by_name.check_target_is_no_feature(X, y)
        else:
            refuse_jax_sparse("X", X)
            if hasattr(X, "shape") and not (inputs.is_sparse(X) or isinstance(X, jax.Array)):
                inputs.check_room(X.shape, 8)
            X = inputs.as_matrix(X)
        m = X.shape[0]
        y, weights = targets.as_target(y, m), inputs.as_weights(weights, m, start)
        offset = None if offset is None else inputs.numbers("offset", offset)
        raw = cls(X, y, weights, offset, np.arange(start, start + m))
        targets.check_present(raw.used(y), raw.used(raw.position))
        return raw

    def numbers(self, schema: Schema | None) -> tuple[Matrix, csr_array | None]:
        """X, and the marks of its filled gaps."""
        if schema is None or not is_frame(self.X):
            return inputs.as_matrix(self.X), None
        return schema.encode(self.X, self.weights > 0)

    def used(self, part: T) -> T:
        return part if part is None or self.weights.all() else cast(T, part[self.weights > 0])


@dataclass(frozen=True)
class Encoding:
    """How given rows become numbers."""

    family: BaseFamily
    classes: np.ndarray | None
    schema: Schema | None
    features: int
    columns: tuple[int, ...]  # theta's trailing shape
    offset: bool
    dtype: np.dtype

    @cached_property
    def names(self) -> list[str]:
        return feature_names(self.schema, self.features)

    @property
    def targets(self) -> int:
        return self.columns[0] // self.family.n_outputs if self.columns else 1

    def batch(self, raw: _Raw) -> Batch:
        X, gaps = raw.numbers(self.schema)
        own = self.family.n_outputs > 1 or self.family.y_columns
        columns = self.columns if own else raw.y.shape[1:]
        found = X.shape[1], columns, raw.offset is not None
        if found != (self.features, self.columns, self.offset):
            raise ValueError(
                f"The batch at row {raw.position[0]} has (columns, targets, offset) = {found}, but "
                f"the first had {self.features, self.columns, self.offset}. All must be alike."
            )
        offset = as_offset(raw.offset, (len(raw.y),), self.columns)
        if isinstance(X, jax.Array) and not raw.weights.all() and not _can_copy(X):
            X = np.asarray(X, self.dtype)
        X, offset, gaps = raw.used(X), raw.used(offset), raw.used(gaps)
        y, weights, position = raw.used(raw.y), raw.used(raw.weights), raw.used(raw.position)
        y = targets.encode(y, self.family, self.classes, position)
        if offset is not None:
            inputs.complain(
                "offset", offset, ~np.isfinite(offset), "Offsets must be finite.", position
            )
        if self.dtype != np.float64:
            X, y, offset = _single("X", X), _single("y", y), _single("offset", offset)
        return Batch(X, y, weights.astype(self.dtype, copy=False), offset, position, gaps)


def _can_copy(X: jax.Array) -> bool:
    return has_room(2 * X.nbytes / len(X.devices()))


def _single(name: str, values: T) -> T:
    """In float32. A device array is only checked here, and is cast as its blocks are read."""
    if values is None or not values.shape[0] or values.dtype == np.float32:
        return values
    sample = np.asarray(densified(values[:: max(values.shape[0] // 64, 1)]), float)
    lost = abs(sample - sample.astype(np.float32)).max(0) > 1e-3 * sample.std(0)
    for column in np.flatnonzero(lost & (sample.max(0) > sample.min(0))):
        raise ValueError(
            f"float32 cannot hold column {column} of {name}: its spread is lost beside its size. "
            "Subtract its mean, or leave dtype at float64."
        )
    return values if isinstance(values, jax.Array) else cast(T, values.astype(np.float32))


def _look_for_totals(survey: Survey, raw: _Raw) -> None:
    """The survey sees a frame's columns itself. An array's are read only if y adds up."""
    if raw.y.ndim > 1 or raw.y.dtype.kind not in "iuf":
        return
    y = raw.used(raw.y).astype(float)
    survey.suspects.add_numbers(TARGET, y)
    if isinstance(raw.X, np.ndarray) and len(y) and has_total(y):
        for j, column in enumerate(raw.used(raw.X[:, :_COLUMNS_SUMMED]).T):
            survey.suspects.add_numbers(f"x{j}", column)


def _learned(
    raws: Iterable[_Raw], family: str | BaseFamily, dtype: np.dtype, mesh: Mesh | None, adapt: Adapt
) -> Encoding:
    """Read `raws` for their labels and categories."""
    survey, labels, first = Survey(), np.array([]), None

    def read() -> None:
        nonlocal labels, first
        for raw in raws:
            first = first or raw
            if is_frame(raw.X):
                survey.add(raw.X, raw.weights)
            _look_for_totals(survey, raw)
            if targets.has_classes(family):
                labels = targets.distinct([labels, raw.used(raw.y)])

    cluster.together(mesh, read)
    assert first is not None
    surveys, found, sizes = zip(
        *cluster.gather(mesh, (survey, labels, first.weights.sum())), strict=True
    )
    if not sum(sizes):
        cause = "All weights are zero" if len(first.weights) else "X has 0 sample(s)"
        raise ValueError(f"{cause}, so there is nothing to fit. Pass rows with positive weight.")
    survey = Survey.merged(surveys)
    schema = adapt(survey.schema()) if is_frame(first.X) else None
    survey.refuse_suspects(schema)
    classes, columns = None, first.y.shape[1:]
    if targets.has_classes(family):
        family, classes = targets.choose_classes(family, targets.distinct(list(found)), columns)
    family = as_family(family)
    check_offset_counts(family, first.offset)
    check_y_columns(family, first.y.shape)
    columns = (family.n_outputs,) if family.n_outputs > 1 else () if family.y_columns else columns
    n = first.X.shape[1] if schema is None else len(schema.names)
    return Encoding(family, classes, schema, n, columns, first.offset is not None, dtype)


class _Passes:
    """Reads a Stream, and checks that each pass matches the first."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.expected = stream, None
        self.opened: Iterator[_Raw] | None = None
        self.weight_sums: WeightSums | None = None

    def raws(self) -> Iterator[_Raw]:
        if self.opened is not None:
            opened, self.opened = self.opened, None
            yield from opened
            return
        start, empty = 0, True
        for item in self.stream.batches():
            if not isinstance(item, tuple | list) or not 2 <= len(item) <= 4:
                raise ValueError("A Stream must yield (X, y), with weights and offset if needed.")
            raw = _Raw.of(start, *item)
            start += len(raw.y)
            if raw.weights.any():
                empty = False
                yield raw
        if empty:
            raise ValueError(
                "The stream came back empty, or with all weights zero. `batches` must start "
                "afresh on each call: an iterator that was made outside it is used up by one pass."
            )

    def peek(self) -> _Raw:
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
        raws = (_Raw.of(0, X, y, weights, offset) for _ in range(1))
        first, second = itertools.tee(raws)
        encoding = _learned(first, family, dtype, mesh, adapt)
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
    encoding = _learned(surveyed, family, dtype, None, adapt)
    return Source(lambda: passes.batches(encoding), last_pass=lambda: passes.weight_sums), encoding
