"""The lam that the scores point to, and when to doubt it."""

import numpy as np

from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.outcomes import warn
from jaxreg.workflows.results.summary import scale_advice


def choices(lams: np.ndarray, loss: np.ndarray, se: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the index of the best lam, and of the largest within one se of it."""
    if not np.isfinite(loss).any(0).all():
        raise ValueError(
            "No lam has a finite held-out score. Check the metric; with cv='loo', an unpenalized "
            "column that is non-zero in only one row does this too."
        )
    order, column = np.argsort(-lams, kind="stable"), np.arange(loss.shape[1])
    loss, se = np.where(np.isfinite(loss), loss, np.inf)[order], np.nan_to_num(se)[order]
    least = loss.min(0)
    best = (loss <= least + 1e-12 * abs(least)).argmax(0)  # ties go to the simpler model
    return order[best], order[(loss <= loss[best, column] + se[best, column]).argmax(0)]


def warn_at_edge(
    job: PreparedFit,
    lams: np.ndarray,
    chosen: list[np.ndarray],
    theta: np.ndarray,
    loss: np.ndarray,
) -> None:
    """`chosen` holds each target's best lam and the lam used; `theta` is the fit at the latter."""
    grid, first = np.unique(lams, return_index=True)
    if len(grid) < 2:
        return
    penalized = job.penalty.penalized()
    movable = (theta[:, 1:] - job.penalty.clip(0 * job.sd)) * job.sd * penalized
    unit = job.moments.variance[len(penalized) :] ** 0.5 if job.family.shift_invariant else 1
    shrinks = (np.linalg.norm(movable, axis=1) > 2e-3 * unit).reshape(len(chosen[0]), -1).any(1)
    # The score is smooth in lam near 0, so its last slope says what going on to 0 could gain.
    low, next_ = loss[first[0]], loss[first[1]]
    gains = ((next_ - low) * grid[0] / (grid[1] - grid[0]) > 1e-4 * abs(low)) | (
        grid[1] > 10 * grid[0] > 0
    )
    advice = "" if job.options.standardize else scale_advice(job.sd[penalized])
    for side, at_edge, cure in (
        ("largest", (chosen[1] == grid[-1]) & shrinks, "larger"),
        ("smallest", (chosen[0] == grid[0]) & gains, "smaller"),
    ):
        if at_edge.any():
            many = f" for {at_edge.sum():,} of {len(at_edge):,} targets" * (len(at_edge) > 1)
            warn(
                f"The choice of lam{many} lies at the edge of the grid: it is the {side} of lams, "
                f"{grid[-1 if side == 'largest' else 0]:.3g}. Pass {cure} lams: they may do better."
                + f" {advice}".rstrip()
            )


def warn_of_leverage(lams: np.ndarray, leverage: np.ndarray, chosen: np.ndarray) -> None:
    high = (leverage > 0.99) | ((leverage > 0.9) & np.isin(lams, chosen))
    if high.any():
        warn(
            f"Leverages approach 1 at {high.sum()} lam(s) up to {lams[high].max():.3g}, where the "
            "approximate leave-one-out score is unreliable. Use a number of folds, or larger lams."
        )
