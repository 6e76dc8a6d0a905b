"""Least squares with a smooth penalty, in closed form: one factorization for all lams."""

from typing import NamedTuple

import numpy as np

from jaxreg.design.standardization import Gram
from jaxreg.linalg import pencil
from jaxreg.linalg.pencil import Pencil
from jaxreg.linalg.products import matmul
from jaxreg.objective.status import error_scale
from jaxreg.paths.problem import Fits


class RidgeFactors(NamedTuple):
    pencil: Pencil
    divisors: np.ndarray  # one more axis than lams
    error: np.ndarray  # for each lam, the relative error that rounding in Z'Z causes

    @classmethod
    def of(
        cls, zz: np.ndarray, ridge: np.ndarray, lams: np.ndarray, eps: float
    ) -> "RidgeFactors | None":
        """For Z'Z + lam diag(ridge). None if Z'Z has lost too many digits to be factored."""
        least, most = lams.min(), lams.max()
        lam = most if least == most else np.clip(pencil.typical_lam(ridge), least, most)
        system = zz.copy()
        system.flat[:: len(zz) + 1] += lam * ridge + (zz.diagonal() == 0)
        basis, growth = pencil.cholesky_whitening(system)
        if not growth * eps < pencil.SOUND:
            return None
        factors = Pencil.of(basis, ridge, lam, rotate=least < most)
        divisors = np.asarray(factors.divisors(lams[..., None]))
        stretch = lams[..., None] / lam if lam else 0
        error = eps * (((factors.basis**2).sum(0) + stretch) / divisors).max(-1)
        return cls(pencil=factors, divisors=divisors, error=np.asarray(error))


def closed_form(gram: Gram, ridge: np.ndarray, lams: np.ndarray, eps: float) -> Fits | None:
    """theta of shape (count, targets, n + 1), for lams of shape (count, 1 or targets)."""
    zz, zy, yy = map(np.asarray, gram)
    factors = RidgeFactors.of(zz, ridge, lams, eps)
    if factors is None:
        return None
    theta = np.asarray(factors.pencil.solve(zy, factors.divisors))
    gradient = matmul(theta, zz) + lams[..., None] * ridge * theta - zy
    step = factors.pencil.solve(gradient, factors.divisors)
    scale = error_scale(theta, np.arange(len(zz)) > 0, np.sqrt(yy)[:, None], eps)
    residual = np.maximum((np.abs(step) / scale).max(-1), factors.error)
    return Fits(theta=theta - step, residual=residual, code=np.zeros(residual.shape, np.int32))
