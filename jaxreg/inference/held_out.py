"""Errors of least squares on held-out rows, from the moments of those rows alone."""

import numpy as np

from jaxreg.design.moments import Moments
from jaxreg.linalg.pencil import SOUND, Pencil, cholesky_whitening, typical_lam
from jaxreg.linalg.products import matmul
from jaxreg.newton.ridge import gram_error
from jaxreg.paths.regression import Regression


def squared_errors(theta: np.ndarray, held: Moments, eps: float) -> tuple[np.ndarray, float]:
    """Mean squared errors for theta of shape (lams, targets, n + 1), and their relative error."""
    n, centred = theta.shape[-1] - 1, held.about(held.mean)
    assert centred.xx is not None and centred.xy is not None
    slopes = theta[..., 1:]
    level = theta[..., 0] + matmul(slopes, held.mean[:n]) - held.mean[n:]
    spread = (slopes * (matmul(slopes, centred.xx) - 2 * centred.xy.T)).sum(-1)
    errors = np.asarray(level**2 + (centred.second[n:] + spread) / held.weight)
    return errors, _relative(
        eps * (held.variance[n:] + matmul(slopes**2, held.variance[:n])), errors
    )


def ridge_errors(trained: Regression, held: Moments, lams: np.ndarray) -> tuple[np.ndarray, float]:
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
        return np.zeros((len(lams), trained.targets)), np.inf
    basis, s, _ = pencil = Pencil.of(whitening, ridge, lam, rotate=np.ptp(lams) > 0)
    divisors = pencil.divisors(lams[:, None])
    a, coupling = matmul(fitted.zy, basis), matmul(basis.T, matmul(test.zz, basis))
    gaps, speed = s[:, None] - s, (abs(lams - lam)[:, None] / divisors).max(0)
    # For nearly equal d_j and d_k, the mean of 1 / d^2 is right to second order.
    close = abs(gaps) * np.maximum(speed, speed[:, None]) <= eps ** (1 / 3)
    near = a * matmul(a, coupling * close)
    far = a * s * matmul(a, np.where(close, 0, coupling / gaps).T)
    linear = 2 * (far - a * matmul(test.zy, basis))
    errors = np.asarray(test.yy + matmul(1 / divisors, linear.T) + matmul(divisors**-2, near.T))
    noise = eps * (test.yy + matmul(1 / divisors, abs(linear).T))
    return errors, max(
        float(gram_error(pencil, lams[:, None], eps).max()), _relative(np.asarray(noise), errors)
    )


def _relative(noise: np.ndarray, errors: np.ndarray) -> float:
    return float((noise / np.maximum(errors, np.finfo(float).tiny)).max())
