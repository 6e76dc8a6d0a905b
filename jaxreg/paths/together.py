"""Many fits of one small X, each with its own row weights, as the lanes of one Newton's method.

On a small table Python's share of an iteration outweighs the arithmetic, so sharing iterations
between folds saves most of the time. The fits share the columns of the fit to all the rows. Each
has its own scale for them, in which they all have the same penalty.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxreg.design.host import HostDesign
from jaxreg.paths.driver import PathDriver, batches
from jaxreg.paths.losses import RowLoss
from jaxreg.paths.newton import Newton, run_together
from jaxreg.paths.optimum import restored
from jaxreg.paths.problem import Fits
from jaxreg.paths.progress import listener
from jaxreg.paths.regression import Regression
from jaxreg.paths.reweighted import ReweightedLoss
from jaxreg.paths.upkeep import Upkeep

# The Hessians of a batch should stay in the cache, but not at the price of tiny batches.
_NUMBERS_AT_ONCE, _LEAST_LAMS = 2**17, 20


def can_share(whole: Regression, lams: np.ndarray) -> bool:
    """Bounds would differ between the fits' scales, and unpenalized columns need checks."""
    plan, penalty = whole.plan, whole.penalty
    small = plan.own_hessians(plan.outline.coefficients) and plan.place == "host"
    plain = penalty.penalized().all() and lams.all() and not penalty.bounded
    plain = plain and whole.scaling.live.any()
    return small and bool(plain) and whole.targets == 1 and not (plan.gram or plan.compress)


def _scale(whole: Regression, fit: Regression) -> np.ndarray:
    """0 for a column that the fit leaves out, being constant in its rows or a mirror."""
    live = np.array(fit.scaling.live)
    if fit.penalty.selects:
        live[fit.mirrors] = False
    ratio = whole.penalty.scale_against(fit.penalty)
    return np.tile(np.append(1, ratio) * live, whole.family.n_outputs)


def optima(
    fits: Sequence[Regression], weights: np.ndarray, lams: np.ndarray, scale_lam: bool
) -> list[Fits]:
    """As `optimum` for each of `fits`, whose row weights are the rows of `weights`.

    The first must give weight to every row. A fit that fails here may still succeed alone.
    With `scale_lam`, each has the first one's lam over total weight.
    """
    whole, (negated, back) = fits[0], np.unique(-lams, return_inverse=True)
    entries = np.flatnonzero(whole.scaled().inv_scale)
    problem = whole.scaled().restricted(entries)
    rows, totals = problem.loss, weights.sum(1, keepdims=True)
    assert isinstance(rows, RowLoss) and isinstance(rows.design, HostDesign)
    design = rows.design.reweighted((weights / totals).T.astype(rows.design.y.dtype, order="F"))
    scale = np.array([_scale(whole, fit)[entries] for fit in fits])
    paths = [
        PathDriver(problem, -negated / (totals[0] if scale_lam else total), None)
        for total in totals
    ]
    levels = batches(-negated, 0, len(negated), problem.plan.pace(problem.size))
    most = max(_NUMBERS_AT_ONCE // (len(fits) * problem.size**2), _LEAST_LAMS)
    for batch in (
        part for level in levels for part in np.array_split(level, -(-len(level) // most))
    ):
        loss = ReweightedLoss.of_fits(rows, design, scale, lanes=len(batch))
        certified = np.repeat([fit.certified for fit in fits], len(batch))
        starts = [path.starts(batch, np.arange(problem.size)) for path in paths]
        run = Newton(
            np.concatenate([path.lams[batch] for path in paths]),
            np.concatenate(starts),
            Upkeep(replace(problem, loss=loss, certified=certified, shares_hessians=False)),
        )
        run_together([run])
        listener.get()(len(run.fits.code))
        for path, part in zip(paths, np.split(np.arange(len(certified)), len(paths)), strict=True):
            path.record(batch, np.arange(problem.size), run.fits.select(part))
    results = []
    for path, factor in zip(paths, scale, strict=True):
        theta, residual, code = path.fits.select(back)
        shared = np.zeros((len(lams), whole.plan.outline.coefficients))
        shared[:, entries] = theta * factor
        theta = restored(whole, shared.reshape(len(lams), whole.family.n_outputs, -1))
        results.append(Fits(theta=theta, residual=residual[:, None], code=code[:, None]))
    return results
