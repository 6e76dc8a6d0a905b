"""The recorded pickles, and what a user can see of each through the public API."""

import pickle
import warnings

import numpy as np
import pandas as pd
from sklearn.exceptions import InconsistentVersionWarning

import jaxreg
from tests.release.surface import RECORD

_SHOWN = 6  # rows predicted; the frame's have a gap in a number and in the text


def unpickled(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InconsistentVersionWarning)
        return pickle.loads((RECORD / f"{name}.pickle").read_bytes())


def rows(data, case):
    return pd.DataFrame(data["frame"]) if case["X"] == "frame" else np.array(data["array"])


def _values(thing, names):
    return {name: np.asarray(getattr(thing, name)).tolist() for name in names.split()}


def _model(model, X, offset=None):
    seen = _values(model, "intercept coef theta lam residual feature_names classes")
    seen |= {"status": model.status.name, "predict": model.predict(X, offset=offset).tolist()}
    if model.classes is not None:
        seen["classify"] = model.classify(X, offset=offset).tolist()
    if model.cv is not None:
        seen["cv"] = _values(model.cv, "lams mean se lam_min lam_1se metric method")
        if model.cv.path is not None:
            seen["cv"]["path"] = _path(model.cv.path, X)
    return seen | {"summary": [line for line in model.summary().splitlines() if line]}


def _path(path, X):
    seen = _values(path, "lams intercept coef status residual feature_names")
    return seen | {"predict": [path[i].predict(X).tolist() for i in range(len(path))]}


def _estimator(estimator, X):
    seen = _values(estimator, "coef_ intercept_ lam_ n_features_in_")
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(estimator, method):
            seen[method] = getattr(estimator, method)(X).tolist()
    return seen | {"model_": _model(estimator.model_, X)}


def observe(fitted, data, case):
    X = rows(data, case)[:_SHOWN]
    if isinstance(fitted, jaxreg.Model):
        return _model(fitted, X, np.array(data["offset"][:_SHOWN]) if case["offset"] else None)
    return (_path if isinstance(fitted, jaxreg.Path) else _estimator)(fitted, X)
