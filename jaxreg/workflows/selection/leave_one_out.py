"""Leave-one-out scores from leverages: exact for ridge, and one Newton step for the rest."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxreg.design.block import Block
from jaxreg.inference.leverage import OneStep, RidgeSmoother
from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective.penalties.quadratic import QuadraticForm
from jaxreg.paths.optimum import optimum
from jaxreg.paths.progress import listener
from jaxreg.paths.regression import Regression
from jaxreg.workflows.data import placement
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.selection.scores import Score, Scorer


def is_exact(fit: PreparedFit) -> bool:
    return fit.family.quadratic and (fit.penalty.smooth or isinstance(fit.penalty, QuadraticForm))


def _blocks(regression: Regression, source: Source, numbers: int) -> Iterator[tuple[Batch, Block]]:
    """Blocks of rows, each with so many numbers: as they were given, and standardized."""
    for batch in placement.blocks(source, placement.block_rows(numbers, source)):
        yield batch, placement.standardized_block(batch, regression.family, regression.scaling)


def _ridge(regression: Regression, source: Source, lams: np.ndarray, scorer: Scorer) -> Score:
    if not regression.plan.gram and regression.penalty.size < SQUARE_LIMIT:
        regression = replace(regression, moments=regression.design().moments(with_gram=True))
    smoother = RidgeSmoother(regression, lams)
    numbers = max(2 * regression.penalty.size, len(lams) * regression.targets)
    for batch, rows in _blocks(regression, source, numbers):
        eta = (batch.y.T - smoother.residuals(rows)).transpose(2, 0, 1)
        scorer.add(eta, batch.y, batch.weights)
    return scorer.result()


def _one_step(
    regression: Regression, source: Source, lams: np.ndarray, theta: np.ndarray, scorer: Scorer
) -> tuple[Score, np.ndarray]:
    family, targets = regression.family, regression.targets
    scaled = np.asarray(regression.scaling.to_scaled(theta)).reshape(len(lams), targets, -1)
    (mean, se), leverage = np.empty((2, len(lams), targets)), np.zeros(len(lams))
    for at, target in np.ndindex(len(lams), targets):
        step, own = OneStep(regression, target, scaled[at, target], lams[at]), scorer.blank()
        for batch, rows in _blocks(regression, source, step.numbers):
            y = batch.y[:, target : target + family.n_outputs]
            eta, scaled_y, top = step.predictors(rows)
            eta = y + (eta - scaled_y) if family.shift_invariant else eta
            own.add(eta[:, None], y, batch.weights)
            leverage[at] = np.maximum(leverage[at], top)
        score = own.result()
        mean[at, target], se[at, target] = score.mean.item(), score.se.item()
        listener.get()(1)
    return Score(weight=1.0, mean=mean, se=se), leverage


def left_out_scores(
    fit: PreparedFit, lams: np.ndarray, theta: np.ndarray | None, scorer: Scorer
) -> tuple[Score, np.ndarray]:
    """The score, and each lam's largest leverage where the score is approximate.

    `theta` holds the fits to all the rows, if they are at hand.
    """
    if fit.moments.n_rows < 2:
        raise ValueError("cv='loo' needs 2 rows or more; there is 1 sample.")
    regression, source = fit.regression(path=True), fit.source
    if source.resident is not None and fit.penalty.smooth and fit.plan.outline.wide:
        regression, compression = regression.compressed
        source, theta = Source.of(source.resident._replace(X=compression.x, gaps=None)), None
    if is_exact(fit) and fit.penalty.smooth and regression.scaling.live.any():
        return _ridge(regression, source, lams, scorer), np.zeros(len(lams))
    theta = optimum(regression, lams[:, None]).theta if theta is None else theta
    return _one_step(regression, source, lams, theta, scorer)
