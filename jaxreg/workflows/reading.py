"""The first step of each fit call: from its arguments to a `Dataset` and a `Spec`.

`read` is a context manager, because the rest of the call must run under the same settings of JAX
and NumPy, and beside the same progress bar.

On a mesh that spans machines, each process reads its own rows. Work that may fail on one process
alone goes through `cluster.together`, so that all fail at once and none is left waiting.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data import cluster, devices, empty_levels, exposure, inputs, placement, sources, strata
from jaxreg.data.dataset import Dataset, Given
from jaxreg.data.encoding import Adapt, Encoding
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.data.roles import Roles
from jaxreg.data.sources import Source, Stream
from jaxreg.notices import warn
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.penalties.elastic import least_norm
from jaxreg.paths.plan import make_plan
from jaxreg.tables.text import listing
from jaxreg.workflows import family_parameter
from jaxreg.workflows.arguments import Arguments, resolve
from jaxreg.workflows.options import Options
from jaxreg.workflows.planning import planned
from jaxreg.workflows.progress import Bar, progress
from jaxreg.workflows.selection.grid import POINTS
from jaxreg.workflows.spec import Spec
from jaxreg.workflows.specifying import specify, without_base_levels


class Call(NamedTuple):
    """What a fit call works with."""

    data: Dataset
    spec: Spec
    lams: np.ndarray | None  # Along a first axis. None asks for the automatic grid.
    bar: Bar


@contextmanager
def read(
    X: Features, y: Targets, lams: ArrayLike | None, options: Options, *, many: bool
) -> Iterator[Call]:
    """Check and encode a call's arguments. `many` says that `lams` is a grid, and not one lam."""
    per_row_numbers = (options.weights, options.offset, options.exposure)
    inputs.refuse_tracers(X, y, lams, *per_row_numbers, options.family, options.penalty)
    arguments = resolve(X, y, options)
    with _settings(arguments), progress() as bar:
        mesh = arguments.options.mesh
        arguments = arguments._replace(X=placement.move_to_mesh(arguments.X, mesh))
        cluster.together(mesh, options.check)
        grid = cluster.together(mesh, lambda: _checked_lams(lams, many))
        data, spec = _dataset_and_spec(arguments, grid)
        if spec.estimates_once:
            spec = family_parameter.estimate_once(data, spec)
        yield Call(data, spec, grid, bar)


@contextmanager
def _settings(arguments: Arguments) -> Iterator[None]:
    """Enter the settings of JAX and NumPy that the whole call runs under."""
    options = arguments.options
    with (
        jax.enable_x64(True),
        # Under a caller's jit, work on concrete device arrays would otherwise be traced.
        jax.core.eval_context(),
        # This also reaches the products in a loss or a penalty of the user's own.
        jax.default_matmul_precision("highest"),
        devices.as_default(options.device, arguments.X, options.mesh),
        # The solvers check their own results, and report what is not finite in plain words.
        np.errstate(all="ignore"),
    ):
        yield


def _checked_lams(lams: ArrayLike | None, many: bool) -> np.ndarray | None:
    if many:
        return None if lams is None else inputs.as_lams("lams", lams, 1)
    labels = list(lams.keys()) if hasattr(lams, "keys") else []  # type: ignore[union-attr]
    if labels != list(range(len(labels))):
        raise ValueError(
            "lam is read by position, so its labels would be ignored. Pass a plain array, in the "
            "order of y's columns, or of the groups that summary() lists."
        )
    return inputs.as_lams("lam", lams)[None]


def _dataset_and_spec(arguments: Arguments, lams: np.ndarray | None) -> tuple[Dataset, Spec]:
    """Encode the rows, bind the penalty to their features, and plan where to fit them."""
    options = arguments.options
    is_unpenalized = lams is not None and not lams.any()
    count = POINTS if lams is None else len(lams)

    given = _given(arguments)
    source, encoding, roles = _encoded(arguments, given, is_unpenalized)
    spec = cluster.together(options.mesh, lambda: specify(options, encoding))
    _check_processes_agree(options, encoding, spec, lams)

    # At lam 0 any penalty without bounds is solved as the limit of a ridge.
    in_force = spec.penalty
    if is_unpenalized and not in_force.traits.bounded:
        in_force = least_norm(in_force)
    source, plan = planned(source, encoding, in_force, count, options)

    data = Dataset(
        source=source,
        encoding=encoding,
        roles=roles,
        given=given,
        intercept=bool(options.intercept),
        mesh=options.mesh,
        plan=plan,
    )
    if data.targets == 1:  # Many targets may yet be fitted a few at a time.
        data.check_room(count)
    if options.strata is not None or options.entry is not None:
        data = _with_constant_columns_marked(data)
    return data, spec


