"""One call's checked data and options, ready to be fitted at any lams and with any row weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from jaxreg.design.moments import Moments
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Standardization
from jaxreg.inference.separation import separating_columns
from jaxreg.linalg.programs import on_cpu
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BoundPenalty, Penalty, as_penalty
from jaxreg.objective.status import Tolerances
from jaxreg.paths.optimum import optimum
from jaxreg.paths.plan import Outline, Plan, make_plan
from jaxreg.paths.problem import Fits
from jaxreg.paths.regression import Regression
from jaxreg.paths.wide import ExplicitRows
from jaxreg.tables.schema import Schema
from jaxreg.workflows.data import by_name, cluster, inputs, placement, sources
from jaxreg.workflows.data.inputs import Features, PerRow, Targets, is_sparse
from jaxreg.workflows.data.sources import Encoding, Source
from jaxreg.workflows.progress import Bar, progress
from jaxreg.workflows.results import outcomes
from jaxreg.workflows.selection.grid import POINTS


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that the three fit calls share."""

    family: str | BaseFamily
    penalty: str | Penalty
    weights: PerRow
    offset: PerRow
    intercept: bool
    standardize: bool
    dtype: DTypeLike | None
    mesh: Mesh | None
    tol: float | None
    max_steps: int | None


@dataclass(kw_only=True)
class PreparedFit:
    source: Source
    encoding: Encoding
    penalty: BoundPenalty  # before standardizing
    options: Options
    mesh: Mesh | None
    plan: Plan
    certified: bool = True  # a fold is only scored, which needs fewer digits
    parent: "PreparedFit | None" = None  # the fit whose X this one shares

    @property
    def family(self) -> BaseFamily:
        return self.encoding.family

    @property
    def targets(self) -> int:
        return self.encoding.targets

    @property
    def eps(self) -> float:
        return float(np.finfo(self.encoding.dtype).eps)

    @cached_property
    def design(self) -> Design:
        if self.parent is None or self.source.resident is None:
            return placement.place(self.source, self.family, self.plan, self.mesh)
        return placement.reweighted(self.parent.design, self.source.resident.weights, self.mesh)

    def _explicit(self, scaling: Standardization) -> ExplicitRows:
        assert self.source.resident is not None
        return placement.explicit_rows(self.source.resident, self.family, scaling)

    @cached_property
    def moments(self) -> Moments:
        return self.checked(self.design.moments(self.plan.gram))

    def checked(self, moments: Moments) -> Moments:
        """The moments show bad values without a pass of their own."""
        n, batch, info = self.encoding.features, self.source.resident, np.finfo(self.encoding.dtype)
        variance = moments.second / moments.weight
        bad = ~(variance <= info.max) | ((variance < info.tiny / info.eps) & (moments.first != 0))
        if bad.any():
            if batch is not None:
                cluster.together(self.mesh, lambda: inputs.check_finite(batch.X, batch.position))
            at = int(bad.argmax())
            raise ValueError(
                f"{f'Column {at} of X' if at < n else 'y'} is too large or too small to square in "
                f"{info.dtype}. Rescale it."
            )
        if not (self.family.shift_invariant or self.family.name == "custom"):
            self._check_means(np.asarray(moments.mean[n:]))
        return moments

    def _check_means(self, mean: np.ndarray) -> None:
        """A mean of y at the edge of its range has no finite intercept."""
        classes = self.encoding.classes
        if classes is None and (mean <= 0).any() and self.options.intercept:
            raise ValueError(
                f"y is all zero, so the {self.family.name} family has no finite fit. "
                "It needs at least one count above 0."
            )
        if classes is not None and ((mean <= 0) | (mean >= 1)).any():
            absent = classes[mean.argmin() if self.family.n_outputs > 1 else int(mean.min() <= 0)]
            raise ValueError(
                f"The class {absent.item()!r} has no rows to train on. Each target and each "
                "training fold needs more than one class: "
                "use other folds, or merge or drop the class."
            )

    def reweighted(self, source: Source, moments: Moments | None = None) -> "PreparedFit":
        """The fit with other weights on the same rows. X is neither copied nor sent again."""
        old, new = self.source.resident, source.resident
        shared = old is not None and new is not None and new.X is old.X and not self.plan.streamed
        fit = replace(self, source=source, certified=False, parent=self if shared else None)
        if moments is not None:
            fit.moments = fit.checked(moments)
        return fit

    @cached_property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.moments.variance[: self.encoding.features])

    def tolerances(self, path: bool) -> Tolerances:
        return Tolerances.of(self.encoding.dtype, path, self.options.tol, self.options.max_steps)

    def base_levels(self, unpenalized: bool) -> np.ndarray:
        """The indicators that are held at 0: the first of each category that is wholly free.

        A category's indicators add up to the intercept's column, so with no penalty one is spare.
        """
        schema, bases = self.encoding.schema, []
        if schema is not None and not schema.numeric:
            free = self.penalty.unbounded() & (unpenalized | ~self.penalty.penalized())
            for column in schema.columns:
                present = schema.features[column.name]
                present = present[self.sd[present] > 0]
                if column.levels and not column.reference and len(present) and free[present].all():
                    bases.append(present[0])
        return np.array(bases[not self.options.intercept :], int)

    def regression(self, path: bool = False, unpenalized: bool = False) -> Regression:
        penalty = self.penalty
        if self.options.standardize:
            penalty = penalty.reweighted(np.where(self.sd > 0, self.sd, 1))
        return Regression(
            design=lambda: self.design,
            explicit=self._explicit,
            moments=self.moments,
            family=self.family,
            penalty=penalty,
            intercept=bool(self.options.intercept),
            held=self.base_levels(unpenalized),
            eps=self.eps,
            tolerances=self.tolerances(path),
            certified=self.certified,
            plan=self.plan,
        )

    def check_room(self, lams: int) -> None:
        shape = lams, self.targets * self.family.n_outputs, self.encoding.features
        inputs.check_room(shape, 8, 4, way_out="Use fewer lams, targets or classes.")

    def solve(self, lams: np.ndarray, path: bool = False, where: str = "") -> Fits:
        """Checked fits for lams of shape (count, 1 or targets)."""
        self.check_room(len(lams))
        regression = self.regression(path or len(lams) > 1)
        if lams.all() or np.array_equal(regression.held, self.base_levels(unpenalized=True)):
            fits = optimum(regression, lams)
        else:
            regression = self.regression(unpenalized=True)
            free = optimum(regression, 0 * lams[:1])
            fits = optimum(self.regression(path=True), np.where(lams > 0, lams, lams.max() or 1))
            for whole, part in zip(fits, free, strict=True):
                np.copyto(whole.T, part.T, where=(lams == 0).T)
        separating = separating_columns(regression, fits, lams)
        names = [self.encoding.names[j] for j in separating]
        outcomes.report(fits, lams, self.encoding.dtype, where, separating=names)
        return fits


