"""One model from several, where each target has chosen a penalty of its own."""

from dataclasses import replace

import numpy as np

from jaxreg.model.model import CrossValidation, Model


def _picked(arrays: dict[int, np.ndarray], winners: np.ndarray, axis: int = -1) -> np.ndarray:
    """Each target's part of its winner's array. Targets lie along that axis."""
    whole = np.array(next(iter(arrays.values())))
    for at, array in arrays.items():
        np.moveaxis(whole, axis, 0)[winners == at] = np.moveaxis(array, axis, 0)[winners == at]
    return whole


def _scores(
    cvs: dict[int, CrossValidation], winners: np.ndarray, by_penalty: np.ndarray, worst: float
) -> CrossValidation:
    """On all the winners' lams. A target's score is the worst there is off its own grid."""
    first = next(iter(cvs.values()))
    same = all(np.array_equal(cv.lams, first.lams) for cv in cvs.values())
    lams = first.lams if same else -np.unique(-np.concatenate([cv.lams for cv in cvs.values()]))

    def on_all_lams(cv: CrossValidation, name: str) -> np.ndarray:
        values, fill = getattr(cv, name), np.nan if name == "se" else worst
        whole = np.full((*values.shape[:-2], len(lams), len(winners)), fill)
        whole[..., slice(None) if same else np.searchsorted(-lams, -cv.lams), :] = values
        return whole

    figures = {}
    for name in ("mean", "se", "scores", "lam_min", "lam_1se", "predictions"):
        if getattr(first, name) is not None:
            by_lam = name in ("mean", "se", "scores")
            own = {at: getattr(cv, name) for at, cv in cvs.items()}
            own = {at: on_all_lams(cv, name) for at, cv in cvs.items()} if by_lam else own
            figures[name] = _picked(own, winners)
    return replace(first, lams=lams, path=None, penalty=winners, by_penalty=by_penalty, **figures)  # type: ignore[arg-type]


def merged(
    models: dict[int, Model], winners: np.ndarray, by_penalty: np.ndarray, worst: float
) -> Model:
    """`models` holds each winning penalty's, by its place in the list."""
    first, found = (
        next(iter(models.values())),
        {at: m._assessment.arrays() for at, m in models.items()},
    )
    figures = {
        name: _picked({at: own[name] for at, own in found.items()}, winners, axis=0)
        if all(name in own for own in found.values())
        else None
        for name in first._assessment.arrays()
    }
    penalties = " or ".join(dict.fromkeys(model._context.penalty for model in models.values()))
    return Model(
        theta=_picked({at: model.theta for at, model in models.items()}, winners),
        lam=_picked({at: np.asarray(model.lam) for at, model in models.items()}, winners),
        status=max(model.status for model in models.values()),
        residual=max(model.residual for model in models.values()),
        _context=replace(first._context, penalty=penalties),
        cv=_scores(
            {at: model.cv for at, model in models.items() if model.cv}, winners, by_penalty, worst
        ),
        _assessment=first._assessment.replace(**figures),
    )
