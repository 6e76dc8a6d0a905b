"""How tests/data/release-0.1.0 was made: `python -m tests.release.record`, with jaxreg at 8eb8edc.

The record stands for files and programs that users already have. Never remake it with later code.
"""

import json
import pickle

import numpy as np

import jaxreg
from jaxreg import sklearn
from tests.release.cases import observe, rows
from tests.release.surface import RECORD, commands, parameters

_FITTED = ["coef_", "intercept_", "lam_", "model_", "n_features_in_"]
_COMMON = ["fit", "predict", "score", "get_params", "set_params"]
_REGRESSOR = _FITTED, _COMMON
_CLASSIFIER = [*_FITTED, "classes_"], [*_COMMON, "predict_proba", "decision_function"]
_FIT = ["intercept", "coef", "theta", "status", "residual", "feature_names"]
_MEMBERS = {  # attributes and methods, as docs/api.md and docs/scikit-learn.md list them
    "Model": ([*_FIT, "lam", "classes", "cv"], ["predict", "classify", "summary", "save"]),
    "Path": ([*_FIT, "lams"], ["plot", "__getitem__", "__len__"]),
    "cv": (["lams", "mean", "se", "lam_min", "lam_1se", "metric", "method", "path"], ["plot"]),
    "report": (["ok", "causes", "coordinates", "error"], []),
    "Solution": (["converged"], []),
    "GLMRegressor": _REGRESSOR,
    "GLMRegressorCV": _REGRESSOR,
    "GLMClassifier": _CLASSIFIER,
    "GLMClassifierCV": _CLASSIFIER,
}
_NOT_CALLED = {"Model", "Path", "Solution", "Descent", "Status", "ConvergenceWarning"}


def _data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3)) * [1, 2, 0.5] + [0, 5, 0]
    signal, town = (X - X.mean(0)) @ [0.8, -0.3, 0], rng.choice(["Ash", "Elm", "Oak"], 60)
    noisy = signal + rng.normal(size=60) / 2
    frame = {"area": X[:, 0].round(2).tolist(), "age": X[:, 1].round(2).tolist()}
    frame["town"] = town.tolist()
    frame["area"][1] = frame["area"][20] = frame["town"][2] = frame["town"][30] = None
    targets = {
        "number": (noisy + (town == "Elm")).round(2),
        "count": rng.poisson(np.exp(signal / 2)),
        "two": np.where(noisy > 0, "yes", "no"),
        "three": np.array(["low", "mid", "high"])[np.digitize(noisy, [-0.5, 0.5])],
    }
    return {
        "array": X.round(2).tolist(),
        "frame": frame,
        "offset": rng.uniform(-0.5, 0.5, 60).round(2).tolist(),
    } | {name: y.tolist() for name, y in targets.items()}


def _fits(data):
    """For each pickle: the names of its X, y and offset in the data, and the fitted object."""
    lams, net = [300, 30, 3, 0.3, 0.03], jaxreg.ElasticNet(0.3, factor=np.array([0.0, 1, 2]))
    fit, huber = jaxreg.fit, jaxreg.Huber(0.7)
    recipes = {
        "frame-cv": ("frame", "number", lambda X, y: jaxreg.fit_cv(
            X, y, lams, cv=3, penalty="l1", standardize=True)),
        "binomial": ("array", "two", lambda X, y: fit(X, y, 2, family="binomial")),
        "multinomial": ("array", "three", lambda X, y: fit(X, y, 2, family="multinomial")),
        "huber": ("array", "number", lambda X, y: fit(X, y, 2, family=huber)),
        "tweedie": ("array", "count", lambda X, y: fit(X, y, 2, family=jaxreg.Tweedie(1.3))),
        "poisson-offset": ("array", "count", lambda X, y: fit(
            X, y, 2, family="poisson", offset=np.array(data["offset"]))),
        "path": ("array", "number", lambda X, y: jaxreg.fit_path(X, y, lams[:4], penalty="l1")),
        "regressor-net": ("array", "number", sklearn.GLMRegressor(3, penalty=net).fit),
        "regressor-huber": ("array", "number", sklearn.GLMRegressor(
            2, family=huber, penalty=jaxreg.L2(lower=-0.1)).fit),
        "regressor-cv": ("frame", "number", sklearn.GLMRegressorCV(
            lams, cv=3, standardize=True).fit),
        "classifier": ("array", "three", sklearn.GLMClassifier(
            2, penalty=jaxreg.L1(factor=[1, 1, 2])).fit),
        "classifier-cv": ("array", "two", sklearn.GLMClassifierCV(lams, cv=3).fit),
    }  # fmt: skip
    for name, (X, y, make) in recipes.items():
        case = {"X": X, "y": y, "offset": name.endswith("offset")}
        yield name, case, make(rows(data, case), np.array(data[y]))


def _api(model):
    classes = {"Model": jaxreg.Model, "Path": jaxreg.Path, "cv": type(model.cv)}
    classes |= {name: getattr(sklearn, name) for name in sklearn.__all__}
    calls = {name: getattr(jaxreg, name) for name in jaxreg.__all__ if name not in _NOT_CALLED}
    calls |= {f"sklearn.{name}": classes[name] for name in sklearn.__all__}
    return {
        "names": {"jaxreg": jaxreg.__all__, "jaxreg.sklearn": sklearn.__all__},
        "calls": {name: parameters(call) for name, call in calls.items()},
        "attributes": {name: attributes for name, (attributes, _) in _MEMBERS.items()},
        "methods": {
            f"{name}.{method}": parameters(getattr(classes[name], method))[1:]
            for name, (_, methods) in _MEMBERS.items()
            for method in methods
        },
        "fields": {name: getattr(jaxreg, name)._fields for name in ("Solution", "Descent")},
        "statuses": {status.name: status.value for status in jaxreg.Status},
        "warning": jaxreg.ConvergenceWarning.__base__.__name__,
    }


def _lines(value, depth, indent=""):
    """JSON with one line for each entry down to `depth`."""
    if depth == 0 or not isinstance(value, dict):
        return json.dumps(value)
    inner = indent + "  "
    entries = (f"{inner}{json.dumps(k)}: {_lines(v, depth - 1, inner)}" for k, v in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def main():
    data, cases, fits = _data(), {}, {}
    for name, case, fits[name] in _fits(data):
        (RECORD / f"{name}.pickle").write_bytes(pickle.dumps(fits[name], protocol=4))
        cases[name] = case | {"expected": observe(fits[name], data, case)}
    records = {"data": data, "pickles": cases, "api": _api(fits["frame-cv"]), "cli": commands()}
    for name, record in records.items():
        (RECORD / f"{name}.json").write_text(_lines(record, 3) + "\n")


if __name__ == "__main__":
    main()
