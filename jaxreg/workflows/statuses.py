"""The solvers' statuses, as errors and warnings that name the cause and the cure.

A fit's code is a `Status`, or SEPARABLE, which is the kind of ILL_POSED that has its own warning.
`either` and `option` word a cure for Python or for the command line, whichever is in use.
"""

import numpy as np

from jaxreg.notices import warn
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths.fits import Fits
from jaxreg.tables.text import listing
from jaxreg.wording import either, option

# A message lists up to this many columns, to stay readable.
_MAX_COLUMNS_SHOWN = 8


def report(
    fits: Fits, lams: np.ndarray, dtype: np.dtype, where: str, separating: list[str], advice: str
) -> None:
    """Raise an error if a fit could not start, and warn once for each other kind of failure.

    `where` follows the lam in each message, as in " in a cross-validation fold". `separating` names
    the columns that separate the data, and `advice` is the penalty's own cure, if it has one.
    """

    def place(code: int) -> str:
        return _at_lams(lams, fits.code == code) + where

    if Status.DIVERGED in fits.code:
        raise ValueError(
            f"{place(Status.DIVERGED)} the loss or its gradient is not finite at the start. "
            "Rescale y, the offset or the bounds; a family of your own must be finite at eta = 0."
        )
    if SEPARABLE in fits.code:
        _warn_separable(place(SEPARABLE), separating, advice)
    if Status.ILL_POSED in fits.code:
        _warn_not_unique(place(Status.ILL_POSED))
    if Status.MAX_STEPS in fits.code:
        residuals = fits.residual[fits.code == Status.MAX_STEPS]
        _warn_not_converged(place(Status.MAX_STEPS), residuals, dtype, advice)


def _at_lams(lams: np.ndarray, marked: np.ndarray) -> str:
    """Return the start of a sentence that names the lams of the marked fits."""
    distinct = np.unique(np.broadcast_to(lams, marked.shape)[marked])
    if len(distinct) == 1:
        return f"At lam = {distinct[0]:.3g}"
    return f"At {len(distinct)} lams from {distinct[0]:.3g} to {distinct[-1]:.3g}"


def _warn_separable(place: str, columns: list[str], advice: str) -> None:
    cure = advice or either(
        "Raise lam above 0 and give them a positive penalty factor, or drop them.",
        "Raise --lam above 0, or pass them to --drop.",
    )
    shown = listing(columns, _MAX_COLUMNS_SHOWN)
    warn(
        f"{place} the data are separable: the unpenalized column(s) {shown} predict "
        f"some rows perfectly, so their coefficients grow without end. {cure}"
    )


def _warn_not_unique(place: str) -> None:
    cure = either("Raise lam or drop columns.", "Raise --lam, or --drop columns.")
    warn(
        f"{place} the fit is not unique: columns are collinear (duplicate or linearly dependent), "
        "or there are fewer rows than unpenalized columns. Where the Hessian was factored, this is "
        f"the fit of minimum norm. {cure}"
    )


def _warn_not_converged(place: str, residuals: np.ndarray, dtype: np.dtype, advice: str) -> None:
    # A fit's residual estimates the relative error of its coefficients. NaN is reported as 100%.
    error = np.nan_to_num(residuals, nan=1).max()
    more_work = f"Raise {option('lam')} or {option('max_steps')}"
    cure = more_work if dtype == np.float64 else "Use float64"
    message = (
        f"{place} the solver did not converge: it stopped with a relative error near {error:.1g}. "
        f"{cure}, or drop nearly collinear columns. {advice}"
    )
    warn(message.strip())
