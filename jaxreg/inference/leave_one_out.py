"""Leave-one-out predictions on the host, from one fit to all the rows.

`OneStep` takes the Newton step of `newton/leverage.py`, for any family, at one lam and target.
`RidgeSmoother` is the special case of ridge regression. There the step is exact, and reduces to

    held-out residual = residual / (1 - leverage),

which one factorization gives for all lams and targets (Golub, Heath and Wahba, 1979).

In `workflows/holdout/`, `one_step.py` builds the first and `leave_one_out.py` the second. Each then
passes in the rows a block at a time. Blocks are standardized (`design/standardization.py`), and
their weights sum to 1 over all the blocks.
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

# A ridge is factored at no less than this share of its typical lam. A smaller lam resolves small
# eigenvalues better, but leaves collinear columns nearer to singular. The value is a tuning choice.
_MIN_FACTORED_LAM = 1e-6

# A direction's curvature is part penalty and part loss. A part within this many rounding errors of
# 0 counts as 0. The loss's part is found by subtraction, and is then divided by, so it has the
# wider margin. Both values are tuning choices.
_PENALTY_ROUNDINGS = 10
_LOSS_ROUNDINGS = 500

# A lam of 0 is taken as a limit, since a row that is fitted exactly would give 0 / 0. In its place
# stands the factored lam times eps to this power, which is far below rounding and above underflow.
_ZERO_LAM_POWER = 3

# At lam 0, a row whose leverage is within eps to this power of 1 counts as fitted exactly. Its
# 1 - leverage, found by subtraction, would have lost over half of its digits.
_EXACT_FIT_POWER = 0.5

# A leverage of exactly 1 would make a row's system singular, so all are shrunk by this factor. Such
# a row is refitted in any case (`objective/leverage.py`). The step of a row that is not refitted
# changes only in about its eleventh digit.
_LEVERAGE_SHRINKAGE = 1 - np.finfo(float).eps ** 0.75


class RidgeSmoother:
    """The exact leave-one-out residuals of a ridge, at many lams. The regression must hold X'X.

    It works in the basis that makes both Z'WZ and the penalty diagonal. Each direction k of that
    basis gives a vector u_k of fitted values, and these are orthonormal under the weights. Least
    squares fits sum_k c_k u_k, and a ridge takes a share s_k of each term away. With r and h for
    the residual and leverage of least squares, those of the ridge in row i are given by

        residual = r_i + sum_k s_k c_k u_ik,        1 - leverage = 1 - h_i + w_i sum_k s_k u_ik^2.

    If least squares fits a row exactly, r_i and 1 - h_i are 0, and only the two sums remain. They
    keep their digits as lam nears 0, where subtracting the ridge's fitted value from y, and its
    leverage from 1, would not.
    """

    def __init__(self, regression: Regression, lams: np.ndarray) -> None:
        width = regression.penalty.size + 1
        check_size(width)
        eps = regression.eps
        self.eps = eps
        lams = lams / regression.moments.weight
        live = np.flatnonzero(regression.scaling.inv_scale)
        pencil = _ridge_pencil(regression, live, lams)

        # At the pencil's lam, each direction has a curvature of 1, which is split in two.
        from_penalty = pencil.lam * pencil.spectrum
        from_loss = 1 - from_penalty
        is_penalized = from_penalty > _PENALTY_ROUNDINGS * eps * from_penalty.max()
        from_penalty = np.where(is_penalized, from_penalty, 0)
        is_seen_by_rows = from_loss > _LOSS_ROUNDINGS * eps

        # Row k of the basis holds the coefficients whose fitted values are u_k.
        self.basis = np.zeros((len(live), width))
        self.basis[:, live] = np.where(is_seen_by_rows, pencil.basis / from_loss**0.5, 0).T

        # These are c, of shape (targets, directions), and s, of shape (lams, directions).
        self.coefficients = matmul(np.asarray(regression.gram.zy), self.basis.T)
        relative_lams = np.maximum(lams / pencil.lam, eps**_ZERO_LAM_POWER)
        penalties = relative_lams[:, None] * from_penalty
        self.shrinkage = penalties / (np.maximum(from_loss, eps) + penalties)

    def residuals(self, rows: Block) -> Array:
        """Return the held-out residuals of a block, of shape (lams, targets, rows)."""
        u = rows.X.matvec(self.basis).T
        n_directions, n_rows = u.shape
        squares = u * u

        # The gap is 1 - leverage. The parts that come from least squares are masked in the rows
        # that it fits exactly, where they are only rounding.
        unpenalized_gap = 1 - rows.weights * squares.sum(0)
        has_residual = unpenalized_gap >= self.eps**_EXACT_FIT_POWER
        gap = has_residual * unpenalized_gap + rows.weights * matmul(self.shrinkage, squares)

        removed = (self.shrinkage[:, None] * self.coefficients).reshape(-1, n_directions)
        residuals = matmul(removed, u).reshape(len(self.shrinkage), -1, n_rows)
        residuals += has_residual * (rows.y.T - matmul(self.coefficients, u))
        residuals /= gap[:, None]
        return residuals


def _ridge_pencil(regression: Regression, live: np.ndarray, lams: np.ndarray) -> Pencil:
    """Diagonalize Z'WZ and the ridge penalty together, on the coefficients `live`."""
    problem = regression.scaled(from_rows=True).restricted(live)
    ridge = problem.penalty.l2

    # With more rows than coefficients, Z'WZ needs little help from the penalty to be factored.
    lam = float(typical_lam(ridge))
    if problem.rows > problem.size:
        lam = max(min(lam, lams.max()), _MIN_FACTORED_LAM * lam)

    gram = np.asarray(regression.gram.zz)[np.ix_(live, live)]
    point = Point.with_hessian(problem.null[None], gram)
    whitening = whiten(problem.at(np.array(lam)), point)
    return Pencil.of(whitening.basis, ridge, lam, rotate=True)


