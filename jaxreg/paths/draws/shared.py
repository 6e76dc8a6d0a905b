"""What all the draws from one fit have in common."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.protocol import BlockFunction, Design
from jaxreg.linalg.arrays import Array
from jaxreg.paths.optimum import restored
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.regression import Regression

TIED = 1e-5  # a coefficient whose pull is within this share of lam could as well be in use


class Route(Protocol):
    def fits(self, counts: np.ndarray) -> Fits:
        """For each row of `counts`, which says how often a draw holds each row of X."""


def _column_sums(block: Block) -> tuple[Array, Array]:
    return block.X.rmatvec(block.weights), block.X.gram_diagonal(block.weights)


@dataclass(frozen=True, kw_only=True)
class FullFit:
    """The fit to all the rows. Every draw starts from it, and works in its coordinates."""

    regression: Regression
    theta: np.ndarray  # (classes, n + 1), in the units of X
    lam: float
    standardized: np.ndarray  # for each column, whether its penalty follows its sd

    @property
    def standardize(self) -> bool:
        return bool(self.standardized.any())

    @cached_property
    def problem(self) -> ScaledProblem:
        regression = self.regression
        problem = regression.scaled(from_rows=True)
        if regression.penalty.selects:
            problem.inv_scale.reshape(len(self.theta), -1)[:, regression.mirrors] = 0
        return problem

    @cached_property
    def start(self) -> np.ndarray:
        return np.asarray(self.regression.scaling.to_scaled(self.theta)).ravel()

    @property
    def scaled_lam(self) -> float:
        return self.lam / float(self.regression.moments.weight)

    @property
    def in_float64(self) -> bool:
        """A route that cannot see float32's rounding leaves it to the checks of a single fit."""
        return bool(self.regression.eps == np.finfo(float).eps)

    def spreads(self, design: Design, draws: int) -> np.ndarray:
        """What multiplies each coefficient in each draw's penalty, beside the full fit's.

        Under `standardize` that is the column's sd in the draw over its sd in all the rows.
        """
        ratio, regression = np.ones((draws, self.theta.shape[1])), self.regression
        if self.standardize and self.lam:
            [(first, second)] = design.sums([BlockFunction(_column_sums, (), draws)])
            mean, square = first[:, 1:] / first[:, :1], second[:, 1:] / first[:, :1]
            variance = regression.moments.variance[: regression.penalty.size]
            whole = variance * regression.scaling.inv_scale[1:] ** 2
            varies = square - mean**2 > regression.eps**0.5 * square
            ratio[:, 1:] = (
                np.where(self.standardized & varies & (whole > 0), (square - mean**2) / whole, 1)
                ** 0.5
            )
        return np.tile(ratio, len(self.theta))

    def in_units_of_x(self, fits: Fits) -> Fits:
        theta = restored(self.regression, fits.theta.reshape(-1, *self.theta.shape))
        return Fits(theta=theta, residual=fits.residual[:, None], code=fits.code[:, None])
