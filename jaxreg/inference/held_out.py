"""How least squares fares on held-out rows, from the moments of those rows alone."""

from typing import NamedTuple

import numpy as np

from jaxreg.design.moments import Moments
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.pencil import SOUND, Pencil, cholesky_whitening, typical_lam
from jaxreg.linalg.products import matmul
from jaxreg.newton.ridge import gram_error
from jaxreg.objective.metrics import Agreement
from jaxreg.paths.regression import Regression


class RidgeFits(NamedTuple):
    """A ridge's fits at all lams and for all targets, in the room that one lam takes."""

    rotated: Array  # (targets, n + 1), Z'y in the pencil's basis
    basis: Array
    divisors: Array  # (lams, n + 1)
    scaling: Standardization

    def at(self, chosen: np.ndarray) -> np.ndarray:
        """theta, (targets, n + 1), from the place of one lam for all targets, or of one each."""
        scaled = matmul(self.rotated / self.divisors[chosen], self.basis.T)
        return np.asarray(self.scaling.to_original(scaled * self.scaling.live))


class Estimate(NamedTuple):
    moments: Agreement  # with the axes (lams, targets)
    rounding: float  # the largest relative error in a squared error
    variance_rounding: float  # and in the variance of the predictions
    ridge: RidgeFits | None = None


def _agreement(held: Moments, mean: Array, variance: Array, covariance: Array) -> Agreement:
    """From the predictions' mean less that of y, their variance, and their covariance with y."""
    targets = slice(-mean.shape[-1], None)
    return Agreement(
        rows=held.n_rows,
        weight=held.weight,
        y_mean=held.mean[targets],
        fit_mean=held.mean[targets] + mean,
        y_variance=held.variance[targets],
        fit_variance=variance,
        covariance=covariance,
        squared_error=mean**2 + held.variance[targets] + variance - 2 * covariance,
    )


def of_fits(theta: np.ndarray, held: Moments, eps: float) -> Estimate:
    """For theta of shape (lams, targets, n + 1)."""
    n, centred, slopes = theta.shape[-1] - 1, held.about(held.mean), theta[..., 1:]
    assert centred.xx is not None and centred.xy is not None
    found = _agreement(
        held,
        mean=theta[..., 0] + matmul(slopes, held.mean[:n]) - held.mean[n:],
        variance=(slopes * matmul(slopes, centred.xx)).sum(-1) / held.weight,
        covariance=(slopes * centred.xy.T).sum(-1) / held.weight,
    )
    noise = eps * matmul(slopes**2, held.variance[:n])
    return Estimate(
        moments=found,
        rounding=_relative(noise + eps * found.y_variance, found.squared_error),
        variance_rounding=_relative(noise, found.fit_variance),
    )


def of_ridge(trained: Regression, held: Moments, lams: np.ndarray) -> Estimate | None:
    """The same for ridge, without forming the coefficients of each lam and target.

    In the pencil's basis the coefficients are a_k / d_k with d_k = 1 + t s_k, t = lam - lam_0.
    Partial fractions, 1 / (d_j d_k) = (s_j / d_j - s_k / d_k) / (s_j - s_k), turn the quadratic
    term into sums over k alone, so the matrix products are done once for all lams.
    """
    fitted, test, eps = trained.gram, trained.scaling.gram(held), trained.eps
    lams, ridge = lams / trained.moments.weight, trained.scaled_penalty.l2
    lam = np.clip(typical_lam(ridge), lams.min(), lams.max())
    whitening, growth = cholesky_whitening(fitted.zz + np.diag(lam * ridge + ~trained.scaling.live))
    if not growth * eps < SOUND:
        return None
    basis, s, _ = pencil = Pencil.of(whitening, ridge, lam, rotate=np.ptp(lams) > 0)
    divisors = pencil.divisors(lams[:, None])
    a, coupling = matmul(fitted.zy, basis), matmul(basis.T, matmul(test.zz, basis))
    gaps, speed = s[:, None] - s, (abs(lams - lam)[:, None] / divisors).max(0)
    # For nearly equal d_j and d_k, the mean of 1 / d^2 is right to second order.
    close = abs(gaps) * np.maximum(speed, speed[:, None]) <= eps ** (1 / 3)
    near = a * matmul(a, coupling * close)
    far = a * s * matmul(a, np.where(close, 0, coupling / gaps).T)
    scaling, n = trained.scaling, trained.penalty.size
    z_mean = np.append(1, held.mean[:n] - scaling.centre) * scaling.inv_scale
    y_mean, inverse = held.mean[n:] - scaling.y_centre, 1 / divisors
    mean, cross = (matmul(inverse, (a * matmul(v, basis)).T) for v in (z_mean, test.zy))
    square = 2 * matmul(inverse, far.T) + matmul(inverse**2, near.T)
    found = _agreement(
        held, mean=mean - y_mean, variance=square - mean**2, covariance=cross - mean * y_mean
    )
    noise = eps * (2 * matmul(inverse, abs(far).T) + abs(square))
    rounding = _relative(noise + eps * (test.yy + 2 * np.abs(cross)), found.squared_error)
    return Estimate(
        ridge=RidgeFits(rotated=a, basis=basis, divisors=divisors, scaling=scaling),
        moments=found,
        rounding=max(float(gram_error(pencil, lams[:, None], eps).max()), rounding),
        variance_rounding=_relative(noise, found.fit_variance),
    )


def _relative(noise: Array, values: Array) -> float:
    return float((noise / np.maximum(values, np.finfo(float).tiny)).max())
