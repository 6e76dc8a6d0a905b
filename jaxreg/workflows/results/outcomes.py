"""Statuses as errors and warnings that name cause and cure."""

import numpy as np

from jaxreg.objective import notices
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths.fits import Fits
from jaxreg.tables.text import listing
from jaxreg.wording import either, option


class ConvergenceWarning(UserWarning):
    """The result may not be the answer that was asked for. The text says why."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    notices.warn(message, category)


def _place(lams: np.ndarray, where: np.ndarray) -> str:
    found = np.unique(np.broadcast_to(lams, where.shape)[where])
    if len(found) == 1:
        return f"At lam = {found[0]:.3g}"
    return f"At {len(found)} lams from {found[0]:.3g} to {found[-1]:.3g}"


def report(
    fits: Fits, lams: np.ndarray, dtype: np.dtype, context: str, separating: list[str], advice: str
) -> None:
    """`advice` is the penalty's own, if it has any."""
    if not fits.code.any():
        return
    if (where := fits.code == Status.DIVERGED).any():
        raise ValueError(
            f"{_place(lams, where)}{context} the loss or its gradient is not finite at the start. "
            "Rescale y, the offset or the bounds; a family of your own must be finite at eta = 0."
        )
    if (where := fits.code == SEPARABLE).any():
        cure = advice or either(
            "Raise lam above 0 and give them a positive penalty factor, or drop them.",
            "Raise --lam above 0, or pass them to --drop.",
        )
        warn(
            f"{_place(lams, where)}{context} the data are separable: the unpenalized column(s) "
            f"{listing(separating, 8)} predict some rows perfectly, so their coefficients grow "
            f"without end. {cure}"
        )
    if (where := fits.code == Status.ILL_POSED).any():
        warn(
            f"{_place(lams, where)}{context} the fit is not unique: columns are collinear "
            "(duplicate or linearly dependent), or there are fewer rows than unpenalized columns. "
            "Where the Hessian was factored, this is the fit of minimum norm. "
            + either("Raise lam or drop columns.", "Raise --lam, or --drop columns.")
        )
    if (where := fits.code == Status.MAX_STEPS).any():
        more = f"Raise {option('lam')} or {option('max_steps')}"
        cure = "Use float64" if dtype != np.float64 else more
        warn(
            f"{_place(lams, where)}{context} the solver did not converge: it stopped with a "
            f"relative error near {np.nan_to_num(fits.residual[where], nan=1).max():.1g}. "
            f"{cure}, or drop nearly collinear columns. {advice}".strip()
        )
