"""The basis behind `increasing(x)` and `decreasing(x)` in a formula: I-splines (Ramsay, 1988).

With the B-splines B_0, ..., B_k, the I-splines are I_j = B_j + ... + B_k. Each rises from 0 to 1
over the range of x, so any sum of them with coefficients of 0 or more is an increasing curve.
`FormulaSchema.nonnegative` tells the fit to keep those bounds. I_0 is the constant 1, which the
intercept supplies, and so is left out.
"""

import numpy as np
from numpy.typing import ArrayLike

SIGNS = {"increasing": 1, "decreasing": -1}
_MAX_DEGREE = 3  # The pieces are cubic, unless df is too small for that.


def basis(sign: int, x: ArrayLike, df: int, state: dict[str, np.ndarray]) -> dict[int, np.ndarray]:
    """Return {j: sign * I_j(x)} for j = 1, ..., df. Each is flat outside the training range.

    An empty `state` is filled in place with the knots and the degree, which later calls then use.
    There are fewer than df columns if x has too few distinct values.
    """
    from scipy.interpolate import BSpline  # Importing this at the top would slow every start.

    # The errors here are TypeErrors, which `Evaluator` reports together with the formula.
    if not isinstance(df, int) or df < 1:
        raise TypeError(f"df must be a whole number, 1 or more; got {df!r}.")
    x = np.asarray(x, float)
    finite = np.isfinite(x)
    if "knots" not in state:
        state.update(_learn_knots(x[finite], df))

    # B-splines of degree d need d further copies of each boundary knot.
    degree = int(state["degree"])
    knots = np.pad(state["knots"], degree, mode="edge")

    # SciPy takes only values within the knots. Those that were not finite become NaN again below.
    clipped = np.where(finite, x, knots[0]).clip(knots[0], knots[-1])
    b_splines = BSpline.design_matrix(clipped, knots, degree).toarray()
    i_splines = b_splines[:, ::-1].cumsum(axis=1)[:, ::-1]
    i_splines = np.where(finite[:, None], sign * i_splines, np.nan)
    return {j: i_splines[:, j] for j in range(1, i_splines.shape[1])}


def _learn_knots(x: np.ndarray, df: int) -> dict[str, np.ndarray]:
    """Return the degree and the knots, boundaries included, that give df I-splines."""
    distinct = np.unique(x)
    if len(distinct) < 2:
        raise TypeError("A monotone curve needs a column that varies.")

    df = min(df, len(distinct) - 1)  # More columns than that would be collinear.
    degree = min(df, _MAX_DEGREE)
    knot_count = df - degree + 2

    # These are quantiles of the distinct values, so that ties cannot make two knots coincide.
    knots = np.quantile(distinct, np.linspace(0, 1, knot_count))
    return {"degree": np.array(degree), "knots": knots}
