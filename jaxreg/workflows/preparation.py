"""From a fit call's arguments to its `PreparedFit`: the checks, and the plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg.linalg.programs import has_fast_float64, on_cpu
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.penalties import Banded, BasePenalty, PenaltyTerm, as_penalty
from jaxreg.objective.penalties.banded import lam_layout
from jaxreg.objective.penalties.elastic import least_norm, unbounded
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.paths.plan import Plan, ProblemShape, make_plan
from jaxreg.tables.schema import Schema
from jaxreg.wording import either
from jaxreg.workflows import per_row, robust_scale
from jaxreg.workflows.data import (
    by_formula,
    by_name,
    cluster,
    devices,
    empty_levels,
    inputs,
    placement,
    sources,
    strata,
    survival,
)
from jaxreg.workflows.data.by_name import TableColumns
from jaxreg.workflows.data.encoding import Adapt, Encoding
from jaxreg.workflows.data.inputs import Features, Targets, is_sparse
from jaxreg.workflows.data.roles import Roles
from jaxreg.workflows.data.sources import Source, Stream
from jaxreg.workflows.data.weighting import check_kind
from jaxreg.workflows.prepared import Options, PreparedFit
from jaxreg.workflows.progress import Bar, progress
from jaxreg.workflows.selection.grid import POINTS


def _without_base_levels(options: Options, schema: Schema) -> Schema:
    """With no penalty a category's first level is spare, unless bounds tell it from the others."""
    n = len(schema.names)
    penalty = as_penalty(options.penalty).for_columns(TableColumns(schema, n))
    bounded = np.zeros(n, bool)
    for bound in (vars(penalty).get(name) for name in ("lower", "upper")):
        if bound is not None and np.shape(bound) in ((), (n,)):
            bounded |= np.isfinite(bound)
    spare = [c for c in schema.columns if c.levels and not bounded[schema.features[c.name]].any()]
    names = {column.name for column in spare[not options.intercept :]}
    return Schema([replace(column, reference=column.name in names) for column in schema.columns])


def _simplified(penalty: PenaltyTerm) -> PenaltyTerm:
    """An elastic net without the parts that do nothing, so that a simpler route can serve it."""
    if not penalty.traits.elastic:
        return penalty
    l1, bounds = penalty.l1 if penalty.kink.any() else None, penalty.bounds
    return replace(penalty, l1=l1, bounds=None if unbounded(penalty).all() else bounds)


def _monotone(penalty: BasePenalty, nonnegative: np.ndarray, family: BaseFamily) -> BasePenalty:
    """With the bounds that a formula's monotone curves need, beside any of its own."""
    if "lower" not in vars(penalty) or family.n_outputs > 1:
        raise ValueError(
            "increasing() and decreasing() need bounds, which the l2, l1 and elasticnet penalties "
            "have, and a family other than multinomial. Use those, or write bs() for a free curve."
        )
    bounds = penalty.bind(len(nonnegative), np.float64, np).bounds
    lower = np.maximum(np.where(nonnegative, 0, -np.inf), -np.inf if bounds is None else bounds[0])
    return copy(penalty).set_params(lower=lower)


def _bound(penalty: str | BasePenalty, encoding: Encoding) -> tuple[PenaltyTerm, np.ndarray]:
    """The penalty on the features, and which of them an infinite factor holds at 0."""
    n = encoding.features
    given = as_penalty(penalty).for_columns(TableColumns(encoding.schema, n))
    if encoding.schema is not None and encoding.schema.nonnegative.any():
        given = _monotone(given, encoding.schema.nonnegative, encoding.family)
    finite, excluded = given.without_infinite_factors(n)
    bound = finite.bind(n, np.float64, np)
    if not bound.valid() or bound.clip(np.zeros(n))[excluded].any():
        raise ValueError(
            f"The penalty {given} is invalid. Each factor must be 0 or more, l1_ratio must be from "
            "0 to 1, and each lower bound must be at most its upper bound. An infinite factor "
            "holds a coefficient at 0, which its bounds must allow."
        )
    return _simplified(bound), excluded


def _standardize(asked: bool | None, encoding: Encoding, penalty: str | BasePenalty) -> bool | None:
    """By default a table's numbers are scaled, unless the penalty is written in their units."""
    if asked is not None:
        return bool(asked)
    return False if encoding.schema is None or as_penalty(penalty).has_units else None


