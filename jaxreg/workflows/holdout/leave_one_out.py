"""Leave-one-out cross-validation from the fit to all the rows, with no fit for each row.

For a least squares ridge, row i's residual in the fit without it is exactly e_i / (1 - h_i), where
e_i is its residual in the full fit and h_i is its leverage. One factorization gives that at every
lam. Any other model takes one Newton step from the full fit, which `one_step.py` does.

With far more columns than rows, a ridge is first rewritten in the span of its rows. That leaves the
fitted values and the leverages as they are.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.sources import Source
from jaxreg.inference.leave_one_out import RidgeSmoother
from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective import leverage
from jaxreg.paths.optimum import optimum
from jaxreg.paths.regression import Regression
from jaxreg.scoring.scorer import Score, Scorer
from jaxreg.wording import option
from jaxreg.workflows.holdout import target_blocks
from jaxreg.workflows.holdout.one_step import MAX_REFITS, Approximation, standardized_blocks
from jaxreg.workflows.holdout.predictions import Predictions
from jaxreg.workflows.holdout.validation import Validation
from jaxreg.workflows.spec import Spec

# Lams are approximated in stretches of this many, from the largest down. Small lams need the most
# refits, so no more refits are made once a stretch has clearly passed the best score.
_LAMS_IN_A_STRETCH = 8


def check(data: Dataset, spec: Spec, validation: Validation) -> None:
    """Refuse what leave-one-out does not serve, before any fit is made."""
    loo = option("cv", "loo")
    unserved = {
        option("relax", True): validation.relax,
        option("scale_lam", True): validation.scale_lam,
        f"the {spec.family.name} family": spec.family.couples_rows,
        f"this {spec.penalty_in_words} penalty": not leverage.is_served(spec.penalty),
        "the banded penalty": spec.lam_groups is not None,
    }
    for feature, is_asked_for in unserved.items():
        if is_asked_for:
            raise ValueError(f"{loo} does not serve {feature}. Use a number of folds.")
    if validation.metric.ranks_rows:
        raise ValueError(
            f"{loo} gives a biased AUC or correlation, since each row's own fit moves against its "
            "y. Use a number of folds."
        )
    if not (_is_in_the_span(data, spec) or spec.penalty.traits.bounded):
        # These coefficients are in use at every lam, so the Hessian is at least this large.
        regression = spec.regression(data)
        is_always_free = regression.scaling.live & (regression.scaled_penalty.kink == 0)
        leverage.check_size(int(is_always_free.sum()) * spec.family.n_outputs)


def _is_in_the_span(data: Dataset, spec: Spec) -> bool:
    """Whether this is a wide ridge in memory, which is rewritten in the span of its rows."""
    return data.source.resident is not None and spec.penalty.traits.ridge and data.plan.shape.wide


def _is_in_closed_form(data: Dataset, spec: Spec) -> bool:
    is_ridge = spec.family.quadratic and spec.penalty.traits.ridge
    return is_ridge and bool(spec.regression(data).scaling.live.any())


def _regression_and_rows(data: Dataset, spec: Spec) -> tuple[Regression, Source]:
    """Return the problem whose leverages are wanted, in the span of the rows if it is wide."""
    if data.moments.n_rows < 2:
        raise ValueError(f"{option('cv', 'loo')} needs 2 rows or more; there is 1 sample.")
    regression = spec.regression(data, path=True)
    if not _is_in_the_span(data, spec):
        return regression, data.source
    assert data.source.resident is not None
    narrow, span = regression.compressed
    return narrow, Source.of(data.source.resident._replace(X=span.x, gaps=None))


def _exact(data: Dataset, spec: Spec, lams: np.ndarray) -> Iterator[Predictions]:
    """Yield a ridge's predictions at all the lams, a block of rows at a time."""
    regression, rows = _regression_and_rows(data, spec)
    if not regression.plan.gram and regression.penalty.size < SQUARE_LIMIT:
        regression = replace(regression, moments=regression.design().moments(with_gram=True))
    smoother = RidgeSmoother(regression, lams)
    numbers_a_row = max(2 * regression.penalty.size, len(lams) * regression.targets)
    for batch, block in standardized_blocks(regression, rows, numbers_a_row):
        eta = batch.y.T - smoother.residuals(block)
        yield Predictions.of(batch, eta.transpose(2, 0, 1))


def _approximation(
    data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray, theta: np.ndarray | None
) -> Approximation:
    regression, rows = _regression_and_rows(data, spec)
    if theta is None or rows is not data.source:
        theta = optimum(regression, lams[:, None]).theta
    return Approximation(data, spec, validation, regression, rows, lams, theta)


# Scores, at every lam.


