"""Leave-one-out scores from leverages: exact for ridge, and one Newton step for the rest.

That step fails for a row that nearly decides its own prediction. Such a row is refitted.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.predictor import predictor
from jaxreg.inference.leverage import OneStep, RidgeSmoother, check_size
from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective.leverage import FEW_ROWS, trusted_leverage
from jaxreg.paths.fits import Fits
from jaxreg.paths.optimum import optimum
from jaxreg.paths.progress import listener, uncounted
from jaxreg.paths.regression import Regression
from jaxreg.wording import option, row
from jaxreg.workflows.data import cluster, placement
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import NoFiniteFit, PreparedFit
from jaxreg.workflows.selection import quiet_targets
from jaxreg.workflows.selection.scores import Score, Scorer, is_unsettled

_MOST_REFITS = FEW_ROWS  # rows, at one lam
_LAMS_AT_ONCE = 8  # refits end with the stretch that passes the best score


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
        scorer.add_rows(eta, batch.y, batch)
    return scorer.result()


def _refitted(
    fit: PreparedFit, owner: int, position: int, lams: np.ndarray, warm_start: np.ndarray | None
) -> Fits:
    """The fit at each lam, without the row at that position in the process `owner`."""
    here = position if cluster.process(fit.mesh) == owner else -1

    def without_row(batch: Batch) -> Batch:
        return batch._replace(weights=batch.weights * (batch.position != here))

    others = fit.reweighted(quiet_targets.near_their_limits(fit, fit.source.map(without_row)))
    try:
        fits = others.optima(lams[:, None], path=True, warm_start=warm_start)
    except NoFiniteFit as error:
        raise NoFiniteFit(f"With {row(position)} left out: {error}") from None
    return others.reported(fits, lams[:, None], " with a row left out")


class _Doubtful(NamedTuple):
    """A row for which one Newton step cannot be trusted."""

    at: int  # the lam's place
    target: int
    position: int


def _one_step(
    regression: Regression, source: Source, at: int, target: int, step: OneStep, scorer: Scorer
) -> list[_Doubtful]:
    """Score the rows that can be trusted, and return the others."""
    family, doubtful = regression.family, list[_Doubtful]()
    limit = trusted_leverage(regression.moments.n_rows)
    for batch, rows in _blocks(regression, source, step.numbers):
        y = batch.y[:, target : target + family.n_outputs]
        eta, scaled_y, leverage = step.predictors(rows)
        eta = y + (eta - scaled_y) if family.shift_invariant else eta
        if (sound := leverage <= limit).any():
            scorer.add_rows(eta[sound, None], y[sound], batch._replace(X=y).pick(sound))
        doubtful += [
            _Doubtful(at, target, position) for position in batch.position[~sound].tolist()
        ]
    return doubtful


def _score_by_refits(
    fit: PreparedFit,
    lams: np.ndarray,
    theta: np.ndarray | None,
    doubtful: list[_Doubtful],
    scorers: dict[tuple[int, int], Scorer],
) -> np.ndarray:
    """Each row's lams are one path. Every process takes part in the refits of each.

    The result marks the lams and targets at which some refit stopped far from its optimum.
    """
    unsettled = np.zeros((len(lams), fit.targets), bool)
    places: dict[int, set[int]] = defaultdict(set)
    for at, _, position in doubtful:
        places[position].add(at)
    rows = {
        int(batch.position[i]): batch.pick(np.array([i]))
        for batch in (fit.source.batches() if cluster.total(fit.mesh, len(places)) else ())
        for i in np.flatnonzero(np.isin(batch.position, list(places)))
    }
    wanted, classes = set(doubtful), fit.family.n_outputs
    for owner, by_row in enumerate(cluster.gather(fit.mesh, places)):
        for position, own in by_row.items():
            chosen = sorted(own)
            warm_start = None if theta is None else theta[chosen]
            refits = _refitted(fit, owner, position, lams[chosen], warm_start)
            unsettled[chosen] |= is_unsettled(fit, refits)
            if owner != cluster.process(fit.mesh):
                continue
            held = rows[position]
            etas = np.asarray(predictor(held.X, refits.theta))[0]
            etas = etas if held.offset is None else etas + held.offset
            for (at, eta), target in product(zip(chosen, etas, strict=True), range(fit.targets)):
                if _Doubtful(at, target, position) in wanted:
                    part = slice(target, target + classes)
                    scorers[at, target].add_rows(eta[None, None, part], held.y[:, part], held)
    return unsettled


def _approximate(
    fit: PreparedFit,
    regression: Regression,
    source: Source,
    lams: np.ndarray,
    theta: np.ndarray,
    scorer: Scorer,
) -> tuple[Score, np.ndarray]:
    """`regression` and `source` may be the fit's own in the span of its rows."""
    scaled = np.asarray(regression.scaling.to_scaled(theta)).reshape(len(lams), fit.targets, -1)
    mean, se = np.full((2, len(lams), fit.targets), np.nan)
    unscored, warm_start = np.zeros(len(lams), bool), theta if source is fit.source else None
    mean[:] = -np.inf if scorer.metric.larger_is_better else np.inf  # for those with no score
    for stretch in np.split(np.argsort(-lams), range(_LAMS_AT_ONCE, len(lams), _LAMS_AT_ONCE)):
        scorers, doubtful = {}, list[_Doubtful]()
        most = 0 if _is_past_the_best(lams, mean, se, scorer) else _MOST_REFITS
        for at, target in product(stretch.tolist(), range(fit.targets)):
            step, own = OneStep(regression, target, scaled[at, target], lams[at]), scorer.blank()
            found = _one_step(regression, source, at, target, step, own)
            unscored[at] |= cluster.total(fit.mesh, len(found)) > most
            scorers[at, target], doubtful = own, doubtful + found * (not unscored[at])
            listener.get()(1)
        with uncounted():
            unsettled = _score_by_refits(fit, lams, warm_start, doubtful, scorers)
        for (at, target), own in scorers.items():
            if not unscored[at]:
                score = own.result().without(unsettled[at, target])
                mean[at, target], se[at, target] = score.mean.item(), score.se.item()
    return Score(weight=1.0, mean=mean, se=se), unscored


