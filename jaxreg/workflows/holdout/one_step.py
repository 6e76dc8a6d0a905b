"""Approximate leave-one-out: each row's prediction after one Newton step away from the full fit.

The step is good while a row's leverage is well below 1 (Rahnama Rad and Maleki, 2020). A row of
high leverage nearly decides its own prediction, and the step fails for it. Such a row is left out
and the model is really refitted.

In this module, a `lam` of type int is an index into `Approximation.lams`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TypeAlias

import numpy as np

from jaxreg.data import cluster, placement
from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Source
from jaxreg.data.summary_checks import NoFiniteFit
from jaxreg.design.block import Block
from jaxreg.inference.leave_one_out import OneStep
from jaxreg.objective.leverage import FEW_ROWS, trusted_leverage
from jaxreg.paths.fits import Fits
from jaxreg.paths.progress import listener, uncounted
from jaxreg.paths.regression import Regression
from jaxreg.wording import row
from jaxreg.workflows.holdout import degenerate
from jaxreg.workflows.holdout.fold_score import is_unconverged
from jaxreg.workflows.holdout.predictions import Predictions
from jaxreg.workflows.holdout.validation import Validation
from jaxreg.workflows.spec import Spec

# This many rows may be refitted for each lam and target, which covers every row of a small table.
MAX_REFITS = FEW_ROWS

# A callback that takes the index of a lam, a target, and some rows' predictions for those two.
Receiver: TypeAlias = Callable[[int, int, Predictions], None]
# refits[position][index of a lam] lists the targets for which that row needs a refit.
_Refits: TypeAlias = dict[int, dict[int, list[int]]]


def standardized_blocks(
    regression: Regression, rows: Source, numbers_a_row: int
) -> Iterator[tuple[Batch, Block]]:
    """Yield each block of rows twice over: as it was given, and standardized."""
    for batch in placement.blocks(rows, placement.block_rows(numbers_a_row, rows)):
        yield batch, placement.standardized_block(batch, regression.family, regression.scaling)


@dataclass(frozen=True)
class Approximation:
    """The fits to all the rows, from which each row's left-out prediction is found."""

    data: Dataset
    spec: Spec
    validation: Validation
    # For a wide ridge, `regression`, `rows` and `theta` are all in the span of the dataset's rows.
    regression: Regression
    rows: Source
    lams: np.ndarray
    theta: np.ndarray  # (lams, targets or classes, coefficients)

    @cached_property
    def _scaled_theta(self) -> np.ndarray:
        scaled = np.asarray(self.regression.scaling.to_scaled(self.theta))
        return scaled.reshape(len(self.lams), self.data.targets, -1)

    def _outputs(self, target: int) -> slice:
        """Return the columns of y and of eta that belong to a target."""
        return slice(target, target + self.spec.family.n_outputs)

    def predict(
        self, stretch: list[int], most_refits: int, receive: Receiver
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pass `receive` every row's prediction at the lams whose indices are in `stretch`.

        Returns two masks. The first marks each lam that would need more than `most_refits`, and so
        lacks some rows. The second marks each lam and target at which a refit did not converge.
        """
        incomplete = np.zeros(len(self.lams), bool)
        refits: _Refits = defaultdict(lambda: defaultdict(list))
        for lam, target in product(stretch, range(self.data.targets)):
            untrusted = self._by_one_step(lam, target, receive)
            incomplete[lam] |= self.data.sum_over_processes(len(untrusted)) > most_refits
            if not incomplete[lam]:
                for position in untrusted:
                    refits[position][lam].append(target)
            listener.get()(1)
        with uncounted():
            unconverged = self._by_refits(dict(refits), receive)
        return incomplete, unconverged

    def _by_one_step(self, lam: int, target: int, receive: Receiver) -> list[int]:
        """Predict the rows of low leverage, and return the positions of the others."""
        regression = self.regression
        step = OneStep(regression, target, self._scaled_theta[lam, target], self.lams[lam])
        limit = trusted_leverage(regression.moments.n_rows)
        untrusted = []
        for batch, block in standardized_blocks(regression, self.rows, step.numbers):
            y = batch.y[:, self._outputs(target)]
            eta, centred_y, leverage = step.predictors(block)
            if regression.family.shift_invariant:
                # The block's y has lost its mean and its offset, and eta with it.
                eta = y + (eta - centred_y)
            is_trusted = leverage <= limit
            if is_trusted.any():
                predictions = Predictions.of(batch._replace(y=y), eta)
                receive(lam, target, predictions.pick(is_trusted))
            untrusted += batch.position[~is_trusted].tolist()
        return untrusted

    def _by_refits(self, refits: _Refits, receive: Receiver) -> np.ndarray:
        """Predict the other rows, and return where a refit did not converge.

        The lams of one row make one path. Every process takes part in the refits of every row.
        """
        data = self.data
        unconverged = np.zeros((len(self.lams), data.targets), bool)
        left_out = self._rows_at(list(refits))
        for owner, by_position in enumerate(data.gather(refits)):
            for position, targets_by_lam in by_position.items():
                is_here = owner == cluster.process(data.mesh)
                indices = sorted(targets_by_lam)
                fits = self._without_row(position, is_here, indices)
                unconverged[indices] |= is_unconverged(data, fits)
                if is_here:
                    self._pass_on(left_out[position], fits, targets_by_lam, receive)
        return unconverged

    def _rows_at(self, positions: list[int]) -> dict[int, Batch]:
        """Return each of those rows as a batch. If no process wants any, there is no pass."""
        if not self.data.sum_over_processes(len(positions)):
            return {}
        return {
            int(batch.position[index]): batch.pick(np.array([index]))
            for batch in self.data.batches()
            for index in np.flatnonzero(np.isin(batch.position, positions))
        }

    def _without_row(self, position: int, is_here: bool, indices: list[int]) -> Fits:
        """Return the fits at those lams without one row, which this or another process holds."""

        def without(batch: Batch) -> Batch:
            return batch.scaled_by(batch.position != position) if is_here else batch

        rows = self.data.source.map(without)
        if self.validation.degenerate.any():
            rows = degenerate.moved_inside_range(self.data, rows)
        others = self.data.reweighted(rows)

        spec = self.spec.for_scoring()
        lams = self.lams[indices, None]
        # A wide ridge's theta is in the span of the rows, so it cannot start a fit to X itself.
        warm_start = self.theta[indices] if self.rows is self.data.source else None
        try:
            fits = spec.optima(others, lams, path=True, warm_start=warm_start)
        except NoFiniteFit as error:
            raise NoFiniteFit(f"With {row(position)} left out: {error}") from None
        spec.report(others, fits, lams, " with a row left out")
        return fits

    def _pass_on(
        self, left_out: Batch, fits: Fits, targets_by_lam: dict[int, list[int]], receive: Receiver
    ) -> None:
        eta = left_out.eta(fits.theta)
        for place, lam in enumerate(sorted(targets_by_lam)):
            for target in targets_by_lam[lam]:
                outputs = self._outputs(target)
                batch = left_out._replace(y=left_out.y[:, outputs])
                receive(lam, target, Predictions.of(batch, eta[:, place, outputs]))
