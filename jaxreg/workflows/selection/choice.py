"""The lam that the scores point to, and when to doubt it."""

import numpy as np

from jaxreg.objective.metrics import DEVIANCE, Metric, has_classes
from jaxreg.wording import either, option
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.outcomes import warn
from jaxreg.workflows.results.summary import scale_advice

_WORTHWHILE = 1e-4  # a gain in the score, as a share of it


def choices(lams: np.ndarray, loss: np.ndarray, se: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the index of the best lam, and of the largest within one se of it."""
    if not np.isfinite(loss).any(0).all():
        raise ValueError(
            "No lam has a finite held-out score. If the folds' fits did not converge, raise the "
            f"lams or {option('max_steps')}. Otherwise check the metric; with "
            f"{option('cv', 'loo')}, use a number of folds instead."
        )
    order, column = np.argsort(-lams, kind="stable"), np.arange(loss.shape[1])
    loss, se = np.where(np.isfinite(loss), loss, np.inf)[order], np.nan_to_num(se)[order]
    least = loss.min(0)
    best = (loss <= least + 1e-12 * abs(least)).argmax(0)  # ties go to the simpler model
    return order[best], order[(loss <= loss[best, column] + se[best, column]).argmax(0)]


def _classes_lie_apart(job: PreparedFit, metric: Metric, loss: np.ndarray) -> np.ndarray:
    """Whether the mean deviance of the m held-out rows is under 2 log(m) / m.

    That is what one row would add if its class were given the probability 1 / m. A smaller lam
    would only make the model surer, and m rows cannot show that it should be.
    """
    rows = float(max(job.moments.n_rows, job.moments.weight))
    applies = has_classes(job.family) and metric is DEVIANCE
    return np.asarray(applies & (rows * loss < 2 * np.log(rows)))


def _gains_below(
    job: PreparedFit, metric: Metric, lams: np.ndarray, loss: np.ndarray
) -> np.ndarray:
    """The score is smooth in lam near 0, so its last slope says what going on to 0 could gain."""
    grid, first = np.unique(lams, return_index=True)
    low, next_ = loss[first[0]], loss[first[1]]
    # A classifier's scores are of the order of 1 at most, and may fall towards 0 for ever.
    size = np.maximum(abs(low), 1 if has_classes(job.family) else 0)
    gain = (next_ - low) * grid[0] / (grid[1] - grid[0])
    return (gain > _WORTHWHILE * size) & ~_classes_lie_apart(job, metric, low)


def still_falls(job: PreparedFit, metric: Metric, lams: np.ndarray, loss: np.ndarray) -> bool:
    """Whether some target's score is best at the smallest lam, and could gain from a smaller."""
    best = np.where(np.isfinite(loss), loss, np.inf).argmin(0)
    return bool(((lams[best] == lams.min()) & _gains_below(job, metric, lams, loss)).any())


def warn_at_edge(
    job: PreparedFit,
    metric: Metric,
    lams: np.ndarray,
    chosen: list[np.ndarray],
    theta: np.ndarray,
    loss: np.ndarray,
    targets: np.ndarray | bool,
) -> None:
    """`chosen` holds each target's best lam and the lam used; `theta` is the fit at the latter.

    Only the `targets` that are marked count.
    """
    grid = np.unique(lams)
    if len(grid) < 2:
        return
    penalized = job.penalty.penalized
    movable = (theta[:, 1:] - job.penalty.clip(0 * job.sd)) * job.sd * penalized
    unit = job.moments.variance[len(penalized) :] ** 0.5 if job.family.shift_invariant else 1
    shrinks = (np.linalg.norm(movable, axis=1) > 2e-3 * unit).reshape(len(chosen[0]), -1).any(1)
    gains = _gains_below(job, metric, lams, loss) | (grid[1] > 10 * grid[0] > 0)
    advice = scale_advice(job.sd[penalized]) if job.options.standardize is False else ""
    for side, at_edge, cure in (
        ("largest", (chosen[1] == grid[-1]) & shrinks & targets, "larger"),
        ("smallest", (chosen[0] == grid[0]) & gains & targets, "smaller"),
    ):
        if at_edge.any():
            many = f" for {at_edge.sum():,} of {len(at_edge):,} targets" * (len(at_edge) > 1)
            warn(
                f"The choice of lam{many} lies at the edge of the grid: it is the {side} of lams, "
                f"{grid[-1 if side == 'largest' else 0]:.3g}. "
                + either(f"Pass {cure} lams: they may do better.", f"A {cure} --lam may do better.")
                + f" {advice}".rstrip()
            )


def check_scored(lams: np.ndarray, unscored: np.ndarray, best: np.ndarray) -> None:
    """Refuse a best lam whose neighbour, which might be better, has no leave-one-out score."""
    order = np.argsort(lams)
    place, unscored = np.argsort(order)[best], unscored[order]
    if unscored[(place - 1).clip(0)].any():
        raise ValueError(
            f"At lams up to {lams[order][unscored].max():.3g}, too many rows have a leverage near "
            f"1 for {option('cv', 'loo')}, and the best lam may be among them. Use a number of "
            "folds."
        )
