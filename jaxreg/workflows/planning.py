"""Describe a call's data to `paths.plan`, which chooses where the fit runs and by what method."""

from dataclasses import replace

import jax
import numpy as np

from jaxreg.data import cluster, placement
from jaxreg.data.encoding import Encoding
from jaxreg.data.inputs import is_sparse
from jaxreg.data.sources import Source
from jaxreg.linalg.programs import has_fast_float64, on_cpu
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.paths.plan import Plan, ProblemShape, make_plan
from jaxreg.workflows.options import Options


def planned(
    source: Source, encoding: Encoding, penalty: PenaltyTerm, lams: int, options: Options
) -> tuple[Source, Plan]:
    """Return the rows, on a device if the plan wants them there, and the plan.

    `lams` is the number of lams that will be fitted.
    """
    is_named = isinstance(options.device, jax.Device)
    # An X that the named device has no room for goes there a block at a time, in each pass.
    in_blocks = is_named and not placement.can_be_sent(source)
    if is_named and not in_blocks:
        source = placement.send_to_device(source)

    shape = _shape(source, encoding, lams, options, in_blocks).under(penalty)
    # Asking for the platform starts JAX's backend, which small work should not wait for.
    if options.device is None and shape.repays_compiling and not on_cpu():
        is_usable = has_fast_float64() and placement.can_be_sent(source)
        shape = replace(shape, accelerator=is_usable)

    plan = make_plan(shape)
    if plan.place == "device" and not in_blocks:
        source = placement.send_to_device(source)
    return source, plan


def _shape(
    source: Source, encoding: Encoding, lams: int, options: Options, in_blocks: bool
) -> ProblemShape:
    """Return all that the plan may know of the data, before the penalty is considered."""
    X = None if source.resident is None else source.resident.X
    if is_sparse(X) and cluster.spans_processes(options.mesh):
        raise ValueError("A sparse matrix is read by one process. Across machines, pass arrays.")
    family = encoding.family
    return ProblemShape(
        rows=None if X is None else cluster.total(options.mesh, X.shape[0]),
        columns=encoding.features,
        stored=X.size if is_sparse(X) else None,
        classes=family.n_outputs,
        fits=lams * encoding.targets,
        quadratic=family.quadratic,
        coupled=family.couples_rows,
        given_on_device=isinstance(options.device, jax.Device) or isinstance(X, jax.Array),
        in_blocks=in_blocks,
        promoted=X is not None and X.dtype == np.float32 and encoding.dtype == np.float64,
        mesh=options.mesh is not None,
    )
