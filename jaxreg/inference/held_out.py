"""How well least squares predicts a fold's held-out rows, from the moments of those rows alone.

The mean squared error of linear predictions needs only the means, variances and covariances of the
held-out X and y:

    squared error = (mean(fit) - mean(y))^2 + var(y) + var(fit) - 2 cov(fit, y)

So `workflows/holdout/folds.py` can score every lam without reading the rows again. But the terms
cancel when the fit is close. Each result therefore carries an estimate of its own rounding error,
and the caller goes back to the rows if that is too large.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.design.moments import ColumnSums
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.pencil import MAX_SOLVE_ERROR, Pencil, cholesky_whitening, typical_lam
from jaxreg.linalg.products import matmul
from jaxreg.newton.ridge import gram_error
from jaxreg.objective.metrics import Agreement
from jaxreg.paths.regression import Regression

# In `_mean_square`, two divisors are close if their relative gap is at most eps to this power. The
# formula for close pairs errs by gap^2, and the other by eps / gap. At this power they are equal.
_CLOSE_POWER = 1 / 3


class RidgeFits(NamedTuple):
    """A ridge's fits for all lams and targets, stored without the coefficients of each lam.

    The standardized coefficients at a lam are basis (rotated / divisors), as in `linalg/pencil.py`.
    """

    rotated: Array  # (targets, n + 1), Z'Wy in the basis
    basis: Array  # (n + 1, n + 1)
    divisors: Array  # (lams, n + 1)
    scaling: Standardization

    def at(self, chosen: np.ndarray) -> np.ndarray:
        """Return theta in the units of X, of shape (targets, n + 1).

        `chosen` holds the index of one lam for all the targets, or of a lam for each.
        """
        scaled = matmul(self.rotated / self.divisors[chosen], self.basis.T)
        return np.asarray(self.scaling.to_original(scaled * self.scaling.live))


class Estimate(NamedTuple):
    """How the predictions agree with the held-out y, and how far rounding may have spoiled that."""

    moments: Agreement  # with the axes (lams, targets)
    rounding: float  # the largest relative error in a squared error
    variance_rounding: float  # the largest relative error in a variance of the predictions
    ridge: RidgeFits | None = None  # the fits that were scored, if `of_ridge` made them


def of_fits(theta: np.ndarray, held: ColumnSums, eps: float) -> Estimate:
    """Score given fits, of shape (lams, targets, n + 1) in the units of X, on the rows `held`."""
    slopes = theta[..., 1:]
    n = slopes.shape[-1]
    centred = held.about(held.mean)
    assert centred.xx is not None and centred.xy is not None

    # The moments list the n columns of X first, and then the targets.
    agreement = _agreement(
        held,
        bias=theta[..., 0] + matmul(slopes, held.mean[:n]) - held.mean[n:],
        variance=(slopes * matmul(slopes, centred.xx)).sum(-1) / held.weight,
        covariance=(slopes * centred.xy.T).sum(-1) / held.weight,
    )

    # The variance is a sum whose terms may cancel, and its error is eps times their size.
    variance_error = eps * matmul(slopes**2, held.variance[:n])
    total_error = variance_error + eps * agreement.y_variance
    return Estimate(
        moments=agreement,
        rounding=_largest_relative(total_error, agreement.squared_error),
        variance_rounding=_largest_relative(variance_error, agreement.fit_variance),
    )


def of_ridge(trained: Regression, held: ColumnSums, lams: np.ndarray) -> Estimate | None:
    """Fit a ridge to `trained` at every lam, and score the fits on the rows `held`.

    The coefficients of each lam and target are never formed, so the matrix products are done once
    for all lams. The result is None if the training rows are too ill-conditioned for Cholesky.
    """
    eps = trained.eps
    scaling = trained.scaling
    lams = lams / trained.moments.weight
    pencil = _factor_ridge(trained, lams)
    if pencil is None:
        return None

    fits = RidgeFits(
        rotated=matmul(trained.gram.zy, pencil.basis),
        basis=pencil.basis,
        divisors=pencil.divisors(lams[:, None]),
        scaling=scaling,
    )
    inverse_divisors = 1 / fits.divisors

    def times_theta(vectors: Array) -> Array:
        """Return v'theta for each lam and target, from one vector v, or one for each target."""
        terms = fits.rotated * matmul(vectors, fits.basis)
        return matmul(inverse_divisors, terms.T)

    # The held-out rows are standardized as the training rows were, so their means are not 0.
    n = trained.penalty.size
    held_gram = scaling.gram(held)
    z_mean = np.append(1, held.mean[:n] - scaling.centre) * scaling.inv_scale
    y_mean = held.mean[n:] - scaling.y_centre

    fit_mean = times_theta(z_mean)
    mean_product = times_theta(held_gram.zy)
    mean_square, size_of_terms = _mean_square(fits, pencil, lams, held_gram.zz, eps)
    agreement = _agreement(
        held,
        bias=fit_mean - y_mean,
        variance=mean_square - fit_mean**2,
        covariance=mean_product - fit_mean * y_mean,
    )

    variance_error = eps * size_of_terms
    total_error = variance_error + eps * (held_gram.yy + 2 * np.abs(mean_product))
    rounding_in_scores = _largest_relative(total_error, agreement.squared_error)
    rounding_in_fits = float(gram_error(pencil, lams[:, None], eps).max())
    return Estimate(
        moments=agreement,
        rounding=max(rounding_in_fits, rounding_in_scores),
        variance_rounding=_largest_relative(variance_error, agreement.fit_variance),
        ridge=fits,
    )


