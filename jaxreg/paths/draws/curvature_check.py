"""Whether a draw has kept the full fit's curvature.

A borrowed Hessian would hide an error in a direction that a draw has lost, as when it lacks a rare
category. A sample of a draw's rows is a cheap way to show that it has lost none.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from jaxreg.design.host import HostDesign
from jaxreg.paths.draws.shared import FullFit
from jaxreg.paths.losses import RowLoss

# Rows for each coefficient. The larger sample is for draws that the smaller leaves in doubt.
_SAMPLED = 6, 20


class Sample(NamedTuple):
    rows: np.ndarray
    design: HostDesign  # standardized, and weighted to stand for all the rows


class CurvatureCheck:
    def __init__(self, full: FullFit, sample: Callable[[int], Sample], all_rows: bool) -> None:
        """`sample(size)` gives about so many rows, or all if there are no more."""
        self.problem, self.sample = full.problem, cache(sample)
        live, rows = int(np.count_nonzero(self.problem.inv_scale)), self.problem.rows
        self.sizes = sorted({rows if all_rows else min(each * live, rows) for each in _SAMPLED})

    def passes(
        self, factors: np.ndarray, theta: np.ndarray, entries: np.ndarray, least: np.ndarray
    ) -> bool:
        """Whether a draw's Hessian at theta, among these entries, exceeds `least`."""
        hessians = (
            self._hessian(self.sample(size), factors, theta, entries) for size in self.sizes
        )
        return any(not lapack.dpotrf(hessian - least)[1] for hessian in hessians)

    def _hessian(
        self, sample: Sample, factors: np.ndarray, theta: np.ndarray, entries: np.ndarray
    ) -> np.ndarray:
        whole, design = self.problem.loss, sample.design
        assert isinstance(whole, RowLoss)
        own = design.reweighted(design.weights * factors[sample.rows])
        return replace(whole, design=own).restricted(entries).hessian(theta[entries])
