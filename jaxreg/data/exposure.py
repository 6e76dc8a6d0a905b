"""Check an exposure, such as the years for which a policy ran, and add its log to the offset.

Under a log link, mean = exposure * exp(eta) = exp(eta + log(exposure)). So the solvers need to know
only of offsets. The fit calls and a fitted `Model` both convert an exposure here.
"""

import numpy as np

from jaxreg.data import inputs
from jaxreg.data.inputs import PerRow
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.wording import option


def check_family(family: BaseFamily) -> None:
    """Refuse an exposure for a family that has no log link."""
    if not family.has_log_mean:
        raise ValueError(
            f"An exposure multiplies the mean, which needs a log link, and the {family.name} "
            f"family has none. Pass {option('family', 'poisson')} or another family with a log "
            "link, or use an offset."
        )


def checked_for_prediction(exposure: PerRow, rows: tuple[int, ...]) -> np.ndarray:
    """Return checked exposures for rows that are only predicted. There, 0 gives a mean of 0."""
    values = _broadcast(exposure, rows)
    is_valid = (values >= 0) & (values < np.inf)
    rule = "An exposure must be finite and 0 or more, so correct that row."
    inputs.refuse_marked("exposure", values, ~is_valid, rule)
    return values


def checked_for_fit(exposure: PerRow, used: np.ndarray) -> np.ndarray:
    """Return checked exposures for rows that are fitted or scored, where they must be positive.

    `used` marks the rows of positive weight. The others may hold anything, and get 1.
    """
    values = np.where(used, _broadcast(exposure, used.shape), 1)
    is_valid = (values > 0) & (values < np.inf)
    rule = "To be fitted or scored, a row needs a finite exposure above 0. Correct or drop the row."
    inputs.refuse_marked("exposure", values, ~is_valid, rule)
    return values


def add_to_offset(exposure: Array, offset: Array | None) -> Array:
    """Return offset + log(exposure). The offset may have a further last axis, for the targets."""
    log_exposure = namespace(exposure).log(exposure)
    if offset is None:
        return log_exposure

    rows = log_exposure.shape
    if offset.shape[: len(rows)] != rows:
        raise ValueError(f"offset must have shape {rows}; got {offset.shape}.")
    target_axes = (1,) * (offset.ndim - len(rows))
    return offset + log_exposure.reshape(rows + target_axes)


def _broadcast(exposure: PerRow, rows: tuple[int, ...]) -> np.ndarray:
    """Return the exposure with the shape `rows`. A single number applies to every row."""
    values = inputs.numbers("exposure", exposure)
    if values.shape not in ((), rows):
        raise ValueError(f"exposure must have shape {rows}, one for each row; got {values.shape}.")
    return np.broadcast_to(values, rows)
