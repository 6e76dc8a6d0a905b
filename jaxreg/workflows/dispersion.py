"""The negative binomial's dispersion, by turns of maximum likelihood and fitting."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma

from jaxreg.design.predictor import predictor
from jaxreg.objective.families import NegativeBinomial, as_family
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths.fits import Fits
from jaxreg.workflows.data import cluster
from jaxreg.workflows.prepared import PreparedFit

# Counts that vary no more than Poisson's get the first, over their mean if that is above 1.
_LEAST, _MOST = 1e-6, 1e6
_NEGLIGIBLE = 1e-4  # a share of the variance
_MOST_TURNS = 100


def is_unknown(fit: PreparedFit) -> bool:
    return isinstance(fit.family, NegativeBinomial) and fit.family.dispersion is None


def was_estimated(fit: PreparedFit) -> bool:
    return isinstance(fit.family, NegativeBinomial) and as_family(fit.options.family) != fit.family


def is_at_limit(fit: PreparedFit) -> bool:
    """Whether the counts are so nearly Poisson's that the likelihood says nothing of the rest."""
    assert isinstance(fit.family, NegativeBinomial) and fit.family.dispersion is not None
    return bool(fit.family.dispersion * max(fit.moments.mean[-1], 1) < _NEGLIGIBLE)


def _most_likely(fit: PreparedFit, theta: np.ndarray) -> float:
    """Given the means that theta predicts."""
    parts = []
    for X, y, weights, offset, *_ in fit.source.batches():
        eta = np.asarray(predictor(X, theta)) + (0 if offset is None else offset)
        parts.append(np.array([y[:, 0], np.exp(eta[:, 0]), weights], float))
    y, mean, weights = np.hstack(cluster.total(fit.mesh, parts))
    counts, index = np.unique(y, return_inverse=True)
    often = np.bincount(index, weights)

    def slope(log_dispersion: float) -> float:
        """That of the log-likelihood in 1 / dispersion."""
        k = np.exp(-log_dispersion)
        rest = (mean - y) / (mean + k) - np.log1p(mean / k)
        return (often * (digamma(counts + k) - digamma(k))).sum() + (weights * rest).sum()

    low, high = np.log([_LEAST / max(np.average(y, weights=weights), 1), _MOST])
    if slope(low) >= 0 or slope(high) <= 0:
        return float(np.exp(low if slope(low) >= 0 else high))
    return float(np.exp(brentq(slope, low, high, xtol=1e-10)))


def estimated(
    fit: PreparedFit, lam: float, last: tuple[PreparedFit, Fits] | None = None
) -> tuple[PreparedFit, Fits]:
    """`by_turns`, with its status reported."""
    job, fits = by_turns(fit, lam, last)
    return job, job.reported(fits, np.array([[lam]]))


def _as_warm_start(fits: Fits) -> np.ndarray | None:
    """From far out along a ray, separation could no longer be told."""
    return None if (fits.code == SEPARABLE).any() else fits.theta


def by_turns(
    fit: PreparedFit, lam: float, last: tuple[PreparedFit, Fits] | None = None
) -> tuple[PreparedFit, Fits]:
    """The job with the best dispersion at this lam, and its fit. `last` is a nearby pair."""
    if fit.targets > 1:
        raise ValueError(
            "A dispersion is estimated for one target. Fit them one at a time, or pass "
            "NegativeBinomial(dispersion)."
        )
    lams, tol = np.array([[lam]]), fit.tolerances(path=False).tol
    job, warm_start = (
        (fit.with_family(NegativeBinomial(1.0)), None)
        if last is None
        else (last[0], _as_warm_start(last[1]))
    )
    for _ in range(_MOST_TURNS):
        fits = job.optima(lams, warm_start=warm_start)
        before, after = job.family.dispersion, _most_likely(job, fits.theta[0])  # type: ignore[attr-defined]
        warm_start = _as_warm_start(fits)
        # A coefficient with no estimate leaves the means, and so the dispersion, well defined.
        failed = np.isin(fits.code, (Status.MAX_STEPS, Status.DIVERGED)).any()
        # What matters is the change in each row's variance, mean * (1 + dispersion * mean).
        if abs(after - before) <= tol * (after + 0.1 / fit.moments.mean[-1]) or failed:
            break
        job = fit.with_family(NegativeBinomial(after))
    else:
        fits.code[...] = Status.MAX_STEPS
    return job, fits


def at_rest(fit: PreparedFit) -> PreparedFit:
    """With the dispersion at lam_max, or that of the mean alone if there is no such lam."""
    if fit.penalty.traits.selects:
        return estimated(fit, fit.eps**-4 * float(fit.moments.weight))[0]
    null = fit.regression().scaled().null[None]
    return fit.with_family(
        NegativeBinomial(_most_likely(fit, np.asarray(fit.regression().scaling.to_original(null))))
    )