def _without_base_levels(options: Options, schema: Schema) -> Schema:
    """With no penalty a category's first level is spare, unless bounds tell it from the others."""
    n = len(schema.names)
    penalty, bounded = (
        by_name.for_features(as_penalty(options.penalty), schema, n),
        np.zeros(n, bool),
    )
    for bound in (vars(penalty).get(name) for name in ("lower", "upper")):
        if bound is not None and np.shape(bound) in ((), (n,)):
            bounded |= np.isfinite(bound)
    spare = [c for c in schema.columns if c.levels and not bounded[schema.features[c.name]].any()]
    names = {column.name for column in spare[not options.intercept :]}
    return Schema([replace(column, reference=column.name in names) for column in schema.columns])


def _bound(penalty: Penalty, encoding: Encoding) -> BoundPenalty:
    penalty = by_name.for_features(penalty, encoding.schema, encoding.features)
    bound = penalty.bind(encoding.features, np.float64, np)
    if not bound.valid():
        raise ValueError(
            f"The penalty {penalty} is invalid. Each factor must be finite and 0 or more, l1_ratio "
            "must be from 0 to 1, and each lower bound must be at most its upper bound."
        )
    return bound.simplified()


def _plan(
    X: Features,
    source: Source,
    encoding: Encoding,
    penalty: BoundPenalty,
    fits: int,
    mesh: Mesh | None,
) -> Plan:
    batch = source.resident
    stored = batch.X.size if batch is not None and is_sparse(batch.X) else None
    if stored is not None and cluster.spans_processes(mesh):
        raise ValueError("A sparse matrix is read by one process. Across machines, pass arrays.")
    outline = Outline(
        rows=None if batch is None else cluster.total(mesh, len(batch.y)),
        columns=encoding.features,
        stored=stored,
        classes=encoding.family.n_outputs,
        fits=fits * encoding.targets,
        quadratic=encoding.family.quadratic,
        smooth=penalty.smooth,
        lasso=penalty.selects and not (penalty.bounded or penalty.curvature(1.0).any()),
        given_on_device=isinstance(X, jax.Array),
        promoted=getattr(X, "dtype", None) == np.float32 and encoding.dtype == np.float64,
        mesh=mesh is not None,
    )
    # Asking for the platform starts JAX's backend, which small work should not wait for.
    return make_plan(replace(outline, accelerator=not on_cpu()) if outline.heavy else outline)