def _given(arguments: Arguments) -> Given:
    """Return X, y and the groups before encoding. A formula chooses its own X and y."""
    chosen = arguments.formula or arguments
    return Given(chosen.X, chosen.y, arguments.options.groups)


def _encoded(
    arguments: Arguments, given: Given, is_unpenalized: bool
) -> tuple[Source, Encoding, Roles]:
    """Return the rows as numbers, their encoding, and the roles as completed by reading them."""
    options = arguments.options
    mesh = options.mesh
    offset = cluster.together(mesh, lambda: _whole_offset(given.X, arguments))
    source, encoding = sources.read(
        given.X,
        given.y,
        options.weights,
        offset,
        options.family,
        np.dtype(options.dtype),
        mesh,
        _schema_rule(arguments, is_unpenalized),
        arguments.formula.target_names if arguments.formula else arguments.roles.outcome,
    )
    encoding = empty_levels.marked(encoding, source, given.X, mesh)

    roles = arguments.roles
    if encoding.family.is_survival:
        rows = sources.rows_given(given.X)
        source, names = strata.with_strata_and_entries(source, rows, options.strata, options.entry)
        roles = replace(roles, stratum_names=names)
    if isinstance(given.X, Stream):  # A stream yields its own weights and offset.
        roles = replace(roles, weights=True, offset=encoding.offset)
    return source, encoding, roles


def _schema_rule(arguments: Arguments, is_unpenalized: bool) -> Adapt:
    """Return what turns the schema of a frame's columns into that of the model's features."""
    if arguments.formula is not None:
        return partial(arguments.formula.schema, all_levels=not is_unpenalized)
    if is_unpenalized:
        return partial(without_base_levels, arguments.options)
    return lambda schema: schema


def _whole_offset(X: Features, arguments: Arguments) -> PerRow:
    """Return the offset plus the log of the exposure."""
    options = arguments.options
    if options.exposure is None:
        return options.offset
    exposure.check_family(arguments.family)
    rows = sources.count_rows(X)
    if rows is None:
        raise ValueError("A Stream yields its own offset. Yield the log of the exposure there.")
    is_used = inputs.as_weights(options.weights, rows) > 0
    exposures = exposure.checked_for_fit(options.exposure, is_used)
    offset = None if options.offset is None else inputs.numbers("offset", options.offset)
    return exposure.add_to_offset(exposures, offset)


def _check_processes_agree(
    options: Options, encoding: Encoding, spec: Spec, lams: np.ndarray | None
) -> None:
    def describe() -> object:
        numbers = [np.asarray(each).tolist() for each in (lams, *jax.tree.leaves(spec.penalty))]
        shapes = (encoding.features, encoding.columns, encoding.offset)
        settings = (options.intercept, spec.standardize, spec.tol, spec.max_steps)
        return encoding.family.name, encoding.dtype, shapes, numbers, settings

    cluster.agree(options.mesh, "columns, lams, offset or options", describe)


def _with_constant_columns_marked(data: Dataset) -> Dataset:
    """Mark the columns of which a survival model's risk sets say nothing, and warn of them."""
    assert data.source.resident is not None
    data = replace(data, constant_in_risk_sets=strata.constant_in_risk_sets(data.source.resident))
    varying = np.flatnonzero(data.constant_in_risk_sets & (data.sd > 0))
    if len(varying):
        names = listing([data.encoding.names[j] for j in varying], 8)
        warn(
            f"The column(s) {names} never differ among rows at risk together, as when they follow "
            "from the stratum or the time. They have no estimate, and are held at 0.",
            UserWarning,
        )
    return data


def with_penalty(call: Call, options: Options, penalty: str | BasePenalty) -> tuple[Dataset, Spec]:
    """Return the call's rows and spec for another of the penalties that `fit_cv` compares."""
    data = call.data
    options = replace(options, penalty=penalty)
    spec = cluster.together(data.mesh, lambda: specify(options, data.encoding))
    plan = make_plan(data.plan.shape.under(spec.penalty))
    return data.with_plan(plan), spec
