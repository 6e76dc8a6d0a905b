"""Join several models into one, when each target has chosen its own penalty.

With `per_target=True` and a list of penalties, `chosen.py` makes a model of all the targets for
each penalty that is best for some target. The joined model takes each target's coefficients, lam
and scores from the model of that target's winning penalty.

Throughout, a dict is keyed by a penalty's index in the user's list, and `winners` holds the index
that each target chose.
"""

from dataclasses import replace

import numpy as np

from jaxreg.model.assessment import Assessment
from jaxreg.model.model import CrossValidation, Model


def merged(
    models: dict[int, Model], winners: np.ndarray, by_penalty: np.ndarray, worst: float
) -> Model:
    """Return one model in which each target comes from the model of its winning penalty.

    `by_penalty` holds each penalty's best score for each target. `worst` is the worst score that
    the metric can give, which is inf or -inf.
    """
    first = next(iter(models.values()))
    thetas = {index: model.theta for index, model in models.items()}
    lams = {index: np.asarray(model.lam) for index, model in models.items()}
    cvs = {index: model.cv for index, model in models.items() if model.cv}
    assessments = {index: model._assessment for index, model in models.items()}
    # A dict drops repeated names, and keeps their order.
    penalty_names = dict.fromkeys(model._context.penalty for model in models.values())

    return Model(
        theta=_from_winners(thetas, winners),
        lam=_from_winners(lams, winners),
        status=max(model.status for model in models.values()),
        residual=max(model.residual for model in models.values()),
        _context=replace(first._context, penalty=" or ".join(penalty_names)),
        cv=_merged_cv(cvs, winners, by_penalty, worst),
        _assessment=_merged_assessment(assessments, winners),
    )


def _from_winners(arrays: dict[int, np.ndarray], winners: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return an array with each target's slice of its winner's array. Targets lie on `axis`."""
    result = np.array(next(iter(arrays.values())))
    result_by_target = np.moveaxis(result, axis, 0)  # This is a view, so it writes to `result`.
    for index, array in arrays.items():
        won = winners == index
        result_by_target[won] = np.moveaxis(array, axis, 0)[won]
    return result


def _merged_assessment(assessments: dict[int, Assessment], winners: np.ndarray) -> Assessment:
    """Join the deviance, df and the like. A figure that any of the models lacks becomes None."""
    first = next(iter(assessments.values()))
    known = {index: assessment.arrays() for index, assessment in assessments.items()}

    figures: dict[str, np.ndarray | None] = {}
    for name in first.arrays():
        if all(name in arrays for arrays in known.values()):
            by_model = {index: arrays[name] for index, arrays in known.items()}
            figures[name] = _from_winners(by_model, winners, axis=0)
        else:
            figures[name] = None
    return first.replace(**figures)


def _merged_cv(
    cvs: dict[int, CrossValidation], winners: np.ndarray, by_penalty: np.ndarray, worst: float
) -> CrossValidation:
    """Join the held-out scores, on the union of the models' grids of lams.

    At a lam that is not on its own grid, a target has the `worst` score and a NaN standard error.
    """
    first = next(iter(cvs.values()))
    same_grid = all(np.array_equal(cv.lams, first.lams) for cv in cvs.values())
    # Grids fall, while `unique` and `searchsorted` need rising values. Hence the minus signs.
    lams = first.lams
    if not same_grid:
        lams = -np.unique(-np.concatenate([cv.lams for cv in cvs.values()]))

    def on_all_lams(values: np.ndarray, grid: np.ndarray, fill: float) -> np.ndarray:
        """Spread values of the shape (..., grid, targets) over the union of the grids."""
        positions = slice(None) if same_grid else np.searchsorted(-lams, -grid)
        spread = np.full((*values.shape[:-2], len(lams), len(winners)), fill)
        spread[..., positions, :] = values
        return spread

    # These fields have an axis of lams.
    fills = {"mean": worst, "se": np.nan, "scores": worst}
    fields = {}
    for name in (*fills, "lam_min", "lam_1se", "predictions"):
        if getattr(first, name) is None:
            continue
        by_model = {index: getattr(cv, name) for index, cv in cvs.items()}
        if name in fills:
            for index, cv in cvs.items():
                by_model[index] = on_all_lams(by_model[index], cv.lams, fills[name])
        fields[name] = _from_winners(by_model, winners)

    return replace(first, lams=lams, path=None, penalty=winners, by_penalty=by_penalty, **fields)  # type: ignore[arg-type]