def _planned(
    source: Source, encoding: Encoding, penalty: PenaltyTerm, fits: int, options: Options
) -> tuple[Source, Plan]:
    """The plan, and the rows where it wants them."""
    named, mesh = isinstance(options.device, jax.Device), options.mesh
    in_blocks = named and not placement.can_be_sent(source)
    source = placement.sent(source) if named and not in_blocks else source
    X = None if source.resident is None else source.resident.X
    stored = X.size if is_sparse(X) else None
    if stored is not None and cluster.spans_processes(mesh):
        raise ValueError("A sparse matrix is read by one process. Across machines, pass arrays.")
    shape = ProblemShape(
        rows=None if X is None else cluster.total(mesh, X.shape[0]),
        columns=encoding.features,
        stored=stored,
        classes=encoding.family.n_outputs,
        fits=fits * encoding.targets,
        quadratic=encoding.family.quadratic,
        coupled=encoding.family.couples_rows,
        given_on_device=named or isinstance(X, jax.Array),
        in_blocks=in_blocks,
        promoted=X is not None and X.dtype == np.float32 and encoding.dtype == np.float64,
        mesh=mesh is not None,
    ).under(penalty)
    # Asking for the platform starts JAX's backend, which small work should not wait for.
    if options.device is None and shape.heavy and not on_cpu():
        shape = replace(shape, accelerator=has_fast_float64() and placement.can_be_sent(source))
    plan = make_plan(shape)
    return placement.sent(source) if plan.place == "device" and not in_blocks else source, plan


def with_penalty(
    fit: PreparedFit, penalty: str | BasePenalty, standardize: bool | None
) -> PreparedFit:
    """`standardize` is as the caller gave it."""
    bound, excluded = cluster.together(fit.mesh, lambda: _bound(penalty, fit.encoding))
    standardize = _standardize(standardize, fit.encoding, penalty)
    options = replace(fit.options, penalty=penalty, standardize=standardize)
    plan = make_plan(fit.plan.shape.under(bound))
    return replace(fit, penalty=bound, excluded=excluded, plan=plan, options=options)


def _on_host(X: Features, options: Options, family: BaseFamily) -> tuple[Features, Options]:
    """For a loss that needs all the rows at once. A shift in eta is free, as with an intercept."""
    if isinstance(X, Stream) or options.mesh is not None:
        raise ValueError(
            f"The {family.name} family needs all the rows in one place, so "
            + either(
                "it takes no Stream or mesh. Pass an array, a frame or a sparse matrix.",
                "leave out --stream.",
            )
        )
    X = np.asarray(X) if isinstance(X, jax.Array | np.memmap) else X
    return X, replace(options, intercept=True)


def _read_formula(
    X: Features, y: Targets, options: Options
) -> tuple[by_formula.Resolved | None, Options]:
    if options.formula is None:
        return None, options
    if cluster.spans_processes(placement.as_mesh(options.mesh, X)):
        raise ValueError("A formula learns from the rows of one process. Across machines, omit it.")
    weights, *others = per_row.arguments(options).values()
    given = by_formula.resolved(options.formula, X, y, weights, others, options.intercept)
    return given, replace(options, intercept=given.formula.has_intercept)


def _checked_lams(lams: ArrayLike | None, many: bool, options: Options) -> np.ndarray | None:
    dtype, tol, max_steps = np.dtype(options.dtype), options.tol, options.max_steps
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32; got {dtype}.")
    if not (tol is None or tol > 0) or not (max_steps is None or max_steps >= 1):
        raise ValueError(f"tol must be above 0 and max_steps 1 or more; got {tol}, {max_steps}.")
    check_kind(options.weight_kind)
    if many:
        return None if lams is None else inputs.as_lams("lams", lams, 1)
    labels = list(getattr(lams, "keys", list)())
    if labels != list(range(len(labels))):
        raise ValueError(
            "lam is read by position, so its labels would be ignored. Pass a plain array, in the "
            "order of y's columns, or of the groups that summary() lists."
        )
    return inputs.as_lams("lam", lams)[None]


def _bands(penalty: str | BasePenalty, encoding: Encoding) -> Grouping | None:
    if not isinstance(given := as_penalty(penalty), Banded):
        return None
    if not encoding.features:
        raise ValueError("The banded penalty needs some columns in X. Use 'l2'.")
    return Grouping.of_columns(given.groups, TableColumns(encoding.schema, encoding.features))


