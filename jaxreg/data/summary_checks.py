"""Refuse data that are badly scaled, or that have no finite fit.

The checks read the moments of the columns of X and y, so they cost no extra pass over the rows.
`Dataset.moments` runs them.
"""

import numpy as np
from jax.sharding import Mesh

from jaxreg.data import cluster, inputs
from jaxreg.data.encoding import Encoding
from jaxreg.data.roles import Roles
from jaxreg.data.sources import Source
from jaxreg.design.moments import ColumnSums
from jaxreg.wording import argument


class NoFiniteFit(ValueError):
    """The rows lack a class, a count above 0 or an event, so the optimum is at infinity."""


def target_name(encoding: Encoding, roles: Roles, target: int) -> str:
    """Return a target's name as the subject of a sentence."""
    if encoding.targets == 1:
        return argument("y")
    if isinstance(roles.target, list):
        return f"The target {roles.target[target]!r}"
    return f"Column {target} of y"


def check_scale(moments: ColumnSums, source: Source, encoding: Encoding, mesh: Mesh | None) -> None:
    """Refuse a column whose square is not finite, or underflows."""
    limits = np.finfo(encoding.dtype)
    mean_square = moments.second / moments.weight
    overflows = ~(mean_square <= limits.max)
    underflows = (mean_square < limits.tiny / limits.eps) & (moments.first != 0)
    is_bad = overflows | underflows
    if not is_bad.any():
        return

    # A NaN or an infinity in X is the likelier cause, and that message can name its row.
    batch = source.resident
    if batch is not None:
        cluster.together(mesh, lambda: inputs.check_finite(batch.X, batch.position))

    column = int(is_bad.argmax())
    subject = f"Column {column} of X" if column < encoding.features else "y"
    raise ValueError(
        f"{subject} is too large or too small to square in {limits.dtype}. Rescale it."
    )


def check_has_fit(moments: ColumnSums, encoding: Encoding, roles: Roles, intercept: bool) -> None:
    """Refuse a y whose mean is at the edge of its range, which no finite intercept predicts."""
    family = encoding.family
    # These losses allow any mean, or have a range that is not known.
    if family.shift_invariant or family.name == "custom":
        return

    y_mean = np.asarray(moments.mean[encoding.features :])
    cause = family.why_nothing_to_fit(y_mean)
    if cause:
        raise NoFiniteFit(cause)
    if encoding.classes is not None:
        _check_classes(y_mean, encoding, roles)
    elif intercept and (y_mean <= 0).any():
        name = target_name(encoding, roles, int(y_mean.argmin()))
        raise NoFiniteFit(
            f"{name} is all zero, so the {family.name} family has no finite fit. It needs at "
            "least one count above 0."
        )


def _check_classes(shares: np.ndarray, encoding: Encoding, roles: Roles) -> None:
    """Refuse a classifier's y if one of its classes has no weight.

    `shares` holds the share of each class, or of the second class in each binary target.
    """
    at_edge = (shares <= 0) | (shares >= 1)
    if not at_edge.any():
        return

    assert encoding.classes is not None
    first = int(at_edge.argmax())
    is_multinomial = encoding.family.n_outputs > 1
    absent_index = shares.argmin() if is_multinomial else int(shares[first] <= 0)
    absent = encoding.classes[absent_index].item()
    if encoding.targets > 1:
        cause = f"{target_name(encoding, roles, first)} has no rows of the class {absent!r}."
    else:
        cause = f"The class {absent!r} has no rows to train on."
    raise NoFiniteFit(
        f"{cause} Each target and each training fold needs more than one class: "
        "use other folds, or merge or drop the class."
    )
