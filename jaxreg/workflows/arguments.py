"""The first half of reading: settle what the arguments of a call refer to, and where it runs.

A call may give a formula, or name columns of a frame as its target, weights and so on. `resolve`
turns all of those into values, and leaves in X only the columns that become features. It reads no
rows of a stream and makes no numeric matrix. `reading.py` does that next.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.data import by_formula, by_name, cluster, devices, placement, strata, survival
from jaxreg.data.inputs import Features, Targets
from jaxreg.data.roles import Roles
from jaxreg.data.sources import Stream
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.wording import either
from jaxreg.workflows.options import Options


class Arguments(NamedTuple):
    """A call's arguments, with values in place of the names of columns."""

    X: Features
    y: Targets
    options: Options
    roles: Roles  # The names of those columns, so that the model can find them in new rows.
    formula: by_formula.Resolved | None
    family: BaseFamily  # A multinomial's number of classes is not known yet.


def resolve(X: Features, y: Targets, options: Options) -> Arguments:
    """Return the arguments by value, with X on the host or the device where it will be read."""
    if isinstance(X, str):
        raise ValueError(
            f"X is the text {X!r:.60}, and must be an array or a data frame. A formula goes in "
            "formula=, as in fit(frame, formula='y ~ x')."
        )
    check_aligned(X=X, y=y, **options.per_row)
    options = _with_columns_named(X, options)
    formula = _read_formula(X, y, options)
    if formula is None:
        target_names = by_name.names_of(X, y)
    else:
        target_names = formula.target_names
        options = replace(options, intercept=formula.formula.has_intercept)

    # The groups serve only the fit, so a model does not remember them.
    remembered = {role: value for role, value in options.per_row.items() if role != "groups"}
    roles = Roles.of(X, y, options.weight_kind, **remembered)
    X, [y, *values] = by_name.split_off(X, y, *options.per_row.values())
    options = options.with_per_row(values)

    family = as_family(options.family, classes=2)
    strata.check_family(family, options.strata, options.entry)
    if family.is_survival:
        survival.check_event_name(target_names)
    if not family.has_intercept:
        # The loss ignores a constant in eta, so the features are coded as for an intercept.
        options = replace(options, intercept=True)

    X, options = _placed(X, options, family)
    return Arguments(X, y, options, roles, formula, family)


def _with_columns_named(X: Features, options: Options) -> Options:
    """Make `exposure=frame.years` leave years out of the features, as `exposure="years"` does."""
    return replace(
        options,
        exposure=by_name.name_or_values(X, options.exposure),
        strata=by_name.name_or_values(X, options.strata),
        entry=by_name.name_or_values(X, options.entry),
    )


def _read_formula(X: Features, y: Targets, options: Options) -> by_formula.Resolved | None:
    if options.formula is None:
        return None
    if cluster.spans_processes(placement.as_mesh(options.mesh, X)):
        raise ValueError("A formula learns from the rows of one process. Across machines, omit it.")
    weights, *others = options.per_row.values()
    return by_formula.resolved(options.formula, X, y, weights, others, options.intercept)


def _placed(X: Features, options: Options, family: BaseFamily) -> tuple[Features, Options]:
    """Return X where it can be fitted, and the options with their device and mesh checked."""
    dtype = np.dtype(options.dtype)
    device = devices.checked(options.device, options.mesh, family, dtype)
    if family.couples_rows:
        X = _in_host_memory(X, options, family)
    X = devices.fetched_if_misplaced(X, device, options.mesh, dtype)
    mesh = placement.as_mesh(options.mesh, X)
    return X, replace(options, device=device, mesh=mesh)


def _in_host_memory(X: Features, options: Options, family: BaseFamily) -> Features:
    """Return X in host memory, since a loss that is not a sum over the rows needs them all."""
    if isinstance(X, Stream) or options.mesh is not None:
        cure = either(
            "it takes no Stream or mesh. Pass an array, a frame or a sparse matrix.",
            "leave out --stream.",
        )
        raise ValueError(f"The {family.name} family needs all the rows in one place, so {cure}")
    return np.asarray(X) if isinstance(X, jax.Array | np.memmap) else X