def _at_given_lam(fit: PreparedFit, lam: np.ndarray) -> tuple[PreparedFit, np.ndarray]:
    """The fit, and lams of shape (1,) or (1, targets). Those of groups go into the fit."""
    separate = fit.family.n_outputs == 1 and not fit.penalty.traits.joint
    groups = None if fit.bands is None else len(fit.bands.names)
    layout = lam_layout("lam", lam.shape, fit.encoding.columns if separate else (), groups)
    if groups is None:
        return fit, lam[None]
    fit = fit.at_bands(np.broadcast_to(lam.reshape(layout).T, (layout[1], groups)).copy())
    return fit, fit.band_scale


@contextmanager
def prepared(
    X: Features, y: Targets, lams: ArrayLike | None, options: Options, *, many: bool
) -> Iterator[tuple[PreparedFit, np.ndarray | None, Bar]]:
    """The fit, its checked lams along a first axis (or None if `many`), and its progress bar."""
    inputs.refuse_tracers(
        X,
        y,
        lams,
        options.weights,
        options.offset,
        options.exposure,
        options.family,
        options.penalty,
    )
    check_aligned(X=X, y=y, **per_row.arguments(options))
    given, options = _read_formula(X, y, per_row.with_own_columns_named(X, options))
    y_names = by_name.names_of(X, y) if given is None else given.target_names
    roles = Roles.of(
        X, y, options.weight_kind, weights=options.weights, offset=options.offset,
        exposure=options.exposure, strata=options.strata, entry=options.entry,
    )  # fmt: skip
    X, y, options = per_row.by_value(X, y, options)
    family, dtype = as_family(options.family, classes=2), np.dtype(options.dtype)
    strata.check_family(family, options.strata, options.entry)
    options = replace(options, device=devices.checked(options.device, options.mesh, family, dtype))
    if family.couples_rows:
        survival.check_event_name(y_names)
        X, options = _on_host(X, options, family)
    X = devices.fetched_if_misplaced(X, options.device, options.mesh, dtype)
    options = replace(options, mesh=(mesh := placement.as_mesh(options.mesh, X)))
    # Under a caller's jit, work on concrete device arrays would otherwise be traced.
    with (
        jax.enable_x64(True),
        jax.core.eval_context(),
        jax.default_matmul_precision("highest"),  # in the user's own loss or penalty too
        devices.as_default(options.device, X, mesh),
        np.errstate(all="ignore"),
        progress() as bar,
    ):
        X = placement.readable(X, mesh)
        grid = cluster.together(mesh, lambda: _checked_lams(lams, many, options))
        unpenalized = grid is not None and not grid.any()
        adapt: Adapt = partial(_without_base_levels, options) if unpenalized else lambda same: same
        if given is not None:
            X, y, adapt = given.X, given.y, partial(given.schema, all_levels=not unpenalized)
        offset = cluster.together(mesh, lambda: per_row.whole_offset(X, options, family))
        source, encoding = sources.read(
            X, y, options.weights, offset, options.family, dtype, mesh, adapt
        )
        encoding = empty_levels.marked(encoding, source, X, mesh)
        if family.couples_rows:
            source, names = per_row.with_periods(source, sources.count_rows(X) or 0, options)
            roles = replace(roles, stratum_names=names)
        if isinstance(X, Stream):  # it yields its own
            roles = replace(roles, weights=True, offset=encoding.offset)
        penalty, excluded = cluster.together(mesh, lambda: _bound(options.penalty, encoding))
        standardize = _standardize(options.standardize, encoding, options.penalty)
        options = replace(options, standardize=standardize)
        cluster.agree(mesh, "columns, lams, offset or options", lambda: (
            encoding.features, encoding.columns, encoding.offset, encoding.family.name, dtype,
            [np.asarray(a).tolist() for a in (grid, *jax.tree.leaves(penalty))],
            options.intercept, options.standardize, options.tol, options.max_steps,
        ))  # fmt: skip
        in_force = least_norm(penalty) if unpenalized and not penalty.traits.bounded else penalty
        count = POINTS if grid is None else len(grid)
        source, plan = _planned(source, encoding, in_force, count, options)
        fit = PreparedFit(
            source=source, encoding=encoding, penalty=penalty, options=options, mesh=mesh,
            plan=plan, given=(X, y), roles=roles, excluded=excluded,
            bands=_bands(options.penalty, encoding),
        )  # fmt: skip
        if encoding.targets == 1:  # many targets may yet be fitted a few at a time
            fit.check_room(count)
        if options.strata is not None or options.entry is not None:
            fit = per_row.without_columns_never_compared(fit)
        fit = robust_scale.settled(fit)
        yield (fit, grid, bar) if many or grid is None else (*_at_given_lam(fit, grid[0]), bar)
