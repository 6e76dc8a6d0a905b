"""An exposure, such as the years for which a policy ran. Its log is a term of the offset."""

import numpy as np

from jaxreg.data import inputs
from jaxreg.data.inputs import PerRow
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.wording import option


def check_family(family: BaseFamily) -> None:
    if not family.has_log_mean:
        raise ValueError(
            f"An exposure multiplies the mean, which needs a log link; the {family.name} family "
            f"has none. Pass {option('family', 'poisson')} or another such family, or an offset."
        )


def _for_each_row(exposure: PerRow, rows: tuple[int, ...]) -> np.ndarray:
    """One number serves all the rows."""
    values = inputs.numbers("exposure", exposure)
    if values.shape not in ((), rows):
        raise ValueError(f"exposure must have shape {rows}, one for each row; got {values.shape}.")
    return np.broadcast_to(values, rows)


def to_predict(exposure: PerRow, rows: tuple[int, ...]) -> np.ndarray:
    """A row with an exposure of 0 has a mean of 0."""
    values = _for_each_row(exposure, rows)
    bad = ~((values >= 0) & (values < np.inf))
    inputs.complain("exposure", values, bad, "It must be finite and 0 or more: correct the row.")
    return values


def of_outcomes(exposure: PerRow, used: np.ndarray) -> np.ndarray:
    """For rows that are fitted or scored. Those that are not `used` may hold anything."""
    values = np.where(used, _for_each_row(exposure, used.shape), 1)
    bad = ~((values > 0) & (values < np.inf))
    rule = "A row with an outcome needs one that is finite and above 0: correct or drop the row."
    inputs.complain("exposure", values, bad, rule)
    return values


def added(exposure: Array, offset: Array | None) -> Array:
    """The whole offset. The given one may have a last axis of targets."""
    log = namespace(exposure).log(exposure)
    if offset is None:
        return log
    if offset.shape[: log.ndim] != log.shape:
        raise ValueError(f"offset must have shape {log.shape}; got {offset.shape}.")
    return offset + log.reshape(*log.shape, *[1] * (offset.ndim - log.ndim))