def _checked_lams(lams: ArrayLike | None, many: bool, options: Options) -> np.ndarray | None:
    dtype, tol, max_steps = np.dtype(options.dtype), options.tol, options.max_steps
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32; got {dtype}.")
    if not (tol is None or tol > 0) or not (max_steps is None or max_steps >= 1):
        raise ValueError(f"tol must be above 0 and max_steps 1 or more; got {tol}, {max_steps}.")
    if many:
        return None if lams is None else inputs.as_lams("lams", lams, 1)
    return inputs.as_lams("lam", lams, 0)[None]


@cache
def _reuse_freed_memory() -> None:
    """Have glibc keep freed arrays for reuse, as it does once it has seen a large one freed.

    Until then it returns each to the system, and page faults take a quarter of a first call.
    """
    np.empty(30 * 2**20, np.uint8)  # never touched; glibc heeds sizes up to 32 MB


@contextmanager
def prepared(
    X: Features, y: Targets, lams: ArrayLike | None, options: Options, *, many: bool
) -> Iterator[tuple[PreparedFit, np.ndarray | None, Bar]]:
    """The fit, its checked lams as a 1-D array (or None if `many`), and its progress bar."""
    inputs.refuse_tracers(
        X, y, lams, options.weights, options.offset, options.family, options.penalty
    )
    _reuse_freed_memory()
    mesh, dtype = placement.as_mesh(options.mesh, X), np.dtype(options.dtype)
    # Under a caller's jit, work on concrete device arrays would otherwise be traced.
    with (
        jax.enable_x64(True),
        jax.core.eval_context(),
        np.errstate(all="ignore"),
        progress() as bar,
    ):
        X = placement.readable(X, mesh)
        grid = cluster.together(mesh, lambda: _checked_lams(lams, many, options))
        unpenalized = grid is not None and not grid.any()
        adapt = partial(_without_base_levels, options) if unpenalized else lambda schema: schema
        source, encoding = sources.read(
            X, y, options.weights, options.offset, options.family, dtype, mesh, adapt
        )
        penalty = cluster.together(mesh, lambda: _bound(as_penalty(options.penalty), encoding))
        cluster.agree(mesh, "columns, lams, offset or options", lambda: (
            encoding.features, encoding.columns, encoding.offset, encoding.family.name, dtype,
            [np.asarray(a).tolist() for a in (grid, *penalty)],
            options.intercept, options.standardize, options.tol, options.max_steps,
        ))  # fmt: skip
        in_force = penalty.least_norm() if unpenalized and not penalty.bounded else penalty
        count = POINTS if grid is None else len(grid)
        plan = _plan(X, source, encoding, in_force, count, mesh)
        source = placement.sent(source) if plan.place == "device" else source
        fit = PreparedFit(
            source=source, encoding=encoding, penalty=penalty, options=options, mesh=mesh, plan=plan
        )
        if encoding.targets == 1:  # many targets may yet be fitted a few at a time
            fit.check_room(count)
        yield fit, grid, bar