def scores(
    data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray, theta: np.ndarray | None
) -> tuple[Score, np.ndarray]:
    """Return the score, and which lams have none because too many rows would need a refit.

    `theta` holds the fits to all the rows, if they are at hand.
    """
    coefficients = (data.features + 1) * len(lams)
    size = max(target_blocks.COEFFICIENTS_AT_ONCE // coefficients, 1)
    parts = target_blocks.slices(data, spec, size)
    if len(parts) == 1:
        return _block_scores(data, spec, validation, lams, theta)

    by_block = []
    unscored = np.zeros(len(lams), bool)
    for part in parts:
        score, lacking = _block_scores(data.for_targets(part), spec, validation, lams, None)
        by_block.append(score)
        unscored |= lacking
    mean = np.hstack([score.mean for score in by_block])
    se = np.hstack([score.se for score in by_block])
    return Score(weight=by_block[0].weight, mean=mean, se=se), unscored


def _block_scores(
    data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray, theta: np.ndarray | None
) -> tuple[Score, np.ndarray]:
    if not _is_in_closed_form(data, spec):
        return _approximate_scores(_approximation(data, spec, validation, lams, theta))
    scorer = Scorer(validation.metric, spec.family, data.mesh)
    for block in _exact(data, spec, lams):
        scorer.add(block.eta, block.y, block.weights)
    return scorer.result(), np.zeros(len(lams), bool)


def _approximate_scores(approximation: Approximation) -> tuple[Score, np.ndarray]:
    """Score the lams from the largest down, and return which of them have no score."""
    lams = approximation.lams
    sign = approximation.validation.sign
    shape = (len(lams), approximation.data.targets)
    mean = np.full(shape, sign * np.inf)  # A lam with no score keeps the worst there is.
    se = np.full(shape, np.nan)
    unscored = np.zeros(len(lams), bool)

    falling = np.argsort(-lams)
    for start in range(0, len(lams), _LAMS_IN_A_STRETCH):
        stretch = falling[start : start + _LAMS_IN_A_STRETCH].tolist()
        most_refits = 0 if _is_past_the_best(lams, sign * mean, se) else MAX_REFITS
        scored = _stretch_scores(approximation, stretch, most_refits)
        for (lam, target), score in scored.items():
            mean[lam, target] = score.mean.item()
            se[lam, target] = score.se.item()
        unscored[stretch] = [(lam, 0) not in scored for lam in stretch]
    return Score(weight=1.0, mean=mean, se=se), unscored


def _stretch_scores(
    approximation: Approximation, stretch: list[int], most_refits: int
) -> dict[tuple[int, int], Score]:
    """Return the scores by the index of the lam and the target. A lam with none is absent."""
    data = approximation.data
    metric = approximation.validation.metric
    scorers = {
        (lam, target): Scorer(metric, approximation.spec.family, data.mesh)
        for lam in stretch
        for target in range(data.targets)
    }

    def add(lam: int, target: int, rows: Predictions) -> None:
        scorers[lam, target].add(rows.eta[:, None], rows.y, rows.weights)

    incomplete, unconverged = approximation.predict(stretch, most_refits, add)
    return {
        (lam, target): scorer.result().without(unconverged[lam, target])
        for (lam, target), scorer in scorers.items()
        if not incomplete[lam]
    }


def _is_past_the_best(lams: np.ndarray, loss: np.ndarray, se: np.ndarray) -> bool:
    """Whether each target's loss at the least lam so far is a standard error above its best."""
    is_scored = np.isfinite(loss).all(1)
    if not is_scored.any():
        return False
    loss = loss[is_scored]
    se_at_best = np.take_along_axis(se[is_scored], loss.argmin(0)[None], 0)[0]
    latest = loss[lams[is_scored].argmin()]
    return bool((latest > loss.min(0) + se_at_best).all())


# Predictions, at the chosen lams.


def predictions(
    data: Dataset,
    spec: Spec,
    validation: Validation,
    lams: np.ndarray,
    is_wanted: Callable[[np.ndarray], np.ndarray],
) -> list[Predictions]:
    """Return the rows whose positions `is_wanted` marks, at one lam or at one for each target."""
    lams = np.broadcast_to(lams, data.targets)
    if _is_in_closed_form(data, spec):
        distinct, lam_of_target = np.unique(lams, return_inverse=True)
        parts = []
        for block in _exact(data, spec, distinct):
            eta = np.asarray(block.eta)[:, lam_of_target, np.arange(data.targets)]
            parts.append(block._replace(eta=eta).pick(is_wanted(block.position)))
        return parts

    by_target: list[list[Predictions]] = [[] for _ in range(data.targets)]
    for lam in np.unique(lams):

        def keep(_: int, target: int, rows: Predictions, lam: float = lam) -> None:
            if lams[target] == lam:
                by_target[target].append(rows.pick(is_wanted(rows.position)))

        _approximation(data, spec, validation, np.array([lam]), None).predict([0], MAX_REFITS, keep)
    return [_side_by_side(by_target)] if all(by_target) else []


def _side_by_side(by_target: list[list[Predictions]]) -> Predictions:
    """Join the predictions that each target has for the same rows."""
    targets = [Predictions.in_order(parts) for parts in by_target]
    eta = np.hstack([target.eta for target in targets])
    y = np.hstack([target.y for target in targets])
    return targets[0]._replace(eta=eta, y=y)
