"""The covariance of one target's coefficients, for a fit with no penalty.

With H for the information of the mean loss, and W for the total weight, there are two estimates:

    model-based     H^-1 / W, which holds if the family describes y
    sandwich        the sum of d d' over rows or groups, where d = H^-1 score (Huber, 1967)

d is a row's or group's *influence* on the estimate. `information.py` supplies H and the scores, and
`jackknife.py` sums the influences. Both work in a basis in which H is about the identity. The
result is then mapped to the coefficients in the units of X, as T' M T. M is called the *meat* of
the sandwich, and T is `to_coefficients`, whose rows are the basis vectors as changes in theta.

H may be singular. It is then inverted in the directions that curve, and the others are recorded
(see `undecided.py`). `workflows/assessment/errors.py` calls this module.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.design.views import SparseMatrix
from jaxreg.inference import sparse_jackknife, undecided
from jaxreg.inference.at_fit import CurvatureAtFit
from jaxreg.inference.information import SPARSE_NUMBERS_PER_ROW, LossInBasis, Passes
from jaxreg.inference.jackknife import Influences, Sandwich, by_groups, by_rows
from jaxreg.inference.sparse_jackknife import SparseInfluences
from jaxreg.linalg.arrays import ratio
from jaxreg.linalg.dense import eigh
from jaxreg.linalg.products import matmul
from jaxreg.paths.regression import Regression

# The information's eigenvalues are about 1 in the basis. One below eps to this power counts as 0,
# which is 5e-7 in float64 and 2e-3 in float32. The exact value is a tuning choice.
_NEGLIGIBLE_POWER = 0.4
# A flat direction involves a standardized coefficient only if it moves it by more than this, and by
# more than the negligible amount above. A smaller move is put down to rounding.
_MIN_INVOLVEMENT = 1e-6


class Uncertainty(NamedTuple):
    """A covariance, which holds only for contrasts orthogonal to the rows of `flat` and `lost`.

    The coefficients are in the units of X, one class after another. `flat` and `lost` are mixtures
    of directions, as in `undecided.py`.
    """

    matrix: np.ndarray
    flat: np.ndarray  # the directions in which the loss does not curve
    lost: np.ndarray  # the directions that a single row or group determines


class Covariance:
    """The covariance estimates of one fit. theta is a flat vector in standardized coordinates.

    `with_parameter` allows for the error in a parameter of the family that was estimated beside
    theta, such as the negative binomial's. If the fit is `separable`, the directions along which it
    has run off towards infinity count as flat.
    """

    def __init__(
        self,
        regression: Regression,
        target: int,
        theta: np.ndarray,
        passes: Passes,
        *,
        with_parameter: bool,
        separable: bool,
    ) -> None:
        self.regression = regression
        self.passes = passes
        self.total_weight = float(regression.moments.weight)
        self.negligible = regression.eps**_NEGLIGIBLE_POWER

        # A basis taken at a separable fit would give even its divergent directions a curvature of
        # 1. In the basis of the null model, which has only an intercept, theirs is next to 0.
        problem = regression.scaled(target)
        basis_point = np.asarray(problem.null) if separable else theta
        self.curvature = CurvatureAtFit.of(problem, basis_point, lam=0.0)

        self.loss = LossInBasis(
            regression,
            target,
            theta,
            self.curvature,
            passes,
            with_parameter=with_parameter,
            separable=separable,
        )

    def from_model(self) -> Uncertainty:
        """Return the model-based H^-1 / W. The caller multiplies it by the dispersion, if any."""
        # The derivatives in the parameter are known only at the observed y.
        information = self.loss.information(expected=not self.loss.with_parameter)
        inverse, flat = self._invert(information)

        # `inverse` has a 1 in each flat direction. The product inverse' H inverse has a 0 there,
        # and equals H^-1 in the other directions.
        to_coefficients = matmul(inverse, self._in_units_of_x(self.loss.directions))
        matrix = _sandwich(to_coefficients, information / self.total_weight)
        return Uncertainty(matrix=matrix, flat=flat, lost=np.zeros_like(flat))

    def from_scores(self, groups: int, repeated: bool, jackknife: bool) -> Uncertainty:
        """Return the sandwich estimate, clustered in this many groups, or by row if that is 0.

        With `repeated`, a weight of 2 stands for two independent rows, and otherwise for one row
        that counts double. With `jackknife`, each influence is corrected for its leverage (HC3).
        """
        information = self.loss.information(expected=False)
        inverse, flat = self._invert(information)

        # The jackknife needs a basis in which the rows' informations add up to exactly I. Cox's
        # model has one more direction there, which is no coefficient and is cut off by [:size].
        size = len(self.loss.directions)
        eigenvectors, roots = self._principal_directions(information)
        whitening = eigenvectors / roots
        score_to_influence = matmul(inverse, eigenvectors[:size] * roots)
        to_coefficients = matmul(whitening[:size].T, self._in_units_of_x(self.loss.directions))

        sandwich = Sandwich(to_coefficients, jackknife=jackknife, eps=self.regression.eps)
        sparse_blocks = self._sparse_influences(repeated)
        one_pass = partial(self._influences, score_to_influence, whitening, repeated)
        if sparse_blocks is not None:
            basis = matmul(whitening.T, self.loss.directions[:, 0])
            if groups:
                meat, lost = sparse_jackknife.by_groups(sparse_blocks, groups, basis, sandwich)
            else:
                meat, lost = sparse_jackknife.by_rows(sparse_blocks, basis, sandwich)
        elif not groups:
            meat, lost = by_rows(one_pass(), sandwich)
        elif self.loss.fits_in_memory:
            kept = list(one_pass())
            meat, lost = by_groups(lambda: kept, groups, sandwich)
        else:
            meat, lost = by_groups(one_pass, groups, sandwich)

        matrix = _sandwich(to_coefficients, self.passes.total(meat))
        return Uncertainty(matrix=matrix, flat=flat, lost=self.passes.total(lost))

    def _invert(self, information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inverse of the information, and mixtures of the directions that are flat.

        The inverse has the shape (unknowns, directions), in the terms of `information.py`, since
        the error of the family's parameter is not reported. A flat direction is given a curvature
        of 1, which leaves the other directions as they are.
        """
        basis = self.curvature.basis
        size = len(self.loss.directions)
        system = information.copy()
        among_directions = system[:size, :size]  # This view leaves out the family's parameter.

        # A shift of all classes is flat, and so is a column of zeros, which marks collinearity.
        among_directions += matmul(basis.T, matmul(self.curvature.added, basis))
        among_directions += np.diag(~basis.any(0))

        # What is flat even now has lost its curvature at the fit, as under separation.
        eigenvalues, eigenvectors = eigh(among_directions)
        divergent = np.asarray(eigenvectors[:, eigenvalues < self.negligible])
        among_directions += matmul(divergent, divergent.T)

        flat = np.vstack([self.curvature.flat_directions(), matmul(basis, divergent).T])
        return np.linalg.inv(system)[:, :size], self._mixtures(flat)

    def _principal_directions(self, information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvectors of the rows' summed information, and the eigenvalues' roots.

        Directions of negligible curvature are left out.
        """
        if self.regression.family.couples_rows:
            eigenvalues, eigenvectors = eigh(self.loss.poisson_information())
        else:
            size = len(self.loss.directions)
            eigenvalues, eigenvectors = eigh(information[:size, :size])

        curved = eigenvalues > self.negligible
        return np.asarray(eigenvectors[:, curved]), np.sqrt(eigenvalues[curved])

    def _weight_of_one(self, weights: np.ndarray, repeated: bool) -> np.ndarray:
        """Return the weight of one independent observation in each row."""
        return np.full_like(weights, 1 / self.total_weight) if repeated else weights

    def _influences(
        self, score_to_influence: np.ndarray, whitening: np.ndarray, repeated: bool
    ) -> Iterable[Influences]:
        """Yield the influences of each block, in the jackknife's basis."""
        for rows in self.loss.rows():
            weight = self._weight_of_one(rows.weights, repeated)
            root_weight = weight[..., None] ** 0.5
            yield Influences(
                influences=weight * matmul(self.loss.scores(rows), score_to_influence),
                roots=root_weight * matmul(self.loss.information_roots(rows), whitening),
                counts=np.asarray(ratio(rows.weights, weight))[:, 0],
                group=rows.group,
            )

    def _sparse_influences(self, repeated: bool) -> list[SparseInfluences] | None:
        """Return the blocks for `sparse_jackknife.py`, or None if its sums do not apply."""
        family = self.regression.family
        if family.n_outputs > 1 or not self.loss.suits_sparse_sums:
            return None

        blocks = []
        for block, group in self.passes.blocks(SPARSE_NUMBERS_PER_ROW):
            if not isinstance(block.X, SparseMatrix):
                return None
            eta, y, weights = (part[:, 0] for part in self.loss.eta_y_and_weights(block))
            weight = self._weight_of_one(weights, repeated)
            influences = SparseInfluences(
                Z=block.X,
                gradients=weight * family.gradient(eta, y),
                curvatures=weight * np.clip(family.hessian_diagonal(eta, y), 0, None),
                counts=np.asarray(ratio(weights, weight)),
                group=group,
            )
            blocks.append(influences)
        return blocks

    def _in_units_of_x(self, changes: np.ndarray) -> np.ndarray:
        """Turn changes in the standardized theta into flat rows of changes in the coefficients."""
        # The mean of y is part of the intercept, but not of a change in it.
        scaling = self.regression.scaling._replace(y_centre=np.zeros(1))
        unscaled = np.asarray(scaling.to_original(changes))

        # Cox's columns are centred though it has no intercept, which must stay at 0.
        unscaled[..., 0] *= self.regression.intercept
        return unscaled.reshape(-1, self.loss.theta.size)

    def _mixtures(self, flat: np.ndarray) -> np.ndarray:
        """Return the `undecided` mixtures of directions that are given on the active entries."""
        moves = self._in_units_of_x(self.loss.shaped_as_theta(flat))

        # This is the most that each coefficient moves if every standardized one moves by 1.
        scaling = self.regression.scaling
        slope_units = scaling.inv_scale[1:]
        intercept_unit = 1 + np.abs(scaling.centre) @ slope_units
        units = np.tile(np.append(intercept_unit, slope_units), len(self.loss.theta))

        noise = max(_MIN_INVOLVEMENT, self.negligible) * units
        return undecided.mixed(flat, moves, noise)


def _sandwich(to_coefficients: np.ndarray, meat: np.ndarray) -> np.ndarray:
    """Return T' M T, made exactly symmetric."""
    covariance = matmul(to_coefficients.T, matmul(meat, to_coefficients))
    return (covariance + covariance.T) / 2
