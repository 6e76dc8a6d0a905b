"""One fitting problem on the host: its rows, its options, and the route to the solvers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.moments import Moments, device_moments, host_moments, merge
from jaxreg.objective.numerics import SQUARE_LIMIT, note_shape, on_cpu
from jaxreg.objective.penalties import Penalty, Terms, as_penalty
from jaxreg.solvers.control import listener
from jaxreg.solvers.results import Fits
from jaxreg.solvers.routes import Posed, optimum, wants_products
from jaxreg.solvers.task import Limits
from jaxreg.workflows import cluster, inputs, outcomes, placement, sources
from jaxreg.workflows.inputs import Batch, is_sparse
from jaxreg.workflows.progress import Bar, progress
from jaxreg.workflows.sources import Encoding, Source

# Sparse matrices with at most this many coefficients are read as dense blocks of rows.
_NARROW = 256


@dataclass
class Job:
    source: Source
    encoding: Encoding
    terms: Terms  # before standardizing
    intercept: bool
    standardize: bool
    mesh: Any
    tol: float | None
    max_steps: int | None
    unpenalized: bool  # some lam is 0

    @property
    def family(self) -> BaseFamily:
        return self.encoding.family

    @property
    def targets(self) -> int:
        return int(np.prod(self.encoding.columns)) // self.family.width

    @cached_property
    def _blocked(self) -> bool:
        """Whether the rows must stay on the host."""
        batch, size = self.source.resident, (self.encoding.features + 1) * self.family.width
        if batch is not None and not is_sparse(batch.X):
            return False
        if batch is not None and self.mesh is None:
            return size <= (SQUARE_LIMIT if self.unpenalized else _NARROW)
        if size > SQUARE_LIMIT or cluster.spans_processes(self.mesh):
            raise ValueError(
                f"Streams, and sparse matrices with mesh=, take up to {SQUARE_LIMIT:,} "
                f"coefficients in one process; this model has {size:,}. "
                "Pass a SciPy sparse matrix with no mesh."
            )
        return True

    @cached_property
    def products(self) -> bool:
        batch, n = self.source.resident, self.encoding.features
        if batch is None or is_sparse(batch.X):
            return self.family.quadratic and self._blocked
        m = cluster.total(self.mesh, len(batch.y))
        return wants_products(self.family, self.terms.smooth, m, n)

    @property
    def on_host(self) -> bool:
        return self._blocked or (self.products and on_cpu() and self.mesh is None)

    def batch_moments(self, batch: Batch) -> Moments:
        listener.get()(0)
        with np.errstate(all="ignore"):
            return host_moments(*batch[:4], self.family, self.products)

    @cached_property
    def data(self) -> Any:
        if self.on_host:
            shape = int(self.moments.count), self.encoding.features
            return placement.Blocks(self.source, shape, self.mesh)
        assert self.source.resident is not None
        return placement.place(self.source.resident, self.mesh, self.rows)

    @property
    def rows(self) -> int | None:
        """The padded row count of a dense matrix on one device."""
        batch = self.source.resident
        if batch is None or self.mesh is not None or is_sparse(batch.X):
            return None
        return placement.rounded_rows(*batch.X.shape)

    @cached_property
    def moments(self) -> Moments:
        if not self.on_host:
            return self.checked(
                jax.device_get(device_moments(self.data, self.family, self.products))
            )
        total: list[Moments] = []
        for batch in self.source.batches():
            if batch.weights.any():
                total = [merge([*total, self.batch_moments(batch)])]
        return self.checked(total[0])

    def checked(self, moments: Moments) -> Moments:
        """The moments show bad values without a pass of their own."""
        n, batch, info = self.encoding.features, self.source.resident, np.finfo(self.encoding.dtype)
        if not np.isfinite(moments.second).all() and batch is not None:
            cluster.together(self.mesh, lambda: inputs.check_finite(batch.X, batch.position))
        variance = moments.second / moments.weight
        bad = ~np.isfinite(variance) | ((variance < info.tiny / info.eps) & (moments.first != 0))
        if bad.any():
            at = int(bad.argmax())
            raise ValueError(
                f"{f'Column {at} of X' if at < n else 'y'} is too large or too small to square in "
                f"{info.dtype}. Rescale it."
            )
        if self.family.location or self.family.name == "custom":
            return moments
        mean, classes = moments.mean[n:], self.encoding.classes
        if classes is None and (mean <= 0).any() and self.intercept:
            raise ValueError(
                f"y is all zero, so the {self.family.name} family has no finite fit. "
                "It needs at least one count above 0."
            )
        if classes is not None and ((mean <= 0) | (mean >= 1)).any():
            absent = (
                classes[mean.argmin()] if self.family.width > 1 else classes[int(mean.min() <= 0)]
            )
            raise ValueError(
                f"The class {absent.item()!r} has no rows to train on. Each target and each "
                "training fold needs more than one class: "
                "use other folds, or merge or drop the class."
            )
        return moments

    def subset(self, source: Source, moments: Moments | None = None) -> "Job":
        """The job with other weights on the same rows. Nothing is compiled or sent again."""
        job, old, new = replace(self, source=source), self.source.resident, source.resident
        if moments is not None:
            job.moments = job.checked(moments)
        if old is not None and new is not None and new.X is old.X and not self.on_host:
            job.data = self.data._replace(weights=placement.put(new.weights, self.mesh, self.rows))
        return job

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.moments.variance[: self.encoding.features])

    def posed(self, path: bool = False) -> Posed:
        terms, limits = self.terms, Limits.of(self.encoding.dtype, path, self.tol, self.max_steps)
        if self.standardize:
            sd = np.where(self.sd > 0, self.sd, 1)
            terms = terms._replace(
                l2=terms.l2 * sd**2, l1=None if terms.l1 is None else terms.l1 * sd
            )
        return Posed(self.data, self.moments, self.family, terms, self.intercept, limits)

    def solve(self, lams: np.ndarray, tight: bool, context: str = "") -> Fits:
        """Checked fits for lams of shape (count, 1 or targets)."""
        posed = self.posed(len(lams) > 1)
        if tight:
            posed = posed._replace(limits=posed.limits._replace(aim=self.posed().limits.aim))
        inputs.check_room(
            (len(lams), self.targets, self.encoding.features),
            8,
            4,
            way_out="Use fewer lams or targets.",
        )
        fits = Fits(*map(np.asarray, optimum(posed, lams.astype(self.encoding.dtype))))
        outcomes.report(fits, lams, context)
        return fits


def _terms(penalty: Penalty, encoding: Encoding) -> Terms:
    if encoding.schema is not None:
        widen = encoding.schema.widen
        penalty = penalty.tree_unflatten(
            tuple(vars(penalty)), tuple(map(widen, vars(penalty).values()))
        )
    terms = penalty.terms(encoding.features, encoding.dtype, np)
    if not terms.valid():
        raise ValueError(
            f"The penalty {penalty} is invalid. Each factor must be finite and 0 or more, l1_ratio "
            "must be from 0 to 1, and each lower bound must be at most its upper bound."
        )
    if terms.lower is not None and np.isinf(terms.lower).all() and np.isinf(terms.upper).all():
        terms = Terms(terms.l2, terms.l1)
    return terms if terms.l1 is None or terms.l1.any() else terms._replace(l1=None)


@contextmanager
def opened(
    X: Any,
    y: Any,
    lams: Any,
    ndim: int,
    *,
    family: str | BaseFamily,
    penalty: str | Penalty,
    weights: Any,
    offset: Any,
    intercept: bool,
    standardize: bool,
    dtype: Any,
    mesh: Any,
    tol: float | None,
    max_steps: int | None,
) -> Iterator[tuple[Job, Any, Bar]]:
    """The job, its checked lams (None stays None if `ndim` is 1), and its progress bar."""
    inputs.refuse_tracers(X, y, lams, weights, offset, penalty)
    mesh, dtype = placement.as_mesh(mesh), np.dtype(np.float64 if dtype is None else dtype)

    def options() -> Any:
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float64 or float32; got {dtype}.")
        if not (tol is None or tol > 0) or not (max_steps is None or max_steps >= 1):
            raise ValueError(
                f"tol must be above 0 and max_steps 1 or more; got {tol}, {max_steps}."
            )
        return (
            None if lams is None and ndim else inputs.as_lams("lams" if ndim else "lam", lams, ndim)
        )

    with jax.enable_x64(True), progress() as bar:
        lams = cluster.together(mesh, options)
        zero = np.zeros(1, bool) if lams is None else lams == 0
        source, encoding = sources.read(
            X, y, weights, offset, family, dtype, mesh, bool(zero.all())
        )
        terms = cluster.together(mesh, lambda: _terms(as_penalty(penalty), encoding))
        cluster.agree(mesh, "columns, lams, offset or options", lambda: (
            encoding.features, encoding.columns, encoding.offset, encoding.family.name, dtype,
            [np.asarray(a).tolist() for a in (lams, *terms)],
            intercept, standardize, tol, max_steps,
        ))  # fmt: skip
        unpenalized = bool(zero.any()) or not (terms.l2.any() or terms.l1 is not None)
        settings = bool(intercept), bool(standardize), mesh, tol, max_steps, unpenalized
        job = Job(source, encoding, terms, *settings)
        rows = job.rows or (source.resident and source.resident.X.shape)
        note_shape((rows, encoding.features, encoding.columns))
        yield job, lams, bar
