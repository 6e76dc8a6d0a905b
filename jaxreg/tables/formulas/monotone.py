"""`increasing` and `decreasing`: I-splines (Ramsay, 1988), whose coefficients are 0 or more."""

import numpy as np
from numpy.typing import ArrayLike

SIGNS = {"increasing": 1, "decreasing": -1}
_DEGREE = 3


def basis(sign: int, x: ArrayLike, df: int, state: dict[str, np.ndarray]) -> dict[int, np.ndarray]:
    """Each column is a sum of the later B-splines, and goes from 0 to `sign` over x's range.

    The knots are quantiles of the distinct values, so that none coincide.
    """
    from scipy.interpolate import BSpline  # which would add 0.2 s to every start

    if not isinstance(df, int) or df < 1:
        raise TypeError(f"df must be a whole number, 1 or more; got {df!r}.")
    x = np.asarray(x, float)
    known = np.isfinite(x)
    if "knots" not in state:
        if len(distinct := np.unique(x[known])) < 2:
            raise TypeError("A monotone curve needs a column that varies.")
        df = min(df, len(distinct) - 1)  # more would be collinear
        state["degree"] = np.array(min(df, _DEGREE))
        state["knots"] = np.quantile(distinct, np.linspace(0, 1, df - state["degree"] + 2))
    knots = np.pad(state["knots"], degree := int(state["degree"]), "edge")
    within = np.where(known, x, knots[0]).clip(knots[0], knots[-1])
    splines = BSpline.design_matrix(within, knots, degree).toarray()
    sums = np.where(known[:, None], sign * splines[:, ::-1].cumsum(1)[:, ::-1], np.nan)
    return {place: sums[:, place] for place in range(1, sums.shape[1])}