def _is_past_the_best(lams: np.ndarray, mean: np.ndarray, se: np.ndarray, scorer: Scorer) -> bool:
    """Whether each target's score at the least lam so far is a standard error from its best."""
    scored = np.isfinite(mean).all(1)
    if not scored.any():
        return False
    loss = -mean[scored] if scorer.metric.larger_is_better else mean[scored]
    margin = np.take_along_axis(se[scored], loss.argmin(0)[None], 0)[0]
    return bool((loss[lams[scored].argmin()] > loss.min(0) + margin).all())


def is_in_closed_form(fit: PreparedFit) -> bool:
    ridge = fit.family.quadratic and fit.penalty.traits.ridge
    return ridge and bool(fit.regression().scaling.live.any())


def _is_in_the_span(fit: PreparedFit) -> bool:
    return fit.source.resident is not None and fit.penalty.traits.ridge and fit.plan.shape.wide


def check_coefficients(fit: PreparedFit) -> None:
    """Refuse before any fit is made, if the coefficients that are sure to be free are too many."""
    if _is_in_the_span(fit) or fit.penalty.traits.bounded:
        return
    regression = fit.regression()
    free = regression.scaling.live & (regression.scaled_penalty.kink == 0)
    check_size(int(free.sum()) * fit.family.n_outputs)


def left_out_scores(
    fit: PreparedFit, lams: np.ndarray, theta: np.ndarray | None, scorer: Scorer
) -> tuple[Score, np.ndarray]:
    """The score, and the lams that have none, since too many rows would have to be refitted.

    `theta` holds the fits to all the rows, if they are at hand.
    """
    if fit.moments.n_rows < 2:
        raise ValueError(f"{option('cv', 'loo')} needs 2 rows or more; there is 1 sample.")
    regression, source = fit.regression(path=True), fit.source
    if source.resident is not None and _is_in_the_span(fit):
        regression, span = regression.compressed
        source, theta = Source.of(source.resident._replace(X=span.x, gaps=None)), None
    if is_in_closed_form(fit):
        return _ridge(regression, source, lams, scorer), np.zeros(len(lams), bool)
    theta = optimum(regression, lams[:, None]).theta if theta is None else theta
    return _approximate(fit, regression, source, lams, theta, scorer)
