"""Each row's prediction from a fit without it, by its leverage.

This is exact for ridge (Golub, Heath and Wahba, 1979), and else one Newton step from the full fit
(Rahnama Rad and Maleki, 2020).
"""

import jax
import numpy as np

from jaxreg.design.block import Block
from jaxreg.inference.at_fit import CurvatureAtFit, active_entries
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.pencil import Pencil, typical_lam
from jaxreg.linalg.products import matmul, row_grams
from jaxreg.newton import derivatives
from jaxreg.newton.derivatives import Response
from jaxreg.newton.hessians.whitened import whiten
from jaxreg.newton.leverage import largest_eigenvalue, leave_out_step, row_curvatures, row_leverages
from jaxreg.newton.state import Point
from jaxreg.objective.leverage import check_size
from jaxreg.paths.regression import Regression


class RidgeSmoother:
    """Ridge at many lams, in an orthonormal basis of the fitted values. It needs X'X."""

    def __init__(self, regression: Regression, lams: np.ndarray) -> None:
        self.eps, lams = regression.eps, lams / regression.moments.weight
        check_size(regression.penalty.size + 1)
        self.live = np.flatnonzero(regression.scaling.inv_scale)
        problem = regression.scaled(from_rows=True).restricted(self.live)
        ridge = problem.penalty.l2
        lam = float(typical_lam(ridge))
        if problem.rows > problem.size:  # a smaller lam resolves small eigenvalues better
            lam = max(min(lam, lams.max()), 1e-6 * lam)
        zz = np.asarray(regression.gram.zz)[np.ix_(self.live, self.live)]
        whitening = whiten(problem.at(np.array(lam)), Point.with_hessian(problem.null[None], zz))
        pencil = Pencil.of(whitening.basis, ridge, lam, rotate=True)
        penalized = lam * pencil.spectrum
        fitted = 1 - penalized
        penalized = np.where(penalized > 10 * self.eps * penalized.max(), penalized, 0)
        self.basis = np.zeros((len(self.live), regression.penalty.size + 1))
        self.basis[:, self.live] = np.where(
            fitted > 500 * self.eps, pencil.basis / fitted**0.5, 0
        ).T
        self.coefficients = matmul(np.asarray(regression.gram.zy), self.basis.T)
        pull = np.maximum(lams / lam, self.eps**3)[:, None] * penalized  # lam 0 as a limit
        # The share of each direction that the penalty takes away, for each lam.
        self.removed = pull / (np.maximum(fitted, self.eps) + pull)

    def residuals(self, rows: Block) -> Array:
        """residual / (1 - leverage) for standardized rows, of shape (lams, targets, rows).

        Both parts are summed from what the penalty removes, and keep their digits as lam nears 0.
        """
        u, lams = rows.X.matvec(self.basis).T, len(self.removed)
        shares = u * u
        rest = 1 - rows.weights * shares.sum(0)
        unspanned = rest >= self.eps**0.5  # the others are fitted exactly at lam 0
        slack = unspanned * rest + rows.weights * matmul(self.removed, shares)
        shrunk = (self.removed[:, None] * self.coefficients).reshape(-1, len(u))
        residual = matmul(shrunk, u).reshape(lams, -1, u.shape[1])
        residual += unspanned * (rows.y.T - matmul(self.coefficients, u))
        residual /= slack[:, None]
        return residual


class OneStep:
    """For one target at one lam, where theta is in standardized coordinates."""

    def __init__(self, regression: Regression, target: int, theta: np.ndarray, lam: float) -> None:
        problem, classes = regression.scaled(target), regression.family.n_outputs
        self.response = Response(
            regression.family, target, float(regression.scaling.y_spread[target])
        )
        self.theta, lam = theta.reshape(1, classes, -1), lam / float(regression.moments.weight)
        check_size(len(active_entries(problem, theta, lam)))
        entries, _, _, basis = CurvatureAtFit.of(problem, theta, lam)
        # The basis for each class, on the columns in use, padded so that a device compiles little.
        own_class, columns = np.divmod(entries, self.theta.shape[-1])
        kept, bucket = np.union1d(0, columns), regression.design().bucket
        self.columns = np.resize(kept[1:] - 1, bucket(len(kept)) - 1)
        self.bases = np.zeros((classes, bucket(max(len(entries), 1)), len(self.columns) + 1))
        self.bases[own_class, : len(entries), kept.searchsorted(columns)] = basis

    @property
    def numbers(self) -> int:
        """How many are held for each row."""
        return 2 * self.bases[..., 0].size

    def predictors(self, rows: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For standardized rows: eta without each row, y, and each one's leverage."""
        xp, family, z = namespace(rows.y), self.response.family, rows.X.take(self.columns)
        u = xp.stack([z.matvec(basis) for basis in self.bases], axis=1)
        eta = derivatives.predictor(rows, self.response, self.theta)[0]
        on_device = eta, self.response.column(rows.y), rows.weights, row_grams(u)
        eta, y, weights, sensitivities = jax.device_get(on_device)
        leverages = row_leverages(sensitivities, row_curvatures(family, eta, y, weights))
        leverages = leverages * (1 - np.finfo(float).eps ** 0.75)  # 1 would leave no prediction
        step = leave_out_step(sensitivities, leverages, weights[:, None] * family.gradient(eta, y))
        return np.asarray(eta + step), y, np.asarray(largest_eigenvalue(leverages))