class OneStep:
    """Leave-one-out predictions by one Newton step, for one target at one lam.

    theta is the fit to all the rows, as a flat vector in standardized coordinates. With B B' for
    the inverse of its Hessian, a row z has the sensitivity z' H^-1 z = (B'z)'(B'z).
    """

    def __init__(self, regression: Regression, target: int, theta: np.ndarray, lam: float) -> None:
        problem = regression.scaled(target)
        classes = regression.family.n_outputs
        lam = lam / float(regression.moments.weight)
        check_size(len(active_entries(problem, theta, lam)))

        y_spread = float(regression.scaling.y_spread[target])
        self.response = Response(regression.family, target, y_spread)
        self.theta = theta.reshape(1, classes, -1)

        entries, _, _, basis = CurvatureAtFit.of(problem, theta, lam)
        class_of_entry, column_of_entry = np.divmod(entries, self.theta.shape[-1])
        used_columns = np.union1d(0, column_of_entry)  # of Z, whose column 0 is the intercept's

        # A device compiles a program for each shape, so sizes are rounded up to a few "buckets".
        bucket = regression.design().bucket
        n_columns = bucket(len(used_columns))
        n_directions = bucket(max(len(entries), 1))

        # These are the columns of X to read, and for each class the part of B' that acts on them.
        # The padding repeats columns, which then meet zeros in the bases.
        self.columns = np.resize(used_columns[1:] - 1, n_columns - 1)
        self.bases = np.zeros((classes, n_directions, n_columns))
        positions = used_columns.searchsorted(column_of_entry)
        self.bases[class_of_entry, : len(entries), positions] = basis

    @property
    def numbers(self) -> int:
        """How many numbers `predictors` holds for each row, which sets the size of a block."""
        classes, n_directions, _ = self.bases.shape
        return 2 * classes * n_directions  # B'z is held twice while it is stacked

    def predictors(self, rows: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the held-out eta, y and the leverage of each row of a block.

        eta and y have the shape (rows, classes), and the leverages (rows,). With several classes a
        row's leverage is a matrix, and an upper bound on its largest eigenvalue is returned.
        """
        family = self.response.family
        z = rows.X.take(self.columns)
        whitened = namespace(rows.y).stack([z.matvec(basis) for basis in self.bases], axis=1)
        eta = derivatives.predictor(rows, self.response, self.theta)[0]

        # The block may lie on a device. What remains to do is small, and is done on the host.
        per_row = (eta, self.response.column(rows.y), rows.weights, row_grams(whitened))
        eta, y, weights, sensitivities = jax.device_get(per_row)

        curvatures = row_curvatures(family, eta, y, weights)
        gradients = weights[:, None] * family.gradient(eta, y)
        leverages = np.asarray(row_leverages(sensitivities, curvatures)) * _LEVERAGE_SHRINKAGE
        step = leave_out_step(sensitivities, leverages, gradients)
        return np.asarray(eta + step), y, np.asarray(largest_eigenvalue(leverages))