def _factor_ridge(trained: Regression, lams: np.ndarray) -> Pencil | None:
    """Return one factorization that serves all the lams, or None if it would be inaccurate."""
    ridge = trained.scaled_penalty.l2
    lam = np.clip(typical_lam(ridge), lams.min(), lams.max())

    # A constant column has a row of zeros in Z'WZ, and a 1 on the diagonal keeps that invertible.
    system = trained.gram.zz + np.diag(lam * ridge + ~trained.scaling.live)
    whitening, error_growth = cholesky_whitening(system)
    if not error_growth * trained.eps < MAX_SOLVE_ERROR:
        return None
    return Pencil.of(whitening, ridge, lam, rotate=np.ptp(lams) > 0)


def _mean_square(
    fits: RidgeFits, pencil: Pencil, lams: np.ndarray, held_zz: Array, eps: float
) -> tuple[Array, Array]:
    """Return the mean square of the held-out predictions, and the size of the terms in that sum.

    Both have the shape (lams, targets). In the pencil's basis the coefficients are a_k / d_k, with
    d_k = 1 + t s_k. Here s is the pencil's spectrum, and t = lam - pencil.lam. With C for the
    held-out Z'WZ in that basis,

        mean square = sum_jk a_j a_k C_jk / (d_j d_k).

    That double sum would cost a matrix product for each lam. Partial fractions,

        1 / (d_j d_k) = (s_j / d_j - s_k / d_k) / (s_j - s_k),

    turn it into single sums in which only the divisors depend on lam. The fractions lose their
    digits where d_j and d_k are close, and the mean of 1 / d_j^2 and 1 / d_k^2 is used there.
    """
    a = fits.rotated
    s = pencil.spectrum
    rotated_gram = matmul(fits.basis.T, matmul(held_zz, fits.basis))

    # The relative gap between d_j and d_k is |s_j - s_k| |t| / d, at whichever lam that is largest.
    gaps = s[:, None] - s
    t_over_d = (abs(lams - pencil.lam)[:, None] / fits.divisors).max(0)
    is_close = abs(gaps) * np.maximum(t_over_d, t_over_d[:, None]) <= eps**_CLOSE_POWER

    close_terms = a * matmul(a, rotated_gram * is_close)
    distant_terms = a * s * matmul(a, np.where(is_close, 0, rotated_gram / gaps).T)

    inverse_divisors = 1 / fits.divisors
    from_distant = 2 * matmul(inverse_divisors, distant_terms.T)
    mean_square = from_distant + matmul(inverse_divisors**2, close_terms.T)
    size_of_terms = 2 * matmul(inverse_divisors, abs(distant_terms).T) + abs(mean_square)
    return mean_square, size_of_terms


def _agreement(held: ColumnSums, bias: Array, variance: Array, covariance: Array) -> Agreement:
    """Complete the predictions' moments. `bias` is their mean less that of y."""
    targets = slice(-bias.shape[-1], None)
    y_mean = held.mean[targets]
    y_variance = held.variance[targets]
    return Agreement(
        rows=held.n_rows,
        weight=held.weight,
        y_mean=y_mean,
        fit_mean=y_mean + bias,
        y_variance=y_variance,
        fit_variance=variance,
        covariance=covariance,
        squared_error=bias**2 + y_variance + variance - 2 * covariance,
    )


def _largest_relative(errors: Array, values: Array) -> float:
    """Return the largest error / value. A value that rounding made 0 or less gives a huge one."""
    return float((errors / np.maximum(values, np.finfo(float).tiny)).max())
