"""The loss of many fits to one X, each with its own row weights. Folds and resamples share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxreg.design.protocol import Design
from jaxreg.paths.losses import EVERY_LANE, Evaluation, Request, RowLoss


@dataclass(frozen=True)
class ReweightedLoss(RowLoss):
    """The design has a column of weights for each fit. The lanes are ordered by fit."""

    scale: np.ndarray  # (fits, coefficients) turns a fit's coefficients into the shared ones
    lanes: int  # of each fit

    @classmethod
    def of_fits(cls, rows: RowLoss, design: Design, scale: np.ndarray, lanes: int = 1) -> Self:
        return cls(design, rows.response, rows.width, rows.entries, scale, lanes)

    def evaluate(self, requests: Sequence[Request]) -> list[Evaluation]:
        [request] = requests
        assert request.place is not None
        fit = request.place // self.lanes
        scale, hessians = self.scale[fit], None
        if request.anchor == EVERY_LANE:
            loss, gradient, hessians = self.with_own_hessians(
                request.theta * scale, request.damping, fit
            )
            assert hessians is not None
            hessians = hessians * (scale[:, :, None] @ scale[:, None])
        else:
            response = self.response._replace(fits=self._padded(fit))
            plain = RowLoss(self.design, response, self.width, self.entries)
            loss, gradient, _ = plain.evaluate([Request(request.theta * scale)])[0]
        return [Evaluation(loss=loss, gradient=gradient * scale, hessian=hessians)]
