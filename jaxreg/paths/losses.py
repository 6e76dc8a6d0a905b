"""The mean loss as a function of some of the coefficients, with the others held at 0.

An entry is a coefficient's place among all of them, class by class. Here theta has one row for
each lane, and one column for each entry in use.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from scipy.linalg import block_diag

from jaxreg.design.protocol import BlockFunction, Design
from jaxreg.linalg.cg import row_dots
from jaxreg.linalg.products import matmul
from jaxreg.paths import block_sums
from jaxreg.paths.block_sums import Response

# A working set with more than this share of the columns is not worth a copy of its own.
_MOST_TAKEN = 0.8
# Lanes with their own Hessians are evaluated so many at a time, which keeps them in the cache.
_LANES_AT_ONCE = 96
EVERY_LANE = -1

Damping: TypeAlias = np.ndarray | float  # for each lane, or for all


class Request(NamedTuple):
    theta: np.ndarray
    anchor: int | None = None  # the row whose Hessian is wanted too, or EVERY_LANE
    damping: Damping = 0.0
    place: np.ndarray | None = None  # each row's place in its batch


class Evaluation(NamedTuple):
    loss: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray | None


class Loss(Protocol):
    def restricted(self, entries: np.ndarray) -> "Loss":
        """On some of the entries, given in rising order."""

    def evaluate(self, requests: Sequence[Request]) -> list[Evaluation]:
        """All the requests from one pass over the data."""

    def whitened_hessian(self, theta: np.ndarray, damping: float, basis: np.ndarray) -> np.ndarray:
        """basis' H basis at one point, as accurately as the data allow."""

    def linearized(
        self, theta: np.ndarray, damping: Damping
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The diagonal of each lane's Hessian, and the product with it."""


@dataclass(frozen=True)
class RowLoss:
    """A `Loss` that reads the rows of a standardized design."""

    design: Design
    response: Response
    width: int  # the design's columns, and one for the intercept
    entries: np.ndarray

    @classmethod
    def of(cls, design: Design, response: Response, n: int) -> "RowLoss":
        return cls(design, response, n + 1, np.arange(response.family.n_outputs * (n + 1)))

    def restricted(self, entries: np.ndarray) -> "RowLoss":
        entries = self.entries[entries]
        classes, columns = np.divmod(entries, self.width)
        kept = np.union1d(0, columns)
        width = self.design.bucket(len(kept))
        if width > _MOST_TAKEN * self.width:
            return replace(self, entries=entries)
        design = self.design.take(np.resize(kept[1:] - 1, width - 1))
        return RowLoss(design, self.response, width, classes * width + kept.searchsorted(columns))

    def evaluate(self, requests: Sequence[Request]) -> list[Evaluation]:
        if requests[0].anchor == EVERY_LANE:
            return [self.with_own_hessians(request.theta, request.damping) for request in requests]
        jobs = []
        for theta, anchor, damping, _ in requests:
            jobs.append(self._job(block_sums.loss_and_gradient, theta))
            if anchor is not None:
                jobs.append(self._hessian_job(theta[anchor], self._lent(damping, [anchor])))
        sums, evaluations = iter(self.design.sums(jobs)), []
        for theta, anchor, *_ in requests:
            loss, gradient = next(sums)
            hessian = None if anchor is None else self._among_entries(next(sums)[0])
            evaluations.append(
                Evaluation(loss[: len(theta)], self._gathered(gradient, len(theta)), hessian)
            )
        return evaluations

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        """At one point, with no loss or gradient."""
        return self._among_entries(self.design.sums([self._hessian_job(theta, 0.0)])[0][0])

    def _hessian_job(self, theta: np.ndarray, damping: Damping) -> BlockFunction:
        pairs = np.divmod(self._padded(self.entries), self.width)
        return self._job(block_sums.hessian, theta[None], damping, *pairs)

    def with_own_hessians(
        self, theta: np.ndarray, damping: Damping, fits: np.ndarray | None = None
    ) -> Evaluation:
        parts = np.array_split(np.arange(len(theta)), -(-len(theta) // _LANES_AT_ONCE))
        jobs = []
        for part in parts:
            response = self.response._replace(
                fits=None if fits is None else self._padded(fits[part])
            )
            args = response, self._scattered(theta[part]), self._lent(damping, part)
            jobs.append(BlockFunction(block_sums.with_own_hessians, args, outputs=1))
        found = [
            (loss[: len(part)], self._gathered(gradient, len(part)), hessians[: len(part)])
            for part, (loss, gradient, hessians) in zip(parts, self.design.sums(jobs), strict=True)
        ]
        loss, gradient, hessians = (
            found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        )
        if hessians.shape[1] > len(self.entries):
            hessians = hessians.take(self.entries, 1).take(self.entries, 2)
        return Evaluation(loss=loss, gradient=gradient, hessian=hessians)

    def whitened_hessian(self, theta: np.ndarray, damping: float, basis: np.ndarray) -> np.ndarray:
        rows, size = self._scattered(basis.T), basis.shape[1]
        job = self._job(block_sums.whitened_hessian, theta[None], damping, rows)
        return self.design.sums([job._replace(outputs=job.outputs * size)])[0][0][:size, :size]

    def linearized(
        self, theta: np.ndarray, damping: Damping
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        lent = self._lent(damping, slice(None))
        [(diagonal,)] = self.design.sums([self._job(block_sums.hessian_diagonal, theta, lent)])
        prepare = self._job(block_sums.row_hessians, theta, lent)
        product = self.design.operator(prepare, block_sums.hessian_product)
        return (
            self._gathered(diagonal, len(theta)),
            lambda v: self._gathered(product(self._scattered(v))[0], len(v)),
        )

    def _job(self, function: Callable, theta: np.ndarray, *args: object) -> BlockFunction:
        whole = self._scattered(theta)
        return BlockFunction(function, (self.response, whole, *args), whole[..., 0].size)

    def _lent(self, damping: Damping, rows: np.ndarray | list[int] | slice) -> Damping:
        """Some lanes' damping, shaped to multiply eta. A plain 0 costs nothing."""
        if not isinstance(damping, np.ndarray):
            return damping
        return self._padded(damping[rows])[:, None, None] if damping[rows].any() else 0.0

    def _padded(self, a: np.ndarray) -> np.ndarray:
        """With the last row repeated up to the design's bucket."""
        return a.take(np.arange(self.design.bucket(len(a))), axis=0, mode="clip")

    def _scattered(self, theta: np.ndarray) -> np.ndarray:
        lanes, classes = self.design.bucket(len(theta)), self.response.family.n_outputs
        if theta.shape == (lanes, classes * self.width):
            return theta.reshape(lanes, classes, self.width)
        whole = np.zeros((lanes, classes * self.width))
        whole[: len(theta), self.entries] = theta
        return whole.reshape(lanes, classes, self.width)

    def _gathered(self, whole: np.ndarray, lanes: int) -> np.ndarray:
        whole = whole.reshape(-1, self.response.family.n_outputs * self.width)[:lanes]
        return whole if whole.shape[1] == len(self.entries) else whole.take(self.entries, axis=1)

    def _among_entries(self, hessian: np.ndarray) -> np.ndarray:
        size = len(self.entries)
        if self.response.family.n_outputs > 1 or size == self.width:
            return hessian[:size, :size]
        return hessian.take(self.entries, 0).take(self.entries, 1)


@dataclass(frozen=True)
class GramLoss:
    """A `Loss` for least squares, from Z'Z, Z'y and y'y."""

    zz: np.ndarray
    zy: np.ndarray
    yy: float
    rows: Callable[[], Loss]  # the same loss from the rows, which is made only if it is needed

    def restricted(self, entries: np.ndarray) -> "GramLoss":
        return GramLoss(
            zz=self.zz.take(entries, 0).take(entries, 1),
            zy=self.zy[entries],
            yy=self.yy,
            rows=lambda: self.rows().restricted(entries),
        )

    def evaluate(self, requests: Sequence[Request]) -> list[Evaluation]:
        evaluations = []
        for theta, anchor, *_ in requests:
            gradient = matmul(theta, self.zz) - self.zy
            loss = np.maximum(self.yy + row_dots(theta, gradient - self.zy), 0) / 2
            hessian = np.tile(self.zz, (len(theta), 1, 1)) if anchor == EVERY_LANE else self.zz
            evaluations.append(Evaluation(loss, gradient, None if anchor is None else hessian))
        return evaluations

    def whitened_hessian(self, theta: np.ndarray, damping: float, basis: np.ndarray) -> np.ndarray:
        """Z'Z has lost the digits that tell a small eigenvalue from 0."""
        return self.rows().whitened_hessian(theta, damping, basis)

    def linearized(
        self, theta: np.ndarray, damping: Damping
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        return np.broadcast_to(self.zz.diagonal(), theta.shape), lambda v: matmul(v, self.zz)


@dataclass(frozen=True)
class JoinedLoss:
    """A `Loss` that is the sum of some others, whose coefficients follow one another."""

    parts: list[Loss]
    ends: np.ndarray  # of each one's coefficients

    def _split(self, a: np.ndarray) -> list[tuple[Loss, np.ndarray]]:
        pieces = map(np.ascontiguousarray, np.split(a, self.ends[:-1], axis=-1))
        return list(zip(self.parts, pieces, strict=True))

    def restricted(self, entries: np.ndarray) -> "JoinedLoss":
        ends, starts = entries.searchsorted(self.ends), np.append(0, self.ends[:-1])
        own = zip(self.parts, np.split(entries, ends[:-1]), starts, strict=True)
        return JoinedLoss([part.restricted(kept - start) for part, kept, start in own], ends)

    def evaluate(self, requests: Sequence[Request]) -> list[Evaluation]:
        return [self._evaluate(request) for request in requests]

    def _evaluate(self, request: Request) -> Evaluation:
        found = [
            part.evaluate([request._replace(theta=at)])[0]
            for part, at in self._split(request.theta)
        ]
        losses, gradients, hessians = zip(*found, strict=True)
        hessian = None if request.anchor is None else block_diag(*hessians)
        return Evaluation(loss=np.sum(losses, 0), gradient=np.hstack(gradients), hessian=hessian)

    def whitened_hessian(self, theta: np.ndarray, damping: float, basis: np.ndarray) -> np.ndarray:
        pairs = zip(self._split(theta), np.split(basis, self.ends[:-1]), strict=True)
        return np.sum([part.whitened_hessian(at, damping, own) for (part, at), own in pairs], 0)

    def linearized(
        self, theta: np.ndarray, damping: Damping
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        found = [part.linearized(at, damping) for part, at in self._split(theta)]

        def times(v: np.ndarray) -> np.ndarray:
            return np.hstack(
                [own(at) for (_, own), (_, at) in zip(found, self._split(v), strict=True)]
            )

        return np.hstack([diagonal for diagonal, _ in found]), times
